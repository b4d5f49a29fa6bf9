"""QuantizeLinear and DequantizeLinear in float64, which ONNX does not allow them."""

from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from trtconform import tensors
from trtconform.graph.types import numpy_type


def _spread(values: np.ndarray, x: np.ndarray, axis: int, block_size: int) -> np.ndarray:
    """A scale or zero point for each element of `x`."""
    values = values.astype(np.float64)
    if block_size:
        return np.repeat(values, block_size, axis).take(range(x.shape[axis]), axis)
    return values.reshape(()) if values.size == 1 else values.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))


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
    steps = x / _spread(scale, x, axis, block_size)
    shift = 0 if zero is None else _spread(zero, x, axis, block_size)
    if not tensors.is_float(dtype):
        limits = ml_dtypes.iinfo(dtype)
        return [np.clip(np.rint(steps) + shift, limits.min, limits.max).astype(np.int64).astype(dtype)]
    largest = float(ml_dtypes.finfo(dtype).max) if saturate else np.inf
    return [np.clip(steps + shift, -largest, largest).astype(dtype)]


def dequantize(
    x: np.ndarray, scale: np.ndarray, zero: np.ndarray | None = None, *, axis: int = 1, block_size: int = 0, **_: Any
) -> list[np.ndarray]:
    """ONNX's DequantizeLinear."""
    shift = 0 if zero is None else _spread(zero, x, axis, block_size)
    return [(x.astype(np.float64) - shift) * _spread(scale, x, axis, block_size)]
