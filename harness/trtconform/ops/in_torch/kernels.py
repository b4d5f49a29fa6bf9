"""The operators where the time goes, in torch. Each takes ONNX's inputs, and ONNX's attributes as keywords.

A form that is not mapped raises an error, and is then computed on the host like the operators that are not here.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional

from trtconform._util import tensors
from trtconform.ops.families.attention import attention
from trtconform.ops.families.normalization import EPSILON
from trtconform.ops.families.resize import passes
from trtconform.ops.in_torch import products
from trtconform.ops.in_torch.quantization import dequantize, quantize
from trtconform.ops.in_torch.transfer import FLOAT_TYPES, TYPES, integers, upload

NOT_MAPPED = (NotImplementedError, TypeError, ValueError, IndexError, KeyError, RuntimeError)
"""What a form that is not mapped raises, and bad operands too. The host has the last word on both."""

_ALL = 1 << 30
_FIFTH = float(np.float32(0.2))  # attributes are float32, and so are their defaults
_HUNDREDTH = float(np.float32(0.01))


class _Mapped(NamedTuple):
    function: Callable[..., Any]
    operands: int = 1
    """How many of the first inputs go to the device. The others, such as axes and sizes, go to the host."""
    floats_only: bool = True
    host_scalars: bool = False
    """Whether one of two operands may stay on the host, if it is a number."""
    oldest: int = 7
    """The opset from which on the operator means what it does here."""


def run(operator: str, opset: int, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> list[Any]:
    """A node's results, on the device of the torch tensors among `inputs`."""
    mapped = OPERATORS[operator]
    device = next(value.device for value in inputs if isinstance(value, Tensor))
    arguments = list(inputs)
    for index, value in enumerate(inputs):
        if index < mapped.operands and isinstance(value, np.ndarray):
            is_scalar = mapped.host_scalars and len(inputs) == 2 and not value.ndim
            arguments[index] = (
                torch.scalar_tensor(value.item(), dtype=TYPES[value.dtype]) if is_scalar else upload(value, device)
            )
        elif index >= mapped.operands and isinstance(value, Tensor):
            arguments[index] = tensors.to_host(value)
    if mapped.floats_only and not arguments[0].is_floating_point():
        raise NotImplementedError
    if opset < mapped.oldest:
        raise NotImplementedError
    results = mapped.function(*arguments, **attributes)
    return list(results) if isinstance(results, list | tuple) else [results]


def _trailing(x: Tensor, axis: int) -> tuple[int, ...]:
    return tuple(range(range(x.ndim)[axis], x.ndim))


def _standardized(x: Tensor, axes: tuple[int, ...], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    mean = x.mean(axes, keepdim=True)
    centred = x - mean
    spread = (centred.square().mean(axes, keepdim=True) + epsilon).sqrt()
    return centred / spread, mean, spread


def _layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = EPSILON,
    stash_type: int = 1,
) -> list[Tensor]:
    normal, mean, spread = _standardized(x, _trailing(x, axis), epsilon)
    return [normal * scale if bias is None else normal * scale + bias, mean, spread.reciprocal()]


def _rms_norm(x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = EPSILON, stash_type: int = 1) -> Tensor:
    return x / (x.square().mean(_trailing(x, axis), keepdim=True) + epsilon).sqrt() * scale


def _group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int = 0, epsilon: float = EPSILON, stash_type: int = 1
) -> Tensor:
    normal, _, _ = _standardized(x.reshape(len(x), num_groups or x.shape[1], -1), (2,), epsilon)
    return (normal.reshape(len(x), len(scale), -1) * scale[:, None] + bias[:, None]).reshape(x.shape)


def _batch_norm(
    x: Tensor, *statistics: Tensor, epsilon: float = EPSILON, momentum: float = 0.9, training_mode: int = 0
) -> Tensor:
    if training_mode:
        raise NotImplementedError
    scale, bias, mean, variance = (values.reshape(x.shape[1], *[1] * (x.ndim - 2)) for values in statistics)
    factor = scale / (variance + epsilon).sqrt()
    return x * factor + (bias - mean * factor)


