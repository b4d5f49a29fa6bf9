"""Timing an engine by CUDA events, without the time that the host takes to queue it."""

import math
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any, Protocol

import torch

from trtconform.backends import clocks
from trtconform.backends.base import Lap
from trtconform.backends.tensorrt.log import LOG
from trtconform.errors import TrtconformError

_SHORT_BELOW = 1e-3
"""Seconds. A shorter engine is repeated in a CUDA graph until it takes that long."""
_MOST_REPEATS = 64
_CYCLES_PER_SECOND = 2e9
_LEAST_HOLD, _LONGEST_HOLD = 3e-4, 0.02
_CONTROL_SIDE = 2048
_graph_overheads: dict[str, float] = {}


class Timed(Protocol):
    stream: torch.cuda.Stream

    def timed(self, work: Callable[[], object], before: Callable[[], object]) -> float: ...

    def queue(self) -> None: ...


class GpuStopwatch:
    """The stream is held up while a round is queued, so its kernels follow the first event without a gap."""

    def __init__(
        self, engine: Timed, *, flush_l2: bool, capturable: bool, memory: int, agree: Callable[[float], float]
    ) -> None:
        """`agree` gives the largest of all ranks' values."""
        self._engine, self._memory, device = engine, memory, engine.stream.device
        properties = torch.cuda.get_device_properties(device)
        self._uuid = f"GPU-{properties.uuid}"
        self._flood = torch.empty(2 * properties.L2_cache_size, dtype=torch.uint8, device=device) if flush_l2 else None
        self._operand = torch.ones(_CONTROL_SIDE, _CONTROL_SIDE, dtype=torch.float16, device=device)
        self._work: Callable[[], object] = engine.queue
        self._hold, self._overhead, self._repeats, self._in_graph = 0.0, 0.0, 1, False
        first = [self.lap() for _ in range(3)]
        self._enqueue = min(each.enqueue for each in first)
        self._hold = agree(min(_LONGEST_HOLD, 2 * self._enqueue + _LEAST_HOLD))
        self._overhead = self._typical(lambda: None)
        if (seconds := self.lap().seconds) < _SHORT_BELOW and capturable:
            self._use_graph(1 if flush_l2 else min(_MOST_REPEATS, math.ceil(_SHORT_BELOW / max(seconds, 1e-6))))

    def _captured(self, work: Callable[[], object], repeats: int) -> Callable[[], object]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._engine.stream), warnings.catch_warnings(action="ignore"):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                for _ in range(repeats):
                    work()
            finally:
                graph.capture_end()
        return lambda: self._on_stream(graph.replay)

    def _use_graph(self, repeats: int) -> None:
        """An engine that waits for the host cannot be captured, and is then timed as a long one is."""
        try:
            self._work = self._captured(self._engine.queue, repeats)
        except (RuntimeError, TrtconformError):
            LOG.clear()
            return
        self._repeats, self._in_graph, self._hold = repeats, True, _LEAST_HOLD
        if self._uuid not in _graph_overheads:  # what one small kernel takes beyond its share of many
            one, many = (
                self._typical(self._captured(lambda: torch.cuda._sleep(2000), n)) for n in (1, _MOST_REPEATS + 1)
            )
            _graph_overheads[self._uuid] = self._overhead + one - (many - one) / _MOST_REPEATS
        self._overhead = _graph_overheads[self._uuid]

    def _typical(self, work: Callable[[], object]) -> float:
        return statistics.median(self._between_events(work) for _ in range(9))

    def _on_stream(self, work: Callable[[], object]) -> None:
        with torch.cuda.stream(self._engine.stream):
            work()

    def _prepare(self) -> None:
        with torch.cuda.stream(self._engine.stream):
            if self._flood is not None:
                self._flood.max()  # reading leaves no dirty lines for the engine to write back
            torch.cuda._sleep(int(self._hold * _CYCLES_PER_SECOND))

    def _between_events(self, work: Callable[[], object]) -> float:
        return self._engine.timed(work, self._prepare) - self._overhead

    def lap(self) -> Lap:
        marks = []

        def work() -> None:
            marks.append(time.perf_counter())
            self._work()
            marks.append(time.perf_counter())

        seconds = max(self._between_events(work), 1e-9) / self._repeats
        return Lap(seconds, self._enqueue if self._in_graph else marks[1] - marks[0])

    def control(self) -> float:
        return self._between_events(lambda: self._on_stream(lambda: [self._operand @ self._operand for _ in range(2)]))

    def state(self) -> dict[str, Any]:
        return clocks.read(self._uuid)

    def facts(self) -> dict[str, Any]:
        return {
            "l2": "warm" if self._flood is None else "flushed",
            "cuda_graph": self._repeats if self._in_graph else 0,
            "device_bytes": self._memory,
        }
