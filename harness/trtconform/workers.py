"""Long-lived processes for work that may crash or hang. Either costs one job, and a new process takes the next."""

import contextlib
import ctypes
import faulthandler
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from typing import Any, Self, TypeVar

from trtconform.ranks.launched import without_launcher
from trtconform.ranks.naming import name_exit

T = TypeVar("T")
R = TypeVar("R")
_PR_SET_PDEATHSIG = 1
_START_SECONDS = 120.0
_spoiled = False


@dataclass(frozen=True)
class Lost:
    """The outcome of a job whose process did not answer."""

    timed_out: bool
    text: str


def retire() -> None:
    """Called in a job whose process is no longer sound, as after a CUDA error."""
    global _spoiled
    _spoiled = True


class _Worker:
    def __init__(self, python: str, environment: Mapping[str, str]) -> None:
        self.pipe, theirs = Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [python, "-c", f"from trtconform.workers import serve; serve({theirs.fileno()})"],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            pass_fds=[theirs.fileno()],
        )
        theirs.close()
        self.sound = True

    def call(self, function: Callable[..., R], arguments: tuple[Any, ...], timeout: float) -> R | Lost:
        seen, self.sound = os.fstat(self._log.fileno()).st_size, False
        try:
            self.pipe.send_bytes(pickle.dumps((function, arguments)))
            if not self.pipe.poll(timeout):
                return Lost(True, f"did not finish in {timeout:g} s")
            result, error, self.sound = pickle.loads(self.pipe.recv_bytes())
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(10)
            output = os.pread(self._log.fileno(), 1 << 16, seen).decode(errors="replace").partition("Fatal Python")[0]
            return Lost(False, f"the process {name_exit(self.process.returncode or 0)}\n{output[-600:]}".strip())
        if error:
            raise error
        return result

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self.pipe.close()
        self._log.close()


class Workers:
    """Each process first calls `prepare`, which has time of its own for imports."""

    def __init__(
        self,
        count: int,
        prepare: Callable[[], object],
        environment: Mapping[str, str] | None = None,
        *,
        python: str | None = None,
    ) -> None:
        self.count, self._prepare, self._python = count, prepare, python or sys.executable
        path = {} if python else {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        self._environment = without_launcher(os.environ) | path | dict(environment or {})
        self._idle: queue.LifoQueue[_Worker | None] = queue.LifoQueue()
        self._all: set[_Worker] = set()
        self._threads = ThreadPoolExecutor(count)
        # A process ends with the thread that started it, so all are started by one that lasts.
        self._starter = ThreadPoolExecutor(1)
        for _ in range(count):
            self._idle.put(None)

    def warm_up(self) -> None:
        """Start all processes now, in the background."""
        for _ in range(self.count):
            self._threads.submit(self.call, os.getpid, timeout=_START_SECONDS)

    def call(self, function: Callable[..., R], *arguments: Any, timeout: float) -> R | Lost:
        """Any thread may call this. `function` is at the top level of a module; what it raises is raised here."""
        worker = self._idle.get()
        try:
            if worker is None:
                self._all.add(worker := self._starter.submit(_Worker, self._python, self._environment).result())
                if isinstance(lost := worker.call(self._prepare, (), _START_SECONDS), Lost):
                    return lost
            return worker.call(function, arguments, timeout)
        finally:
            if worker and not worker.sound:
                self._all.discard(worker)
                worker.close()
            self._idle.put(worker if worker and worker.sound else None)

    def map(self, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Run `work`, which uses `call`, in as many threads as there are processes."""
        return list(self._threads.map(work, items))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._starter.shutdown()
        for worker in list(self._all):
            worker.process.kill()
        self._threads.shutdown()
        for worker in list(self._all):
            worker.close()


def serve(descriptor: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    faulthandler.enable()
    pipe = Connection(descriptor)
    with contextlib.suppress(EOFError):
        while True:
            function, arguments = pickle.loads(pipe.recv_bytes())
            try:
                answer = pickle.dumps((function(*arguments), None, not _spoiled))
            except Exception as error:
                answer = pickle.dumps((None, error, not _spoiled))
            pipe.send_bytes(answer)
