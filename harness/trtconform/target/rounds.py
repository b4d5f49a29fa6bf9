"""Warming an engine up and timing it, with the same number of rounds on every rank. This imports no TensorRT."""

from __future__ import annotations

import math
import statistics
import time
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

LEAST_ROUNDS = 20
"""With fewer, the tenth percentile is little more than the fastest round."""
_MOST_ROUNDS = 1000
_ENOUGH_ROUNDS = 2 * LEAST_ROUNDS
_OVERTIME = 30
"""A slow engine may take so many times the usual seconds, to get enough rounds for the gate."""
_WINDOW_SECONDS = 0.025
_SETTLED_WITHIN = 0.02
_BLOCKS = 20
"""The rounds come in so many blocks, with the control workload and a look at the clocks between them."""
_CONTROLS = 4


class Iteration(NamedTuple):
    """The times of one run."""

    seconds: float
    enqueue: float
    """The host's seconds to queue the engine; 0 where nothing is queued."""


class Stopwatch(Protocol):
    """Times an engine whose inputs are in place."""

    def iterate(self) -> Iteration:
        """Run the engine once more. On several ranks, all call this."""

    def control(self) -> float:
        """The seconds of a fixed workload, which show how fast the machine is just now."""

    def state(self) -> dict[str, Any]:
        """The device's clocks and throttling."""

    def facts(self) -> dict[str, Any]:
        """How it measures, and the engine's device memory."""


class Ranks(Protocol):
    """Those that run the engine together."""

    def barrier(self) -> None: ...

    def allgather(self, value: Any) -> list[Any]: ...


class OneRank:
    """The `Ranks` of an engine without collectives."""

    def barrier(self) -> None:
        pass

    def allgather(self, value: Any) -> list[Any]:
        return [value]


@dataclass(frozen=True)
class Effort:
    """How long to time an engine."""

    min_rounds: int = 5
    seconds: float = 1.0
    flush_l2: bool = False

    def rounds(self, round_seconds: float) -> int:
        """How many rounds an engine of this speed gets."""
        usual = min(_MOST_ROUNDS, math.ceil(self.seconds / round_seconds))
        for_the_gate = min(_ENOUGH_ROUNDS, math.floor(_OVERTIME * self.seconds / round_seconds))
        return max(self.min_rounds, usual, for_the_gate)


def measure(launch: Any, ranks: Ranks, effort: Effort) -> dict[str, Any]:
    """The ``seconds`` of each round, with how they were taken. A round's time is that of the slowest rank."""
    watch = launch.stopwatch(flush_l2=effort.flush_l2)

    def iterate() -> Iteration:
        ranks.barrier()
        return watch.iterate()

    warm_up, settled, round_seconds = warm(watch, ranks, effort.seconds)
    rounds = effort.rounds(round_seconds)
    iterations: list[Iteration] = []
    control: list[float] = []
    states = []
    for block in np.array_split(range(rounds), min(rounds, _BLOCKS)):
        control += [watch.control() for _ in range(_CONTROLS)]
        if round_seconds < _WINDOW_SECONDS:  # the control has displaced its data
            iterate()
        iterations += [iterate() for _ in block]
        states.append(watch.state())
    launch.blank()  # so that what is judged is the work of a timed round
    iterate()
    by_rank = ranks.allgather([iteration.seconds for iteration in iterations])
    return {
        "seconds": [max(times) for times in zip(*by_rank)],
        "enqueue": statistics.median(iteration.enqueue for iteration in iterations) or None,
        "warm_up_rounds": warm_up,
        "settled": settled,
        **watch.facts(),
        "clocks": _clocks([state for own in ranks.allgather(states) for state in own]),
        "control": control,
    }


def warm(watch: Stopwatch, ranks: Ranks, most_seconds: float) -> tuple[int, bool, float]:
    """Run until three windows in a row agree in time and clock. Returns the rounds, whether so, and a round's cost."""
    begun = time.perf_counter()
    rounds = 0
    count = 1
    windows: list[tuple[float, float]] = []
    while True:
        start = time.perf_counter()
        times = []
        for _ in range(count):
            ranks.barrier()
            times.append(watch.iterate().seconds)
        now = time.perf_counter()
        rounds += count
        windows.append((statistics.median(times), watch.state().get("sm_mhz", 1)))
        steady = len(windows) > 3 and all(max(own) <= min(own) * (1 + _SETTLED_WITHIN) for own in zip(*windows[-3:]))
        by_rank = ranks.allgather((steady, now - begun, (now - start) / count))
        settled = all(rank[0] for rank in by_rank)
        spent = max(rank[1] for rank in by_rank)
        cost = max(rank[2] for rank in by_rank)
        if settled or (spent > most_seconds and rounds >= 3):
            return rounds, settled, max(cost, 1e-9)
        count = math.ceil(min(_WINDOW_SECONDS, most_seconds / 4) / max(cost, 1e-6)) or 1


def _clocks(states: list[dict[str, Any]]) -> dict[str, Any] | None:
    """Each figure's least and greatest value, and every reason for throttling."""
    found = {}
    for name in dict.fromkeys(name for state in states for name in state):
        values = [state[name] for state in states if name in state]
        found[name] = sorted(set().union(*values)) if name == "throttled" else [min(values), max(values)]
    return found or None