def _reduction(reduce: Callable[..., Tensor]) -> _Mapped:
    def function(x: Tensor, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        chosen = [] if axes is None else integers(axes)
        if not x.numel() or (noop_with_empty_axes and not chosen):
            raise NotImplementedError
        return reduce(x, chosen or list(range(x.ndim)), keepdim=bool(keepdims))

    return _Mapped(function)


def _gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    """torch's own loses the digits of small results, which float64 must keep."""
    if x.dtype != torch.float64:
        return functional.gelu(x, approximate=approximate)
    if approximate == "tanh":
        return x * torch.sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
    return x * torch.erfc(x * -math.sqrt(0.5)) / 2


def _pow(x: Tensor, exponent: np.ndarray) -> Tensor:
    if exponent.size == 1 and exponent.ndim <= x.ndim and exponent.item() in (2, 3):
        return x ** exponent.item()
    return x ** upload(exponent, x.device).to(x.dtype)


def _clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    x = x if low is None else torch.maximum(x, low.reshape(()))
    return x if high is None else torch.minimum(x, high.reshape(()))


def _cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """To an integer, a value out of range has no defined result. That is left to the host."""
    return x.to(torch.bool if to == ir.DataType.BOOL else FLOAT_TYPES[ir.DataType(to)])


def _reshape(x: Tensor, shape: np.ndarray, *, allowzero: int = 0) -> Tensor:
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in enumerate(integers(shape))])


def _transpose(x: Tensor, *, perm: Sequence[int] = ()) -> Tensor:
    return x.permute(tuple(perm or reversed(range(x.ndim))))


def _squeeze(x: Tensor, axes: Any = None) -> Tensor:
    if axes is None:
        return x.squeeze()
    if not len(axes) or any(x.shape[axis] != 1 for axis in integers(axes)):
        raise ValueError
    return x.squeeze(integers(axes))


def _unsqueeze(x: Tensor, axes: Any) -> Tensor:
    positions = range(x.ndim + np.size(axes))
    for axis in sorted(positions[axis] for axis in integers(axes)):
        x = x.unsqueeze(axis)
    return x


