"""Holding outputs against what is expected of them."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from trtconform import tensors
from trtconform.compare import hints, ties
from trtconform.compare.comparison import Comparison, examine_sketch, examine_whole
from trtconform.compare.expected import Expectation, ExpectedOutput
from trtconform.compare.limits import Limits
from trtconform.compare.scan import as_rows
from trtconform.compare.sketch import Sketch
from trtconform.compare.tolerance import Tolerance, compare
from trtconform.compare.verdict import OutputVerdict, Verdict
from trtconform.compare.wording import unwritten_line
from trtconform.errors import InputError
from trtconform.precision import Precision
from trtconform.tensors import Tensor, Tensors

Tolerances = Mapping[str, Tolerance]
_TWO_HONEST_RESULTS = 2.0  # each may use the whole budget, in opposite directions


def assess(
    outputs: Tensors,
    expectation: Expectation,
    *,
    tolerances: Tolerances | None = None,
    ranks: int = 1,
    against: Tensors | None = None,
    slack: float | None = None,
) -> Verdict:
    """Judge `outputs` against the oracle or, with the same budget, `against` another engine's outputs."""
    tolerances = tolerances or {}
    if unknown := sorted(tolerances.keys() - expectation.outputs.keys()):
        raise InputError(f"there is a tolerance for {unknown[0]!r}, but the outputs are {list(expectation.outputs)}.")
    verdicts = [
        OutputVerdict(name, ("is not an output of the graph",)) for name in outputs if name not in expectation.outputs
    ]
    for name, expected in expectation.outputs.items():
        if name not in outputs or (against is not None and name not in against):
            verdicts.append(OutputVerdict(name, ("is missing",)))
            continue
        actual = outputs[name] if tensors.is_torch(outputs[name]) else np.asarray(outputs[name])
        if problem := _wrong_form(actual, expected):
            verdicts.append(OutputVerdict(name, (problem,), misshapen=tuple(actual.shape) != expected.shape))
            continue
        if against is not None:
            expected = _with_values(expected, against[name])
        if name in tolerances and tensors.is_float(expected.dtype):
            verdict = _by_tolerance(name, actual, expected, tolerances[name])
        elif expectation.unstable:
            verdict = OutputVerdict(name, (f"cannot be judged: {expectation.unstable}",), unstable=True)
        elif expected.budget is None:
            verdict = _exactly(name, tensors.to_host(actual), expected)
        else:
            slack = slack or (1.0 if against is None else _TWO_HONEST_RESULTS)
            verdict = _by_budget(name, actual, expected, expectation.precision, slack, ranks)
        exact = expectation.outputs[name]
        verdicts.append(dataclasses.replace(verdict, vacuous=exact.vacuous, all_zero=exact.all_zero))
    return Verdict(tuple(verdicts))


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


def _exactly(name: str, actual: np.ndarray, expected: ExpectedOutput) -> OutputVerdict:
    wanted = tensors.to_host(expected.values)
    if expected.ties and actual.size:
        wanted = ties.forgive(actual, wanted, expected.ties)
    return compare(name, actual, wanted, Tolerance())


def _by_tolerance(name: str, actual: Tensor, expected: ExpectedOutput, tolerance: Tolerance) -> OutputVerdict:
    if expected.values is None:
        raise InputError(
            f"the golden of {name!r} is a sketch, to which no element-wise tolerance applies. Use the error budget, "
            "or trtconform.judge, which keeps every value."
        )
    return dataclasses.replace(compare(name, actual, expected.values, tolerance), tolerance=tolerance)


def _by_budget(
    name: str, actual: Tensor, expected: ExpectedOutput, precision: Precision, slack: float, ranks: int
) -> OutputVerdict:
    assert expected.budget is not None
    examine = examine_sketch if expected.sketch else examine_whole
    rows = as_rows(actual)
    found = examine(rows, expected, Limits.of(expected.budget, precision, slack))
    if (
        found.passed
        and not expected.sketch
        and (second := expected.budget.for_probabilities(rows.shape, expected.dtype))
    ):
        closer = examine_whole(rows, dataclasses.replace(expected, budget=second), Limits.of(second, precision, slack))
        usage = {check: max(share, closer.usage[check]) for check, share in found.usage.items()}
        found = dataclasses.replace(closer, usage=usage)
    if found.passed:
        return OutputVerdict(name, usage=found.usage, error=found.relative_rms)
    return OutputVerdict(
        name, tuple(_explain(found, actual, expected, precision, ranks)), found.usage, error=found.relative_rms
    )


def _explain(
    found: Comparison, actual: Tensor, expected: ExpectedOutput, precision: Precision, ranks: int
) -> list[str]:
    over = sorted(((share, check) for check, share in found.usage.items() if share > 1), reverse=True)
    lines = [found.misplaced] if found.misplaced else []
    if over:
        lines.append(
            f"is {over[0][0]:.3g}× its {precision} error budget: "
            + ", ".join(f"{check} {share:.3g}×" for share, check in over)
        )
        lines += found.details
        honest = expected.budget.relative_rms if expected.budget else 0
        lines.append(f"RMS error {found.relative_rms:.2g} of the values' RMS; the baseline's is {honest:.2g}")
    wanted = expected.sketch or Sketch.of(as_rows(expected.values))
    shapes = hints.misordered(Sketch.of(as_rows(actual)).projections, wanted.projections, ranks) or [
        *hints.locate(expected, found.bad_rows, found.bad_columns, ranks),
        *hints.tf32_inside(precision, found.relative_rms, found.bad_rows, found.gain),
    ]
    if found.usage["gain"] > 1 and abs(found.gain) > 0.5 * found.relative_rms and not shapes:
        shapes.append(f"all values are {1 + found.gain:.6g} times what they should be")
    return [*lines, *unwritten_line(actual), *(f"pattern: {each}" for each in shapes)]
