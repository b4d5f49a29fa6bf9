"""Softmax and the normalizations."""

import functools
import math
from typing import Any

import numpy as np
import onnx_ir as ir

from trtconform.ops.axes import Labels, Shapes, alike, axis_of
from trtconform.ops.estimates import REACH
from trtconform.ops.noise import Call, stored
from trtconform.ops.operands import Operands, Shape
from trtconform.ops.registry import RUNTIME_DOMAIN, register

EPSILON = float(np.float32(1e-5))  # attributes are float32, and so are their defaults


def _softmax_span(node: ir.Node, opset: int, dims: int) -> range:
    """The axes that a softmax sums over. Before opset 13, they are `axis` and all behind it."""
    if opset < 13:
        return range(node.attributes.get_int("axis", 1) % dims, dims)
    axis = node.attributes.get_int("axis", -1) % dims
    return range(axis, axis + 1)


def _softmax_terms(operands: Operands) -> int:
    span = _softmax_span(operands.node, operands.opset, len(operands.shape))
    return math.prod(operands.shape[axis] for axis in span)


def _softmax_rows(operands: Operands) -> Shape | None:
    dims = len(operands.shape)
    return operands.shape if _softmax_span(operands.node, operands.opset, dims).start == dims - 1 else None


def _softmax_axes(node: ir.Node, shapes: Shapes) -> Labels:
    return alike(node, shapes, _softmax_span(node, shapes.opset, len(shapes[node.inputs[0]])))


def _softmax_noise(call: Call, *, logarithmic: bool = False) -> Any:
    x = call.values[0]
    axis, *others = _softmax_span(call.node, call.opset, x.ndim)
    if others:
        return NotImplemented
    distance = x - x.max(axis, keepdims=True)
    logarithm = distance - np.log(np.exp(distance).sum(axis, keepdims=True))
    own = np.sqrt(np.square(call.noise(0)) + np.square(call.rounding * np.nan_to_num(distance, neginf=0)))
    probability = np.exp(logarithm)
    highest = np.exp(np.minimum(logarithm + REACH * own, 0))
    numerator = np.maximum(np.minimum(probability * own, 1), (highest - probability) / REACH)
    denominator = np.square(numerator).sum(axis, keepdims=True) + call.arithmetic.FP32_NOISE**2 * x.shape[axis] / 2
    if logarithmic:
        return stored(call, np.square(own) + denominator + call.rounding**2)
    return stored(call, np.square(numerator) + np.square(probability) * denominator, 3)


def _trailing(x: np.ndarray, axis: int) -> tuple[int, ...]:
    return tuple(range(axis % x.ndim, x.ndim))


def _layer_norm(
    x: np.ndarray,
    scale: np.ndarray,
    bias: np.ndarray | None = None,
    *,
    axis: int = -1,
    epsilon: float = EPSILON,
    **_: Any,
) -> list[np.ndarray]:
    mean = x.mean(_trailing(x, axis), keepdims=True)
    inverse = 1 / np.sqrt(x.var(_trailing(x, axis), keepdims=True) + epsilon)
    return [(x - mean) * inverse * scale + (0 if bias is None else bias), mean, inverse]


def _rms_norm(
    x: np.ndarray, scale: np.ndarray, *, axis: int = -1, epsilon: float = EPSILON, **_: Any
) -> list[np.ndarray]:
    return [x / np.sqrt(np.square(x).mean(_trailing(x, axis), keepdims=True) + epsilon) * scale]


def _group_norm(
    x: np.ndarray, scale: np.ndarray, bias: np.ndarray, *, num_groups: int = 0, epsilon: float = EPSILON, **_: Any
) -> list[np.ndarray]:
    """With no `num_groups` it is instance normalization. Scale and bias are by channel or, in opset 18, by group."""
    groups = x.reshape(x.shape[0], num_groups or x.shape[1], -1)
    normal = (groups - groups.mean(-1, keepdims=True)) / np.sqrt(groups.var(-1, keepdims=True) + epsilon)
    return [(normal.reshape(x.shape[0], scale.size, -1) * scale[:, None] + bias[:, None]).reshape(x.shape)]


