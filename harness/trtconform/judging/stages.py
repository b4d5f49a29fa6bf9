"""Judging the stages of an engine's life: its answers must stay the same."""

import numpy as np

from trtconform._util import tensors
from trtconform.judging.context import Context
from trtconform.judging.outputs import judge_outputs
from trtconform.model.checklist import FIRST_ANSWERS, Check, Subject
from trtconform.model.recording import ChangedRun, StageEnded


def problem_in(context: Context, run: ChangedRun) -> str | None:
    """Other bits are wrong where the same deterministic plan ran. Elsewhere they are judged like the first."""
    sample = context.prepared.steps[run.position].sample
    if run.deterministic:
        change = _difference(run.first, run.outputs)
        return f"on the sample {sample.name}, {change}, though the engine alone repeats its bits"
    expectation = context.references.of(sample, whole=bool(context.prepared.whole.tolerances))
    verdict = judge_outputs(context, expectation, context.of_all_ranks(run.outputs)).verdict
    wrong = [output for output in verdict.outputs if output.wrong]
    return f"on the sample {sample.name}, {wrong[0].describe()}" if wrong else None


def stage_check(context: Context, end: StageEnded, problems: list[str | None]) -> Check:
    """`problems` has an entry for each run of the stage whose bits changed."""
    name = context.prepared.case.name
    item = (Subject.LIFECYCLE, str(end.stage), FIRST_ANSWERS)
    if problem := next(filter(None, problems), None):
        return Check.on(*item, problem=f"the engine's answers change in the stage {end.stage}: {problem}")
    if end.obstacle or not end.runs:
        shared = f"{name}: some stages were not run, as {end.obstacle}"
        return Check.not_judged(*item, why=f"the stage {end.stage} was not run: {end.obstacle}.", details=shared)
    notes = (f"{name}: the stage {end.stage} gives other bits, which pass like the first",) if problems else ()
    return Check.on(*item, problem=None, notes=notes)


def _difference(first: tensors.Tensors, second: tensors.Tensors) -> str:
    """The first output whose bits differ."""
    for name, expected in first.items():
        actual = second[name]
        if actual.shape != expected.shape:
            return f"output {name!r} has the shape {actual.shape}, and had {expected.shape}"
        if count := int((tensors.bits(actual) != tensors.bits(expected)).sum()):
            with np.errstate(invalid="ignore"):
                largest = np.abs(actual.astype(np.float64) - expected.astype(np.float64)).max()
            return f"{count:,} of the {expected.size:,} values of output {name!r} changed, by up to {largest:.3g}"
    return "its outputs changed"
