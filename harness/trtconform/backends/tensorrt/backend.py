"""The tensorrt backend. Building needs no torch, so this file imports it only when that is asked for."""

from pathlib import Path
from typing import Any
from weakref import WeakSet

from trtconform._util.cache import Cache
from trtconform.backends import machine, sessions
from trtconform.backends.base import GIVEN_PLAN, Engine, Plan
from trtconform.backends.tensorrt import nccl, prebuilt
from trtconform.backends.tensorrt.builder import TensorRTBuilder
from trtconform.backends.tensorrt.engine import TensorRTEngine
from trtconform.errors import RunError, SetupError
from trtconform.graph.signature import Signature
from trtconform.model.arithmetic import TENSOR_CORES
from trtconform.model.precision import Precision
from trtconform.processes.world import World
from trtconform.target import cuda, tf32

_ZIP = b"PK\x03\x04"
"""The plan of a graph that is cut at its plugins begins so."""


class TensorRTBackend(TensorRTBuilder):
    """Builds with TensorRT and runs on this rank's GPU.

    A `lazy` one saves the seconds that torch takes to start, until collectives or a plugin between engines need it.
    Without torch, as in another Python, tensors come and go through the host.
    """

    name = "tensorrt"
    arithmetic = TENSOR_CORES
    judges_kernels_by_default = True

    def __init__(self, cache: Cache | None = None, *, lazy: bool = False) -> None:
        self._gpu: cuda.Gpu | None = None
        self._has_torch = not lazy
        if self._has_torch and not sessions.other_python():
            _start_torch()
        super().__init__(cache)
        self.communicators = nccl.Communicators()
        self._engines: WeakSet[Engine] = WeakSet()

    def enter(self, world: World) -> bool:
        self.device = world.local.rank % len(machine.gpus())
        if world.size == 1 and self._gpu is None:  # a new process is on the first GPU
            return False
        self._has_torch |= world.size > 1
        gpu = self._take_gpu()
        if world.size == 1:
            return False
        # A scheduler may show each rank only its own GPU, so compare the GPUs themselves and not their count.
        shared = len(set(world.allgather(gpu.uuid))) < world.size
        self.shares_its_gpu |= shared
        nccl.configure(world, shared_gpu=shared)
        return shared

    def _take_gpu(self) -> cuda.Gpu:
        if sessions.other_python() or not self._has_torch:
            sessions.session().choose_index(self.device)
            self._gpu = cuda.Gpu(self.device)
            return self._gpu
        _start_torch().cuda.set_device(self.device)
        from trtconform.backends.tensorrt.torch_gpu import TorchGpu

        if not isinstance(self._gpu, TorchGpu) or self._gpu.index != self.device:
            self._gpu = TorchGpu(self.device)
        sessions.session().choose(self._gpu)
        return self._gpu

    def load(self, plan: Plan, signature: Signature, precision: Precision, world: World) -> Engine:
        self._has_torch |= _is_partitioned(plan)
        gpu = self._take_gpu()
        is_given = plan.origin == GIVEN_PLAN
        if not is_given:
            tf32.require(precision)
        try:
            loaded = _load(plan, signature, gpu)
        except RunError as error:
            if not is_given:
                raise
            raise RunError(f"{error}\n{tf32.advice_for_plans()}", failure=error.failure) from None
        if is_given:
            loaded.call_as(list(signature.inputs), list(signature.outputs))
        engine = TensorRTEngine(loaded, signature, world, gpu)
        self._engines.add(engine)
        return engine

    def open_plan(self, path: Path, model: Signature) -> tuple[Plan, Signature]:
        given = prebuilt.open_plan(path, model)
        return given.plan, given.signature

    def connect(self, engine: Engine) -> None:
        if isinstance(engine, TensorRTEngine) and engine.signature.ranks > 1:
            engine.set_communicator(self.communicators.of(engine.world))

    def is_usable(self) -> bool:
        return sessions.session().is_usable()

    def close(self) -> None:
        """Contexts first, then NCCL. MPI ends last, when the interpreter exits."""
        for engine in self._engines:
            engine.close()
        self.communicators.close()


def _start_torch() -> Any:
    import torch

    if not torch.cuda.is_available():
        raise SetupError(f"torch {torch.__version__} cannot use the GPU. Install a CUDA build that fits the driver.")
    return torch


def _is_partitioned(plan: Plan) -> bool:
    return bytes(plan.data[:4]) == _ZIP


def _load(plan: Plan, signature: Signature, gpu: cuda.Gpu) -> Any:
    if _is_partitioned(plan):
        from trtconform.backends.tensorrt.hosted import load_partitioned

        return load_partitioned(plan, gpu)
    kernels = None if plan.kernels is None else plan.kernels.get(0, b"")
    beside = plan.beside.loaded if isinstance(plan.beside, TensorRTEngine) else None
    loaded = sessions.session().load(plan.data, kernels, beside)
    if signature.ranks > 1:
        loaded.contexts[0].has_collectives = True
    return loaded
