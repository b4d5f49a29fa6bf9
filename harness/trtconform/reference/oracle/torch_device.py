"""A device of torch's. Weights travel to it as they are stored, and are rounded and widened there."""

import contextlib
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import onnx_ir as ir
import torch

from trtconform._util import tensors
from trtconform.graph import weights
from trtconform.ops.in_torch.transfer import FLOAT_TYPES, upload
from trtconform.reference.oracle.devices import Device

_LEAST = 256
"""Values. Smaller tensors, such as sizes and scales, stay on the host."""
_FLOATS = frozenset(dtype.numpy() for dtype in FLOAT_TYPES)
_SHARE_FOR_WEIGHTS = 8
_SHARE_FOR_A_BLOCK = 1024
"""A block has one value for so many of the GPU's bytes."""
_SHARE_LEFT_RESERVED = 64


class TorchDevice(Device):
    """It keeps the first weights that it is asked for, up to an eighth of its memory, and streams the others."""

    out_of_memory = (torch.OutOfMemoryError,)

    def __init__(self, name: str) -> None:
        self._device = torch.device(name)
        self._is_gpu = self._device.type == "cuda"
        self._kept: WeakKeyDictionary[ir.TensorProtocol, torch.Tensor] = WeakKeyDictionary()
        self.memory = torch.cuda.get_device_properties(self._device).total_memory if self._is_gpu else 2 << 30
        self.name = f"torch on the {'GPU' if self._is_gpu else 'CPU'}"
        self.block = min(1 << 26, self.memory // _SHARE_FOR_A_BLOCK)

    def put(self, array: Any) -> Any:
        if isinstance(array, np.ndarray) and array.size >= _LEAST and array.dtype in _FLOATS:
            return upload(array, self._device)
        return array

    def weight(self, tensor: ir.TensorProtocol) -> Any:
        if tensor.size < _LEAST or tensor.dtype not in FLOAT_TYPES:
            return tensor.numpy()
        stored, types = weights.origin(tensor)
        values = self._stored(stored)
        for before, after in zip([stored.dtype, *types], types, strict=False):
            if weights.narrows(before, after):
                limit = torch.finfo(FLOAT_TYPES[after]).max
                values = torch.where(values.isinf(), values, values.clamp(-limit, limit))
            values = values.to(FLOAT_TYPES[after])
        return values

    def decode(self, array: Any) -> Any:
        """Few of the narrow types are torch's. Their bytes travel, and are looked up in a table of all 256."""
        if not isinstance(array, np.ndarray) or array.size < _LEAST or array.itemsize > 1:
            return array
        table = tensors.convert(np.arange(256, dtype=np.uint8).view(array.dtype), np.dtype(np.float32))
        return upload(table, self._device)[upload(array.view(np.uint8), self._device).int()]

    def _stored(self, tensor: ir.TensorProtocol) -> torch.Tensor:
        if tensor in self._kept:
            return self._kept[tensor]
        values = upload(tensor.numpy(), self._device)
        if values.nbytes + sum(kept.nbytes for kept in self._kept.values()) <= self.memory // _SHARE_FOR_WEIGHTS:
            self._kept[tensor] = values
        return values

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        matmul = torch.backends.cuda.matmul
        before = matmul.fp32_precision
        matmul.fp32_precision = "ieee"
        try:
            with (
                torch.autocast(self._device.type, enabled=False),
                torch.cuda.device(self._device.index if self._is_gpu else -1),
            ):
                yield
        except torch.OutOfMemoryError:
            self._kept.clear()
            raise
        finally:
            matmul.fp32_precision = before

    def release(self) -> None:
        """TensorRT cannot have what torch has reserved."""
        if self._is_gpu:
            unused = torch.cuda.memory_reserved(self._device) - torch.cuda.memory_allocated(self._device)
            if unused > self.memory // _SHARE_LEFT_RESERVED:
                torch.cuda.empty_cache()
