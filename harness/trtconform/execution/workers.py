"""Long-lived processes for work that may crash or hang. Either costs one job, and a new process takes the next."""

import contextlib
import faulthandler
import os
import pickle
import queue
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any, Self, TypeVar

from trtconform.execution.launched import without_launcher
from trtconform.execution.launcher import find_launcher
from trtconform.execution.lifetime import end_with_parent
from trtconform.execution.naming import name_exit
from trtconform.execution.world import World

T = TypeVar("T")
R = TypeVar("R")
_START_SECONDS = 120.0
_FOR_EVER = 2e6
"""Seconds. The system takes no longer wait."""
_spoiled = False
_world = World()


@dataclass(frozen=True)
class Lost:
    """The outcome of a job whose process did not answer."""

    timed_out: bool
    text: str
    started: bool = True
    """False if the process was lost before it came to the job."""


def retire() -> None:
    """Called in a job whose process is no longer sound, as after a CUDA error."""
    global _spoiled
    _spoiled = True


def world() -> World:
    """Called in a job: the ranks that run it together."""
    return _world


class _Worker:
    def __init__(self, python: str, environment: Mapping[str, str], ranks: int) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.sound = True

        def command(function: str, *arguments: object) -> list[str]:
            return [python, "-c", f"from trtconform.execution.workers import {function}; {function}(*{arguments!r})"]

        def start(words: list[str], *descriptors: int) -> subprocess.Popen[bytes]:
            streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": self._log, "stderr": self._log}
            return subprocess.Popen(words, env=environment, pass_fds=descriptors, **streams)

        if ranks == 1:
            ours, theirs = Pipe()
            self.pipes, self.process = [ours], start(command("serve", theirs.fileno()), theirs.fileno())
            theirs.close()
            return
        # A launcher passes on no open file, so the ranks call back. Only this user can enter the folder.
        with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address := str(Path(folder, "ranks")))
            listener.listen(ranks)
            launch = [*find_launcher().starting(ranks), *command("serve_ranks", address)]
            self.process, deadline = start(command("become", launch)), time.monotonic() + _START_SECONDS
            self.pipes = [self._accept(listener, deadline) for _ in range(ranks)]

    def _accept(self, listener: socket.socket, deadline: float) -> Connection:
        """If the rank does not start, a connection whose other end is closed."""
        listener.settimeout(0.1)
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(TimeoutError):
                return Connection(listener.accept()[0].detach())
        return Pipe()[0]

    def call(self, function: Callable[..., R], arguments: tuple[Any, ...], timeout: float) -> R | Lost:
        """The first rank that fails or retires answers for all, since the others may be waiting for it."""
        seen, self.sound = os.fstat(self._log.fileno()).st_size, False
        job, waiting, deadline = pickle.dumps((function, arguments)), list(self.pipes), time.monotonic() + timeout
        try:
            for pipe in self.pipes:
                pipe.send_bytes(job)
            while waiting:
                if not (ready := wait(waiting, deadline - time.monotonic() if timeout < _FOR_EVER else None)):
                    return Lost(True, f"did not finish in {timeout:g} s")
                result, error, sound = pickle.loads(waiting.pop(waiting.index(ready[0])).recv_bytes())  # type: ignore[arg-type]
                if error or not sound:
                    break
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(10)
            output = os.pread(self._log.fileno(), 1 << 16, seen).decode(errors="replace").partition("Fatal Python")[0]
            return Lost(False, f"the process {name_exit(self.process.returncode or 0)}\n{output[-600:]}".strip())
        self.sound = sound and not waiting
        if error:
            raise error
        return result

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        for pipe in self.pipes:
            pipe.close()
        self._log.close()


class Workers:
    """Each process first calls `prepare`, which has time of its own for imports.

    With several `ranks`, a worker is that many MPI processes. All run each job, and must come to the same result.
    """

    def __init__(
        self,
        count: int,
        prepare: Callable[[], object],
        environment: Mapping[str, str] | None = None,
        *,
        python: str | None = None,
        ranks: int = 1,
    ) -> None:
        self.ranks = ranks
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
                worker = self._starter.submit(_Worker, self._python, self._environment, self.ranks).result()
                self._all.add(worker)
                if isinstance(lost := worker.call(self._prepare, (), _START_SECONDS), Lost):
                    return Lost(lost.timed_out, lost.text, started=False)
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
    end_with_parent()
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


def serve_ranks(address: str) -> None:
    from mpi4py import MPI

    from trtconform.execution.comm import duplicate

    global _world
    _world = World(duplicate(MPI.COMM_WORLD))
    (connection := socket.socket(socket.AF_UNIX)).connect(address)
    serve(connection.detach())


def become(command: list[str]) -> None:
    end_with_parent()
    os.execvp(command[0], command)