def _trailing_terms(operands: Operands) -> int:
    return math.prod(operands.shape[operands.attribute("axis", -1) :])


def _group_terms(operands: Operands) -> int:
    channels = operands.shape[1]
    return math.prod(operands.shape[1:]) // operands.attribute("num_groups", channels)


def _trailing_axes(node: ir.Node, shapes: Shapes) -> Labels:
    return alike(node, shapes, range(axis_of(node, shapes, -1), len(shapes[node.inputs[0]])))


def _trailing_noise(call: Call, *, centred: bool = True) -> Any:
    return _normalized_noise(call, call.values[1].shape, centred=centred)


def _group_noise(call: Call) -> Any:
    x, scale = call.values[:2]
    if scale.size != x.shape[1]:
        return NotImplemented
    return _normalized_noise(call, (-1, *[1] * (x.ndim - 2)), centred=True)


def _normalized_noise(call: Call, per_channel: Shape, *, centred: bool) -> Any:
    """`per_channel` is the shape in which the scale and the bias are broadcast."""
    x, scale = call.values[:2]
    width = call.terms()
    rows = x.reshape(-1, width)
    incoming = np.square(call.noise(0)).reshape(-1, width)
    mean = rows.mean(1, keepdims=True) * centred
    variance = np.square(rows - mean).mean(1, keepdims=True) + call.attributes.get("epsilon", 1e-5)
    squares = np.square(rows - mean) / variance
    summing = call.arithmetic.FP32_NOISE**2 * (1 + width / 32)
    shift = incoming.mean(1, keepdims=True) / width + (call.rounding**2 + summing) * np.square(mean)
    stretch = (squares * incoming).mean(1, keepdims=True) / width / variance
    stretch = stretch + summing * np.square(1 + np.square(mean) / variance)  # mean square less squared mean
    normalized = (incoming + shift) / variance + summing + squares * (stretch + 2 * call.rounding**2)
    total = normalized.reshape(x.shape) * np.square(scale).reshape(per_channel)
    total = total + squares.reshape(x.shape) * np.square(call.noise(1)).reshape(per_channel)
    if 2 in call.noisy:
        total = total + np.square(call.noises[2]).reshape(per_channel)
    return stored(call, total)


def _batch_noise(call: Call) -> Any:
    if call.noisy not in ([], [0]):
        return NotImplemented
    x = call.values[0]
    scale, bias, mean, variance = (value.reshape(-1, *[1] * (x.ndim - 2)) for value in call.values[1:])
    gain = np.square(scale) / (variance + call.attributes.get("epsilon", 1e-5))
    terms = 2 * gain * (np.square(x) + np.square(mean)) + np.square(bias)
    return stored(call, gain * np.square(call.noise(0)) + call.rounding**2 * terms)


_coupling = functools.partial(register, couples=True)
_softmax = functools.partial(_coupling, terms=_softmax_terms, axes=_softmax_axes, rows=_softmax_rows)
_softmax("Softmax", probabilities=True, noise=_softmax_noise)
_softmax("LogSoftmax", noise=functools.partial(_softmax_noise, logarithmic=True))
_by_row = functools.partial(_coupling, terms=_trailing_terms, axes=_trailing_axes)
_by_row("LayerNormalization", kernel=_layer_norm, noise=_trailing_noise)
_by_row("RMSNormalization", kernel=_rms_norm, noise=functools.partial(_trailing_noise, centred=False))
_coupling("InstanceNormalization", kernel=_group_norm, terms=_group_terms, noise=_group_noise)
_coupling("GroupNormalization", shape_of_input=True, kernel=_group_norm, terms=_group_terms, noise=_group_noise)
_coupling("BatchNormalization", folded=True, noise=_batch_noise)
_coupling("LpNormalization", terms=lambda operands: operands.shape[operands.attribute("axis", -1)])
_coupling("MeanVarianceNormalization SoftmaxCrossEntropyLoss")
register("EmbedLayerNormalization", domain=RUNTIME_DOMAIN, tables=((0, 2), (1, 4), (8, 3)), typed_as=(2, 0, 2))
