"""How much slower a benchmark has become, given that two runs of the same work differ far more than its rounds do."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trtconform.reporting.results import Json
from trtconform.tools.timing.statistics import undisturbed

_FOLLOWS, _GIVE_OR_TAKE = 0.75, 0.25
"""When the machine slows the control by some share, it slows an engine by half to all of that."""


class _Noise(NamedTuple):
    with_control: float
    without: float
    """The least standard deviations between runs, as shares."""
    largest_shift: float
    """Of the control. Beyond it the two runs had different machines."""


_NOISE = {"CUDA events": _Noise(0.01, 0.03, 0.15), "host clock": _Noise(0.015, 0.08, 0.5)}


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


def compare(baseline: Sequence[Json], candidate: Sequence[Json], threshold: float, among: int = 1) -> Change:
    """Each side has a ``timing`` for each of its runs. The more benchmarks it is `among`, the clearer an alarm must be.

    Slower is beyond the threshold, and rules out half of it. A pass is within the threshold, and rules out twice it.
    """
    controlled = all(run.get("control") for run in (*baseline, *candidate))
    noise = _NOISE.get(candidate[0]["clock"], _NOISE["host clock"])
    machines = [
        [math.log(undisturbed(run["control"])) if controlled else 0.0 for run in side] for side in (baseline, candidate)
    ]
    levels = [
        [math.log(undisturbed(run["seconds"])) - _FOLLOWS * machine for run, machine in zip(side, own, strict=True)]
        for side, own in zip((baseline, candidate), machines, strict=True)
    ]
    change, shift = (statistics.median(after) - statistics.median(before) for before, after in (levels, machines))
    spreads = [statistics.stdev(each) for each in levels if len(each) >= 3]
    between = max([noise.with_control if controlled or spreads else noise.without, *spreads])
    variance = sum(
        (between**2 + statistics.mean(map(_within, side)) ** 2) / len(side) for side in (baseline, candidate)
    )
    reach, alarming = (
        statistics.NormalDist().inv_cdf(1 - 0.005 / count) * math.sqrt(variance) + _GIVE_OR_TAKE * abs(shift)
        for count in (1, among)
    )

    limit = math.log1p(threshold)
    if change > limit and change - alarming > (limit if abs(shift) > noise.largest_shift else limit / 2):
        verdict = "slower"
    elif change <= limit and change + reach <= math.log1p(2 * threshold) and abs(shift) <= noise.largest_shift:
        verdict = "passed"
    else:
        verdict = "inconclusive"
    return Change(math.exp(change), math.exp(change - reach), math.exp(change + reach), math.exp(shift), verdict)


def _within(run: Json) -> float:
    """About the standard error of a run's tenth percentile."""
    return math.log(float(np.median(run["seconds"])) / undisturbed(run["seconds"])) / math.sqrt(len(run["seconds"]))
