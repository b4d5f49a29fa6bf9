"""The GPU of a process that has torch too: both draw on torch's pool of memory, so tensors pass without a copy."""

import functools

import torch

from trtconform._util import tensors
from trtconform.target import cuda
from trtconform.target.buffers import Buffer
from trtconform.target.tensors import bits_of

_CONTROL_SIDE = 2048


class TorchGpu(cuda.Gpu):
    """Its control workload is two matrix products, which follow the power limit as an engine does."""

    control_workload = None

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self.device = torch.device("cuda", index)

    def _allocate(self, size: int) -> cuda.Memory | None:
        try:
            memory = torch.empty(size, dtype=torch.uint8, device=self.device)
        except torch.OutOfMemoryError:
            return None
        return cuda.Memory(memory.data_ptr(), memory)

    def empty_pool(self) -> None:
        """Give the memory that nothing uses back to the driver."""
        torch.cuda.empty_cache()

    def finish_copies(self) -> None:
        torch.cuda.current_stream(self.device).synchronize()
        super().finish_copies()

    @functools.cached_property
    def _operand(self) -> torch.Tensor:
        return torch.ones(_CONTROL_SIDE, _CONTROL_SIDE, dtype=torch.float16, device=self.device)

    def control(self, stream: cuda.Stream) -> None:
        operand = self._operand
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.cuda_stream, self.device)):
            torch.matmul(operand @ operand, operand)

    def buffer_of(self, tensor: torch.Tensor) -> Buffer:
        """A copy, as a view need not be aligned."""
        memory = tensor.detach().to(self.device, copy=True).contiguous().reshape(-1).view(torch.uint8)
        return Buffer(tensors.dtype_of(tensor).name, tensor.shape, self, memory=cuda.Memory(memory.data_ptr(), memory))


def tensor_of(buffer: Buffer) -> torch.Tensor | None:
    """The same memory, unless it is on the host or torch could not read it."""
    if not isinstance(buffer.gpu, TorchGpu) or not buffer.layout.is_linear or bits_of(buffer.kind) < 8:
        return None
    return buffer.memory.owner[: buffer.size].view(getattr(torch, buffer.kind)).reshape(buffer.shape)
