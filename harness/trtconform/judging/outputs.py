"""Judging the outputs of one run."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from trtconform._util import tensors
from trtconform._util.tensors import Tensors
from trtconform.case import Case
from trtconform.compare.assess import Tolerances, assess
from trtconform.compare.expected import OVERFLOWS, Expectation, ExpectedOutput
from trtconform.compare.heat import heat_map
from trtconform.compare.rows import equal_axes
from trtconform.compare.verdict import OutputVerdict, Verdict
from trtconform.errors import NotJudged
from trtconform.judging.context import Context
from trtconform.judging.evidence import evidence_of
from trtconform.judging.received import as_received
from trtconform.model.checklist import FIRST_ROW, ORACLE, Check, Subject
from trtconform.model.kernel_verdict import LayersVerdict
from trtconform.model.samples import Step
from trtconform.prepare.checklist import held_against
from trtconform.status import Status

_RUINED = 0.3
"""A relative error."""


class Judged(NamedTuple):
    """A verdict, with the outputs that it is on and what they were held to."""

    verdict: Verdict
    outputs: Tensors
    expected: Mapping[str, ExpectedOutput]
    against: str


def judge_outputs(
    context: Context,
    expectation: Expectation,
    outputs: Tensors,
    *,
    kernels: LayersVerdict | None = None,
    tolerances: Tolerances | None = None,
    relative_error: float = 0.0,
    against: str | None = None,
) -> Judged:
    """Hold outputs to their error budgets or tolerances. Every way into trtconform comes through here.

    Right `kernels` show that the engine computes its graph. So they excuse a small excess only where the expected
    values are that graph's for the same inputs, and not those of a source, a reference or a long prefill.
    """
    whole = context.prepared.whole
    against = against or held_against(whole)
    tolerances = whole.tolerances if tolerances is None else tolerances

    def held_to(expectation: Expectation) -> tuple[Verdict, Expectation]:
        if context.prepared.case.is_mixed:
            expectation = as_received(expectation, outputs, relative_error)
        ranks = context.world.size
        found = assess(outputs, expectation, tolerances=tolerances, ranks=ranks, arithmetic=context.arithmetic)
        return found, expectation

    mixed = held_to(expectation.mixed) if expectation.mixed else None
    if mixed and not any(_is_ruined(output, expectation) for output in mixed[0].outputs):
        verdict, expectation = mixed
    elif context.references.searching and expectation.unstable and not tolerances:
        raise NotJudged(expectation.unstable)
    else:
        verdict, expectation = held_to(expectation)
    if kernels:
        verdict = verdict.with_layers(kernels, own_graph=against == ORACLE)
    return Judged(verdict, outputs, expectation.outputs, against)


def _is_ruined(output: OutputVerdict, in_half: Expectation) -> bool:
    """Whether it is as the half type alone would leave it. The engine has then not kept the layers that need fp32."""
    if not output.wrong or output.misshapen or output.tolerance:
        return False
    if output.error is None or not math.isfinite(output.headroom):
        return True
    budget = in_half.outputs[output.name].budget
    if budget is None or (in_half.unstable or "").startswith(OVERFLOWS):
        return output.error > _RUINED
    return output.error > min(_RUINED, max(in_half.precision.ceiling, budget.relative_rms / 2))


def checks_of(context: Context, judged: Judged, subject: Subject, sample: str, position: int = 0) -> Iterator[Check]:
    """A check for each output of a verdict."""
    case = context.prepared.case
    keeps_tensors = context.references.searching or context.made_elsewhere
    evidence = None
    if keeps_tensors and any(output.wrong for output in judged.verdict.outputs):
        evidence = evidence_of(judged.verdict, judged.outputs, judged.expected)
    for output in judged.verdict.outputs:
        facts: dict[str, Any] = {}
        if output.wrong:
            facts = _failure(context, judged, output) | {"details": evidence}
        elif output.vacuous:
            facts = {"judged": False, "message": str(output)}
        elif output.excused:
            facts = {"notes": (f"{case.name} {sample} in {context.prepared.precision}: {output}",)}
        yield Check(
            subject=subject,
            output=output.name,
            against=judged.against,
            sample=sample,
            position=position,
            passed=not output.wrong,
            headroom=output.headroom,
            usage=output.usage,
            error=output.error,
            parts=output.parts,
            tolerance=dataclasses.asdict(output.tolerance) if output.tolerance else None,
            all_zero=output.all_zero,
            **facts,
        )


def _failure(context: Context, judged: Judged, output: OutputVerdict) -> dict[str, Any]:
    facts: dict[str, Any] = {"failure": output.status, "message": output.describe(), "advice": output.advice}
    kernels = judged.verdict.layers
    facts["by_rounding"] = output.by_rounding
    if kernels and output.status == Status.WRONG_VALUES and not kernels.first_wrong:
        facts["by_rounding"] |= bool(kernels.first_overflow) or (kernels.vouches and judged.against == ORACLE)
    name = output.name
    if name in judged.outputs and name in judged.expected:
        facts["heat"] = _heat(context.prepared.case, context.world.size, name, judged)
    return facts


def _heat(case: Case, ranks: int, name: str, judged: Judged) -> dict[str, Any] | None:
    gathered = getattr(case.sharding, "outputs", {})
    actual = judged.outputs[name]
    actual = actual if tensors.is_torch(actual) else np.asarray(actual)
    return heat_map(actual, judged.expected[name], gathered.get(name, 0), ranks if name in gathered else 1)


def judge_against(context: Context, expectation: Expectation, outputs: Tensors, others: Tensors, named: str) -> Judged:
    """Hold outputs to another engine's, which may be as far from them as two correct results are."""
    if context.prepared.case.is_mixed:
        expectation = as_received(expectation.mixed or expectation, outputs)
    verdict = assess(outputs, expectation, ranks=context.world.size, against=others, arithmetic=context.arithmetic)
    return Judged(verdict, outputs, _with_values(expectation.outputs, others), named)


