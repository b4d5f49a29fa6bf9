"""A TensorRT engine on a stream of its own or, for a graph cut at its plugins, several with the plugins between."""

import copy
import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from trtconform._util import tensors
from trtconform.backends.base import Bindings, Engine, Lifecycle, Plan, Stopwatch
from trtconform.backends.tensorrt import profiling
from trtconform.backends.tensorrt.buffers import Buffer
from trtconform.backends.tensorrt.context import Context, require
from trtconform.backends.tensorrt.hosted import HostedPlugin
from trtconform.backends.tensorrt.log import LOG
from trtconform.backends.tensorrt.memory import explain
from trtconform.backends.tensorrt.nccl import Communicator
from trtconform.backends.tensorrt.partitioned_plan import EnginePartition, PartitionedPlan
from trtconform.backends.tensorrt.stopwatch import GpuStopwatch
from trtconform.backends.tensorrt.watching import watch
from trtconform.errors import PluginError, RunError
from trtconform.graph.signature import Signature
from trtconform.model.recording import Trace
from trtconform.processes.world import World


class TensorRTEngine(Engine):
    """A loaded plan on one GPU."""

    clock = "CUDA events"

    def __init__(self, plan: Plan, signature: Signature, world: World, device: int) -> None:
        super().__init__(signature, world)
        LOG.clear()
        self.device = torch.device("cuda", device)
        self.stream = torch.cuda.Stream(self.device)
        self.communicator: Communicator | None = None
        partitioned = PartitionedPlan.unpack(plan.data) or PartitionedPlan(
            [EnginePartition(plan.data, signature.ranks > 1)], {}
        )
        self._kept = kept = plan.kernels
        self.steps: list[Context | HostedPlugin] = [
            Context(
                partition.plan,
                self.stream,
                has_collectives=partition.has_collectives,
                kernels=None if kept is None else kept.get(at, b""),
            )
            if isinstance(partition, EnginePartition)
            else HostedPlugin(partition, self.stream)
            for at, partition in enumerate(partitioned.steps)
        ]
        self._weights = {name: self._upload(array) for name, array in partitioned.weights.items()}
        self._launch: GpuBindings | None = None
        self._turn = threading.Lock()

    def sibling(self) -> "TensorRTEngine":
        """The same deserialized plan, with another context and stream. Close it first."""
        other = copy.copy(self)
        other.stream = torch.cuda.Stream(self.device)
        other.steps = [step.sibling(other.stream) for step in self.steps]
        other._kept = None
        other._launch = None
        other._turn = threading.Lock()
        return other

    def lifecycle(self) -> Lifecycle:
        from trtconform.backends.tensorrt.lifecycle import EngineLifecycle

        return EngineLifecycle(self)

    @property
    def contexts(self) -> list[Context]:
        """One, unless its graph is cut at its plugins."""
        return [step for step in self.steps if isinstance(step, Context)]

    @property
    def native(self) -> Any:
        """The ``trt.ICudaEngine``; the first, if there are several."""
        return next((each.engine for each in self.contexts), None)

    @property
    def context(self) -> Any:
        """Its ``trt.IExecutionContext``."""
        return next((each.native for each in self.contexts), None)

    def set_communicator(self, communicator: Communicator) -> None:
        """All ranks call this, once."""
        for context in self.contexts:
            if context.has_collectives:
                capsule = communicator.capsule()
                self.world.barrier()
                require(context.native.set_communicator(capsule), "refused the NCCL communicator.")
        self.communicator = communicator

    def run(self, inputs: tensors.Tensors, *, on_device: bool = False, profile: int = 0) -> dict[str, tensors.Tensor]:
        """Threads take turns: there is one context and one stream. CUDA's current device is per thread."""
        with self._turn, torch.cuda.device(self.device):
            return super().run(inputs, on_device=on_device, profile=profile)

    def trace(self, inputs: tensors.Tensors, *, profile: int = 0, most_bytes: int = 1 << 40) -> Trace:
        return watch(self.contexts[0], lambda: self.run(inputs, profile=profile), most_bytes)

    def _stays_on_device(self, name: str, tensor: tensors.Tensor) -> bool:
        port = self.signature.inputs.get(name)
        if not (port and tensors.is_torch(tensor) and tensor.is_cuda and tensor.numel()):
            return False
        return tensors.dtype_of(tensor) == port.dtype and port.admits(tensor.shape)

    def _upload(self, array: tensors.Tensor) -> Buffer:
        if tensors.is_torch(array):  # copied on the device, as a view need not be aligned
            memory = array.detach().to(self.device, copy=True).reshape(-1).view(torch.uint8)
            return Buffer(tensors.dtype_of(array), array.shape, self.device, memory)
        buffer = Buffer(array.dtype, array.shape, self.device)
        buffer.write(array)
        return buffer

    def _prepare(self, inputs: Mapping[str, np.ndarray], profile: int) -> Bindings:
        LOG.clear()
        self._launch = None
        whole = {name: array for name, array in inputs.items() if name not in self.placed}
        if self.signature.ranks > 1 and len(set(shapes := self.world.allgather(_shapes(whole, profile)))) > 1:
            raise RunError(f"the ranks run one sharded engine on different shapes: {shapes}. Give all the same shapes.")
        given: dict[str, Any] = self._weights | {name: self._upload(array) for name, array in inputs.items()}
        return self.bind(given, profile)

    def bind(self, given: Mapping[str, Buffer], profile: int) -> "GpuBindings":
        """Take the inputs, and any weights between its partitions, from buffers that are filled."""
        made: dict[str, Any] = {}
        for step in self.steps:
            made |= step.bind({**given, **made}, profile)
        for name in self.signature.outputs:
            require(name in made or name in given, f"built an engine without {name!r}.")
        self._launch = GpuBindings(self, given, made, profile)
        return self._launch

    def require_current(self, launch: "GpuBindings") -> None:
        if launch is not self._launch:
            raise RunError("the engine was closed or given other inputs after this launch was prepared. Prepare again.")

    def queue(self) -> None:
        for step in self.steps:
            step.enqueue()

    def timed(self, work: Callable[[], object], before: Callable[[], object] = lambda: None) -> float:
        """The seconds that the stream takes for what `work` queues on it."""
        if self.signature.ranks > 1:
            if self.communicator is None:
                raise RunError("this engine has collectives and no NCCL communicator. Call set_communicator first.")
            self.communicator.capsule()  # raises if it is gone; TensorRT would use freed memory
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.current_stream(self.device).synchronize()  # the buffers are filled there
        if self.signature.ranks > 1:
            self.world.barrier()
        try:
            before()
            start.record(self.stream)
            work()
            end.record(self.stream)
            if self.communicator:
                self.communicator.wait(end.query, "the engine's NCCL collectives")
            end.synchronize()
        except (RunError, PluginError):
            if self.communicator:
                self.communicator.abort()
            raise
        except RuntimeError as error:
            raise RunError(explain(f"the GPU reported an error while running the engine: {error}")) from None
        require(not LOG.has_errors, "logged an error while running the engine.")
        return start.elapsed_time(end) / 1000

    def close(self) -> None:
        super().close()
        self._launch = None
        while self.steps:
            step = self.steps.pop()
            if self._kept is not None and isinstance(step, Context) and len(self.steps) not in self._kept:
                self._kept[len(self.steps)] = step.kernels()
            step.close()
        self._weights = {}
        torch.cuda.empty_cache()


