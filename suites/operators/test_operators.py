"""ONNX's own node tests: in their own types as fp32, and retyped to each other precision."""


def test_operator(node_test, conforms):
    conforms(node_test)
