"""Holding one output to its error budget, and saying how it fails."""

import dataclasses
import math
from collections.abc import Iterator

import ml_dtypes
import numpy as np

from trtconform._util import tensors
from trtconform._util.percent import by_part, percent
from trtconform._util.tensors import Tensor
from trtconform.compare import hints
from trtconform.compare.comparison import Comparison, examine_sketch, examine_whole
from trtconform.compare.elements import Excess
from trtconform.compare.expected import ADVICE, OVERFLOWS, ExpectedOutput
from trtconform.compare.limits import OWN_NOISE_MULTIPLE, Limits
from trtconform.compare.magnitudes import select
from trtconform.compare.parts import errors_by_part
from trtconform.compare.scan import as_rows
from trtconform.compare.sketch import Sketch
from trtconform.compare.verdict import OutputVerdict
from trtconform.compare.wording import count_of, describe, unwritten_line
from trtconform.model.arithmetic import Arithmetic
from trtconform.model.precision import Precision

_GROSS = 2.0  # the errors of an unstable model scatter widely
_SMALL = "values that are far smaller than their neighbours"
_OF_THE_WHOLE = ("overall RMS", "projected RMS")
_IN_WORDS = {"gain": "scale", "worst element": "worst value", "worst projected row": "worst row"}
_IN_WORDS["worst projected block"] = "worst block of rows"
"""The limits of the error budget, as a message names them."""


@dataclasses.dataclass(frozen=True)
class BudgetRule:
    """How the outputs of one engine are held to their budgets. `slack` multiplies every limit."""

    precision: Precision
    slack: float
    arithmetic: Arithmetic
    ranks: int

    def by_budget(self, name: str, actual: Tensor, expected: ExpectedOutput) -> OutputVerdict:
        """Hold an output to the budget of its rows, and then each of its elements to its own noise."""
        parts = errors_by_part(actual, expected)
        verdict = dataclasses.replace(self._by_rows(name, actual, expected, parts), parts=parts)
        if expected.budget and expected.budget.elements and math.isfinite(verdict.headroom):
            excess = expected.budget.elements.excess(actual, expected.values, self.slack * OWN_NOISE_MULTIPLE)
            verdict = _with_elements(verdict, excess, expected.shape)
        return verdict

    def _by_rows(self, name: str, actual: Tensor, expected: ExpectedOutput, parts: dict[str, float]) -> OutputVerdict:
        usage: dict[str, float] = {}
        error = None
        assert expected.budget is not None
        faintness = expected.budget.faintness or 1.0
        for which, rows, view in _views(as_rows(actual), expected):
            found = self._examine(rows, view)
            if which == _SMALL:  # the ceiling is a share of the whole output
                found = dataclasses.replace(found, usage=found.usage | {"ceiling": 0.0})
            usage = {check: max(share, usage.get(check, 0.0)) for check, share in found.usage.items()}
            error = found.relative_rms / faintness if error is None else error
            if not found.passed:
                patterns = [f"pattern: {pattern}" for pattern in self._patterns(found, which, rows, view)]
                problems = (
                    *self._excess(found, which, view, {} if which == _SMALL else parts),
                    *unwritten_line(actual),
                    *patterns,
                )
                chaotic = view.budget is not None and view.budget.chaotic
                verdict = OutputVerdict(
                    name, problems, usage, misplaced=bool(found.misplaced), error=error, chaotic=chaotic
                )
                if _is_only_above_the_ceiling(found):
                    advice = "only --layers can judge it" if chaotic else ""
                    return dataclasses.replace(verdict, by_rounding=True, advice=advice)
                return verdict
        return OutputVerdict(name, usage=usage, error=error)

    def of_an_unstable_model(self, name: str, actual: Tensor, expected: ExpectedOutput, why: str) -> OutputVerdict:
        """No result passes. One that is worse still than the precision explains is a fault of its own."""
        problem, _, advice = why.partition(ADVICE)
        unstable = OutputVerdict(name, (problem,), unstable=True, by_rounding=True, advice=advice)
        if expected.budget is None or expected.alternatives or expected.records:
            return unstable
        found = dataclasses.replace(self, slack=_GROSS * self.slack)._examine(as_rows(actual), expected)
        if problem.startswith(OVERFLOWS):  # anything may come of that
            shown = f"{problem} Output {name!r} {found.misplaced}." if found.misplaced else problem
            return dataclasses.replace(unstable, problems=(shown,), error=found.relative_rms)
        explained = _GROSS * expected.budget.relative_rms
        is_gross = found.relative_rms > explained and any(found.usage.get(limit, 0) > 1 for limit in _OF_THE_WHOLE)
        if not (found.misplaced or is_gross):
            return dataclasses.replace(unstable, error=found.relative_rms)
        off = f"is {percent(found.relative_rms)} off, where rounding gives {percent(expected.budget.relative_rms)}."
        problems = (found.misplaced or off, *unwritten_line(actual), f"besides, {problem}")
        return OutputVerdict(name, problems, error=found.relative_rms)

    def _examine(self, rows: Tensor, expected: ExpectedOutput) -> Comparison:
        assert expected.budget is not None
        limits = Limits.of(expected.budget, self.precision, self.slack, arithmetic=self.arithmetic)
        examine = examine_sketch if expected.sketch else examine_whole
        return examine(rows, expected, limits)

    def _excess(self, found: Comparison, which: str, expected: ExpectedOutput, parts: dict[str, float]) -> list[str]:
        """How far off the output is, and where. Which of the budget's limits it breaks is in its `usage`."""
        assert expected.budget is not None
        lines = [found.misplaced] if found.misplaced else []
        over = {limit: share for limit, share in found.usage.items() if share > 1 and limit != "ceiling"}
        off = f"{'besides, it ' if lines else ''}is {percent(found.relative_rms)} off"
        off += f" in the {which}" if which == _SMALL else ""
        if not over and found.usage["ceiling"] > 1:
            ceiling = percent(found.relative_rms / found.usage["ceiling"])
            why = "values that change their quantization level" if expected.budget.chaotic else "rounding"
            return [*lines, f"{off}, and no {self.precision} result passes above {ceiling}. That comes from {why}."]
        if not over:
            return lines
        overall = max(over.get(limit, 0.0) for limit in _OF_THE_WHOLE)
        if parts:
            times = f"{overall or max(over.values()):,.1f} times what rounding explains"
            headline = f"{'besides, it ' if lines else ''}is {by_part(parts)}. That is {times}."
        elif overall:
            headline = f"{off}, where rounding explains {percent(found.relative_rms / overall)}."
        else:
            limit = max(over, key=over.__getitem__)
            times = f"{over[limit]:,.1f} times as far off as rounding explains"
            headline = f"{off}, and its {_IN_WORDS.get(limit, limit)} is {times}."
        return [*lines, headline, *found.details]

    def _patterns(self, found: Comparison, which: str, rows: Tensor, expected: ExpectedOutput) -> list[str]:
        """A scale or an offset is named only if undoing it leaves nothing wrong."""
        got = Sketch.of(rows)
        wanted = expected.sketch or Sketch.of(as_rows(expected.values))
        if misordered := hints.misordered(got.projections, wanted.projections, self.ranks):
            return misordered
        for text, gain, offset in hints.corrections(got.rows, wanted.rows):
            if self._passes_with(gain, offset, rows, expected) and not self._passes_as_it_is(rows, expected, found):
                return [f"all {which} are {text}"]
        return [
            *hints.locate(expected, found.bad_rows, found.bad_columns, self.ranks),
            *hints.tf32_inside(self.precision, found.relative_rms, found.bad_rows, found.gain),
        ]

    def _passes_as_it_is(self, rows: Tensor, expected: ExpectedOutput, found: Comparison) -> bool:
        """With the room that a correction gets, unless it is the gain or the offset that fails."""
        return max(found.usage["gain"], found.usage["offset"]) <= 1 and self._passes_with(1.0, 0.0, rows, expected)

    def _passes_with(self, gain: float, offset: float, rows: Tensor, expected: ExpectedOutput) -> bool:
        """The wrong values were rounded too, and to coarser steps if an offset made them larger."""
        assert expected.budget is not None
        rounding = abs(offset) * float(ml_dtypes.finfo(expected.dtype).eps) / 4
        noise = dataclasses.replace(expected.budget.noise, rows=np.hypot(expected.budget.noise.rows, rounding))
        view = dataclasses.replace(expected, budget=dataclasses.replace(expected.budget, noise=noise))
        corrected = (tensors.wide(rows) - offset) / gain if gain else rows
        return dataclasses.replace(self, slack=1.5 * self.slack)._examine(corrected, view).passed


