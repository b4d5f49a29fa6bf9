"""Running functions in supervised processes. A crash or a hang costs one job, and new processes take the next."""

import base64
import contextlib
import os
import pickle
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypeVar

import cloudpickle

from trtconform._util.cache import Cache
from trtconform.errors import PeerStopped, SetupError, TrtconformError
from trtconform.processes.naming import name_exit, name_ranks
from trtconform.processes.pool import RankPool
from trtconform.processes.rounds import Round, Timeouts, await_round, await_start
from trtconform.status import Status

T = TypeVar("T")
R = TypeVar("R")
_WORKER_MODULE = "trtconform.processes.job_worker"
_START_SECONDS = 120.0
_TAIL_CHARACTERS = 600


class WorkerLost(TrtconformError):
    """A job's process crashed or hung. `failure` is ``Status.CRASHED`` or ``Status.TIMED_OUT``."""

    stage: str | None = None
    """The last stage that the job named."""
    cause: str = ""
    """The first line of the message."""
    stacks: str = ""
    """After a hang: where each rank was."""


@dataclass
class Transcript:
    """What one job emitted and printed, rank after rank. It is filled however the job ends."""

    events: list[Any] = field(default_factory=list)
    output: str = ""


class Executor:
    """Runs jobs on up to `processes` sets of `ranks` processes. A set starts on demand, and is kept for later jobs.

    Args:
        ranks: how many MPI ranks run each job together.
        processes: how many jobs can run at once.
        prepare: called once in each new process, with time of its own for imports.
        environment: variables to add to those of this process.
        python: the interpreter of another environment, which needs the same release of trtconform.

    Example:
        with Executor(ranks=2) as executor:
            assert executor.call(lambda: job.world().rank, timeout=10) == [0, 1]
    """

    def __init__(
        self,
        *,
        ranks: int = 1,
        processes: int = 1,
        prepare: Callable[[], object] | None = None,
        environment: Mapping[str, str] | None = None,
        python: str | None = None,
    ) -> None:
        self.ranks = ranks
        self.processes = processes
        self._prepare = prepare
        self._python = python
        self._environment = dict(environment or {})
        self._threads = ThreadPoolExecutor(processes)
        self._slots = threading.Semaphore(processes)
        self._lock = threading.Lock()
        self._idle: list[_Worker] = []
        self._workers: set[_Worker] = set()
        self._closed = False

    def call(
        self, function: Callable[..., R], *arguments: Any, timeout: float, transcript: Transcript | None = None
    ) -> list[R]:
        """Every rank's result of ``function(*arguments)``, in rank order. Any thread may call this.

        Raises what the job raises, `WorkerLost` if it crashes or takes over `timeout` seconds, `SetupError` if no
        worker can be started, and `CancelledError` if the executor is closed first.
        """
        with self._slots:
            worker = self._take()
            try:
                if not worker.started:
                    worker.start(self._prepare)
                return worker.call(function, arguments, timeout, transcript)
            except (WorkerLost, SetupError):
                if self._closed:
                    raise CancelledError("the executor is closed") from None
                raise
            finally:
                self._put_back(worker)

    def map(self, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Run `work`, which uses `call`, in as many threads as there are processes."""
        return list(self._threads.map(work, items))

    def warm_up(self, first_job: Callable[[], object] = os.getpid) -> None:
        """Start all processes now, in the background."""
        for _ in range(self.processes):
            self._threads.submit(self.call, first_job, timeout=_START_SECONDS)

    def _take(self) -> "_Worker":
        with self._lock:
            if self._closed:
                raise CancelledError("the executor is closed")
            while self._idle:
                worker = self._idle.pop()
                if worker.is_alive():
                    return worker
                self._workers.remove(worker)
                worker.close()
            worker = _Worker(self.ranks, self.processes, self._environment, self._python)
            self._workers.add(worker)
            return worker

    def _put_back(self, worker: "_Worker") -> None:
        with self._lock:
            if worker.is_usable:
                self._idle.append(worker)
                return
            self._workers.remove(worker)
        worker.close()

    def close(self) -> None:
        """End all processes, and the jobs that they are running."""
        with self._lock:
            self._closed = True
            for worker in self._workers:
                worker.pool.kill()
        self._threads.shutdown(cancel_futures=True)
        with contextlib.ExitStack() as slots:
            for _ in range(self.processes):
                slots.enter_context(self._slots)
            while self._workers:
                self._workers.pop().close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _Worker:
    """One set of ranks. Jobs and answers are files, since they can be far too large for the channel."""

    def __init__(self, ranks: int, processes: int, environment: Mapping[str, str], python: str | None) -> None:
        self.started = False
        self.is_usable = False
        self._python = python
        self._last_was_clean = False
        if python is None:
            environment = {"PYTHONPATH": os.pathsep.join(self._search_path()), **environment}
        with contextlib.ExitStack() as stack:
            self._folder = stack.enter_context(Cache().scratch())
            self.pool = RankPool(_WORKER_MODULE, ranks, environment, python=python, pools=processes)
            stack.callback(self.pool.close)
            self._resources = stack.pop_all()

    def _search_path(self) -> list[str]:
        return [] if self._python else [str(Path(entry).absolute()) for entry in sys.path]

    def start(self, prepare: Callable[[], object] | None) -> None:
        outcome = await_start(self.pool, "ready", Timeouts(_START_SECONDS))
        try:
            if outcome.fault:
                raise _loss(outcome, self.pool.size)
            if prepare:
                self.call(prepare, (), _START_SECONDS)
        except Exception as error:
            self.is_usable = False
            if isinstance(error, SetupError):
                raise
            if self._python:
                message = f"{self._python} did not answer: {error}\nInstall this release of trtconform for it."
            else:
                message = f"a worker process could not be started: {error}\nRun `trtconform doctor`."
            raise SetupError(message) from error
        self._last_was_clean = False  # What `prepare` made may keep using its world.
        self.started = True

    def is_alive(self) -> bool:
        """A process that was killed between two jobs must not be put down to the second."""
        self.pool.events(0)
        return not self.pool.ended

    def call(
        self,
        function: Callable[..., R],
        arguments: tuple[Any, ...],
        timeout: float,
        transcript: Transcript | None = None,
    ) -> list[R]:
        path = self._folder / "job"
        self.is_usable = True
        try:
            _write(path, (function, arguments))
            self.is_usable = False
            self.pool.send(
                "job", job=path, path=self._search_path(), folder=Path.cwd(), last_was_clean=self._last_was_clean
            )
            outcome = await_round(self.pool, "done", Timeouts(timeout))
            if transcript:
                _transcribe(outcome, transcript)
            return self._results(outcome, path)
        finally:
            for file in self._folder.iterdir():
                file.unlink(missing_ok=True)

    def _results(self, outcome: Round, job: Path) -> list[Any]:
        if outcome.failure == Status.CRASHED:
            raise _loss(outcome, self.pool.size)
        endings = {rank: outcome.of_kind(rank, "done")[0] for rank in sorted(outcome.done)}
        self.is_usable = not outcome.fault and not any(ending["retired"] for ending in endings.values())
        errors = [_read(f"{job}.{rank}") for rank, ending in endings.items() if ending["raised"]]
        self._last_was_clean = not errors and not outcome.troubled
        for error in errors:
            if not isinstance(error, PeerStopped):
                raise error
        if outcome.fault:
            raise _loss(outcome, self.pool.size)
        if errors:
            raise errors[0]
        return [_read(f"{job}.{rank}") for rank in endings]

    def close(self) -> None:
        self._resources.close()


def _write(path: Path, value: object) -> None:
    try:
        with path.open("wb") as file:
            cloudpickle.dump(value, file)
    except OSError as error:
        raise SetupError(
            f"cannot write a job to {path.parent}: {error.strerror}. Free some space, or set TRTCONFORM_CACHE."
        ) from None


def _read(path: str) -> Any:
    with Path(path).open("rb") as file:
        return pickle.load(file)


def _transcribe(outcome: Round, transcript: Transcript) -> None:
    for rank in sorted(outcome.messages):
        transcript.events += [pickle.loads(base64.b64decode(event["data"])) for event in outcome.of_kind(rank, "event")]
        transcript.output += outcome.output(rank, "stdout") + outcome.output(rank, "stderr")


def _loss(outcome: Round, size: int) -> WorkerLost:
    cause = str(outcome.fault).partition("\n")[0]
    if outcome.failure == Status.TIMED_OUT:
        cause = f"did not finish in {outcome.limit:g} s"
        if size > 1:
            cause = f"{name_ranks(outcome.culprits)} {cause}"
    elif size == 1 and (code := outcome.exit_code(0)) is not None:
        cause = f"the process {name_exit(code)}"
    outputs = (outcome.output(rank, "stdout") + outcome.output(rank, "stderr") for rank in outcome.culprits)
    output = "".join(dict.fromkeys(outputs))
    tail = output.partition("Fatal Python")[0][-_TAIL_CHARACTERS:]
    error = WorkerLost(f"{cause}\n{tail}".strip(), failure=outcome.failure or Status.TIMED_OUT)
    error.stage = outcome.stage
    error.cause = cause
    error.stacks = outcome.stacks
    return error
