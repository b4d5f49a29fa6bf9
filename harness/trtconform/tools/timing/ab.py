"""Which of two engines is faster, measured in turns."""

import math
import statistics
import time
from dataclasses import dataclass
from typing import Protocol

from trtconform._util import progress
from trtconform.tools.timing.statistics import median_interval

CONFIDENCE = 0.99
_TRIAL_SECONDS = 0.015
_LEAST_PAIRS = 4


class Candidate(Protocol):
    """One of the two engines."""

    def reload(self) -> None:
        """Start anew, at other addresses: where memory happens to lie changes a time by more than a round's noise."""

    def turn(self) -> float:
        """The seconds of one round."""


@dataclass(frozen=True)
class ABResult:
    """How B's time compares with A's."""

    ratio: float
    """B's time over A's."""
    interval: tuple[float, float] | None
    seconds: tuple[float, float]
    trials: int
    """The number of trials."""
    threshold: float

    @property
    def clear(self) -> bool:
        """Whether the interval lies wholly on one side of the threshold."""
        return self.interval is not None and not self.interval[0] <= 1 + self.threshold <= self.interval[1]

    @property
    def verdict(self) -> str:
        """``slower`` takes a ratio beyond the threshold and beyond the noise; ``passed`` rules such a ratio out."""
        low, high = self.interval or (0, math.inf)
        if self.ratio > 1 + self.threshold and low > 1 + self.threshold / 2:
            return "slower"
        return "passed" if high < 1 + self.threshold else "inconclusive"


def time_in_turns(a: Candidate, b: Candidate, threshold: float, most_seconds: float) -> ABResult:
    """Trials follow each other until the answer is clear, or for `most_seconds` seconds once there is an interval."""
    start = time.monotonic()
    trials: list[tuple[float, float]] = []
    while True:
        progress.report(f"timing both engines in turns: trial {len(trials) + 1}")
        for side in (a, b) if len(trials) % 2 else (b, a):
            side.reload()
        trials.append(_trial(a, b))
        ratios = [of_b / of_a for of_a, of_b in trials]
        of_a, of_b = map(statistics.median, zip(*trials, strict=True))
        interval = median_interval(ratios, CONFIDENCE)
        result = ABResult(statistics.median(ratios), interval, (of_a, of_b), len(trials), threshold)
        if result.clear or (result.interval and time.monotonic() - start > most_seconds):
            return result


def _trial(a: Candidate, b: Candidate) -> tuple[float, float]:
    """In the order A B B A, which cancels a drift. Each side's time is its lower quartile."""
    start = time.perf_counter()
    of_a: list[float] = []
    of_b: list[float] = []
    while len(of_a) < _LEAST_PAIRS or time.perf_counter() - start < _TRIAL_SECONDS:
        of_a.append(a.turn())
        of_b += [b.turn(), b.turn()]
        of_a.append(a.turn())
    quartile = (len(of_a) - 1) // 4
    return sorted(of_a)[quartile], sorted(of_b)[quartile]
