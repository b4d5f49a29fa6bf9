"""Memory for an engine's inputs and outputs, of any TensorRT type."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from trtconform._util import tensors
from trtconform.backends.tensorrt.memory import explain
from trtconform.backends.tensorrt.types import DTYPES
from trtconform.errors import RunError

_TWO_PER_BYTE = (DTYPES["FP4"], DTYPES["INT4"])


def allocate(size: int, dtype: np.dtype, device: torch.device) -> torch.Tensor:
    """Bytes that look unwritten. There are always some: TensorRT wants an address even for an empty tensor."""
    try:
        return torch.full((max(size, 8),), tensors.fill_byte(dtype), dtype=torch.uint8, device=device)
    except torch.OutOfMemoryError:
        raise RunError(explain(f"a buffer of {size:,} bytes could not be allocated.")) from None


class Buffer:
    """A tensor's memory, with its type and shape."""

    def __init__(
        self, dtype: np.dtype, shape: Sequence[int], device: torch.device, memory: torch.Tensor | None = None
    ) -> None:
        self.dtype = dtype
        self.shape = tuple(shape)
        count = math.prod(self.shape)
        self.size = (count + 1) // 2 if dtype in _TWO_PER_BYTE else count * dtype.itemsize
        self.memory = allocate(self.size, dtype, device) if memory is None else memory

    @property
    def address(self) -> int:
        return self.memory.data_ptr()

    def blank(self) -> None:
        self.memory.fill_(tensors.fill_byte(self.dtype))

    def write(self, array: np.ndarray) -> None:
        raw: np.ndarray = np.ascontiguousarray(tensors.convert(array, self.dtype)).reshape(-1).view(np.uint8)
        if self.dtype in _TWO_PER_BYTE:
            raw = np.pad(raw & 0xF, (0, raw.size % 2))
            raw = raw[::2] | raw[1::2] << 4
        self.memory[: self.size].copy_(torch.from_numpy(raw if raw.flags.writeable else raw.copy()))

    def read(self, on_device: bool) -> tensors.Tensor:
        used = self.memory[: self.size]
        if on_device and self.dtype not in _TWO_PER_BYTE:
            return used.view(getattr(torch, self.dtype.name)).reshape(self.shape)
        raw = used.to("cpu", copy=True).numpy()
        if self.dtype in _TWO_PER_BYTE:
            raw = np.stack([raw & 0xF, raw >> 4], axis=1).reshape(-1)[: math.prod(self.shape)]
        return raw.view(self.dtype).reshape(self.shape)
