"""Quantization. ONNX allows QuantizeLinear and DequantizeLinear no float64, so they are written here."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from trtconform._util import tensors
from trtconform.ops.axes import Axes, Labels, Shapes, all_but, axis_of
from trtconform.ops.estimates import REACH, UNKNOWN, Estimate, Unrounded, is_continuous
from trtconform.ops.noise import Call, stored
from trtconform.ops.operands import Operands, Shape, broadcast_rows
from trtconform.ops.registry import RUNTIME_DOMAIN, register


def grid(
    shape: Sequence[int],
    scale: Any,
    zero: Any,
    axis: int,
    block_size: int,
    widen: Callable[[Any], Any] = lambda values: np.asarray(values, np.float64),
) -> tuple[Any, Any]:
    """The scale and zero point of each element of a tensor of this shape. `widen` may give NumPy's type or torch's."""
    shift = 0 if zero is None else _spread(widen(zero), shape, axis, block_size)
    return _spread(widen(scale), shape, axis, block_size), shift


def _spread(values: Any, shape: Sequence[int], axis: int, block_size: int) -> Any:
    if block_size:
        return values[(*[slice(None)] * (axis % len(shape)), np.arange(shape[axis]) // block_size)]
    if math.prod(values.shape) == 1:
        return values.reshape(())
    return values.reshape(-1, *[1] * (len(shape) - 1 - axis % len(shape)))


def quantize(
    x: np.ndarray,
    scale: np.ndarray,
    zero: np.ndarray | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
    **_: Any,
) -> list[np.ndarray]:
    """ONNX's QuantizeLinear."""
    dtype = ir.DataType(output_dtype or ir.DataType.UINT8).numpy() if zero is None else zero.dtype
    spacing, shift = grid(x.shape, scale, zero, axis, block_size)
    quotient = x / spacing
    if not tensors.is_float(dtype):
        limits = ml_dtypes.iinfo(dtype)
        return [np.clip(np.rint(quotient) + shift, limits.min, limits.max).astype(np.int64).astype(dtype)]
    largest = float(ml_dtypes.finfo(dtype).max) if saturate else np.inf
    return [np.clip(quotient + shift, -largest, largest).astype(dtype)]


def dequantize(
    x: np.ndarray, scale: np.ndarray, zero: np.ndarray | None = None, *, axis: int = 1, block_size: int = 0, **_: Any
) -> list[np.ndarray]:
    """ONNX's DequantizeLinear."""
    spacing, shift = grid(x.shape, scale, zero, axis, block_size)
    return [(x.astype(np.float64) - shift) * spacing]


def _quantize_noise(call: Call) -> Any:
    """The division by the scale is rounded, so even an exact input may go to the next level."""
    x, scale = call.values[:2]
    if not is_continuous(x):
        return NotImplemented
    zero = call.values[2] if call.has_input(2) else None
    scale, zero = grid(x.shape, scale, zero, call.attributes.get("axis", 1), call.attributes.get("block_size", 0))
    quotient = x / scale
    noise = np.hypot(call.noise(0) / scale, call.input_rounding * quotient)
    unrounded = Unrounded.of(quotient + zero, np.fmin(np.abs(noise), UNKNOWN), call.result.dtype)
    reach = REACH * unrounded.noise
    jump = (reach >= unrounded.margin()) * unrounded.spacing * np.maximum(np.ceil(reach / unrounded.spacing), 1)
    return Estimate(call.result, jump, unrounded if call.attributes.get("saturate", 1) else None)


def _dequantize_noise(call: Call) -> Any:
    if call.unrounded is None and call.noises[0] is None:
        return stored(call, 0.0)
    in_levels = {0: call.noises[0] if call.unrounded is None else _of_near_ties(call.unrounded)}
    if call.has_input(2):
        in_levels[2] = np.zeros(call.values[2].shape)
    return stored(call, np.square(call.replacing(in_levels)[0]))


def _of_near_ties(unrounded: Unrounded) -> Any:
    """The RMS by which a level is off: the spacing times the root of the chance of the next, or more if it may skip."""
    distance = unrounded.margin() / np.maximum(unrounded.noise, 1e-30)
    chance = np.maximum(np.exp(-np.square(distance) / 2) / 2, (distance < REACH) * (1.1 / REACH) ** 2)
    skips = REACH * unrounded.noise > unrounded.spacing
    return np.sqrt(chance * np.square(unrounded.spacing) + skips * np.square(unrounded.noise))


def _axes(node: ir.Node, shapes: Shapes) -> Labels:
    shape = shapes[node.inputs[0]]
    data = all_but(len(shape))
    scale: Axes = ()
    if block := node.attributes.get_int("block_size", 0):
        axis = axis_of(node, shapes, 1)
        data = all_but(len(shape), [axis] if shape[axis] % block else [])
        scale = data
    elif shapes[node.inputs[1]] not in ((), (1,)):
        scale = (axis_of(node, shapes, 1),)
    return Labels([data, scale, scale], [data])


def _rows(operands: Operands) -> Shape | None:
    """Only with one scale for all values."""
    return broadcast_rows(operands) if all(math.prod(shape) == 1 for shape in operands.shapes[1:]) else None


register("QuantizeLinear", scales=True, quantizes=True, kernel=quantize, noise=_quantize_noise, axes=_axes, rows=_rows)
register(
    "DequantizeLinear",
    scales=True,
    reads_quantized=True,
    kernel=dequantize,
    noise=_dequantize_noise,
    axes=_axes,
    rows=_rows,
)
register("DynamicQuantizeLinear", quantizes=True, float32_inside=True)
register("MatMulInteger ConvInteger QLinearMatMul QLinearConv", reads_quantized=True)
register("QuantizeLinear", domain=RUNTIME_DOMAIN, scales=True, quantizes=True)
register("DequantizeLinear", domain=RUNTIME_DOMAIN, scales=True, reads_quantized=True)
register("MatMulNBits QLinearConv", domain=RUNTIME_DOMAIN, reads_quantized=True)
