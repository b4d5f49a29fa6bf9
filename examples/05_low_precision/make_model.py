"""Writes a model whose RMSNorm overflows in fp16, as that of many language models does."""

import numpy as np
import onnx

from trtconform import GraphBuilder

random = np.random.default_rng(0)
op = GraphBuilder("model")

# These activations reach about 400. They fit into fp16, and their squares do not.
hidden = op("MatMul", op.input("x", ["batch", 64]), random.normal(0, 15, (64, 64)), name="embed")
mean_square = op("ReduceMean", op("Mul", hidden, hidden, name="norm/square"), [-1], name="norm/mean")
normalized = op("Div", hidden, op("Sqrt", mean_square, name="norm/root"), name="norm/divide")
op("MatMul", normalized, random.normal(0, 0.125, (64, 32)), name="logits")
onnx.save(op.model({"logits": ["batch", 32]}), "model.onnx")
