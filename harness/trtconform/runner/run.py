"""Running cases in supervised processes, where a crash or a hang of TensorRT is a result."""

import dataclasses
import math
import os
import threading
import time
from pathlib import Path
from typing import Any, Self

from trtconform._util import resources
from trtconform.backends import choice, machine, sessions
from trtconform.backends.plan_probe import probe
from trtconform.backends.plugin_loading import PortablePlugins
from trtconform.case import Case
from trtconform.diagnose.diagnosing import of_a_lost_worker
from trtconform.diagnose.message import closing_lines
from trtconform.errors import InputError
from trtconform.model.precision import Precision
from trtconform.model.result import BUILD_ONLY, CaseResult, Error, merge
from trtconform.pipeline import Options
from trtconform.prepare.conversion import resolved
from trtconform.prepare.refusals import refuse_unusable
from trtconform.prepare.sharding import steps_on
from trtconform.processes.executor import Executor, WorkerLost
from trtconform.processes.job import JUDGING
from trtconform.reference.oracle import cost, devices
from trtconform.runner import worker
from trtconform.runner.workers import open_executor
from trtconform.sources.opening import open_case
from trtconform.status import Status

MOST_WORKERS = 16
USUAL_TIMEOUT = 3600.0
_LEAST_JUDGING_SECONDS = 300.0


def run(
    case: Case | str | os.PathLike[str],
    precision: Precision | str = "fp16",
    *,
    ranks: int | None = None,
    backend: str = "auto",
    timeout: float = USUAL_TIMEOUT,
) -> CaseResult:
    """Build a case's engine, run its steps and judge every output, in processes of their own.

    Args:
        case: A `Case`, or the path of an ONNX model or a case file. For a model, the inputs are generated.
        precision: ``"fp32"``, ``"tf32"``, ``"fp16"`` or ``"bf16"``.
        ranks: How many MPI ranks to start. By default as many as a graph that came sharded is made for, the most
            that a case file names, 2 for any other case that is to be sharded, and else 1.
        backend: ``"tensorrt"``, ``"cpu"``, or ``"auto"``, which is TensorRT where there is a GPU.
        timeout: The seconds after which the build, or one step, counts as hung.

    Returns:
        The result. A refused graph, a wrong output, a crash and a hang are all results.

    Raises:
        TrtconformError: The case, an argument or this machine cannot be used.

    Example:
        >>> result = trtconform.run("model.onnx", "bf16")
        >>> assert result.passed, str(result)
    """
    precision = Precision.parse(precision)
    backend = choice.resolve(backend)
    if ranks is not None and (type(ranks) is not int or ranks < 1):
        raise InputError(f"ranks is {ranks!r}. Give a whole number from 1 up.")
    if not isinstance(timeout, int | float) or not timeout > 0:
        raise InputError(f"timeout is {timeout!r}. Give a number of seconds above 0, or math.inf.")
    if isinstance(case, str | os.PathLike):
        case, ranks = open_case(case, precision, ranks)
    elif not isinstance(case, Case):
        raise InputError(f"case is a {type(case).__name__}. Give a Case, or the path of a model or a case file.")
    ranks = ranks or (2 if case.shard or case.sharding else 1)
    with Runner(backend) as runner:
        return runner.run(case, precision, ranks=ranks, timeout=timeout)


