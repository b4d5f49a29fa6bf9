"""Finding the steps and the creeps in a series of figures, and neither in its noise."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import scipy

STEP = "step"
CREEP = "creep"
_SHORTEST_CREEP = 5
_RUNS_FOR_NOISE = 6
"""With fewer runs, one step would pass for noise."""
_DEVIATIONS = 5.0
_OUTLYING = 7
"""Times the median."""


class Rule(NamedTuple):
    """What counts as a shift in one kind of figure. All sizes are on the scale of the values."""

    step: float
    creep: float
    """The least sizes."""
    noise: float
    """The least standard deviation between runs."""
    runs: int = 1
    """How many runs each side of a step needs."""


class Shift(NamedTuple):
    """The level was `before` up to the position `start`, and is `after` from `end` on."""

    kind: str
    start: int
    end: int
    before: float
    after: float


class _Stretch(NamedTuple):
    """Runs that lie on one line."""

    first: int
    last: int
    opening: float
    closing: float

    @property
    def runs(self) -> int:
        return self.last - self.first + 1


def find(values: Sequence[float], rule: Rule) -> list[Shift]:
    """The series is cut into level and sloping stretches. Small moves add up until they make a creep."""
    series = np.asarray(values, float)
    if len(series) < 2 * rule.runs or np.ptp(series) < rule.step:
        return []
    noise = max(rule.noise, _noise(series))
    if rule.runs > 1:
        series = _without_spikes(series)
    stretches = [stretch for stretch in _stretches(series, noise) if stretch.runs >= rule.runs]
    shifts: list[Shift] = []
    for shift in _shifts(series, stretches, rule, noise):
        last = shifts[-1] if shifts else None
        if last and _goes_on(last, shift):
            shifts[-1] = last._replace(end=shift.end, after=shift.after)
        else:
            shifts.append(shift)
    return shifts


def _noise(series: np.ndarray) -> float:
    """From the differences between neighbours, which a step or a slope leaves as they are; plus its standard error."""
    if len(series) < _RUNS_FOR_NOISE:
        return 0.0
    differences = np.diff(series)
    sizes = np.abs(differences - np.median(differences))
    usual = sizes[sizes <= _OUTLYING * np.median(sizes)]
    return math.sqrt(float(np.mean(usual**2)) / 2) * (1 + 1 / math.sqrt(2 * len(usual)))


def _without_spikes(series: np.ndarray) -> np.ndarray:
    """A median of three drops one disturbed run, and moves no step."""
    return scipy.ndimage.median_filter(series, 3, mode="nearest")


def _stretches(series: np.ndarray, noise: float) -> list[_Stretch]:
    """The cut with the least squared error, where each stretch and each slope has a price."""
    count = len(series)
    price = noise**2 * (8 + 2 * math.log(count))
    best = np.zeros(count + 1)
    ending_at: list[_Stretch] = []
    for last in range(count):
        backward = series[last::-1] - series[last]
        runs = np.arange(1.0, last + 2)
        total = np.cumsum(backward)
        level_error = np.cumsum(backward**2) - total**2 / runs
        covariance = np.cumsum(backward * (runs - 1)) - total * (runs - 1) / 2
        slope = np.where(runs >= _SHORTEST_CREEP, covariance / np.maximum(runs * (runs**2 - 1) / 12, 1), 0)
        slope[slope * covariance < price / 2] = 0
        costs = best[last::-1] + price + level_error - slope * covariance + (slope != 0) * price / 2
        back = int(np.argmin(costs))
        best[last + 1] = costs[back]
        middle = series[last] + total[back] / runs[back]
        half = slope[back] * back / 2
        ending_at.append(_Stretch(last - back, last, float(middle + half), float(middle - half)))
    found = [ending_at[-1]]
    while found[-1].first:
        found.append(ending_at[found[-1].first - 1])
    return found[::-1]


def _shifts(series: np.ndarray, stretches: Sequence[_Stretch], rule: Rule, noise: float) -> Iterator[Shift]:
    start = 0
    level = stretches[0].opening if stretches else 0.0
    for earlier, stretch in zip([None, *stretches], stretches, strict=False):
        if earlier and _is_step(series, earlier, stretch, rule, noise):
            yield Shift(STEP, earlier.last, stretch.first, earlier.closing, stretch.opening)
            start, level = stretch.first, stretch.opening
        if abs(stretch.closing - level) >= max(rule.creep, _DEVIATIONS * noise):
            is_sloping = stretch.closing != stretch.opening
            yield Shift(CREEP, start, stretch.last if is_sloping else stretch.first, level, stretch.closing)
            level = stretch.closing
        if abs(stretch.closing - level) < rule.noise:
            start = stretch.last


def _is_step(series: np.ndarray, earlier: _Stretch, later: _Stretch, rule: Rule, noise: float) -> bool:
    """The runs on both sides must bear it out: a line through a short burst also begins far from the last one."""
    jump = later.opening - earlier.closing
    doubt = noise * math.sqrt(1 / earlier.runs + 1 / later.runs)
    rising = np.sign(jump) * series
    gap = rising[later.first :][: rule.runs].min() - rising[: earlier.last + 1][-rule.runs :].max()
    return abs(jump) >= max(rule.step, _DEVIATIONS * doubt) and gap >= abs(jump) / 3


def _goes_on(first: Shift, second: Shift) -> bool:
    same_way = (first.after > first.before) == (second.after > second.before)
    return first.kind == second.kind == CREEP and same_way and second.start - first.end < _SHORTEST_CREEP
