"""Writes model.onnx: a decoder that doubles a picture's size, as the heads of segmenters and detectors do."""

import onnx

from trtconform import GraphBuilder, seeded

op = GraphBuilder("decoder", opset=17)
x = op.input("features", ["batch", 8, 16, 16])
x = op("Relu", op("Conv", x, seeded.normal("mix", (8, 8, 3, 3), 0.15), pads=[1] * 4, name="mix"))
x = op("ConvTranspose", x, seeded.normal("up", (8, 8, 2, 2), 0.3), strides=[2, 2], name="up")
op("Conv", x, seeded.normal("head", (2, 8, 1, 1), 0.3), name="mask")
onnx.save(op.model({"mask": ["batch", 2, 32, 32]}), "model.onnx")
