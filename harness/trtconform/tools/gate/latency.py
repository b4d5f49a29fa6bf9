"""How much slower a benchmark has become, given that two runs of the same work differ far more than its rounds do."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trtconform.reporting.results import Json
from trtconform.target.rounds import LEAST_ROUNDS
from trtconform.tools.timing.statistics import undisturbed

FOLLOWS = 0.75
GIVE_OR_TAKE = 0.25
"""When the machine slows the control by some share, it slows an engine by half to all of that."""


class _Noise(NamedTuple):
    with_control: float
    without: float
    """The least standard deviations between runs, as shares."""
    largest_shift: float
    """Of the control. Beyond it the two runs had different machines."""


_NOISE = {"CUDA events": _Noise(0.01, 0.03, 0.15), "host clock": _Noise(0.015, 0.08, 0.5)}


def noise_of(clock: str) -> _Noise:
    """How much runs that are timed by this clock differ at least."""
    return _NOISE.get(clock, _NOISE["host clock"])


@dataclass(frozen=True)
class Change:
    """Candidate over baseline."""

    ratio: float
    low: float
    high: float
    machine: float
    """The same ratio for the control workload."""
    verdict: str
    """``slower``, ``passed`` or ``inconclusive``."""
    rounds: int
    """Of the side that has fewer, in all its runs."""


def compare(baseline: Sequence[Json], candidate: Sequence[Json], threshold: float, among: int = 1) -> Change:
    """Each side has a ``timing`` for each of its runs. The more benchmarks it is `among`, the clearer an alarm must be.

    Slower is beyond the threshold, and rules out half of it. A pass is within the threshold, and rules out twice it.
    With too few rounds on either side, nothing is slower, and a pass must be clearer.
    """
    runs = (*baseline, *candidate)
    controlled = all(
        run.get("control") and run.get("control_workload") == runs[0].get("control_workload") for run in runs
    )
    noise = noise_of(candidate[0]["clock"])

    def machine(run: Json) -> float:
        return math.log(undisturbed(run["control"])) if controlled else 0.0

    def level(run: Json) -> float:
        return math.log(undisturbed(run["seconds"])) - FOLLOWS * machine(run)

    sides = (baseline, candidate)
    change = statistics.median(map(level, candidate)) - statistics.median(map(level, baseline))
    shift = statistics.median(map(machine, candidate)) - statistics.median(map(machine, baseline))
    spreads = [statistics.stdev(map(level, side)) for side in sides if len(side) >= 3]
    rounds = min(sum(len(run["seconds"]) for run in side) for side in sides)
    well_known = rounds >= LEAST_ROUNDS and (controlled or spreads)
    between = max([noise.with_control if well_known else noise.without, *spreads])
    variance = sum((between**2 + statistics.mean(map(_within, side)) ** 2) / len(side) for side in sides)

    def reach(benchmarks: int) -> float:
        deviations = statistics.NormalDist().inv_cdf(1 - 0.005 / benchmarks)
        return deviations * math.sqrt(variance) + GIVE_OR_TAKE * abs(shift)

    same_machine = abs(shift) <= noise.largest_shift
    limit = math.log1p(threshold)
    if rounds >= LEAST_ROUNDS and change > limit and change - reach(among) > (limit / 2 if same_machine else limit):
        verdict = "slower"
    elif same_machine and change <= limit and change + reach(1) <= math.log1p(2 * threshold):
        verdict = "passed"
    else:
        verdict = "inconclusive"
    low = math.exp(change - reach(1))
    high = math.exp(change + reach(1))
    return Change(math.exp(change), low, high, math.exp(shift), verdict, rounds)


def _within(run: Json) -> float:
    """About the standard error of a run's tenth percentile."""
    return math.log(float(np.median(run["seconds"])) / undisturbed(run["seconds"])) / math.sqrt(len(run["seconds"]))
