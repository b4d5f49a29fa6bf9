"""One of TensorRT's plans, loaded, with one execution context."""

from __future__ import annotations

import copy
import ctypes
import functools
import math
from collections.abc import Mapping
from typing import Any

from ..errors import RunError
from ..status import Status
from . import compat, cuda, plans
from .buffers import Buffer, allocate
from .compat import NAME, RELEASE, trt
from .log import LOG, require
from .tensors import KINDS, Tensor

_CAPSULE_NAME = b"ncclComm_t"
"""A capsule only points to its name."""
_BYTES_OF_AN_INDEX = 32
"""Eight axes, in int32."""
_MOST_LATE_BYTES = 1 << 28


def depends_on_data(shape: tuple[int, ...]) -> bool:
    """Whether TensorRT knows this output's shape only once the engine runs."""
    return -1 in shape


class Context:
    """A deserialized engine with its execution context."""

    def __init__(
        self, plan: bytes | memoryview, stream: cuda.Stream, kernels: bytes | None = None, beside: Context | None = None
    ) -> None:
        self._stream = stream
        self.gpu = stream.gpu
        self.has_collectives = False
        self._settings: Any = None
        self._runtime = plans.runtime()
        self.engine = self._runtime.deserialize_cuda_engine(plan)
        require(self.engine, f"could not load the plan. {compat.load_hint(stream.gpu.capability)}")
        self.inputs = plans.names(self.engine, "INPUT")
        self.outputs = plans.names(self.engine, "OUTPUT")
        self.profiles = plans.profiles_of(self.engine)
        self.shares_profiles = RELEASE.types_strongly or not self.profiles
        """Before TensorRT 10, an optimization profile belongs to one context."""
        self.create_native(kernels, beside)
        self.device_bytes = len(plan) + compat.scratch_bytes(self.engine)
        """Its weights, which are most of the plan, and its scratch memory."""

    def create_native(self, kernels: bytes | None = None, beside: Context | None = None) -> None:
        """Make its ``trt.IExecutionContext``, with a runtime cache of these `kernels`, or that of `beside`."""
        self.native, self._settings = compat.create_context(self.engine, kernels, beside and beside._settings)
        require(self.native, "could not create an execution context.")
        self._copies: list[Buffer] = []
        self._in_place: list[InPlace] = []
        self._late: dict[str, OutputAllocator] = {}
        """The outputs whose shapes depend on the data. After a run, TensorRT gives the shapes of that run for them."""
        self.listener: Any = None
        """A debug listener, which has to live as long as the context has it."""
        self.profiler: Any = None

    def drop_native(self) -> None:
        """Destroy its ``trt.IExecutionContext``, and keep the engine."""
        self.native = None  # in this order: it depends on the settings
        self._settings = None

    def sibling(self, stream: cuda.Stream) -> Context:
        """Another context of the same deserialized engine or, where it could not share a profile, of a copy."""
        if not self.shares_profiles:
            return Context(memoryview(self.engine.serialize()).cast("B"), stream)
        other = copy.copy(self)
        other._stream = stream
        other.create_native()
        return other

    def set_communicator(self, address: int) -> None:
        """Give it the ``ncclComm_t`` at this address. All ranks call this."""
        new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
        capsule = new_capsule(("PyCapsule_New", ctypes.pythonapi))(address, _CAPSULE_NAME, None)
        require(self.native.set_communicator(capsule), "refused the NCCL communicator.")

    def upload(self, name: str, tensor: Tensor, profile: int) -> Buffer:
        """An input in the type and the format that the engine takes, and where it wants it."""
        kind = self._kind(name)
        if not tensor.can_become(kind):
            raise RunError(f"{NAME} takes {name!r} as {kind}, not {tensor.kind}.", failure=Status.UNSUPPORTED)
        layout = plans.format_of(self.engine, name, profile)
        return Buffer.holding(tensor.converted(kind, name), self._place(name), layout)

    def bind(self, buffers: Mapping[str, Buffer], profile: int) -> dict[str, Any]:
        """Take its inputs from `buffers`, and return new buffers for its outputs."""
        native = self.native
        self._copies = []
        self._in_place = []
        if self.engine.num_optimization_profiles > 1 and native.active_optimization_profile != profile:
            chosen = native.set_optimization_profile_async(profile, self._stream.cuda_stream)
            require(chosen, f"could not switch to profile {profile}.")
        for name in self.inputs:
            buffer = buffers[name]
            wanted = (self._kind(name), self._place(name) is None, plans.format_of(self.engine, name, profile))
            if (buffer.kind, buffer.gpu is None, buffer.layout) != wanted:  # it is another engine's output
                buffer = self.upload(name, buffer.read(), profile)
                self._copies.append(buffer)
            require(native.set_input_shape(name, buffer.shape), f"refused the shape {buffer.shape} for {name!r}.")
            self._point(name, buffer)
        try:
            unknown = native.infer_shapes()
        except RuntimeError:
            raise RunError(LOG.explain(f"{NAME} found that the input shapes do not fit the graph.")) from None
        require(not unknown, f"needs values for {unknown}.")
        return {name: self._output(name, buffers, profile) for name in self.outputs}

    def _output(self, name: str, inputs: Mapping[str, Buffer], profile: int) -> Buffer | OutputAllocator:
        source = getattr(self.engine, "get_aliased_input_tensor", lambda name: None)(name)
        if source:
            self._in_place.append(InPlace(inputs[source]))
            return self._point(name, self._point(source, self._in_place[-1]))
        if name not in self._late:
            shape = tuple(self.native.get_tensor_shape(name))
            if not depends_on_data(shape):
                layout = plans.format_of(self.engine, name, profile)
                return self._point(name, Buffer(self._kind(name), shape, self._place(name), layout))
            least = 0 if RELEASE.types_strongly else self._most_bytes(inputs, profile)
            self._late[name] = OutputAllocator(self._kind(name), self._stream.gpu, least)
            require(self.native.set_output_allocator(name, self._late[name]), f"refused an allocator for {name!r}.")
        return self._late[name]

    def _most_bytes(self, inputs: Mapping[str, Buffer], profile: int) -> int:
        """Room for the indices of all values of an input or an inner tensor, up to a limit.

        TensorRT 8.5 asks for the size of the last run's output, and then writes this run's. Its own bound is as wrong.
        """
        ranges = self.profiles[profile] if self.profiles else {}
        values = sum(math.prod(ranges[name][-1] if name in ranges else inputs[name].shape) for name in self.inputs)
        return min(_MOST_LATE_BYTES, _BYTES_OF_AN_INDEX * (values + compat.scratch_bytes(self.engine)))

    def _kind(self, name: str) -> str:
        kind = self.engine.get_tensor_dtype(name).name
        require(kind in KINDS, f"gives {name!r} the type {kind}, for which trtconform has no buffer.")
        return KINDS[kind]

    def _place(self, name: str) -> cuda.Gpu | None:
        return None if self.engine.get_tensor_location(name) == trt.TensorLocation.HOST else self._stream.gpu

    def _point(self, name: str, buffer: Buffer) -> Buffer:
        require(self.native.set_tensor_address(name, buffer.address), f"refused the address of {name!r}.")
        return buffer

    @functools.cached_property
    def layers(self) -> str:
        """The inspector's JSON."""
        return plans.layers_of(self.engine)

    def kernels(self) -> bytes:
        """What TensorRT-RTX has compiled for it."""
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
        super().__init__(source.kind, source.shape, source.gpu, source.layout)
        self._source = source
        self._stale = True

    def blank(self) -> None:
        self._stale = True

    def restore(self, stream: cuda.Stream) -> None:
        if self._stale:
            stream.copy(self.address, self._source.address, self.size)
        self._stale = False