class Runner:
    """`run` for many cases: it keeps its processes, and any thread may use it.

    Args:
        backend: ``tensorrt``, ``cpu``, or `BUILD_ONLY`.
        workers: The most cases to run at once.
        searching: For a search for faults: cache no plans, and keep the tensors of a failure.
        started: An executor that `open_executor` made for this backend, with its defaults.
    """

    def __init__(
        self, backend: str, *, workers: int = 1, searching: bool = False, started: Executor | None = None
    ) -> None:
        self.backend = backend
        self.workers = max(1, min(workers, resources.cores(), _most_on_the_gpu() if backend == "tensorrt" else workers))
        self._searching = searching
        self._executors: dict[tuple[bool, int], Executor] = {(False, 1): started} if started else {}
        self._lock = threading.Lock()
        self._closed = False

    @classmethod
    def for_search(cls, backend: str, workers: int | None = None) -> "Runner":
        """One that tries TensorRT itself. Beside the cpu backend, TensorRT only builds.

        A builder that times tactics has the GPU to itself, unless more `workers` are asked for.
        """
        usual = 1 if backend == "tensorrt" and sessions.times_tactics() else MOST_WORKERS
        return cls(backend if backend == "tensorrt" else BUILD_ONLY, workers=workers or usual, searching=True)

    def executor(self, precision: Precision, ranks: int = 1) -> Executor:
        """tf32 needs processes of its own. Ranks get few, as they keep a GPU busy while they wait for each other."""
        with_tf32 = precision == Precision.TF32
        with self._lock:
            if (with_tf32, ranks) not in self._executors:
                self._executors[with_tf32, ranks] = open_executor(
                    self.backend,
                    with_tf32=with_tf32,
                    ranks=ranks,
                    processes=self.workers if ranks == 1 else max(1, self.workers // (4 * ranks)),
                    cache_plans=not self._searching,
                    busy_gpu=self.workers > 1,
                )
            if self._closed:
                self._executors[with_tf32, ranks].close()
            return self._executors[with_tf32, ranks]

    def warm_up(self, case: Case, precision: Precision) -> None:
        """Start all workers in the background. For a heavy case, they and this process start the reference's GPU."""
        is_heavy = self.backend == "tensorrt" and cost.is_heavy(case.graph, {})
        self.executor(precision).warm_up(devices.start if is_heavy else os.getpid)
        if is_heavy:
            threading.Thread(target=devices.start).start()

    def run(
        self,
        case: Case,
        precision: Precision,
        *,
        ranks: int = 1,
        timeout: float = math.inf,
        **how: Any,
    ) -> CaseResult:
        """As the function `run`. `how` are further fields of `Options`."""
        start = time.monotonic()
        case = resolved(case)
        if case.ranks > 1 and ranks not in (1, case.ranks):
            raise InputError(f"case {case.name!r} is sharded for {case.ranks} ranks, not {ranks}. Use {case.ranks}.")
        ranks = max(ranks, case.ranks)
        if self.backend != BUILD_ONLY:
            refuse_unusable(case)  # before any process is started
            steps_on(case, ranks)
        case.register_plugins()
        plugins = PortablePlugins.of(case.graphs, creators=self.backend != "cpu")
        judging_timeout = max(timeout, _LEAST_JUDGING_SECONDS) if self._searching else None
        options = Options(searching=self._searching, judging_timeout=judging_timeout, **how)
        sent = case.replace(plugins=()) if case.plugins else case
        arguments = (sent, precision, self.backend, plugins, options)
        try:
            executor = self.executor(self._setting_for(case, precision, plugins, timeout), ranks)
            results = executor.call(worker.run_job, *arguments, timeout=timeout)
        except WorkerLost as lost:
            error = self._error_of(lost, case, precision)
            result = CaseResult(ranks=ranks, workload=case.name, precision=precision, backend=self.backend, error=error)
            return result.replace(seconds=time.monotonic() - start)
        return CaseResult(**merge([vars(result) for result in results]))

    def _error_of(self, lost: WorkerLost, case: Case, precision: Precision) -> Error:
        error = Error.of(lost)
        if lost.stage == JUDGING:
            return Error(error.kind, Status.NOT_JUDGED, f"the oracle failed: {lost}")
        diagnosis = of_a_lost_worker(case, precision, self.backend, lost.failure or Status.CRASHED)
        lines = [error.text, *([] if self._searching else closing_lines(diagnosis))]
        return dataclasses.replace(error, text="\n".join(lines), cause=diagnosis.cause)

    def _setting_for(self, case: Case, precision: Precision, plugins: PortablePlugins, timeout: float) -> Precision:
        """The precision whose processes a case runs in. A plan from elsewhere needs TF32 as its build had it."""
        if not case.engine or self.backend != "tensorrt":
            return Precision.TF32 if case.builder.allows_tf32 and precision != Precision.FP32 else precision
        return Precision.TF32 if probe(Path(case.engine), plugins, timeout).with_tf32 else Precision.FP32

    def close(self) -> None:
        """End the processes, and whatever they are running."""
        with self._lock:
            self._closed = True
            executors = list(self._executors.values())
        for executor in executors:
            executor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _most_on_the_gpu() -> int:
    """Each process is allowed 2 GiB of the GPU's memory, and 3 GiB of the host's."""
    return min(machine.gpu_memory() >> 31, resources.memory() // (3 << 30))
