"""The operators where the time goes, in torch. Each takes ONNX's inputs, and ONNX's attributes as keywords.

A form that is not mapped raises an error, and is then computed on the host like the operators that are not here.
"""

import ctypes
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
from trtconform.reference.oracle.attention import attention
from trtconform.reference.oracle.convolution import padding
from trtconform.reference.oracle.overrides import EPSILON
from trtconform.reference.oracle.torch_quantization import dequantize, quantize

FLOAT_TYPES = {
    ir.DataType.DOUBLE: torch.float64,
    ir.DataType.FLOAT: torch.float32,
    ir.DataType.FLOAT16: torch.float16,
    ir.DataType.BFLOAT16: torch.bfloat16,
}
NOT_MAPPED = (NotImplementedError, TypeError, ValueError, IndexError, KeyError, RuntimeError)
"""What a form that is not mapped raises, and bad operands too. The host has the last word on both."""

_TYPES = {
    np.dtype(np.bool_): torch.bool,
    np.dtype(np.uint8): torch.uint8,
    np.dtype(np.int32): torch.int32,
    np.dtype(np.int64): torch.int64,
    **{kind.numpy(): dtype for kind, dtype in FLOAT_TYPES.items()},
}
_TERMS_IN_SEQUENCE = 256
"""ONNX Runtime sums float32 products in runs of this length. The baseline's error is to be the same everywhere."""
_SPLIT_BY_CUBLAS_BELOW = 1 << 21
"""Results. For fewer, cuBLAS has threads to spare, and shares each sum among them."""
_TAKE_HOST_SCALARS = frozenset({"Add", "Sub", "Mul", "Max", "Min"})
"""Not Div: torch would multiply by the reciprocal."""
_ALL = 1 << 30
_FIFTH = float(np.float32(0.2))  # attributes are float32, and so are their defaults
_HUNDREDTH = float(np.float32(0.01))


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """A copy of `array` on a device. It does not wait for the work that is queued there."""
    dtype = _TYPES[array.dtype]
    if not array.size:
        return torch.empty(array.shape, dtype=dtype, device=device)
    if array.size == 1 and array.dtype.kind == "f":
        return torch.full(array.shape, array.item(), dtype=dtype, device=device)
    raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    source = raw
    if not raw.flags.writeable:  # torch warns of such an array, though it is only read
        source = np.ctypeslib.as_array((ctypes.c_uint8 * raw.size).from_address(raw.ctypes.data))
    return torch.from_numpy(source).to(device, non_blocking=True, copy=True).view(dtype).reshape(array.shape)


class _Mapped(NamedTuple):
    function: Callable[..., Any]
    operands: int = 1
    """How many of the first inputs go to the device. The others, such as axes and sizes, go to the host."""
    floats_only: bool = True


