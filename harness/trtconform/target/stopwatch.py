"""Timing an engine by CUDA events, without the time that the host takes to queue it."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any, Protocol

from ..errors import TrtconformError
from . import cuda
from .log import LOG
from .rounds import Iteration

_SHORT_BELOW = 1e-3
"""Seconds. A shorter engine runs as a CUDA graph, in which its kernels follow each other more closely."""
_LEAST_HOLD = 3e-4
_LONGEST_HOLD = 0.02
_MANY = 64
_overheads: dict[tuple[int, bool], float] = {}
"""What the events themselves add, by GPU and by whether they enclose a graph."""


class Timed(Protocol):
    """What a stopwatch needs of an engine with its inputs in place."""

    stream: cuda.Stream

    def timed(self, work: Callable[[], object], before: Callable[[], object]) -> float: ...

    def queue(self) -> None: ...

    def kernel_times(self) -> list[dict[str, Any]]: ...


class Stopwatch:
    """The stream is held up while a round is queued, so its kernels follow the first event without a gap."""

    def __init__(
        self, engine: Timed, *, flush_l2: bool, capturable: bool, memory: int, agree: Callable[[float], float]
    ) -> None:
        """`agree` gives the largest of all ranks' values."""
        self._engine = engine
        self._stream = engine.stream
        self._gpu = engine.stream.gpu
        self._memory = memory
        self._agree = agree
        self._flood = self._gpu.allocate(2 * self._gpu.l2_bytes) if flush_l2 else None
        self._replay: Callable[[], object] | None = None
        self._hold = 0.0
        self._overhead = 0.0
        first = [self.iterate() for _ in range(3)]
        self._enqueue = min(each.enqueue for each in first)
        if capturable and min(each.seconds for each in first) - self._enqueue < _SHORT_BELOW:
            try:
                self._replay = self._stream.captured(engine.queue)
            except (RuntimeError, TrtconformError):  # it waits for the host, and is timed as a long one is
                LOG.clear()
        self._hold = agree(_LEAST_HOLD if self._replay else min(_LONGEST_HOLD, 2 * self._enqueue + _LEAST_HOLD))
        self._overhead = self._own_overhead()

    def _own_overhead(self) -> float:
        """Around nothing or, for a graph, what one small kernel takes beyond its share of many."""

        def typical(work: Callable[[], object]) -> float:
            return statistics.median(self._between_events(work) for _ in range(15))

        key = (self._gpu.index, self._replay is not None)
        if not self._agree(key not in _overheads):  # each round is a step that all ranks take
            return _overheads[key]
        if self._replay:
            small = functools.partial(self._stream.hold_up, 1e-6)
            one = typical(self._stream.captured(small))
            many = typical(self._stream.captured(small, _MANY + 1))
            return _overheads.setdefault(key, one - (many - one) / _MANY)
        return _overheads.setdefault(key, typical(lambda: None))

    def _hold_up(self) -> None:
        if self._flood is not None:
            self._gpu.launch("read_all", self._stream, self._flood.address, 2 * self._gpu.l2_bytes)
        self._stream.hold_up(self._hold)

    def _between_events(self, work: Callable[[], object]) -> float:
        return max(self._engine.timed(work, self._hold_up) - self._overhead, 1e-9)

    def iterate(self) -> Iteration:
        if self._replay:
            return Iteration(self._between_events(self._replay), self._enqueue)
        marks = []

        def queue() -> None:
            marks.append(time.perf_counter())
            self._engine.queue()
            marks.append(time.perf_counter())

        return Iteration(self._between_events(queue), marks[1] - marks[0])

    def control(self) -> float:
        return self._between_events(lambda: self._gpu.control(self._stream))

    def state(self) -> dict[str, Any]:
        """Nothing: clocks come from NVML, which not every device has."""
        return {}

    def facts(self) -> dict[str, Any]:
        facts = {
            "l2": "warm" if self._flood is None else "flushed",
            "cuda_graph": self._replay is not None,
            "device_bytes": self._memory,
            "kernels": self._engine.kernel_times(),
        }
        return {**facts, "control_workload": self._gpu.control_workload} if self._gpu.control_workload else facts
