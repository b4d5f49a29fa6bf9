"""Memory for an engine's inputs and outputs, of any TensorRT type and format."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from . import cuda
from .formats import LINEAR, Format
from .tensors import Tensor, byte_count, fill_byte

_LEAST_BYTES = 8
"""TensorRT wants an address even for an empty tensor."""


class HostMemory(cuda.Memory):
    """For the tensors that TensorRT wants on the host, such as shapes."""

    def __init__(self, size: int) -> None:
        array = np.empty(size, np.uint8)
        super().__init__(array.ctypes.data, array)

    def fill(self, byte: int, size: int) -> None:
        self.owner[:size] = byte

    def write(self, data: np.ndarray) -> None:
        self.owner[: data.size] = data

    def read(self, size: int) -> np.ndarray:
        return self.owner[:size].copy()


def allocate(size: int, kind: str, gpu: cuda.Gpu | None) -> cuda.Memory:
    """Bytes that look unwritten. Without a `gpu` they are on the host."""
    size = max(size, _LEAST_BYTES)
    memory = gpu.allocate(size) if gpu else HostMemory(size)
    memory.fill(fill_byte(kind), size)
    return memory


class Buffer:
    """A tensor's memory, with its type, shape and format."""

    def __init__(
        self,
        kind: str,
        shape: Sequence[int],
        gpu: cuda.Gpu | None,
        layout: Format = LINEAR,
        memory: cuda.Memory | None = None,
    ) -> None:
        self.kind = kind
        self.shape = tuple(shape)
        self.gpu = gpu
        self.layout = layout
        self.size = byte_count(kind, layout.stored_shape(shape))
        self.memory = memory or allocate(self.size, kind, gpu)

    @classmethod
    def holding(cls, tensor: Tensor, gpu: cuda.Gpu | None, layout: Format = LINEAR) -> Buffer:
        """A new one with these values."""
        buffer = cls(tensor.kind, tensor.shape, gpu, layout)
        buffer.write(tensor)
        return buffer

    @property
    def address(self) -> int:
        return self.memory.address

    def blank(self) -> None:
        self.memory.fill(fill_byte(self.kind), max(self.size, 1))

    def write(self, tensor: Tensor, name: str = "") -> None:
        self.memory.write(self.layout.pack(tensor.converted(self.kind, name)))

    def read(self) -> Tensor:
        return self.layout.unpack(self.kind, self.shape, self.memory.read(self.size))

    def filled(self) -> Buffer:
        """Itself. An output whose shape depends on the data has a buffer only after a run."""
        return self
