"""ONNX's own node tests, run in TensorRT."""
