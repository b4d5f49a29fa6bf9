"""The third stage: from a recording to checks."""

from collections.abc import Callable, Iterator
from typing import Any

from trtconform.errors import NotJudged
from trtconform.judging import stages
from trtconform.judging.calibrated import CalibratedJudge
from trtconform.judging.context import Context
from trtconform.judging.decoding import Prompt
from trtconform.judging.kernels import KernelJudge, as_one_kernel, kernel_check
from trtconform.judging.outputs import checks_of, equal_row_checks, judge_outputs
from trtconform.judging.streaming import StreamJudge
from trtconform.model.checklist import AS_ONE_KERNEL, TOKENS, Check, Subject
from trtconform.model.kernel_verdict import LayersVerdict
from trtconform.model.recording import ChangedRun, Ended, ExampleRun, Recording, Run, StageEnded, StreamEnded, Token
from trtconform.status import Status

JudgeRun = Callable[[Context, Run, LayersVerdict | None], Iterator[Check]]
"""Answers the items of a run's outputs, given the verdict on its kernels. It may raise `NotJudged`."""


def judge_run(context: Context, run: Run, kernels: LayersVerdict | None) -> Iterator[Check]:
    """The usual `JudgeRun`."""
    prepared = context.prepared
    step = prepared.steps[run.position]
    outputs = context.of_all_ranks(run.outputs)
    expectation = context.references.of(step.sample, whole=bool(prepared.whole.tolerances))
    judged = judge_outputs(context, expectation, outputs, kernels=kernels, relative_error=run.relative_error)
    yield from checks_of(context, judged, Subject.OUTPUT, step.sample.name, run.position)
    if step.equal_rows and not any(output.wrong for output in judged.verdict.outputs):
        yield from equal_row_checks(context, expectation, step, outputs, run.position)


def judge(context: Context, recording: Recording, judge_run: JudgeRun = judge_run) -> Iterator[Check]:
    """The checks that a recording gives. All ranks call this, each with its own.

    A wrong run does not end the loop, so that it cannot hide what is wrong with a later one. An item that the
    recording says nothing of gets no check, and so cannot pass.
    """
    kernels = KernelJudge(context)
    calibrated = CalibratedJudge(context) if context.prepared.calibrated else None

    def in_full(own: Context, run: Run) -> Iterator[Check]:
        return CalibratedJudge(own).checks(run) if calibrated else _run(own, run, kernels, judge_run)

    streamed = StreamJudge(context, in_full)
    prompt: Prompt | None = None
    problems: list[str | None] = []
    for entry in recording:
        try:
            match entry:
                case Run() if calibrated:
                    yield from calibrated.checks(entry)
                case Run():
                    yield from _run(context, entry, kernels, judge_run)
                case Token():
                    if entry.number == 0:
                        prompt = None
                        prompt = Prompt(context, entry.position, kernels)
                    yield from prompt.add(entry) if prompt else ()
                case ExampleRun():
                    streamed.add(entry)
                case StreamEnded():
                    yield from streamed.checks(entry)
                case ChangedRun():
                    problems.append(None if any(problems) else stages.problem_in(context, entry))
                case StageEnded():
                    yield stages.stage_check(context, entry, problems)
                    problems = []
                case Ended():
                    yield from [_engine_check(entry)] if context.prepared.item(Subject.ENGINE) else ()
                    yield from calibrated.loss_checks() if calibrated and not entry.error else ()
        except NotJudged as reason:
            prompt = None
            yield _without_reference(context, entry, str(reason))


def _run(context: Context, run: Run, kernels: KernelJudge, judge_run: JudgeRun) -> Iterator[Check]:
    sample = context.prepared.steps[run.position].sample
    verdict = None
    if run.debug:
        verdict = kernels.verdict(sample, run.debug)
        yield kernel_check(context, verdict, run.position)
    checks = list(judge_run(context, run, verdict))
    yield from checks
    if context.prepared.item(Subject.KERNELS, AS_ONE_KERNEL) and all(check.passed for check in checks):
        yield kernel_check(context, as_one_kernel(context, sample, run.outputs), run.position, name=AS_ONE_KERNEL)


def _engine_check(end: Ended) -> Check:
    error = end.error
    if error is None:
        return Check.on(Subject.ENGINE, problem=None)
    facts: dict[str, Any] = {"failure": error.failure, "judged": error.failure != Status.NOT_JUDGED, "details": error}
    return Check.on(Subject.ENGINE, problem=error.text, position=end.position, **facts)


def _without_reference(context: Context, entry: object, why: str) -> Check:
    assert isinstance(entry, Run | Token | ChangedRun)
    subject, name = (Subject.DECODING, TOKENS) if isinstance(entry, Token) else (Subject.OUTPUT, "")
    sample = context.prepared.steps[entry.position].sample
    return Check.not_judged(subject, name, why=why, sample=sample.name, position=entry.position)
