"""Answering the items in which no engine has a part: the export, the source, the sharding and the loss."""

import dataclasses
from collections.abc import Iterator

from trtconform._util import progress
from trtconform._util.percent import percent
from trtconform.case import Case
from trtconform.errors import BuildError, InputError, PluginError, RunError
from trtconform.judging.context import Context
from trtconform.judging.kernels import kernel_check
from trtconform.judging.quantization_loss import measure_loss
from trtconform.model.checklist import INTERFACE, OF_THE_ENGINE, SHAPES, TENSORS, Check, Item, Subject
from trtconform.model.kernel_verdict import LayersVerdict
from trtconform.model.samples import Sample
from trtconform.prepare.converted import ConvertedCase
from trtconform.prepare.prepared import PreparedCase
from trtconform.reference.against import SourceTensors
from trtconform.reference.shape_trial import ShapeTrial, describe_shapes, refusal_in
from trtconform.reference.source_model import source_of
from trtconform.status import Status

_CANNOT_COMPUTE = (BuildError, InputError, PluginError, RunError)


def judge_model(context: Context) -> list[Check]:
    """Rank 0 works them out, and all ranks get them."""
    items = [item for item in context.prepared.checklist if item.subject in _JUDGES and item.name != OF_THE_ENGINE]
    if not items:
        return []

    def judge_all() -> list[Check]:
        return [check for item in items for check in _JUDGES[item.subject](context, item)]

    return context.world.once(judge_all)


def stops_the_run(check: Check) -> bool:
    """Whether it shows that no engine of the case is worth running."""
    cannot_run = (check.subject, check.output) == (Subject.SOURCE, SHAPES)
    return check.failed and (cannot_run or check.subject == Subject.SHARDING)


def _samples(prepared: PreparedCase, item: Item) -> Iterator[tuple[int, Sample]]:
    """The item's, each with the position of its first step."""
    names = [step.sample.name for step in prepared.steps]
    for name in item.samples:
        position = names.index(name)
        yield position, prepared.steps[position].sample


def _export(context: Context, item: Item) -> Iterator[Check]:
    case = context.prepared.case
    assert isinstance(case, ConvertedCase)
    verdicts = {sample: case.export_verdicts[sample] for sample in item.samples}
    error = max(output.error or 0 for verdict in verdicts.values() for output in verdict.outputs)
    notes: tuple[str, ...] = ()
    if not any(verdict.wrong for verdict in verdicts.values()):
        notes = (f"{case.name}: the export is right: in float64 the graph is within {error:.0e} of the module",)
    for sample, verdict in verdicts.items():
        wrong = [output for output in verdict.outputs if output.wrong]
        problem = f"the exported graph is not the module: {wrong[0].describe()}" if wrong else None
        facts = {"failure": verdict.result} if wrong else {"notes": notes}
        yield Check.on(item.subject, item.name, item.against, problem=problem, sample=sample, **facts)


def _source(context: Context, item: Item) -> Iterator[Check]:
    source = source_of(context.prepared.case)
    assert source is not None
    if item.name == INTERFACE:
        yield _interface(item, source.lost_outputs)
    elif item.name == SHAPES:
        yield from _shapes(context.prepared, item, source.case)
    elif item.name == TENSORS:
        yield from _tensors(context, item, source.case)


def _interface(item: Item, lost: list[str]) -> Check:
    if not lost:
        return Check.on(item.subject, item.name, item.against, problem=None)
    names = ", ".join(map(repr, lost))
    problem = f"the model has lost {'the output' if len(lost) == 1 else 'the outputs'} {names} of its source."
    advice = f"if that is on purpose, add {' '.join(f'--dropped-output {name}' for name in lost[:3])}"
    return Check.on(item.subject, item.name, item.against, problem=problem, failure=Status.WRONG_SHAPE, advice=advice)


def _shapes(prepared: PreparedCase, item: Item, source: Case) -> Iterator[Check]:
    """Inputs that the source cannot run either are left to the oracle, which says so."""
    ours = ShapeTrial(prepared.case.graph)
    theirs = ShapeTrial(source.graph)
    for position, sample in _samples(prepared, item):
        refusal = _refusal(ours, sample)
        facts = {"sample": sample.name, "position": position}
        if refusal is None or _refusal(theirs, sample):
            yield Check.on(item.subject, item.name, item.against, problem=None, **facts)
            continue
        problem = f"the model cannot run {describe_shapes(sample.inputs)}, and its source can.\n  where: {refusal}"
        advice = "export it again, or give only the shapes that it has to run with --shape or --inputs"
        yield Check.on(
            item.subject, item.name, item.against, problem=problem, failure=Status.WRONG_SHAPE, advice=advice, **facts
        )


def _refusal(trial: ShapeTrial, sample: Sample) -> str | None:
    try:
        trial.run(sample.inputs)
    except _CANNOT_COMPUTE as error:
        return refusal_in(error)
    return None


def _tensors(context: Context, item: Item, source: Case) -> Iterator[Check]:
    prepared = context.prepared
    steps = SourceTensors(prepared.case, source, prepared.precision)
    for position, sample in _samples(prepared, item):
        progress.report(f"{source.name}: holding its tensors to its source's, on the sample {sample.name}")
        try:
            verdict = steps.judge(sample.inputs)
        except _CANNOT_COMPUTE as error:
            verdict = LayersVerdict(note=str(error), of_source=True)
        verdict = dataclasses.replace(verdict, sample=sample.name)
        yield kernel_check(context, verdict, position, item.subject, item.name, item.against)


def _sharding(context: Context, item: Item) -> Iterator[Check]:
    for position, sample in _samples(context.prepared, item):
        fault = context.prepared.sharding_faults[sample.name]
        problem = fault and f"the ranks do not compute what one device does: {fault}"
        yield Check.on(item.subject, item.name, item.against, problem=problem, sample=sample.name, position=position)


def _loss(context: Context, item: Item) -> Iterator[Check]:
    """It is measured on all of the case's samples, whichever this run takes."""
    prepared = context.prepared
    samples = tuple(prepared.whole.samples) or (prepared.steps[0].sample,)
    try:
        loss = measure_loss(prepared.whole, samples)
    except _CANNOT_COMPUTE as error:
        yield Check.not_judged(item.subject, item.name, item.against, why=f"the loss cannot be measured: {error}")
        return
    if not loss.excessive:
        yield Check.on(item.subject, item.name, item.against, problem=None, details=loss)
        return
    assert loss.limit is not None
    lines = [f"quantizing costs too much: {loss.worst.describe_loss()}, and the limit is {percent(loss.limit)}."]
    lines += [f"  where: most is lost in {layer}" for layer in loss.layers[:1]]
    advice = "leave the layers that lose most in float with --keep-fp32, or raise --max-loss"
    facts = {"failure": Status.EXCESSIVE_LOSS, "advice": advice, "details": loss}
    yield Check.on(item.subject, item.name, item.against, problem="\n".join(lines), **facts)


_JUDGES = {Subject.EXPORT: _export, Subject.SOURCE: _source, Subject.SHARDING: _sharding, Subject.LOSS: _loss}
