"""Which of two engines is faster, measured in turns."""

import math
import statistics
import time
from dataclasses import dataclass
from typing import Protocol

from trtconform.tools.timing.statistics import median_interval

CONFIDENCE = 0.99
_BOUT_SECONDS = 0.015
_LEAST_PAIRS = 4


class Candidate(Protocol):
    def reload(self) -> None:
        """Start anew, at other addresses: where memory happens to lie changes a time by more than a round's noise."""

    def turn(self) -> float:
        """The seconds of one round."""


@dataclass(frozen=True)
class ABResult:
    ratio: float
    """B's time over A's."""
    interval: tuple[float, float] | None
    seconds: tuple[float, float]
    bouts: int
    threshold: float

    @property
    def clear(self) -> bool:
        return self.interval is not None and not self.interval[0] <= 1 + self.threshold <= self.interval[1]

    @property
    def verdict(self) -> str:
        """``slower`` takes a ratio beyond the threshold and beyond the noise; ``passed`` rules such a ratio out."""
        low, high = self.interval or (0, math.inf)
        if self.ratio > 1 + self.threshold and low > 1 + self.threshold / 2:
            return "slower"
        return "passed" if high < 1 + self.threshold else "inconclusive"


def duel(a: Candidate, b: Candidate, threshold: float, patience: float) -> ABResult:
    """Bouts follow each other until the answer is clear, or for `patience` seconds once there is an interval."""
    start, bouts = time.monotonic(), list[tuple[float, float]]()
    while True:
        for side in (a, b) if len(bouts) % 2 else (b, a):
            side.reload()
        bouts.append(_bout(a, b))
        ratios = [second / first for first, second in bouts]
        first, second = map(statistics.median, zip(*bouts, strict=True))
        result = ABResult(
            statistics.median(ratios), median_interval(ratios, CONFIDENCE), (first, second), len(bouts), threshold
        )
        if result.clear or (result.interval and time.monotonic() - start > patience):
            return result


def _bout(a: Candidate, b: Candidate) -> tuple[float, float]:
    """In the order A B B A, which cancels a drift. Each side's time is its lower quartile."""
    start, times = time.perf_counter(), (list[float](), list[float]())
    while len(times[0]) < _LEAST_PAIRS or time.perf_counter() - start < _BOUT_SECONDS:
        for side in (0, 1, 1, 0):
            times[side].append((a, b)[side].turn())
    first, second = (sorted(each)[(len(each) - 1) // 4] for each in times)
    return first, second
