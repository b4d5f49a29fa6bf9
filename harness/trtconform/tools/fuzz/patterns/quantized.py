"""Products, convolutions and attention with Q/DQ nodes. Their format is a choice of the whole graph."""

import math

import numpy as np

from trtconform import seeded
from trtconform.graph import qdq
from trtconform.model.precision import Precision
from trtconform.tools.fuzz.patterns.base import Context
from trtconform.tools.fuzz.sampled_graph import InvalidGraph, SampledGraph, Value, fixed


def pair(g: SampledGraph, x: Value, stored: Precision, amax: float = 5.0) -> Value:
    """A Q/DQ pair that saturates at about `amax`. With int4 only weights are quantized."""
    if stored == Precision.INT4:
        return x
    parameters = (qdq.scale_for(qdq.Range(np.array(amax)), stored), np.zeros((), qdq.STORED[stored]))
    return g("DequantizeLinear", g("QuantizeLinear", x, *parameters), *parameters)


def weights(g: SampledGraph, shape: tuple[int, ...], stored: Precision, channels: int | None = None) -> Value:
    """Stored quantized: a matrix or a kernel, with a scale for each slice along `channels`, or in int4 each block."""
    terms = shape[0] if len(shape) == 2 else math.prod(shape[1:])
    values = seeded.normal(f"quantized/{shape}", shape, terms**-0.5)
    if stored == Precision.INT4 and (len(shape) != 2 or terms % qdq.BLOCK):
        raise InvalidGraph("int4 is for matrices of whole blocks")
    span = qdq.weight_range(values, stored, channels)
    scale = qdq.scale_for(span, stored)
    return g("DequantizeLinear", qdq.levels(values, scale, span, stored), scale, **span.attributes)


def _format(c: Context) -> Precision:
    return Precision(c.shared("format", "int8", "fp8", "int4"))


def _activation(c: Context, x: Value) -> Value:
    return pair(c.g, x, _format(c), c.pick("range", 5.0, 1.5, 40.0))


def _widened(c: Context, x: Value, width: int) -> Value:
    """Tokens of a width that the quantized kernels take."""
    terms = fixed(x.dims[-1])
    return x if terms == width else c.g("MatMul", x, c.g.weights(terms, width, terms=terms))


def quantized_products(c: Context, x: Value | None) -> Value:
    """Linear layers, with what is usually fused into them."""
    g = c.g
    terms = c.pick("terms", 64, 128, 192)
    x = start = g.input(c.batch(), c.length(), terms) if x is None else _widened(c, c.tokens(x), terms)
    for _ in range(c.pick("count", 1, 2)):
        width = c.pick("width", 64, 1, 24, 256)
        operand = x if c.pick("weights only", False, False, True) else _activation(c, x)
        channels = 1 if c.pick("scales", "tensor", "channel") == "channel" else None
        x = g("MatMul", operand, weights(g, (fixed(x.dims[-1]), width), _format(c), channels))
        if c.pick("bias", False, True):
            x = g("Add", x, g.weights(width))
        x = c.activation(x)
    if x.dims == start.dims and c.pick("residual", False, True):
        x = g("Add", x, start)
    return _activation(c, x) if c.pick("result", "float", "quantized") == "quantized" else x


def quantized_convolution(c: Context, x: Value | None) -> Value:
    """A convolution, with what is usually fused into it."""
    g = c.g
    x = c.image(x)
    channels = fixed(x.dims[1])
    width = channels if (chosen := c.pick("width", "same", 16, 64)) == "same" else chosen
    side = c.pick("kernel", 1, 3)
    kernel = weights(g, (width, channels, side, side), _format(c), c.pick("scales", None, 0))
    bias = [g.weights(width)] if c.pick("bias", False, True) else []
    operand = _activation(c, x)
    y = g("Conv", operand, kernel, *bias, pads=[side // 2] * 4, strides=[c.pick("stride", 1, 2)] * 2)
    if y.dims == x.dims and c.pick("residual", False, True):
        y = g("Add", y, operand)
    y = c.activation(y)
    return _activation(c, y) if c.pick("result", "float", "quantized") == "quantized" else y


def quantized_attention(c: Context, x: Value | None) -> Value:
    """Attention whose two products both take quantized operands, as TensorRT fuses it."""
    g = c.g
    if _format(c) == Precision.INT4:
        raise InvalidGraph("attention has no weights")
    heads = c.pick("heads", 2, 1, 4)
    size = c.pick("head size", 32, 64, 128)
    x = g.input(c.batch(), c.length(), heads * size) if x is None else _widened(c, c.tokens(x), heads * size)
    queries = g.transpose(g.reshape(x, *x.dims[:2], heads, size), 0, 2, 1, 3)
    keys = g.transpose(g.input(*queries.dims), 0, 1, 3, 2)
    scores = g("Mul", g("MatMul", _activation(c, queries), _activation(c, keys)), size**-0.5)
    if c.pick("bias", False, True):
        scores = g("Add", scores, g.input(1, 1, *scores.dims[2:]))
    probabilities = pair(g, g("Softmax", scores), _format(c), 1.0)
    return g("MatMul", probabilities, _activation(c, g.input(*queries.dims)))
