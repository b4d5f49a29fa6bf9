"""TensorRT's log: passed on to Python's logging, and kept for error messages."""

import logging
from collections import deque

from trtconform.backends.tensorrt.compat import NAME, trt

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

    def log(self, severity: object, message: str) -> None:
        level = _LEVELS.get(severity, logging.DEBUG)
        if level >= logging.WARNING:
            self.recent.append((level, message.strip()))
        _python_log.log(level, "%s", message)

    def clear(self) -> None:
        self.recent.clear()

    @property
    def has_errors(self) -> bool:
        return any(level >= logging.ERROR for level, _ in self.recent)

    def explain(self, problem: str) -> str:
        """`problem`, followed by what TensorRT has said since the log was last cleared."""
        lines = [
            f"  [{logging.getLevelName(level).lower()}] {message}" for level, message in dict.fromkeys(self.recent)
        ]
        return "\n".join([problem, f"{NAME}'s log:", *lines]) if lines else problem


LOG = Log()
"""TensorRT keeps the first logger it is given for the life of the process."""
