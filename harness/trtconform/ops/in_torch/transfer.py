"""Sending NumPy's arrays to one of torch's devices."""

import ctypes
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from trtconform.model.precision import Precision

_FLOATS = (np.dtype(np.float64), *(precision.dtype for precision in Precision))
FLOAT_TYPES = {ir.DataType.from_numpy(dtype): getattr(torch, dtype.name) for dtype in _FLOATS}
TYPES = {dtype: getattr(torch, dtype.name) for dtype in (*_FLOATS, *map(np.dtype, ("bool", "uint8", "int32", "int64")))}


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """A copy of `array` on a device. It does not wait for the work that is queued there."""
    dtype = TYPES[array.dtype]
    if not array.size:
        return torch.empty(array.shape, dtype=dtype, device=device)
    if array.size == 1 and array.dtype.kind == "f":
        return torch.full(array.shape, array.item(), dtype=dtype, device=device)
    raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    source = raw
    if not raw.flags.writeable:  # torch warns of such an array, though it is only read
        source = np.ctypeslib.as_array((ctypes.c_uint8 * raw.size).from_address(raw.ctypes.data))
    return torch.from_numpy(source).to(device, non_blocking=True, copy=True).view(dtype).reshape(array.shape)


def integers(values: Any) -> list[int]:
    """Axes or sizes, as torch takes them."""
    return np.ravel(values).tolist()
