"""Slices of real architectures, as torch exports them, at the widths that those have and at others."""

import math

import numpy as np

from trtconform.tools.fuzz.patterns.base import Context
from trtconform.tools.fuzz.sampled_graph import SampledGraph, Value, fixed, product


def block(c: Context, x: Value | None) -> Value:
    """One block of a deployed kind of model."""
    kinds = {
        "diffusion feed-forward": _gated_feed_forward,
        "SegFormer feed-forward": _mixed_feed_forward,
        "diffusion residual": _normalized_residual,
        "YOLO stage": _partial_stage,
        "inverted residual": _inverted_residual,
        "Encodec stage": _upsampling_stage,
    }
    make = kinds[c.pick("kind", *kinds)]
    return make(c, x, c.pick("block_width", 32, 64, 96, 128, 160, 320))


def _linear(g: SampledGraph, x: Value, width: int) -> Value:
    terms = fixed(x.dims[-1])
    return g("Add", g.weights(width), g("MatMul", x, g.weights(terms, width, terms=terms)))


def _convolved(g: SampledGraph, x: Value, channels: int, side: int = 1, *, depthwise: bool = False) -> Value:
    each = 1 if depthwise else fixed(x.dims[1])
    weights = g.weights(channels, each, side, side, terms=each * side**2)
    groups = channels if depthwise else 1
    return g("Conv", x, weights, g.weights(channels, terms=16), pads=[side // 2] * 4, group=groups)


def _gelu(g: SampledGraph, x: Value) -> Value:
    return g("Mul", g("Mul", x, g("Add", g("Erf", g("Div", x, math.sqrt(2))), 1.0)), 0.5)


def _silu(g: SampledGraph, x: Value) -> Value:
    return g("Mul", x, g("Sigmoid", x))


def _layer_norm(g: SampledGraph, x: Value) -> Value:
    return g("LayerNormalization", x, g.weights(x.dims[-1], terms=16, offset=1), g.weights(x.dims[-1], terms=16))


def _gated_feed_forward(c: Context, x: Value | None, width: int) -> Value:
    g = c.g
    x = _linear(g, c.tokens(x), width)
    both = _linear(g, _layer_norm(g, x), 8 * width)
    values, gate = (g("Slice", both, [start], [start + 4 * width], [-1]) for start in (0, 4 * width))
    return g("Add", _linear(g, g("Mul", values, _gelu(g, gate)), width), x)


def _mixed_feed_forward(c: Context, x: Value | None, width: int) -> Value:
    g = c.g
    image = _convolved(g, c.image(x), width)
    batch, _, rows, columns = image.dims
    x = g.transpose(g.reshape(image, batch, width, product(rows, columns)), 0, 2, 1)
    wide = g.reshape(g.transpose(_linear(g, _layer_norm(g, x), 4 * width), 0, 2, 1), batch, 4 * width, rows, columns)
    mixed = g.reshape(_convolved(g, wide, 4 * width, 3, depthwise=True), batch, 4 * width, product(rows, columns))
    return g("Add", _linear(g, _gelu(g, g.transpose(mixed, 0, 2, 1)), width), x)


def _normalized_residual(c: Context, x: Value | None, width: int) -> Value:
    g = c.g
    x = _convolved(g, c.image(x), width)
    groups = c.pick("groups", 32, 8)
    ones = np.ones(groups, np.float32)
    normal = g("InstanceNormalization", g("Reshape", x, [0, groups, -1]), ones, 0 * ones)
    normal = g("Mul", g("Reshape", normal, g("Shape", x), dims=x.dims), g.weights(width, 1, 1, terms=16, offset=1))
    return g("Add", x, _convolved(g, _silu(g, g("Add", normal, g.weights(width, 1, 1, terms=16))), width, 3))


def _partial_stage(c: Context, x: Value | None, width: int) -> Value:
    g = c.g
    parts = g.several(2, "Split", _silu(g, _convolved(g, c.image(x), width)), axis=1, num_outputs=2)
    inner = _silu(g, _convolved(g, _silu(g, _convolved(g, parts[1], width // 2, 3)), width // 2, 3))
    return _silu(g, _convolved(g, g("Concat", *parts, g("Add", parts[1], inner), axis=1), width))


def _inverted_residual(c: Context, x: Value | None, width: int) -> Value:
    g = c.g
    x = _convolved(g, c.image(x), width)
    wide = _silu(g, _convolved(g, x, 4 * width))
    wide = _silu(g, _convolved(g, wide, 4 * width, c.pick("kernel", 3, 5), depthwise=True))
    squeezed = _silu(g, _convolved(g, g("ReduceMean", wide, [2, 3]), width // 4))
    return g("Add", _convolved(g, g("Mul", wide, g("Sigmoid", _convolved(g, squeezed, 4 * width))), width), x)


def _upsampling_stage(c: Context, x: Value | None, width: int) -> Value:
    g = c.g
    steps = g.transpose(_linear(g, c.tokens(x), width), 1, 0, 2)
    weights = (g.weights(1, 4 * width, width, terms=width) for _ in range(2))
    states = g("Squeeze", g("LSTM", steps, *weights, hidden_size=width), [1])
    signal = g("Elu", g.transpose(g("Add", states, steps), 1, 2, 0))
    signal = g("ConvTranspose", signal, g.weights(width, width // 2, 4, terms=2 * width), strides=[2], pads=[1, 1])
    return g("Add", signal, g("Conv", g("Elu", signal), g.weights(width // 2, width // 2, 1, terms=width // 2)))