class OutputAllocator(trt.IOutputAllocator):  # type: ignore[misc]
    """An output whose shape depends on the data, and is known only once the engine runs."""

    def __init__(self, kind: str, gpu: cuda.Gpu, least_bytes: int) -> None:
        trt.IOutputAllocator.__init__(self)
        self._least_bytes = least_bytes
        self._kind = kind
        self._gpu = gpu
        self._memory: cuda.Memory | None = None
        self._size = 0
        self._shape: tuple[int, ...] | None = None

    def blank(self) -> None:
        self._memory = None
        self._shape = None

    def reallocate_output(self, name: str, memory: int, size: int, alignment: int) -> int:
        if self._memory is None or size > self._size:
            self._size = max(size, self._least_bytes)
            self._memory = allocate(self._size, self._kind, self._gpu)
            self._gpu.finish_copies()
        return self._memory.address

    def reallocate_output_async(self, name: str, memory: int, size: int, alignment: int, stream: int) -> int:
        return self.reallocate_output(name, memory, size, alignment)

    def notify_shape(self, name: str, shape: Any) -> None:
        self._shape = tuple(shape)

    def filled(self) -> Buffer:
        """What the last run has written."""
        if self._shape is None:
            raise RunError(LOG.explain(f"{NAME} never gave the shape of a data-dependent output."))
        buffer = Buffer(self._kind, self._shape, self._gpu, memory=self._memory)
        require(buffer.size <= self._size, f"asked for {self._size:,} bytes, for an output of the shape {self._shape}.")
        return buffer
