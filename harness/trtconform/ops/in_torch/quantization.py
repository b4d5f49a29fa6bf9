"""QuantizeLinear and DequantizeLinear in torch. Between the two, the narrow values are NumPy arrays."""

import ml_dtypes
import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from trtconform._util import tensors
from trtconform.ops.families.quantization import grid


def quantize(
    x: Tensor,
    scale: Tensor,
    zero: np.ndarray | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
) -> np.ndarray:
    """ONNX's QuantizeLinear, to a type of at most 8 bits."""
    dtype = ir.DataType(output_dtype or ir.DataType.UINT8).numpy() if zero is None else zero.dtype
    if dtype.itemsize > 1 or not saturate:
        raise NotImplementedError
    unit, shift = _grid(x, scale, zero, axis, block_size)
    quotient = x / unit
    if not tensors.is_float(dtype):
        limits = ml_dtypes.iinfo(dtype)
        whole = (quotient.round() + shift).clamp(limits.min, limits.max)
        return tensors.to_host(whole.to(torch.int8 if limits.min else torch.uint8)).astype(dtype, copy=False)
    if not hasattr(torch, dtype.name):
        raise NotImplementedError
    narrow = getattr(torch, dtype.name)
    known = torch.finfo(narrow)
    within = (quotient + shift).clamp(known.min, known.max)
    # torch would round float64 twice, by way of float32.
    sizes = within.abs().clamp(min=known.smallest_normal).double()
    spacing = (sizes.view(torch.int64) & 0x7FF << 52).view(torch.float64) * float(ml_dtypes.finfo(dtype).eps)
    return tensors.to_host(((within / spacing).round() * spacing).to(narrow))


def dequantize(
    x: Tensor,
    scale: Tensor,
    zero: np.ndarray | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    """ONNX's DequantizeLinear, of values that `Device.decode` has made floats."""
    x = x.to(scale.dtype)
    unit, shift = _grid(x, scale, zero, axis, block_size)
    return (x - shift) * unit


def _grid(x: Tensor, scale: Tensor, zero: np.ndarray | None, axis: int, block_size: int) -> tuple[Tensor, Tensor]:
    return grid(x.shape, scale, zero, axis, block_size, lambda values: tensors.wide(values, x).to(x.dtype))
