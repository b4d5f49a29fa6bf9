"""Engines whose work can be set to within a percent."""

from trtconform import Case, GraphBuilder, Sample, seeded


def chain(layers, rows, width):
    """`layers` equal products, each followed by a ReLU. One more in ten is 10% more work."""
    op = GraphBuilder("chain")
    x = op.input("x", [rows, width])
    weights = op.constant(seeded.normal("chain", (width, width), (2 / width) ** 0.5), "weights")
    for layer in range(layers):
        x = op("Relu", op("MatMul", x, weights), name="y" * (layer == layers - 1))
    return Case("chain", op.model({"y": [rows, width]}), [Sample("one", {"x": seeded.normal("x", (rows, width))})])
