"""Timing an engine, with the same number of rounds on every rank."""

import math
import statistics
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from trtconform.backends.base import Bindings, Iteration, Stopwatch
from trtconform.execution.world import World
from trtconform.tools.timing.statistics import median_interval

_MOST_ROUNDS = 1000
_WINDOW_SECONDS = 0.025
_SETTLED_WITHIN = 0.02
_STRETCHES = 20
"""The rounds come in so many stretches, with the control workload and a look at the clocks between them."""
_CONTROLS = 4


@dataclass(frozen=True, kw_only=True)
class Effort:
    min_rounds: int = 5
    seconds: float = 1.0
    flush_l2: bool = False


def measure(launch: Bindings, world: World, effort: Effort) -> list[float]:
    """The seconds of each round."""
    return time_launch(launch, world, effort)["seconds"]


def time_launch(launch: Bindings, world: World, effort: Effort) -> dict[str, Any]:
    """The ``timing`` of results.json. The ranks start a round together, and its time is that of the slowest."""
    watch = launch.stopwatch(flush_l2=effort.flush_l2)

    def lap() -> Iteration:
        world.barrier()
        return watch.iterate()

    warm_up, settled, each_takes = warm(watch, world, effort.seconds)
    rounds = max(effort.min_rounds, min(_MOST_ROUNDS, math.ceil(effort.seconds / each_takes)))
    laps, control, states = list[Iteration](), list[float](), []
    for stretch in np.array_split(range(rounds), min(rounds, _STRETCHES)):
        control += [watch.control() for _ in range(_CONTROLS)]
        if effort.seconds / rounds < _WINDOW_SECONDS:  # the control has displaced its data
            lap()
        laps += [lap() for _ in stretch]
        states.append(watch.state())
    launch.blank()  # so that what is judged is the work of a timed round
    lap()
    seconds = [max(times) for times in zip(*world.allgather([each.seconds for each in laps]), strict=True)]
    return {
        **summarize(seconds),
        "enqueue": statistics.median(each.enqueue for each in laps) or None,
        "warm_up_rounds": warm_up,
        "settled": settled,
        **watch.facts(),
        "clocks": _clocks([state for own in world.allgather(states) for state in own]),
        "control": control,
    }


def warm(watch: Stopwatch, world: World, patience: float) -> tuple[int, bool, float]:
    """Run until three windows in a row agree in time and clock. Returns the rounds, whether so, and a round's cost."""
    begun, rounds, count, windows = time.perf_counter(), 0, 1, list[tuple[float, float]]()
    while True:
        start, times = time.perf_counter(), []
        for _ in range(count):
            world.barrier()
            times.append(watch.iterate().seconds)
        rounds, now = rounds + count, time.perf_counter()
        windows.append((statistics.median(times), watch.state().get("sm_mhz", 1)))
        steady = len(windows) > 3 and all(
            max(own) <= min(own) * (1 + _SETTLED_WITHIN) for own in zip(*windows[-3:], strict=True)
        )
        views = world.allgather((steady, now - begun, (now - start) / count))
        settled, spent, cost = (
            all(each[0] for each in views),
            max(each[1] for each in views),
            max(each[2] for each in views),
        )
        if settled or (spent > patience and rounds >= 3):
            return rounds, settled, max(cost, 1e-9)
        count = math.ceil(min(_WINDOW_SECONDS, patience / 4) / max(cost, 1e-6)) or 1


def summarize(seconds: list[float]) -> dict[str, Any]:
    median = statistics.median(seconds)
    return {
        "median": median,
        "interval": median_interval(seconds, 0.95),
        "p90": float(np.quantile(seconds, 0.9)),
        "p99": float(np.quantile(seconds, 0.99)),
        "per_second": 1 / median,
        "seconds": seconds,
    }


def _clocks(states: list[dict[str, Any]]) -> dict[str, Any] | None:
    """Each figure's least and greatest value, and every reason for throttling."""
    seen = {name: [each[name] for each in states if name in each] for state in states for name in state}
    return {
        name: sorted({reason for each in values for reason in each})
        if name == "throttled"
        else [min(values), max(values)]
        for name, values in seen.items()
    } or None
