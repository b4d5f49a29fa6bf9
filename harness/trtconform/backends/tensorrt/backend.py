"""The tensorrt backend. Building needs no torch, so this file imports it only when that is asked for."""

from pathlib import Path
from weakref import WeakSet

from trtconform._util.cache import Cache
from trtconform.backends import machine, tf32
from trtconform.backends.base import GIVEN_PLAN, Engine, Plan
from trtconform.backends.tensorrt import nccl, prebuilt
from trtconform.backends.tensorrt.builder import TensorRTBuilder
from trtconform.errors import RunError, SetupError
from trtconform.graph.signature import Signature
from trtconform.model.arithmetic import TENSOR_CORES
from trtconform.model.precision import Precision
from trtconform.processes.world import World


class TensorRTBackend(TensorRTBuilder):
    """Builds with TensorRT and runs on this rank's GPU.

    With `lazy`, torch is started for the first engine, unless the oracle has started it during the build.
    """

    name = "tensorrt"
    arithmetic = TENSOR_CORES
    judges_kernels_by_default = True

    def __init__(self, cache: Cache | None = None, *, lazy: bool = False) -> None:
        self._has_torch = False
        if not lazy:
            self._start_torch()
        super().__init__(cache)
        self.communicators = nccl.Communicators()
        self._engines: WeakSet[Engine] = WeakSet()

    def _start_torch(self) -> None:
        import torch

        if not torch.cuda.is_available():
            raise SetupError(
                f"torch {torch.__version__} cannot use the GPU. Install a CUDA build that fits the driver."
            )
        self._has_torch = True

    def enter(self, world: World) -> bool:
        self.device = world.local.rank % len(machine.gpus())
        if world.size == 1 and not self._has_torch:  # a new process is on the first GPU
            return False
        self._start_torch()
        import torch

        torch.cuda.set_device(self.device)
        if world.size == 1:
            return False
        # A scheduler may show each rank only its own GPU, so compare the GPUs themselves and not their count.
        shared = len(set(world.allgather(str(torch.cuda.get_device_properties(self.device).uuid)))) < world.size
        nccl.configure(world, shared_gpu=shared)
        return shared

    def load(self, plan: Plan, signature: Signature, precision: Precision, world: World) -> Engine:
        self._start_torch()
        from trtconform.backends.tensorrt.engine import TensorRTEngine

        given = plan.origin == GIVEN_PLAN
        if not given:
            tf32.require(precision)
        try:
            engine = TensorRTEngine(plan, signature, world, self.device)
        except RunError as error:
            if not given:
                raise
            raise RunError(f"{error}\n{tf32.advice_for_plans()}") from None
        self._engines.add(engine)
        return engine

    def open_plan(self, path: Path) -> tuple[Plan, Signature]:
        return prebuilt.open_plan(path)

    def connect(self, engine: Engine) -> None:
        from trtconform.backends.tensorrt.engine import TensorRTEngine

        if isinstance(engine, TensorRTEngine) and engine.signature.ranks > 1:
            engine.set_communicator(self.communicators.of(engine.world))

    def is_usable(self) -> bool:
        """After some errors CUDA does nothing more for this process."""
        import torch

        try:
            return bool(torch.ones(1, device=self.device).item())
        except RuntimeError:
            return False

    def close(self) -> None:
        """Contexts first, then NCCL. MPI ends last, when the interpreter exits."""
        for engine in self._engines:
            engine.close()
        self.communicators.close()
