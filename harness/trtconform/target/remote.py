"""A `Session` in another process, which may be that of another Python. A crash there is an error here."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import queue
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from .. import errors
from ..errors import BuildError, RunError, SetupError, TrtconformError
from ..status import Status
from . import wire

_START = """\
import sys, types
if sys.version_info < (3, 8):
    sys.exit("it is Python %d.%d, and 3.8 is the oldest that will do" % sys.version_info[:2])
sys.path[:] = [entry for entry in sys.path if entry]
top = sys.modules["trtconform_target"] = types.ModuleType("trtconform_target")
top.__path__ = [sys.argv[1]]
try:
    from trtconform_target.target.server import serve
except ImportError as error:
    sys.exit(str(error))
serve()
"""
"""It imports this package from where it lies, without the rest of trtconform."""
_START_SECONDS = 120.0
_QUOTED_BYTES = 2000


class Remote:
    """The process, and the pipes to it.

    Args:
        python: Its interpreter.
        environment: Its variables.
        timeout: The seconds after which a call that shows no progress counts as hung.
        on_progress: As for `Session`.
    """

    def __init__(
        self,
        python: str,
        environment: Mapping[str, str] = os.environ,
        timeout: float = math.inf,
        on_progress: Callable[[], object] = lambda: None,
    ) -> None:
        self._python = python
        self._timeout = timeout
        self._on_progress = on_progress
        self._printed = tempfile.TemporaryFile()  # noqa: SIM115
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._turn = threading.Lock()
        self._released: list[int] = []
        command = [python, "-B", "-c", _START, str(Path(__file__).parents[1])]
        try:
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._printed, env=environment
            )
        except OSError as error:
            self._printed.close()
            raise SetupError(f"cannot start {python}: {error.strerror}. Name a Python that has TensorRT.") from None
        threading.Thread(target=self._listen, daemon=True).start()
        try:
            self.session: Any = self._answer("start", _START_SECONDS)
            """It has the methods of `Session`."""
        except RunError as error:
            raise SetupError(f"{error}\nName a Python of 3.8 or later that has TensorRT and NumPy.") from None
        except BaseException:
            self.close()
            raise

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def _listen(self) -> None:
        with self._process.stdout as pipe, contextlib.suppress(EOFError, OSError, TypeError, ValueError):  # type: ignore[union-attr]
            while True:
                self._answers.put(wire.receive(pipe))
        self._answers.put(None)

    def call(self, number: int, method: str, *arguments: Any, **named: Any) -> Any:
        """Call a method of an object there."""
        with self._turn:
            if not self.is_alive:
                raise RunError(f"the TensorRT of {self._python} has ended, and its engines with it. Build them again.")
            blobs: list[Any] = []
            request = wire.encode([number, method, arguments, named], blobs, lambda proxy: proxy._number)
            released = [self._released.pop() for _ in range(len(self._released))]
            with contextlib.suppress(OSError):  # the answer says what has become of it
                wire.send(self._process.stdin, {"call": request, "released": released}, blobs)  # type: ignore[arg-type]
            return self._answer(method, self._timeout)

    def _answer(self, method: str, timeout: float) -> Any:
        while True:
            try:
                message = self._answers.get(timeout=None if math.isinf(timeout) else timeout)
            except queue.Empty:
                raise self._lost(method, f"showed no progress for {timeout:g} s", Status.TIMED_OUT) from None
            except BaseException:  # its answer would be taken for that of the next call
                self.close()
                raise
            if message is None:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(5)
                raise self._lost(method, f"ended with the code {self._process.returncode}", Status.CRASHED)
            content, blobs = message
            if "result" in content:
                return wire.decode(content["result"], blobs.__getitem__, lambda number: Proxy(self, number))
            if "error" in content:
                kind, text, failure = content["error"]
                raise getattr(errors, kind)(text, failure=failure and Status(failure))
            self._on_progress()

    def _lost(self, method: str, how: str, failure: Status) -> TrtconformError:
        self._printed.seek(max(0, self._printed.seek(0, os.SEEK_END) - _QUOTED_BYTES))
        printed = self._printed.read().decode(errors="replace").strip()
        self.close()
        text = f"{self._python} {how}, in the step {method!r}." + (f" It printed:\n{printed}" if printed else "")
        return (BuildError if method == "build" else RunError)(text, failure=failure)

    def release(self, number: int) -> None:
        """Have an object freed there, with the next call."""
        self._released.append(number)

    def close(self) -> None:
        """End the process."""
        self._process.kill()
        self._process.wait()
        with contextlib.suppress(OSError):
            self._process.stdin.close()  # type: ignore[union-attr]
        self._printed.close()


class Proxy:
    """Stands for an object in the other process. It has that object's methods, and none of its attributes."""

    def __init__(self, remote: Remote, number: int) -> None:
        self._remote = remote
        self._number = number

    def __getattr__(self, method: str) -> Any:
        return functools.partial(self._call, method)

    def _call(self, method: str, *arguments: Any, **named: Any) -> Any:
        if method == "close" and not self._remote.is_alive:
            return None
        return self._remote.call(self._number, method, *arguments, **named)

    def __iter__(self) -> Iterator[Any]:
        """For a generator."""
        try:
            yield from iter(functools.partial(self._call, "next"), None)
        finally:
            self.close()

    def __del__(self) -> None:
        self._remote.release(self._number)