def _with_elements(verdict: OutputVerdict, excess: Excess, shape: tuple[int, ...]) -> OutputVerdict:
    """The elements' own limits show best where the damage is, also if the rows' budget has failed already."""
    verdict = dataclasses.replace(verdict, usage=verdict.usage | {"own noise": excess.usage})
    if not excess.beyond.size:
        return verdict
    worst = f"worst: {describe(excess.largest, shape)}"
    if verdict.wrong and not verdict.by_rounding:
        lines = (worst if line.startswith("worst") else line for line in verdict.problems)
        return dataclasses.replace(verdict, problems=tuple(lines))
    damage = abs(excess.largest.actual - excess.largest.expected)
    headline = f"has a value that is {damage:.3g} off, where rounding explains {excess.limit:.2g}."
    count = f"over the limit: {count_of(excess.beyond.size, math.prod(shape))}"
    return dataclasses.replace(verdict, problems=(headline, count, worst), by_rounding=False, advice="")


def _is_only_above_the_ceiling(found: Comparison) -> bool:
    return not found.misplaced and [limit for limit, share in found.usage.items() if share > 1] == ["ceiling"]


def _views(
    rows: Tensor, expected: ExpectedOutput, which: str = "values"
) -> Iterator[tuple[str, Tensor, ExpectedOutput]]:
    """The output as it is, and then the forms in which its small values count."""
    assert expected.budget is not None
    yield which, rows, expected
    if not expected.sketch and (proportional := expected.budget.for_probabilities(rows.shape, expected.dtype)):
        yield which, rows, dataclasses.replace(expected, budget=proportional)
    if small := expected.budget.small:
        if expected.sketch:
            view = dataclasses.replace(expected, sketch=small.sketch, budget=small.budget)
        else:
            view = dataclasses.replace(
                expected, values=select(as_rows(expected.values), small.mask), budget=small.budget
            )
        yield from _views(select(rows, small.mask), view, _SMALL)