def run(operator: str, opset: int, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> list[Any]:
    """A node's results, on the device of the torch tensors among `inputs`."""
    mapped = OPERATORS[operator]
    device = next(value.device for value in inputs if isinstance(value, Tensor))
    arguments = list(inputs)
    for index, value in enumerate(inputs):
        if index < mapped.operands and isinstance(value, np.ndarray):
            is_scalar = operator in _TAKE_HOST_SCALARS and len(inputs) == 2 and not value.ndim
            arguments[index] = (
                torch.scalar_tensor(value.item(), dtype=_TYPES[value.dtype]) if is_scalar else upload(value, device)
            )
        elif index >= mapped.operands and isinstance(value, Tensor):
            arguments[index] = tensors.to_host(value)
    if mapped.floats_only and not arguments[0].is_floating_point():
        raise NotImplementedError
    if opset < _OLDEST.get(operator, 7):
        raise NotImplementedError
    results = mapped.function(*arguments, **attributes)
    return list(results) if isinstance(results, list | tuple) else [results]


def _integers(values: Any) -> list[int]:
    return np.ravel(values).tolist()


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    terms = a.shape[-1]
    if a.dtype != torch.float32 or terms <= _TERMS_IN_SEQUENCE or b.ndim < 2 or b.shape[-2] != terms:
        return a @ b
    if a.numel() // terms * b.shape[-1] < _SPLIT_BY_CUBLAS_BELOW:
        return a @ b
    runs = zip(a.split(_TERMS_IN_SEQUENCE, -1), b.split(_TERMS_IN_SEQUENCE, -2), strict=True)
    return functools.reduce(Tensor.add_, (left @ right for left, right in runs))


def _gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    if a.ndim != 2 or b.ndim != 2:
        raise ValueError
    product = _matmul(a.T if transA else a, b.T if transB else b) * alpha
    return product if c is None or not beta else product.add_(c, alpha=beta)


def _einsum(*operands: Tensor, equation: str) -> Tensor:
    return torch.einsum(equation, *operands)


def _padded(x: Tensor, kernel: Sequence[int], fill: float, attributes: Mapping[str, Any]) -> Tensor:
    before, after = padding(tuple(x.shape[2:]), kernel, **attributes)
    return functional.pad(x, _integers(np.stack([before, after], 1)[::-1]), value=fill)


def _conv(x: Tensor, weights: Tensor, bias: Tensor | None = None, *, group: int = 1, **attributes: Any) -> Tensor:
    """As matrix products: cuDNN may round to TF32, or take a less exact way such as Winograd's."""
    rank = x.ndim - 2
    kernel = weights.shape[2:]
    if x.shape[1] != weights.shape[1] * group or len(kernel) != rank:
        raise ValueError
    windows = _windows(_padded(x, kernel, 0.0, attributes), kernel, attributes)
    places = windows.shape[2 : 2 + rank]
    windows = windows.movedim(tuple(range(2, 2 + rank)), tuple(range(-rank, 0)))
    filters = weights.reshape(group, len(weights) // group, -1)
    images = [_matmul(filters, image.reshape(group, filters.shape[-1], -1)) for image in windows]
    result = torch.stack(images).reshape(len(x), len(weights), *places)
    return result if bias is None else result + bias.reshape(-1, *[1] * rank)


def _windows(x: Tensor, kernel: Sequence[int], attributes: Mapping[str, Any]) -> Tensor:
    """A view by image, channel, place and position in the kernel."""
    strides = attributes.get("strides") or [1] * len(kernel)
    dilations = attributes.get("dilations") or [1] * len(kernel)
    for axis, (size, stride, dilation) in enumerate(zip(kernel, strides, dilations, strict=True)):
        x = x.unfold(2 + axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
    return x


def _conv_transpose(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (1, 1),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    output_padding: Sequence[int] = (0, 0),
    pads: Sequence[int] = (0, 0, 0, 0),
    strides: Sequence[int] = (1, 1),
) -> Tensor:
    if x.ndim != 4 or auto_pad != "NOTSET":
        raise NotImplementedError
    filters = weights.reshape(group, len(weights) // group, -1).mT
    columns = _matmul(filters, x.reshape(len(x), group, filters.shape[-1], -1)).flatten(1, 2)
    kernel = tuple(weights.shape[2:])
    sizes = (np.array(x.shape[2:]) - 1) * strides + (np.array(kernel) - 1) * dilations + 1
    whole = functional.fold(columns, _integers(sizes), kernel, tuple(dilations), 0, tuple(strides))
    result = functional.pad(whole, [-pads[1], output_padding[1] - pads[3], -pads[0], output_padding[0] - pads[2]])
    return result if bias is None else result + bias[:, None, None]


def _max_pool(x: Tensor, *, kernel_shape: Sequence[int], ceil_mode: int = 0, **attributes: Any) -> Tensor:
    if ceil_mode:
        raise NotImplementedError
    windows = _windows(_padded(x, kernel_shape, -math.inf, attributes), kernel_shape, attributes)
    return windows.amax(tuple(range(x.ndim, windows.ndim)))


def _average_pool(
    x: Tensor, *, kernel_shape: Sequence[int], ceil_mode: int = 0, count_include_pad: int = 0, **attributes: Any
) -> Tensor:
    if ceil_mode:
        raise NotImplementedError

    def sums(values: Tensor, fill: float) -> Tensor:
        windows = _windows(_padded(values, kernel_shape, fill, attributes), kernel_shape, attributes)
        return windows.sum(tuple(range(x.ndim, windows.ndim)))

    return sums(x, 0.0) / sums(torch.ones_like(x[:1, :1]), count_include_pad)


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
        chosen = [] if axes is None else _integers(axes)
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
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in enumerate(_integers(shape))])


def _transpose(x: Tensor, *, perm: Sequence[int] = ()) -> Tensor:
    return x.permute(tuple(perm or reversed(range(x.ndim))))


def _squeeze(x: Tensor, axes: Any = None) -> Tensor:
    if axes is None:
        return x.squeeze()
    if not len(axes) or any(x.shape[axis] != 1 for axis in _integers(axes)):
        raise ValueError
    return x.squeeze(_integers(axes))


def _unsqueeze(x: Tensor, axes: Any) -> Tensor:
    positions = range(x.ndim + np.size(axes))
    for axis in sorted(positions[axis] for axis in _integers(axes)):
        x = x.unsqueeze(axis)
    return x


def _slice(x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Tensor:
    index = [slice(None)] * x.ndim
    axes = range(len(starts)) if axes is None else _integers(axes)
    steps = [1] * len(starts) if steps is None else _integers(steps)
    for axis, start, end, step in zip(axes, _integers(starts), _integers(ends), steps, strict=True):
        index[axis] = slice(*slice(start, end, step).indices(x.shape[axis]))
    return x[tuple(index)]


def _split(x: Tensor, split: Any = None, *, axis: int = 0, num_outputs: int = 0) -> Sequence[Tensor]:
    if split is not None:
        return x.split(_integers(split), axis)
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
    return functional.pad(x, _integers(pads.reshape(2, x.ndim).T[::-1]), value=0 if value is None else value.item())


def _variadic(function: Callable[[Tensor, Tensor], Tensor]) -> _Mapped:
    return _Mapped(lambda *operands: functools.reduce(function, operands), _ALL)


def _moving(function: Callable[..., Any], operands: int = 1) -> _Mapped:
    """An operator that is the same for all types."""
    return _Mapped(function, operands, floats_only=False)


_UNARY = ("Abs", "Ceil", "Cos", "Erf", "Exp", "Floor", "Log", "Neg", "Reciprocal", "Relu", "Round", "Sigmoid", "Sin")
_OLDEST = {"Softmax": 13, "LogSoftmax": 13, "Clip": 11, "Pad": 11, "BatchNormalization": 9}
"""The opset from which on an operator means what it does here."""

OPERATORS: dict[str, _Mapped] = {
    "MatMul": _Mapped(_matmul, 2),
    "Gemm": _Mapped(_gemm, 3),
    "Einsum": _Mapped(_einsum, _ALL),
    "Conv": _Mapped(_conv, 3),
    "ConvTranspose": _Mapped(_conv_transpose, 3),
    "Attention": _Mapped(functools.partial(attention, block=1 << 25), _ALL),
    "MaxPool": _Mapped(_max_pool),
    "AveragePool": _Mapped(_average_pool),
    "GlobalAveragePool": _Mapped(lambda x: x.mean(_trailing(x, 2), keepdim=True)),
    "LayerNormalization": _Mapped(_layer_norm, 3),
    "RMSNormalization": _Mapped(_rms_norm, 2),
    "GroupNormalization": _Mapped(_group_norm, 3),
    "InstanceNormalization": _Mapped(_group_norm, 3),
    "BatchNormalization": _Mapped(_batch_norm, 5),
    "Softmax": _Mapped(lambda x, *, axis=-1: x.softmax(axis)),
    "LogSoftmax": _Mapped(lambda x, *, axis=-1: x.log_softmax(axis)),
    "ReduceSum": _reduction(torch.sum),
    "ReduceMean": _reduction(torch.mean),
    "ReduceMax": _reduction(torch.amax),
    "ReduceMin": _reduction(torch.amin),
    "ReduceL2": _reduction(lambda x, axes, keepdim: x.square().sum(axes, keepdim).sqrt()),
    **{name: _Mapped(getattr(torch, name.lower())) for name in (*_UNARY, "Sqrt", "Tanh", "IsNaN")},
    **{name: _Mapped(getattr(torch, name.lower()), 2) for name in ("Add", "Sub", "Mul", "Div")},
    "Sum": _variadic(torch.add),
    "Max": _variadic(torch.maximum),
    "Min": _variadic(torch.minimum),
    "Pow": _Mapped(_pow),
    "Clip": _Mapped(_clip, 3),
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
    "Expand": _moving(lambda x, shape: x.expand(np.broadcast_shapes(x.shape, _integers(shape)))),
    "Concat": _moving(lambda *parts, axis: torch.cat(parts, axis), _ALL),
    "Slice": _moving(_slice),
    "Split": _moving(_split),
    "Gather": _moving(_gather),
    "Pad": _Mapped(_pad),
}
