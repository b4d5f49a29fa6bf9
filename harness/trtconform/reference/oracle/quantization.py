"""QuantizeLinear and DequantizeLinear in float64, which ONNX does not allow them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from trtconform._util import tensors
from trtconform.graph.types import numpy_type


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
    dtype = numpy_type(output_dtype or ir.DataType.UINT8) if zero is None else zero.dtype
    step, shift = grid(x.shape, scale, zero, axis, block_size)
    steps = x / step
    if not tensors.is_float(dtype):
        limits = ml_dtypes.iinfo(dtype)
        return [np.clip(np.rint(steps) + shift, limits.min, limits.max).astype(np.int64).astype(dtype)]
    largest = float(ml_dtypes.finfo(dtype).max) if saturate else np.inf
    return [np.clip(steps + shift, -largest, largest).astype(dtype)]


def dequantize(
    x: np.ndarray, scale: np.ndarray, zero: np.ndarray | None = None, *, axis: int = 1, block_size: int = 0, **_: Any
) -> list[np.ndarray]:
    """ONNX's DequantizeLinear."""
    step, shift = grid(x.shape, scale, zero, axis, block_size)
    return [(x.astype(np.float64) - shift) * step]
