"""Telling a long build from one that hangs."""

import time

from trtconform.backends.tensorrt.compat import trt
from trtconform.processes import job

_LEAST_SECONDS_BETWEEN = 1.0


class Heartbeat(trt.IProgressMonitor):  # type: ignore[misc]
    """Restarts the job's clock whenever the builder gets on, so that the time limit is on one step of the build."""

    def __init__(self) -> None:
        trt.IProgressMonitor.__init__(self)
        self._last = -_LEAST_SECONDS_BETWEEN

    def _beat(self) -> None:
        if time.monotonic() - self._last >= _LEAST_SECONDS_BETWEEN:
            self._last = time.monotonic()
            job.stage("building")

    def phase_start(self, name: str, parent: str | None, steps: int) -> None:
        self._beat()

    def step_complete(self, name: str, step: int) -> bool:
        self._beat()
        return True

    def phase_finish(self, name: str) -> None:
        self._beat()
