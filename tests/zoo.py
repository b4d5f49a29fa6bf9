"""Small models of the kinds that users bring."""

import numpy as np
import onnx
from onnx import TensorProto, helper

from trtconform import GraphBuilder, seeded


def weight(name, *shape):
    return seeded.normal(name, shape, shape[0] ** -0.5)


def mlp(batch="batch"):
    op = GraphBuilder("mlp")
    hidden = op("Relu", op("MatMul", op.input("x", [batch, 32]), op.constant(weight("first", 32, 48), "first")))
    op("MatMul", hidden, op.constant(weight("second", 48, 24), "second"), name="y")
    return op.model({"y": [batch, 24]})


def encoder():
    """Indices, a mask and a flag in; floats, integers and booleans out, one of them through an If."""
    op = GraphBuilder("encoder")
    ids, mask = (op.input(name, ["batch", "sequence"], np.int64) for name in ("ids", "attention_mask"))
    tokens = op("Gather", op.constant(seeded.normal("table", (11, 32)), "table"), ids)
    kept = op("Mul", tokens, op("Unsqueeze", op("Cast", mask, to=TensorProto.FLOAT), [2]))
    pooled = op("ReduceSum", kept, [1], keepdims=0)
    branches = {
        f"{side}_branch": helper.make_graph(
            [helper.make_node(kind, [pooled], [side])], side, [], [helper.make_tensor_value_info(side, 1, None)]
        )
        for side, kind in (("then", "Tanh"), ("else", "Neg"))
    }
    op("If", op.input("flag", [], bool), name="pooled", **branches)
    op("ReduceSum", mask, [1], keepdims=0, name="lengths")
    op("Equal", ids, 3, name="threes")
    shapes = {"pooled": ["batch", 32], "lengths": ["batch"], "threes": ["batch", "sequence"]}
    return op.model(shapes, {"lengths": np.int64, "threes": bool})


def overflowing():
    """A normalization whose squares are beyond fp16, among harmless nodes."""
    op = GraphBuilder("overflowing")
    x = op("Mul", op("Tanh", op("MatMul", op.input("x", [4, 32]), weight("in", 32, 32))), 1000.0, name="scaled")
    mean = op("ReduceMean", op("Mul", x, x, name="square"), [1], name="mean")
    normal = op("Div", x, op("Sqrt", mean, name="root"), name="normal")
    op("Relu", op("MatMul", normal, weight("out", 32, 32)), name="y")
    return op.model({"y": [4, 32]})


def quantized():
    op = GraphBuilder("quantized")
    x = op.input("x", [64, 64])
    for layer in range(3):
        zero, steps = np.int8(0), np.round(weight(f"q{layer}", 64, 64) * 200).clip(-127, 127).astype(np.int8)
        activations = op("DequantizeLinear", op("QuantizeLinear", x, 0.04, zero), 0.04, zero)
        weights = op("DequantizeLinear", steps, np.full(64, 0.007), np.zeros(64, np.int8), axis=1)
        x = op("Tanh", op("MatMul", activations, weights), name="y" * (layer == 2))
    return op.model({"y": [64, 64]})


def reshaped():
    op = GraphBuilder("reshaped")
    op("Relu", op("Expand", op.input("x", [1, 16]), op.input("shape", [2], np.int64)), name="y")
    return op.model({"y": ["rows", 16]})


def selecting():
    op = GraphBuilder("selecting")
    x = op.input("x", [40])
    op("Gather", x, op("Squeeze", op("NonZero", op("Greater", x, 0.0)), [0]), name="y")
    return op.model({"y": ["found"]})


def _harmless(op, x, layers, seed):
    for layer in range(layers):
        mixed = op(
            "Tanh", op("Add", op("MatMul", x, weight(f"{seed}{layer}", 128, 128)), weight(f"b{seed}{layer}", 128))
        )
        x = op("Add", op("Mul", x, 0.7), mixed)
    return x


def buried_attention():
    """Over 100 nodes with an attention whose operands are transposed inside the graph.

    TensorRT-RTX 1.6 gets that wrong only while its result is an output, so the model has two heads.
    """
    op = GraphBuilder("buried")
    x = _harmless(op, op.input("x", [64, 128]), 10, "trunk")
    q, k, v = (op("Reshape", op("MatMul", x, weight(name, 128, 128) / 2), [64, 4, 32]) for name in "qkv")
    scores = op("MatMul", op("Transpose", q, perm=[1, 0, 2]), op("Transpose", k, perm=[1, 2, 0]))
    op("MatMul", op("Softmax", scores, axis=-1), op("Transpose", v, perm=[1, 0, 2]), name="attended")
    op("Identity", _harmless(op, x, 10, "head"), name="y")
    return op.model({"attended": [4, 64, 32], "y": [64, 128]})


def buried_refusal():
    """Det is in no TensorRT."""
    op = GraphBuilder("buried")
    x = _harmless(op, op.input("x", ["batch", 128]), 2, "before")
    volumes = op("Det", op("Reshape", x, [-1, 32, 2, 2]), name="volumes")
    op("Identity", _harmless(op, op("Tile", volumes, [1, 4]), 2, "after"), name="y")
    return op.model({"y": ["batch", 128]})


def saved(model, folder, name="model", **options):
    folder.mkdir(exist_ok=True)
    onnx.save(model, folder / f"{name}.onnx", **options)
    return folder / f"{name}.onnx"


def cnn(gain=1.0):
    """Two convolutions with a residual, and a pool. `gain` multiplies the second one's weights."""
    op = GraphBuilder("cnn", opset=13)

    def convolution(x, name, channels, times=1.0):
        filters = times * seeded.normal(name, (16, channels, 3, 3), (2 / 9 / channels) ** 0.5)
        return op("Conv", x, filters, seeded.normal(f"{name}/bias", (16,), 0.1), pads=[1] * 4, name=name)

    first = op("Relu", convolution(op.input("x", [2, 3, 12, 12]), "conv1", 3), name="relu1")
    second = op("Relu", op("Add", convolution(first, "conv2", 16, gain), first, name="sum"), name="relu2")
    op("MaxPool", second, kernel_shape=[2, 2], strides=[2, 2], name="y")
    return op.model({"y": [2, 16, 6, 6]})


def normalized():
    """Its squares reach a million for inputs of a few hundred, so it works in fp16 only with those nodes in fp32."""
    op = GraphBuilder("normalized", opset=13)
    x = op.input("x", [8, 64])
    mean = op("ReduceMean", op("Mul", x, x, name="squares"), axes=[-1], name="mean")
    op("MatMul", op("Div", x, op("Sqrt", mean, name="root"), name="unit"), weight("w", 64, 32), name="y")
    return op.model({"y": [8, 32]})
