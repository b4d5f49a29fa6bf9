"""Memory for an engine's inputs and outputs, of any TensorRT type and format."""

from __future__ import annotations

from collections.abc import Sequence

from . import cuda
from .formats import LINEAR, Format
from .tensors import Tensor, byte_count, fill_byte

_LEAST_BYTES = 8
"""TensorRT wants an address even for an empty tensor."""


def allocate(size: int, kind: str, gpu: cuda.Gpu | None) -> cuda.Memory:
    """Bytes that look unwritten. Without a `gpu` they are on the host."""
    size = max(size, _LEAST_BYTES)
    memory = gpu.allocate(size) if gpu else cuda.HostMemory(size)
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
