"""Small graphs of the kinds that TensorRT fuses, and sometimes gets wrong."""


def test_pattern(pattern, conforms):
    conforms(pattern, workload=f"{pattern.name.partition('/')[0]} patterns")