def _shapes(inputs: Mapping[str, np.ndarray], profile: int) -> str:
    return f"{sorted(tuple(array.shape) for array in inputs.values())} in profile {profile}"


class GpuBindings:
    """An engine with its inputs in place."""

    def __init__(
        self, engine: TensorRTEngine, given: Mapping[str, Buffer], made: Mapping[str, Any], profile: int
    ) -> None:
        self._engine = engine
        self.given = given
        self._profile = profile
        self._made = made
        self._buffers = {**given, **made}
        self.stream = engine.stream
        self.queue = engine.queue

    def run(self) -> float:
        self.blank()
        return self.timed(self.queue)

    def timed(self, work: Callable[[], object], before: Callable[[], object] = lambda: None) -> float:
        self._engine.require_current(self)
        return self._engine.timed(work, before)

    def blank(self) -> None:
        for output in self._made.values():
            output.blank()

    def stopwatch(self, *, flush_l2: bool = False) -> Stopwatch:
        engine = self._engine
        buffers = [each for each in self._buffers.values() if isinstance(each, Buffer)]
        memory = sum(step.device_bytes for step in engine.steps) + sum(each.size for each in buffers)
        alone = engine.signature.ranks == 1
        return GpuStopwatch(
            self,
            flush_l2=flush_l2,
            capturable=alone and self.sizes_are_known,
            memory=memory,
            agree=lambda value: value if alone else max(engine.world.allgather(value)),
        )

    @property
    def sizes_are_known(self) -> bool:
        """False if the shape of an output depends on the data, so that the host has to wait for it."""
        return all(isinstance(buffer, Buffer) for buffer in self._buffers.values())

    def kernel_times(self) -> list[dict[str, Any]]:
        """In a second context, which leaves this one's outputs alone. None on several ranks, or if it does not fit."""
        if self._engine.signature.ranks > 1:
            return []
        try:
            with self._engine.sibling() as sibling:
                sibling.bind(self.given, self._profile)
                torch.cuda.synchronize(sibling.device)
                return [kernel for step in sibling.steps for kernel in profiling.kernel_times(step, sibling.stream)]
        except RunError:
            LOG.clear()
            return []

    def outputs(self, on_device: bool) -> dict[str, tensors.Tensor]:
        return {name: self._buffers[name].read(on_device) for name in self._engine.signature.outputs}
