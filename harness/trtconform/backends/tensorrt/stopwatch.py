"""Timing an engine by CUDA events, without the time that the host takes to queue it."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any, Protocol

import torch

from trtconform.backends import clocks
from trtconform.backends.base import Iteration
from trtconform.backends.tensorrt import streams
from trtconform.backends.tensorrt.log import LOG
from trtconform.backends.tensorrt.streams import Work
from trtconform.errors import TrtconformError

_SHORT_BELOW = 1e-3
"""Seconds. A shorter engine runs as a CUDA graph, in which its kernels follow each other more closely."""
_LEAST_HOLD = 3e-4
_LONGEST_HOLD = 0.02
_CONTROL_SIDE = 2048
_MANY = 64
_overheads: dict[tuple[str, bool], float] = {}
"""What the events themselves add, by GPU and by whether they enclose a graph."""


class Timed(Protocol):
    """What a stopwatch needs of an engine with its inputs in place."""

    stream: torch.cuda.Stream

    def timed(self, work: Work, before: Work) -> float: ...

    def queue(self) -> None: ...

    def kernel_times(self) -> list[dict[str, Any]]: ...


class GpuStopwatch:
    """The stream is held up while a round is queued, so its kernels follow the first event without a gap."""

    def __init__(
        self, engine: Timed, *, flush_l2: bool, capturable: bool, memory: int, agree: Callable[[float], float]
    ) -> None:
        """`agree` gives the largest of all ranks' values."""
        self._engine = engine
        self._memory = memory
        self._agree = agree
        device = engine.stream.device
        properties = torch.cuda.get_device_properties(device)
        self._uuid = f"GPU-{properties.uuid}"
        self._flood = torch.empty(2 * properties.L2_cache_size, dtype=torch.uint8, device=device) if flush_l2 else None
        self._replay: Work | None = None
        self._hold = 0.0
        self._overhead = 0.0
        first = [self.iterate() for _ in range(3)]
        self._enqueue = min(each.enqueue for each in first)
        if capturable and min(each.seconds for each in first) - self._enqueue < _SHORT_BELOW:
            try:
                self._replay = streams.captured(engine.stream, engine.queue)
            except (RuntimeError, TrtconformError):  # it waits for the host, and is timed as a long one is
                LOG.clear()
        self._hold = agree(_LEAST_HOLD if self._replay else min(_LONGEST_HOLD, 2 * self._enqueue + _LEAST_HOLD))
        self._overhead = self._own_overhead()

    def _own_overhead(self) -> float:
        """Around nothing or, for a graph, what one small kernel takes beyond its share of many."""

        def typical(work: Work) -> float:
            return statistics.median(self._between_events(work) for _ in range(15))

        key = (self._uuid, self._replay is not None)
        if not self._agree(key not in _overheads):  # each round is a step that all ranks take
            return _overheads[key]
        if self._replay:
            small = functools.partial(streams.hold_up, self._engine.stream, 1e-6)
            one = typical(streams.captured(self._engine.stream, small))
            many = typical(streams.captured(self._engine.stream, small, _MANY + 1))
            return _overheads.setdefault(key, one - (many - one) / _MANY)
        return _overheads.setdefault(key, typical(lambda: None))

    def _hold_up(self) -> None:
        if self._flood is not None:
            streams.on(self._engine.stream, self._flood.max)  # reading leaves no dirty lines to write back
        streams.hold_up(self._engine.stream, self._hold)

    def _between_events(self, work: Work) -> float:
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

    @functools.cached_property
    def _operand(self) -> torch.Tensor:
        return torch.ones(_CONTROL_SIDE, _CONTROL_SIDE, dtype=torch.float16, device=self._engine.stream.device)

    def control(self) -> float:
        operand = self._operand
        return self._between_events(lambda: streams.on(self._engine.stream, lambda: operand @ operand @ operand))

    def state(self) -> dict[str, Any]:
        return clocks.read(self._uuid)

    def facts(self) -> dict[str, Any]:
        l2 = "warm" if self._flood is None else "flushed"
        kernels = self._engine.kernel_times()
        return {"l2": l2, "cuda_graph": self._replay is not None, "device_bytes": self._memory, "kernels": kernels}
