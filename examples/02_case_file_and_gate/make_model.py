"""Writes a small MLP with a dynamic batch."""

import onnx

from trtconform import GraphBuilder, seeded

# `seeded` gives the same weights on every machine, so the goldens of this model hold on all of them.
op = GraphBuilder("mlp")
hidden = op("Relu", op("MatMul", op.input("x", ["batch", 32]), seeded.normal("up", (32, 64), 0.2)))
op("MatMul", hidden, seeded.normal("down", (64, 32), 0.1), name="y")
onnx.save(op.model({"y": ["batch", 32]}), "mlp.onnx")