def _slice(x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Tensor:
    index = [slice(None)] * x.ndim
    axes = range(len(starts)) if axes is None else integers(axes)
    steps = [1] * len(starts) if steps is None else integers(steps)
    for axis, start, end, step in zip(axes, integers(starts), integers(ends), steps, strict=True):
        index[axis] = slice(*slice(start, end, step).indices(x.shape[axis]))
    return x[tuple(index)]


def _split(x: Tensor, split: Any = None, *, axis: int = 0, num_outputs: int = 0) -> Sequence[Tensor]:
    if split is not None:
        return x.split(integers(split), axis)
    if not num_outputs:
        raise NotImplementedError
    return x.split(-(-x.shape[axis] // num_outputs), axis)


def _gather(x: Tensor, indices: np.ndarray, *, axis: int = 0) -> Tensor:
    """An index out of range would end CUDA for the process."""
    length = x.shape[axis]
    if not indices.size or indices.min() < -length or indices.max() >= length:
        raise IndexError
    positions = upload(np.asarray(indices.astype(np.int64) % length), x.device)
    return x[(slice(None),) * range(x.ndim)[axis] + (positions,)]


def _pad(x: Tensor, pads: np.ndarray, value: np.ndarray | None = None, *, mode: str = "constant") -> Tensor:
    if mode != "constant":
        raise NotImplementedError
    return functional.pad(x, integers(pads.reshape(2, x.ndim).T[::-1]), value=0 if value is None else value.item())


def _variadic(function: Callable[[Tensor, Tensor], Tensor]) -> _Mapped:
    return _Mapped(lambda *operands: functools.reduce(function, operands), _ALL)


def _moving(function: Callable[..., Any], operands: int = 1) -> _Mapped:
    """An operator that is the same for all types."""
    return _Mapped(function, operands, floats_only=False)


_UNARY = ("Abs", "Ceil", "Cos", "Erf", "Exp", "Floor", "Log", "Neg", "Reciprocal", "Relu", "Round", "Sigmoid", "Sin")


def _resize(x: Tensor, *others: Any, **attributes: Any) -> Tensor:
    """A run in float32 has to show the errors of positions too, which only the host's has."""
    for axis, taps, weights, outside, is_exact in passes(tuple(x.shape), *others, **attributes):
        if outside is not None or not (is_exact or x.dtype == torch.float64):
            raise NotImplementedError
        terms = [x.index_select(axis, tap) for tap in upload(taps, x.device)]
        if weights is not None:
            terms = [term * own for term, own in zip(terms, upload(weights, x.device).to(x.dtype), strict=True)]
        x = functools.reduce(torch.add, terms)
    return x


OPERATORS: dict[str, _Mapped] = {
    "MatMul": _Mapped(products.matmul, 2),
    "Gemm": _Mapped(products.gemm, 3),
    "Einsum": _Mapped(products.einsum, _ALL),
    "Conv": _Mapped(products.conv, 3),
    "ConvTranspose": _Mapped(products.conv_transpose, 3),
    "Attention": _Mapped(functools.partial(attention, block=1 << 25), _ALL),
    "MaxPool": _Mapped(products.max_pool),
    "AveragePool": _Mapped(products.average_pool),
    "GlobalAveragePool": _Mapped(lambda x: x.mean(_trailing(x, 2), keepdim=True)),
    "LayerNormalization": _Mapped(_layer_norm, 3),
    "RMSNormalization": _Mapped(_rms_norm, 2),
    "GroupNormalization": _Mapped(_group_norm, 3),
    "InstanceNormalization": _Mapped(_group_norm, 3),
    "BatchNormalization": _Mapped(_batch_norm, 5, oldest=9),
    "Softmax": _Mapped(lambda x, *, axis=-1: x.softmax(axis), oldest=13),
    "LogSoftmax": _Mapped(lambda x, *, axis=-1: x.log_softmax(axis), oldest=13),
    "ReduceSum": _reduction(torch.sum),
    "ReduceMean": _reduction(torch.mean),
    "ReduceMax": _reduction(torch.amax),
    "ReduceMin": _reduction(torch.amin),
    "ReduceL2": _reduction(lambda x, axes, keepdim: x.square().sum(axes, keepdim).sqrt()),
    **{name: _Mapped(getattr(torch, name.lower())) for name in (*_UNARY, "Sqrt", "Tanh", "IsNaN")},
    **{name: _Mapped(getattr(torch, name.lower()), 2, host_scalars=True) for name in ("Add", "Sub", "Mul")},
    "Div": _Mapped(torch.div, 2),  # torch would multiply by the reciprocal of a number on the host
    "Sum": _variadic(torch.add),
    "Max": _variadic(torch.maximum)._replace(host_scalars=True),
    "Min": _variadic(torch.minimum)._replace(host_scalars=True),
    "Pow": _Mapped(_pow),
    "Clip": _Mapped(_clip, 3, oldest=11),
    "Gelu": _Mapped(_gelu),
    "Swish": _Mapped(lambda x, *, alpha=1.0: x * torch.sigmoid(alpha * x)),
    "HardSwish": _Mapped(lambda x: x * (x / 6 + 0.5).clamp(0, 1)),
    "HardSigmoid": _Mapped(lambda x, *, alpha=_FIFTH, beta=0.5: (alpha * x + beta).clamp(0, 1)),
    "LeakyRelu": _Mapped(lambda x, *, alpha=_HUNDREDTH: functional.leaky_relu(x, alpha)),
    "QuantizeLinear": _Mapped(quantize, 2),
    "DequantizeLinear": _Mapped(dequantize, 2),
    "Equal": _moving(torch.eq, 2),
    "Less": _moving(torch.lt, 2),
    "LessOrEqual": _moving(torch.le, 2),
    "Greater": _moving(torch.gt, 2),
    "GreaterOrEqual": _moving(torch.ge, 2),
    "And": _moving(torch.logical_and, 2),
    "Or": _moving(torch.logical_or, 2),
    "Not": _moving(torch.logical_not),
    "Where": _moving(torch.where, 3),
    "Cast": _moving(_cast),
    "Reshape": _moving(_reshape),
    "Flatten": _moving(lambda x, *, axis=1: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))),
    "Transpose": _moving(_transpose),
    "Squeeze": _moving(_squeeze),
    "Unsqueeze": _moving(_unsqueeze),
    "Expand": _moving(lambda x, shape: x.expand(np.broadcast_shapes(x.shape, integers(shape)))),
    "Concat": _moving(lambda *parts, axis: torch.cat(parts, axis), _ALL),
    "Slice": _moving(_slice),
    "Split": _moving(_split),
    "Gather": _moving(_gather),
    "Pad": _Mapped(_pad, oldest=11),
    "Resize": _Mapped(_resize, oldest=11),
}
