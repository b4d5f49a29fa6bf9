"""The other end of `remote.Remote`."""

from __future__ import annotations

import faulthandler
import itertools
import os
import queue
import sys
import threading
from collections.abc import Callable
from typing import Any

from ..errors import TrtconformError
from . import wire


class _Server:
    def __init__(self) -> None:
        self._pipe = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)  # what TensorRT or a plugin prints must not get among the answers
        self._writing = threading.Lock()
        self._objects: dict[int, Any] = {}
        self._numbers = itertools.count()
        self._requests: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def serve(self) -> None:
        threading.Thread(target=self._listen, daemon=True).start()
        self._answer(self._start)
        while True:
            self._take(*self._requests.get())

    def _start(self) -> Any:
        from .session import Session

        return Session(on_progress=lambda: self._send({"progress": True}))

    def _listen(self) -> None:
        """In a thread, so that this process ends with its client even while TensorRT is busy."""
        try:
            while True:
                self._requests.put(wire.receive(sys.stdin.buffer))
        finally:
            os._exit(0)

    def _take(self, content: Any, blobs: list[bytearray]) -> None:
        number, method, arguments, named = wire.decode(content["call"], blobs.__getitem__, self._objects.__getitem__)
        subject = self._objects[number]
        for released in content["released"]:
            del self._objects[released]
        if method == "next":
            self._answer(lambda: next(subject, None))
        else:
            self._answer(lambda: getattr(subject, method)(*arguments, **named))

    def _answer(self, work: Callable[[], Any]) -> None:
        blobs: list[Any] = []
        try:
            result = wire.encode(work(), blobs, self._keep)
        except TrtconformError as error:
            self._send({"error": [type(error).__name__, str(error), error.failure]})
        else:
            self._send({"result": result}, blobs)

    def _keep(self, value: Any) -> int:
        number = next(self._numbers)
        self._objects[number] = value
        return number

    def _send(self, content: Any, blobs: list[Any] | None = None) -> None:
        with self._writing:
            wire.send(self._pipe, content, blobs or ())


def serve() -> None:
    """Answer calls on the standard input, until that is closed."""
    faulthandler.enable(all_threads=False)
    try:
        _Server().serve()
    except BaseException:
        sys.excepthook(*sys.exc_info())
        sys.stderr.flush()
        os._exit(1)  # the thread that reads would keep the interpreter from ending in order
