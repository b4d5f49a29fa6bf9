"""TensorRT's log: passed on to Python's logging, and kept for error messages."""

from __future__ import annotations

import logging
import re
from collections import deque
from collections.abc import Callable

from ..errors import RunError
from . import cuda
from .compat import NAME, trt

OUT_OF_MEMORY = re.compile(r"out ?of ?memory|insufficient (device )?memory|could not be allocated", re.IGNORECASE)

_SEVERITY = trt.ILogger.Severity
_LEVELS = {
    _SEVERITY.INTERNAL_ERROR: logging.CRITICAL,
    _SEVERITY.ERROR: logging.ERROR,
    _SEVERITY.WARNING: logging.WARNING,
    _SEVERITY.INFO: logging.INFO,
}
_python_log = logging.getLogger("trtconform.tensorrt")
_python_log.addHandler(logging.NullHandler())


class Log(trt.ILogger):  # type: ignore[misc]
    """TensorRT's logger. It keeps the messages, so that an error can quote them."""

    def __init__(self) -> None:
        trt.ILogger.__init__(self)
        self.recent: deque[tuple[int, str]] = deque(maxlen=30)
        self.on_message: Callable[[], object] | None = None
        self.gpu: cuda.Gpu | None = None
        """The one whose memory a message may be about."""

    def log(self, severity: object, message: str) -> None:
        level = _LEVELS.get(severity, logging.DEBUG)
        if level >= logging.WARNING:
            self.recent.append((level, message.strip()))
        _python_log.log(level, "%s", message)
        if self.on_message:
            self.on_message()

    def clear(self) -> None:
        self.recent.clear()

    def drop(self, pattern: re.Pattern[str]) -> None:
        """Forget the messages in which it is found."""
        kept = [entry for entry in self.recent if not pattern.search(entry[1])]
        self.recent = deque(kept, self.recent.maxlen)

    @property
    def errors(self) -> list[str]:
        return [message for level, message in self.recent if level >= logging.ERROR]

    def mentions(self, text: str) -> bool:
        return any(text in message for _, message in self.recent)

    def explain(self, problem: str) -> str:
        """`problem`, followed by what TensorRT has said since the log was last cleared."""
        messages = dict.fromkeys(self.recent)
        if self.gpu and any(OUT_OF_MEMORY.search(message) for _, message in messages):
            problem = f"{problem} {self.gpu.memory_problem()}"
        lines = [f"  [{logging.getLevelName(level).lower()}] {message}" for level, message in messages]
        return "\n".join([problem, f"{NAME}'s log:", *lines]) if lines else problem


LOG = Log()
"""TensorRT keeps the first logger it is given for the life of the process."""


def require(succeeded: object, problem: str) -> None:
    """Raise a `RunError` with TensorRT's log, unless a call succeeded."""
    if not succeeded:
        raise RunError(LOG.explain(f"{NAME} {problem}"))
