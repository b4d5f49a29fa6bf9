"""A TensorRT engine with one execution context, on a stream of its own."""

import threading
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from trtconform import tensors
from trtconform.backends import machine
from trtconform.backends.base import Engine, Launch, Plan
from trtconform.backends.tensorrt import flavor
from trtconform.backends.tensorrt.buffers import DTYPES, Buffer, allocate
from trtconform.backends.tensorrt.flavor import trt
from trtconform.backends.tensorrt.log import LOG
from trtconform.backends.tensorrt.memory import explain
from trtconform.backends.tensorrt.nccl import Communicator
from trtconform.errors import PeerStopped, RunError
from trtconform.graphs.signature import Signature
from trtconform.ranks.waiting import wait_until
from trtconform.ranks.world import World


def _require(succeeded: object, problem: str) -> None:
    if not succeeded:
        raise RunError(explain(f"{flavor.NAME} {problem}"))


class TensorRTEngine(Engine):
    clock = "CUDA events"

    def __init__(self, plan: Plan, signature: Signature, world: World, device: int) -> None:
        super().__init__(signature, world)
        LOG.clear()
        self.device = torch.device("cuda", device)
        self.stream = torch.cuda.Stream(self.device)
        self.communicator: Communicator | None = None
        self._runtime = trt.Runtime(LOG)
        self.native = self._runtime.deserialize_cuda_engine(plan.data)
        """The ``trt.ICudaEngine``."""
        _require(self.native, f"could not load the plan. {flavor.load_hint(machine.gpus()[device].capability)}")
        self.context, self._context_settings = flavor.create_context(self.native)
        _require(self.context, "could not create an execution context.")
        self._launch: _Launch | None = None
        self._turn = threading.Lock()

    def set_communicator(self, communicator: Communicator) -> None:
        """All ranks call this, once."""
        capsule = communicator.capsule()
        self.world.barrier()
        _require(self.context.set_communicator(capsule), "refused the NCCL communicator.")
        self.communicator = communicator

    def run(self, inputs: tensors.Tensors, *, on_device: bool = False) -> dict[str, tensors.Tensor]:
        """Threads take turns: there is one context and one stream. CUDA's current device is per thread."""
        with self._turn, torch.cuda.device(self.device):
            return super().run(inputs, on_device=on_device)

    def _prepare(self, inputs: Mapping[str, np.ndarray], profile: int) -> Launch:
        LOG.clear()
        self._launch = None
        if self.signature.ranks > 1 and len(set(shapes := self.world.allgather(_shapes(inputs, profile)))) > 1:
            raise RunError(f"the ranks run one sharded engine on different shapes: {shapes}. Give all the same shapes.")
        if self.context.active_optimization_profile != profile:
            chosen = self.context.set_optimization_profile_async(profile, self.stream.cuda_stream)
            _require(chosen, f"could not switch to profile {profile}.")
        self._launch = _Launch(self, inputs)
        return self._launch

    def enqueue(self, launch: "_Launch") -> float:
        if launch is not self._launch:
            raise RunError("the engine was closed or given other inputs after this launch was prepared. Prepare again.")
        if self.signature.ranks > 1:
            if self.communicator is None:
                raise RunError("this engine has collectives and no NCCL communicator. Call set_communicator first.")
            self.communicator.capsule()  # raises if it is gone; TensorRT would use freed memory
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.current_stream(self.device).synchronize()  # the buffers are filled there
        if self.signature.ranks > 1:
            self.world.barrier()
        start.record(self.stream)
        queued = self.context.execute_async_v3(self.stream.cuda_stream)
        end.record(self.stream)
        self._wait(end, queued)
        return start.elapsed_time(end) / 1000

    def _wait(self, end: torch.cuda.Event, queued: bool) -> None:
        try:
            _require(queued, "could not enqueue the engine.")
            if self.communicator:
                wait_until(end.query, "the engine's NCCL collectives", self.communicator.members)
            end.synchronize()
        except (PeerStopped, RunError):
            if self.communicator:
                self.communicator.abort()
            raise
        except RuntimeError as error:
            raise RunError(explain(f"the GPU reported an error while running the engine: {error}")) from None
        _require(not LOG.has_errors, "logged an error while running the engine.")

    def close(self) -> None:
        super().close()
        self._launch = None
        self.context = None  # in this order: each depends on the next
        self._context_settings = None
        self.native = None
        self._runtime = None
        torch.cuda.empty_cache()


def depends_on_data(shape: tuple[int, ...]) -> bool:
    return -1 in shape


def _shapes(inputs: Mapping[str, np.ndarray], profile: int) -> str:
    return f"{sorted(array.shape for array in inputs.values())} in profile {profile}"


class _Launch:
    def __init__(self, engine: TensorRTEngine, inputs: Mapping[str, np.ndarray]) -> None:
        self._engine = engine
        self._inputs: dict[str, Buffer] = {}
        self._outputs: dict[str, Buffer | _LateOutput] = {}
        context = engine.context
        for name, array in inputs.items():
            _require(context.set_input_shape(name, array.shape), f"refused the shape {array.shape} for {name!r}.")
            self._inputs[name] = self._bind(name, array.shape)
            self._inputs[name].write(array)
        try:
            unknown = context.infer_shapes()
        except RuntimeError:
            raise RunError(explain(f"{flavor.NAME} found that the input shapes do not fit the graph.")) from None
        _require(not unknown, f"needs values for {unknown}.")
        for name in engine.signature.outputs:
            shape = tuple(context.get_tensor_shape(name))
            if depends_on_data(shape):
                self._outputs[name] = late = _LateOutput(self._dtype(name), engine.device)
                _require(context.set_output_allocator(name, late), f"refused an allocator for {name!r}.")
            else:
                self._outputs[name] = self._bind(name, shape)

    def _dtype(self, name: str) -> np.dtype:
        kind = self._engine.native.get_tensor_dtype(name).name
        _require(kind in DTYPES, f"gives {name!r} the type {kind}, for which trtconform has no buffer.")
        return DTYPES[kind]

    def _bind(self, name: str, shape: tuple[int, ...]) -> Buffer:
        native = self._engine.native
        _require(native.get_tensor_mode(name) != trt.TensorIOMode.NONE, f"built an engine without {name!r}.")
        on_host = native.get_tensor_location(name) == trt.TensorLocation.HOST
        buffer = Buffer(self._dtype(name), shape, torch.device("cpu") if on_host else self._engine.device)
        _require(self._engine.context.set_tensor_address(name, buffer.address), f"refused the address of {name!r}.")
        return buffer

    def run(self) -> float:
        for output in self._outputs.values():
            output.blank()
        return self._engine.enqueue(self)

    def outputs(self, on_device: bool) -> dict[str, tensors.Tensor]:
        return {name: output.read(on_device) for name, output in self._outputs.items()}


class _LateOutput(trt.IOutputAllocator):  # type: ignore[misc]
    """An output whose shape depends on the data, and is known only once the engine runs."""

    def __init__(self, dtype: np.dtype, device: torch.device) -> None:
        trt.IOutputAllocator.__init__(self)
        self._dtype, self._device = dtype, device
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
            raise RunError(explain(f"{flavor.NAME} never gave the shape of a data-dependent output."))
        return Buffer(self._dtype, self._shape, self._device, self._memory).read(on_device)
