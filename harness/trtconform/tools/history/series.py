"""Each figure of each test over the runs, with its steps and creeps."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from trtconform.reporting import digest
from trtconform.tools.gate import latency
from trtconform.tools.history import shifts
from trtconform.tools.history.entries import Entry, Figures, Timed
from trtconform.tools.history.shifts import Rule, Shift


def _size(count: float) -> str:
    scale, unit = next((step for step in ((2**30, "GiB"), (2**20, "MiB")) if count >= step[0]), (2**10, "KiB"))
    return f"{count / scale:.4g} {unit}"


@dataclass(frozen=True)
class Kind:
    """A kind of figure."""

    name: str
    show: Callable[[float], str]
    rule: Rule
    least: float | None
    """Shifts are ratios, in which a smaller value counts as this. None if they are differences."""
    higher_is_better: bool = False


_OF_MEMORY = Rule(step=math.log(1.05), creep=math.log(1.08), noise=0.004)
_KINDS = {
    "device_bytes": Kind("device memory", _size, _OF_MEMORY, 1 << 16),
    "plan_bytes": Kind("plan size", _size, _OF_MEMORY, 1 << 16),
    "error": Kind("RMS error", digest.relative_error, Rule(math.log(1.5), math.log(1.5), 0.03), 1e-6),
    "loss": Kind("cost of quantizing", "{:.3g}".format, Rule(math.log(1.1), math.log(1.1), 0.007), 1e-6),
}
_LEAST_OF_A_METRIC = 0.005
"""Of its largest score."""


@dataclass(frozen=True)
class Series:
    """One figure of one test, in the runs that have it."""

    model: str
    test: str
    kind: Kind
    runs: Sequence[Entry]
    values: Sequence[float]

    def figures(self, position: int) -> Figures:
        """All that the test measured in one of the runs."""
        return self.runs[position].models[self.model].tests[self.test]

    @property
    def latest(self) -> str:
        """Its last value, and whether the test failed then."""
        return self.kind.show(self.values[-1]) + (", failed" if self.figures(-1).failed else "")

    @cached_property
    def shifts(self) -> list[Shift]:
        """Its steps and creeps, the oldest first."""
        if (least := self.kind.least) is None:
            return shifts.find(self.values, self.kind.rule)
        found = shifts.find([math.log(max(value, least)) for value in self.values], self.kind.rule)
        return [shift._replace(before=math.exp(shift.before), after=math.exp(shift.after)) for shift in found]

    @cached_property
    def extent(self) -> tuple[float, float]:
        """The range to draw it in: wide enough that noise does not look like a step."""
        low, high = min(self.values), max(self.values)
        if self.kind.least is None:
            middle, reach = (low + high) / 2, 2 * self.kind.rule.step
            return min(low, middle - reach), max(high, middle + reach)
        middle, ratio = (low + high) / 2, math.exp(2 * self.kind.rule.step)
        return min(low, middle / ratio), max(high, middle * ratio) or self.kind.least

    def is_worse(self, shift: Shift) -> bool:
        """Whether one of its shifts is for the worse."""
        return (shift.after < shift.before) == self.kind.higher_is_better


def series_of(runs: Sequence[Entry]) -> list[Series]:
    """By model, figure and test. The runs are of one machine, and the oldest is first."""
    found: dict[tuple[str, str], list[tuple[Entry, Figures]]] = {}
    for run in runs:
        for name, model in run.models.items():
            for test, figures in model.tests.items():
                found.setdefault((name, test), []).append((run, figures))
    series = [
        Series(model, test, kind, own_runs, values)
        for (model, test), own in sorted(found.items())
        for kind, own_runs, values in _of_one_test(own)
        if values
    ]
    kinds = list(dict.fromkeys(each.kind.name for each in series))
    return sorted(series, key=lambda each: (each.model, kinds.index(each.kind.name)))


def _of_one_test(own: Sequence[tuple[Entry, Figures]]) -> Iterator[tuple[Kind, list[Entry], list[float]]]:
    times: dict[tuple[str, bool], list[tuple[Entry, Timed]]] = {}
    for run, figures in own:
        if timed := figures.latency:
            times.setdefault((timed.clock, timed.flushed), []).append((run, timed))
    for points in times.values():
        kind, values = of_latency([timed for _, timed in points])
        yield kind, [run for run, _ in points], values
    for field, kind in _KINDS.items():
        known = [(run, value) for run, figures in own if (value := getattr(figures, field)) is not None]
        yield kind, [run for run, _ in known], [value for _, value in known]
    for name in dict.fromkeys(name for _, figures in own for name in figures.metrics):
        scored = [(run, figures) for run, figures in own if name in figures.metrics]
        scores = [figures.metrics[name] for _, figures in scored]
        least = _LEAST_OF_A_METRIC * (max(map(abs, scores)) or 1.0)
        is_rising = name not in scored[-1][1].lower_is_better
        kind = Kind(name, "{:.4g}".format, Rule(least, 2 * least, least / 10), None, is_rising)
        yield kind, [run for run, _ in scored], scores


def of_latency(times: Sequence[Timed]) -> tuple[Kind, list[float]]:
    """As for the gate, each time is corrected by how the machine ran the control workload."""
    values = [timed.seconds for timed in times]
    controls = [timed.control for timed in times if timed.control]
    noise = latency.noise_of(times[0].clock)
    is_controlled = len(controls) == len(times) and len({timed.control_workload for timed in times}) == 1
    doubt = 0.0
    if is_controlled:
        usual = statistics.median(controls)
        values = [value * (usual / control) ** latency.FOLLOWS for value, control in zip(values, controls, strict=True)]
        low, *_, high = statistics.quantiles(controls * 2, n=10, method="inclusive")
        doubt = latency.GIVE_OR_TAKE * math.log(high / low)
    least = noise.with_control if is_controlled else noise.without
    rule = Rule(math.log(1.05) + doubt, math.log(1.08) + doubt, least, runs=3)
    return Kind("latency, L2 flushed" if times[0].flushed else "latency", digest.duration, rule, 1e-9), values
