"""Timing on the cpu backend."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from trtconform.target.rounds import Iteration

_OPERAND = np.linspace(0, 1, 64 * 64, dtype=np.float32).reshape(64, 64)
"""So small that BLAS uses one thread."""


def _waited() -> float:
    """How long this thread has waited for a core, where Linux says."""
    try:
        return int(Path("/proc/thread-self/schedstat").read_bytes().split()[1]) / 1e9
    except (OSError, IndexError):
        return 0.0


def _on_a_core(timed: Callable[[], float]) -> float:
    """A run's seconds, less those in which the core was another process's."""
    start = time.perf_counter()
    before = _waited()
    seconds = timed()
    waited = _waited() - before
    return min(seconds, max(time.perf_counter() - start - waited, 1e-9)) if waited else seconds


def _control() -> float:
    start = time.perf_counter()
    for _ in range(24):
        _OPERAND @ _OPERAND
    return time.perf_counter() - start


class HostStopwatch:
    """Times by the host's clock, without the time spent waiting for a core."""

    def __init__(self, run: Callable[[], float]) -> None:
        self._run = run

    def iterate(self) -> Iteration:
        return Iteration(_on_a_core(self._run), 0.0)

    def control(self) -> float:
        return _on_a_core(_control)

    def state(self) -> dict[str, Any]:
        return {}

    def facts(self) -> dict[str, Any]:
        return {"l2": "warm", "cuda_graph": False, "device_bytes": None}
