"""One of TensorRT's plans, loaded, with one execution context."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from trtconform._util import tensors
from trtconform.backends import machine
from trtconform.backends.tensorrt import compat, prebuilt
from trtconform.backends.tensorrt.buffers import Buffer, allocate
from trtconform.backends.tensorrt.compat import trt
from trtconform.backends.tensorrt.memory import explain
from trtconform.backends.tensorrt.types import DTYPES
from trtconform.errors import RunError
from trtconform.status import Status


def require(succeeded: object, problem: str) -> None:
    """Raise a `RunError` with TensorRT's log, unless a call succeeded."""
    if not succeeded:
        raise RunError(explain(f"{compat.NAME} {problem}"))


def depends_on_data(shape: tuple[int, ...]) -> bool:
    """Whether TensorRT knows this output's shape only once the engine runs."""
    return -1 in shape


class Context:
    """A deserialized engine with its execution context."""

    def __init__(
        self, plan: memoryview, stream: torch.cuda.Stream, *, has_collectives: bool, kernels: bytes | None = None
    ) -> None:
        self.has_collectives = has_collectives
        self._stream = stream
        self._runtime = prebuilt.runtime()
        self.engine = self._runtime.deserialize_cuda_engine(plan)
        hint = compat.load_hint(machine.gpus()[stream.device.index].capability)
        require(self.engine, f"could not load the plan. {hint}")
        self.create_native(kernels)
        scratch = getattr(self.engine, "device_memory_size_v2", None)
        self.device_bytes = plan.nbytes + (self.engine.device_memory_size if scratch is None else scratch)
        """Its weights, which are most of the plan, and its scratch memory."""

    def create_native(self, kernels: bytes | None = None) -> None:
        """Make its ``trt.IExecutionContext``."""
        self.native, self._settings = compat.create_context(self.engine, kernels)
        require(self.native, "could not create an execution context.")
        self._on_host: list[Buffer] = []
        self._in_place: list[InPlace] = []
        self.listener: Any = None
        """A debug listener, which has to live as long as the context has it."""
        self.profiler: Any = None

    def drop_native(self) -> None:
        """Destroy its ``trt.IExecutionContext``, and keep the engine."""
        self.native = None  # in this order: it depends on the settings
        self._settings = None

    def sibling(self, stream: torch.cuda.Stream) -> "Context":
        """Another context of the same deserialized engine."""
        other = copy.copy(self)
        other._stream = stream
        other.create_native()
        return other

    def _names(self, mode: Any) -> list[str]:
        names = map(self.engine.get_tensor_name, range(self.engine.num_io_tensors))
        return [name for name in names if self.engine.get_tensor_mode(name) == mode]

    def bind(self, buffers: Mapping[str, Buffer], profile: int) -> "dict[str, Buffer | OutputAllocator]":
        """Take its inputs from `buffers`, and return new buffers for its outputs."""
        native = self.native
        self._on_host = []
        self._in_place = []
        if self.engine.num_optimization_profiles > 1 and native.active_optimization_profile != profile:
            chosen = native.set_optimization_profile_async(profile, self._stream.cuda_stream)
            require(chosen, f"could not switch to profile {profile}.")
        for name in self._names(trt.TensorIOMode.INPUT):
            buffer = buffers[name]
            if buffer.dtype != (dtype := self._dtype(name)):
                text = f"{compat.NAME} takes {name!r} as {dtype}, not {buffer.dtype}."
                raise RunError(explain(text), failure=Status.UNSUPPORTED)
            require(native.set_input_shape(name, buffer.shape), f"refused the shape {buffer.shape} for {name!r}.")
            if self._device(name).type == "cpu":
                self._on_host.append(
                    buffer := Buffer(buffer.dtype, buffer.shape, self._device(name), buffer.memory.cpu())
                )
            self._point(name, buffer)
        try:
            unknown = native.infer_shapes()
        except RuntimeError:
            raise RunError(explain(f"{compat.NAME} found that the input shapes do not fit the graph.")) from None
        require(not unknown, f"needs values for {unknown}.")
        return {name: self._output(name, buffers) for name in self._names(trt.TensorIOMode.OUTPUT)}

    def _output(self, name: str, inputs: Mapping[str, Buffer]) -> "Buffer | OutputAllocator":
        if source := getattr(self.engine, "get_aliased_input_tensor", lambda name: None)(name):
            self._in_place.append(output := InPlace(inputs[source]))
            return self._point(name, self._point(source, output))
        shape = tuple(self.native.get_tensor_shape(name))
        if not depends_on_data(shape):
            return self._point(name, Buffer(self._dtype(name), shape, self._device(name)))
        late = OutputAllocator(self._dtype(name), self._stream.device)
        require(self.native.set_output_allocator(name, late), f"refused an allocator for {name!r}.")
        return late

    def _dtype(self, name: str) -> np.dtype:
        kind = self.engine.get_tensor_dtype(name).name
        require(kind in DTYPES, f"gives {name!r} the type {kind}, for which trtconform has no buffer.")
        return DTYPES[kind]

    def _device(self, name: str) -> torch.device:
        on_host = self.engine.get_tensor_location(name) == trt.TensorLocation.HOST
        return torch.device("cpu") if on_host else self._stream.device

    def _point(self, name: str, buffer: Buffer) -> Buffer:
        require(self.native.set_tensor_address(name, buffer.address), f"refused the address of {name!r}.")
        return buffer

    def kernels(self) -> bytes:
        return compat.kernels_of(self._settings)

    def enqueue(self) -> None:
        for output in self._in_place:
            output.restore(self._stream)
        require(self.native.execute_async_v3(self._stream.cuda_stream), "could not enqueue the engine.")

    def close(self) -> None:
        self.drop_native()
        self.engine = None  # before its runtime
        self._runtime = None


class InPlace(Buffer):
    """An output that the engine writes over an input, as when it updates a cache. It works on a copy of that."""

    def __init__(self, source: Buffer) -> None:
        super().__init__(source.dtype, source.shape, source.memory.device)
        self._source = source
        self._stale = True

    def blank(self) -> None:
        self._stale = True

    def restore(self, stream: torch.cuda.Stream) -> None:
        if self._stale:
            machine.copy_on_stream(self.address, self._source.address, self.size, stream.cuda_stream)
        self._stale = False


class OutputAllocator(trt.IOutputAllocator):  # type: ignore[misc]
    """An output whose shape depends on the data, and is known only once the engine runs."""

    def __init__(self, dtype: np.dtype, device: torch.device) -> None:
        trt.IOutputAllocator.__init__(self)
        self._dtype = dtype
        self._device = device
        self._memory: torch.Tensor | None = None
        self._shape: tuple[int, ...] | None = None

    def blank(self) -> None:
        self._memory = self._shape = None

    def reallocate_output(self, name: str, memory: int, size: int, alignment: int) -> int:
        self._memory = allocate(size, self._dtype, self._device)
        torch.cuda.current_stream(self._device).synchronize()
        return self._memory.data_ptr()

    def reallocate_output_async(self, name: str, memory: int, size: int, alignment: int, stream: int) -> int:
        return self.reallocate_output(name, memory, size, alignment)

    def notify_shape(self, name: str, shape: Any) -> None:
        self._shape = tuple(shape)

    def read(self, on_device: bool) -> tensors.Tensor:
        if self._shape is None:
            raise RunError(explain(f"{compat.NAME} never gave the shape of a data-dependent output."))
        return Buffer(self._dtype, self._shape, self._device, self._memory).read(on_device)
