"""Stands in for a server that runs a model in fp16. It writes the model, one request, and two responses."""

import numpy as np
import onnx

from trtconform import GraphBuilder

random = np.random.default_rng(0)
UP = random.normal(0, 0.2, (32, 64))
DOWN = random.normal(0, 0.1, (64, 32))

op = GraphBuilder("mlp")
hidden = op("Tanh", op("MatMul", op.input("x", ["batch", 32]), UP, name="up"), name="activation")
op("MatMul", hidden, DOWN, name="y")
onnx.save(op.model({"y": ["batch", 32]}), "mlp.onnx")


def serve(x, tanh):
    """The output, and the inner tensors by their names in the graph."""
    up = x.astype(np.float16) @ UP.astype(np.float16)
    activation = tanh(up)
    return {"up": up, "activation": activation, "y": activation @ DOWN.astype(np.float16)}


def clipped(values):
    """A wrong kernel: it clips where it should compute tanh."""
    return np.clip(values, -1, 1)


x = random.normal(0, 1, (8, 32)).astype(np.float32)
np.save("x.npy", x)
for name, tanh in {"right": np.tanh, "wrong": clipped}.items():
    tensors = serve(x, tanh)
    np.save(f"{name}.npy", tensors.pop("y"))
    np.savez(f"{name}-inner.npz", **tensors)