def equal_row_checks(
    context: Context, expectation: Expectation, step: Step, outputs: Tensors, position: int = 0
) -> Iterator[Check]:
    """For a sample whose batch rows are equal: whether they give equal outputs, where the oracle's do.

    Kernels may sum rows in different orders, so equal means within the budget of one result.
    """
    case = context.prepared.whole
    expectation = expectation.mixed or expectation
    sample = step.sample.name
    by_budget = [name for name in expectation.outputs if name not in case.tolerances]
    axes = {name: axis for name, axis in equal_axes(expectation, step.equal_rows).items() if name in by_budget}
    shared = f"{case.name}: equal batch rows need not give equal outputs here, so that was not checked"
    for name in by_budget:
        if name not in axes:
            why = f"{case.name}: equal batch rows need not give equal {name!r}, so that was not checked"
            yield Check.not_judged(Subject.EQUAL_ROWS, name, FIRST_ROW, why=why, sample=sample, details=shared)
    if not axes:
        return
    own = {name: tensors.to_host(outputs[name]) for name in axes}
    first = {name: own[name].take([0] * step.equal_rows, axis) for name, axis in axes.items()}
    chosen = {name: dataclasses.replace(expectation.outputs[name], also_as=own[name].dtype) for name in axes}
    narrowed = dataclasses.replace(expectation, outputs=chosen)
    verdict = assess(own, narrowed, against=first, slack=1.0, arithmetic=context.arithmetic)
    judged = Judged(verdict, own, _with_values(chosen, first), FIRST_ROW)
    for check in checks_of(context, judged, Subject.EQUAL_ROWS, sample, position):
        if not check.judged:  # the output's own item says that it shows nothing
            why = f"{case.name}: {check.message}"
            yield Check.not_judged(Subject.EQUAL_ROWS, check.output, FIRST_ROW, why=why, sample=sample)
        elif own[check.output].tobytes() != first[check.output].tobytes():
            note = f"{case.name} in {context.prepared.precision}: equal batch rows differ in their last bits"
            yield dataclasses.replace(check, notes=(note,) if check.passed else ())
        else:
            yield check


def _with_values(expected: Mapping[str, ExpectedOutput], values: Tensors) -> dict[str, ExpectedOutput]:
    return {
        name: dataclasses.replace(output, values=values[name], sketch=None) if name in values else output
        for name, output in expected.items()
    }
