"""An engine of `target`, in this process or in another Python's, behind the interface of all backends."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir

from trtconform._util import tensors
from trtconform.backends import clocks, sessions
from trtconform.backends.base import Bindings, Engine, Lifecycle
from trtconform.backends.tensorrt.nccl import Communicator, Peers
from trtconform.backends.tensorrt.traces import trace_of
from trtconform.backends.tensorrt.types import all_from_target, all_to_target, from_target, to_target
from trtconform.errors import RunError
from trtconform.graph import saving
from trtconform.graph.signature import Signature
from trtconform.model.recording import Trace
from trtconform.processes.world import World
from trtconform.target import cuda
from trtconform.target.rounds import Stopwatch

if TYPE_CHECKING:
    from trtconform.backends.tensorrt.torch_gpu import TorchGpu
    from trtconform.target import engine as target

Runs = Sequence[tuple[tensors.Tensors, int]]
Outputs = Iterator[tuple[int, tensors.Tensors]]


class TensorRTEngine(Engine):
    """A loaded plan on one GPU. Only with a `TorchGpu` can its tensors stay there."""

    clock = "CUDA events"

    def __init__(self, loaded: "target.Engine", signature: Signature, world: World, gpu: "cuda.Gpu | TorchGpu") -> None:
        super().__init__(signature, world)
        self.loaded = loaded
        self.gpu: Any = gpu
        self.has_torch = type(gpu) is not cuda.Gpu
        self._peers = Peers(world) if signature.ranks > 1 else None
        if self._peers:
            loaded.peers = self._peers
        self._turn = threading.Lock()

    @property
    def native(self) -> Any:
        """The ``trt.ICudaEngine``; the first, if there are several."""
        return next((each.engine for each in self.loaded.contexts), None)

    @property
    def context(self) -> Any:
        """Its ``trt.IExecutionContext``."""
        return next((each.native for each in self.loaded.contexts), None)

    @property
    def communicator(self) -> Communicator | None:
        """NCCL's, for an engine with collectives."""
        return self._peers.communicator if self._peers else None

    @communicator.setter
    def communicator(self, communicator: Communicator | None) -> None:
        assert self._peers is not None
        self._peers.communicator = communicator

    def set_communicator(self, communicator: Communicator) -> None:
        """All ranks call this, once."""
        for context in self.loaded.contexts:
            if context.has_collectives:
                address = communicator.native.ptr
                self.world.barrier()
                context.set_communicator(address)
        self.communicator = communicator

    def run(self, inputs: tensors.Tensors, *, on_device: bool = False, profile: int = 0) -> dict[str, tensors.Tensor]:
        """Threads take turns: there is one context and one stream."""
        with self._turn:
            return super().run(inputs, on_device=on_device, profile=profile)

    def trace(self, inputs: tensors.Tensors, *, profile: int = 0, most_bytes: int = 1 << 40) -> Trace:
        with self._turn:
            bindings = self.prepare(inputs, profile=profile)
            assert isinstance(bindings, _Bindings)
            return trace_of(bindings.launch.trace(most_bytes))

    def layers(self) -> str:
        return self.loaded.layers()

    def kernels(self) -> dict[int, bytes]:
        return dict(enumerate(self.loaded.kernels()))

    def lifecycle(self) -> Lifecycle:
        return _Lifecycle(self)

    def _stays_on_device(self, name: str, tensor: tensors.Tensor) -> bool:
        port = self.signature.inputs.get(name)
        if not (self.has_torch and port and tensors.is_torch(tensor) and tensor.is_cuda and tensor.numel()):
            return False
        return tensors.dtype_of(tensor) == port.dtype and port.admits(tensor.shape)

    def _prepare(self, inputs: Mapping[str, np.ndarray], profile: int) -> Bindings:
        whole = {name: array for name, array in inputs.items() if name not in self.placed}
        if self.signature.ranks > 1 and len(set(shapes := self.world.allgather(_shapes(whole, profile)))) > 1:
            raise RunError(f"the ranks run one sharded engine on different shapes: {shapes}. Give all the same shapes.")
        given = {
            name: self.gpu.buffer_of(array) if tensors.is_torch(array) else to_target(array)
            for name, array in inputs.items()
        }
        return _Bindings(self, self.loaded.prepare(given, profile, list(self.signature.outputs)))

    def close(self) -> None:
        if self._closed:
            return
        super().close()
        self.loaded.close()
        if self.has_torch:
            self.gpu.empty_pool()


def _shapes(inputs: Mapping[str, np.ndarray], profile: int) -> str:
    return f"{sorted(tuple(array.shape) for array in inputs.values())} in profile {profile}"


class _Bindings:
    def __init__(self, engine: TensorRTEngine, launch: "target.Launch") -> None:
        self._engine = engine
        self.launch = launch

    def run(self) -> float:
        return self.launch.run()

    def blank(self) -> None:
        self.launch.blank()

    def stopwatch(self, *, flush_l2: bool = False) -> Stopwatch:
        return _WithClocks(self.launch.stopwatch(flush_l2=flush_l2), self._engine.gpu.uuid)

    def outputs(self, on_device: bool) -> dict[str, tensors.Tensor]:
        if not (on_device and self._engine.has_torch):
            return all_from_target(self.launch.outputs())
        from trtconform.backends.tensorrt.torch_gpu import tensor_of

        outputs = {}
        for name in self._engine.signature.outputs:
            buffer = self.launch.buffer(name)
            tensor = tensor_of(buffer)
            outputs[name] = from_target(buffer.read()) if tensor is None else tensor
        return outputs


class _WithClocks:
    """A stopwatch whose `state` comes from NVML."""

    def __init__(self, watch: Stopwatch, uuid: str) -> None:
        self.iterate = watch.iterate
        self.control = watch.control
        self.facts = watch.facts
        self._uuid = uuid

    def state(self) -> dict[str, Any]:
        return clocks.read(self._uuid)


class _Lifecycle:
    def __init__(self, engine: TensorRTEngine) -> None:
        self._signature = engine.signature
        self._stages = sessions.session().lifecycle(engine.loaded, list(engine.signature.outputs))

    def _through(self, stage: Any, runs: Runs) -> Outputs:
        signature = self._signature
        conformed = [(signature.conform(inputs), preferred) for inputs, preferred in runs]
        plain = [(all_to_target(inputs), signature.profile_for(inputs, preferred)) for inputs, preferred in conformed]
        for index, outputs in stage(plain):
            yield index, all_from_target(outputs)

    def in_turns(self, runs: Runs) -> Outputs:
        return self._through(self._stages.in_turns, runs)

    def at_once(self, runs: Runs) -> Outputs:
        return self._through(self._stages.at_once, runs)

    def replayed(self, runs: Runs) -> Outputs:
        return self._through(self._stages.replayed, runs)

    def stream_weights(self, share: float) -> None:
        self._stages.stream_weights(share)

    def refit(self, model: ir.Model) -> None:
        with saving.serialized(model) as source:
            self._stages.refit(source)
