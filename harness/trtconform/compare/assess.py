"""Holding outputs against what is expected of them."""

import dataclasses
import math
from collections.abc import Iterator, Mapping

import ml_dtypes
import numpy as np

from trtconform._util import tensors
from trtconform._util.percent import percent
from trtconform._util.tensors import Tensor, Tensors
from trtconform.compare import decisions, hints
from trtconform.compare.comparison import Comparison, examine_sketch, examine_whole
from trtconform.compare.expected import ADVICE, OVERFLOWS, Expectation, ExpectedOutput
from trtconform.compare.limits import Limits
from trtconform.compare.magnitudes import select
from trtconform.compare.scan import as_rows, pairs
from trtconform.compare.sketch import Sketch
from trtconform.compare.tolerance import Tolerance, compare
from trtconform.compare.verdict import OutputVerdict, Verdict
from trtconform.compare.wording import unwritten_line
from trtconform.errors import InputError
from trtconform.model.arithmetic import TENSOR_CORES, Arithmetic
from trtconform.model.precision import Precision

Tolerances = Mapping[str, Tolerance]
_TWO_RESULTS = 2.0  # each may use the whole budget, in opposite directions
_GROSS = 2.0  # the errors of an unstable model scatter widely
_SMALL = "values that are far smaller than their neighbours"
_TOO_TIGHT = "the tolerance is tighter than this precision's rounding: use a wider precision, or reconsider it"
_OF_THE_WHOLE = ("overall RMS", "projected RMS")
_IN_WORDS = {"gain": "scale", "worst element": "worst value", "worst projected row": "worst row"}
_IN_WORDS["worst projected block"] = "worst block of rows"
"""The limits of the error budget, as a message names them."""


def assess(
    outputs: Tensors,
    expectation: Expectation,
    *,
    tolerances: Tolerances | None = None,
    ranks: int = 1,
    against: Tensors | None = None,
    slack: float | None = None,
    arithmetic: Arithmetic = TENSOR_CORES,
) -> Verdict:
    """Judge `outputs` against the oracle or, with the same budget, `against` another engine's outputs.

    `slack` multiplies every limit. `arithmetic` is that of the engine which made the outputs.
    """
    slack = slack or (1.0 if against is None else _TWO_RESULTS)
    rule = _Rule(expectation.precision, slack, arithmetic, ranks)
    tolerances = tolerances or {}
    if unknown := sorted(tolerances.keys() - expectation.outputs.keys()):
        raise InputError(f"there is a tolerance for {unknown[0]!r}, but the outputs are {list(expectation.outputs)}.")
    verdicts = [
        OutputVerdict(name, ("is not an output of the graph",)) for name in outputs if name not in expectation.outputs
    ]
    resolved = decisions.resolve(expectation.outputs, outputs)
    for name, expected in (expectation.outputs | resolved).items():
        if name not in outputs or (against is not None and name not in against):
            verdicts.append(OutputVerdict(name, ("is missing",)))
            continue
        actual = outputs[name] if tensors.is_torch(outputs[name]) else np.asarray(outputs[name])
        if problem := _wrong_form(actual, expected):
            verdicts.append(OutputVerdict(name, (problem,), misshapen=tuple(actual.shape) != expected.shape))
            continue
        if against is not None and name not in resolved:  # two engines may each decide their own way
            expected = _with_values(expected, against[name])
        if name in tolerances and tensors.is_float(expected.dtype):
            verdict = _by_tolerance(name, actual, expected, tolerances[name])
            if verdict.wrong and expected.budget and not rule.by_budget(name, actual, expected).wrong:
                verdict = dataclasses.replace(verdict, by_rounding=True, advice=_TOO_TIGHT)
        elif expectation.unstable:
            verdict = rule.of_an_unstable_model(name, actual, expected, expectation.unstable)
        elif expected.budget is None:
            verdict = compare(name, tensors.to_host(actual), tensors.to_host(expected.values), Tolerance())
        else:
            verdict = rule.by_budget(name, actual, expected)
        exact = expectation.outputs[name]
        verdicts.append(dataclasses.replace(verdict, vacuous=exact.vacuous, all_zero=exact.all_zero))
    return Verdict(tuple(_unless_selection_is_open(verdict, expectation) for verdict in verdicts))


