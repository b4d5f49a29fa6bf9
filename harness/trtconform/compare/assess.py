"""Holding outputs against what is expected of them."""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np

from trtconform._util import tensors
from trtconform._util.tensors import Tensor, Tensors
from trtconform.compare import decisions
from trtconform.compare.by_budget import BudgetRule
from trtconform.compare.expected import Expectation, ExpectedOutput
from trtconform.compare.scan import pairs
from trtconform.compare.tolerance import Tolerance, compare
from trtconform.compare.verdict import OutputVerdict, Verdict
from trtconform.errors import InputError
from trtconform.model.arithmetic import TENSOR_CORES, Arithmetic
from trtconform.model.precision import Precision

Tolerances = Mapping[str, Tolerance]
_TWO_RESULTS = 2.0  # each may use the whole budget, in opposite directions
_TOO_TIGHT = "the tolerance is tighter than this precision's rounding: use a wider precision, or reconsider it"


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
    rule = BudgetRule(expectation.precision, slack, arithmetic, ranks)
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
