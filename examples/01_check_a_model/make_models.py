"""Writes a small classifier, and two copies in which an optimizer has folded its Mul into the weights."""

import numpy as np
import onnx

from trtconform import GraphBuilder

random = np.random.default_rng(0)
WEIGHT = random.normal(0, 0.2, (32, 64))
BIAS = random.normal(0, 0.2, 64)
SCALE = random.uniform(0.5, 1.5, 64)
HEAD = random.normal(0, 0.1, (64, 10))


def classifier(weight, bias, scale=None):
    op = GraphBuilder("classifier")
    x = op.input("x", ["batch", 32])  # a name makes the axis dynamic
    features = op("Add", op("MatMul", x, weight, name="linear"), bias, name="add_bias")
    if scale is not None:
        features = op("Mul", features, scale, name="scale")
    op("MatMul", op("Relu", features, name="relu"), HEAD, name="logits")
    return op.model({"logits": ["batch", 10]})


onnx.save(classifier(WEIGHT, BIAS, SCALE), "model.onnx")
onnx.save(classifier(WEIGHT * SCALE, BIAS * SCALE), "optimized.onnx")
onnx.save(classifier(WEIGHT * SCALE, BIAS), "broken.onnx")  # this optimizer forgot to scale the bias