def _unless_selection_is_open(verdict: OutputVerdict, expectation: Expectation) -> OutputVerdict:
    """Such an output does not pass, but the engine need not be at fault."""
    expected = expectation.outputs.get(verdict.name)
    if not (expected and expected.open_selection and (verdict.usage or verdict.misshapen) and verdict.wrong):
        return verdict
    if verdict.tolerance:
        return verdict
    reason = (
        f"cannot be judged: in {expectation.precision}, near ties at {expected.open_selection} may change what later "
        "nodes select, or their shapes. Keep what it reads in fp32, or end the graph there. Against the oracle it"
    )
    return dataclasses.replace(verdict, problems=(reason, *verdict.problems), unstable=True, by_rounding=True)


def _wrong_form(actual: Tensor, expected: ExpectedOutput) -> str | None:
    if tuple(actual.shape) != expected.shape:
        return f"has shape {tuple(actual.shape)}, expected {expected.shape}"
    dtype = tensors.dtype_of(actual)
    if dtype == expected.dtype or (expected.also_as is not None and dtype == expected.also_as):
        return None
    if expected.dtype == Precision.BF16.dtype and dtype == np.float32:  # as a .npy file has to hold it
        flat = tensors.bits(actual).reshape(-1)
        if not any(bool((flat[part] & 0xFFFF).any()) for part in tensors.chunks(flat)):
            return None
    return f"has type {dtype.name}, expected {expected.dtype.name}"


def _with_values(expected: ExpectedOutput, values: Tensor) -> ExpectedOutput:
    if tuple(values.shape) != expected.shape:
        raise InputError(f"the outputs to compare with have shape {tuple(values.shape)}, not {expected.shape}.")
    return dataclasses.replace(expected, values=values, sketch=None)


def _by_tolerance(name: str, actual: Tensor, expected: ExpectedOutput, tolerance: Tolerance) -> OutputVerdict:
    if expected.values is None:
        raise InputError(
            f"the golden of {name!r} is a sketch, to which no element-wise tolerance applies. Use the error budget, "
            "or trtconform.judge, which keeps every value."
        )
    verdict = compare(name, actual, expected.values, tolerance)
    return dataclasses.replace(verdict, tolerance=tolerance, error=_relative_rms(actual, expected.values))


def _relative_rms(actual: Tensor, expected: Tensor) -> float | None:
    """Over the elements that are finite on both sides. None if those are all zero as expected, or there are none."""
    errors = 0.0
    values = 0.0
    for _, error, wanted, _ in pairs(actual.reshape(-1), expected.reshape(-1)):
        errors += float((error * error).sum())
        values += float((wanted * wanted).sum())
    return math.sqrt(errors / values) if 0 < values < math.inf else None


@dataclasses.dataclass(frozen=True)
class _Rule:
    precision: Precision
    slack: float
    arithmetic: Arithmetic
    ranks: int

    def by_budget(self, name: str, actual: Tensor, expected: ExpectedOutput) -> OutputVerdict:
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
                problems = (*self._excess(found, which, view), *unwritten_line(actual), *patterns)
                chaotic = view.budget is not None and view.budget.chaotic
                verdict = OutputVerdict(name, problems, usage, error=error, chaotic=chaotic)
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

    def _excess(self, found: Comparison, which: str, expected: ExpectedOutput) -> list[str]:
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
        if overall := max(over.get(limit, 0.0) for limit in _OF_THE_WHOLE):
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
            if self._passes_with(gain, offset, rows, expected):
                return [f"all {which} are {text}"]
        return [
            *hints.locate(expected, found.bad_rows, found.bad_columns, self.ranks),
            *hints.tf32_inside(self.precision, found.relative_rms, found.bad_rows, found.gain),
        ]

    def _passes_with(self, gain: float, offset: float, rows: Tensor, expected: ExpectedOutput) -> bool:
        """The wrong values were rounded too, and to coarser steps if an offset made them larger."""
        assert expected.budget is not None
        rounding = abs(offset) * float(ml_dtypes.finfo(expected.dtype).eps) / 4
        noise = dataclasses.replace(expected.budget.noise, rows=np.hypot(expected.budget.noise.rows, rounding))
        view = dataclasses.replace(expected, budget=dataclasses.replace(expected.budget, noise=noise))
        corrected = (tensors.wide(rows) - offset) / gain if gain else rows
        return dataclasses.replace(self, slack=1.5 * self.slack)._examine(corrected, view).passed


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
