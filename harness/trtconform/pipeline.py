"""The stages in a row, in this process: a prepared case is executed, judged and, if it fails, diagnosed.

Every way into trtconform comes through here. What runs cases again and again stands above it.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trtconform.backends import sessions
from trtconform.backends.base import Builder
from trtconform.backends.cpu.backend import CpuBackend
from trtconform.case import Case
from trtconform.diagnose.diagnosing import Diagnosis, diagnose
from trtconform.diagnose.message import by_importance, error_of, error_of_open_items
from trtconform.errors import GoldenStale
from trtconform.execute.executing import RunStep, execute, run_once
from trtconform.execute.runtime_cache import RuntimeCache
from trtconform.graph.revision import revision_of
from trtconform.judging.context import Context
from trtconform.judging.judging import JudgeRun, judge, judge_run
from trtconform.judging.model_checks import judge_model, stops_the_run
from trtconform.judging.references import References
from trtconform.model.arithmetic import TENSOR_CORES
from trtconform.model.checklist import Check, Subject, settled
from trtconform.model.recording import Entry, Recording, Started
from trtconform.model.result import BUILD_ONLY, ELSEWHERE, SHARDING_WRONG, CaseResult, Cause
from trtconform.model.samples import DatasetSample
from trtconform.plugins import catalog
from trtconform.prepare.checklist import float_model_name
from trtconform.prepare.prepared import PreparedCase
from trtconform.processes import job
from trtconform.processes.world import World
from trtconform.reference.goldens.moves import with_moves
from trtconform.reference.goldens.store import GoldenFile
from trtconform.reference.oracle import cost
from trtconform.reference.source_model import float_model_of


@dataclass(frozen=True, kw_only=True)
class Options:
    """How to run a case. None of them changes its checklist."""

    goldens: Path | None = None
    """The folder of the goldens, for a case that names none. Without either, the oracle is run on the spot."""
    ignores_goldens: bool = False
    """For inputs that are made up for one run."""
    updates_goldens: bool = False
    searching: bool = False
    """For a search for faults of TensorRT: keep a failure's tensors, and do not judge a graph that overflows."""
    ends_at_a_wrong_kernel: bool = False
    """On one rank, nothing is run or judged after it."""
    judging_timeout: float | None = None
    """In a worker: the seconds allowed for judging one run, if not those of the job."""
    save_plans: Path | None = None
    tensorrt: str | None = None
    """The release that made a recording elsewhere."""
    run_step: RunStep = run_once
    judge_run: JudgeRun = judge_run
    on_entry: Callable[[Entry], object] = lambda entry: None
    """Is shown the recording as it is made."""


_USUAL = Options()


def run(prepared: PreparedCase, builder: Builder | None, world: World, options: Options = _USUAL) -> CaseResult:
    """This rank's result. All ranks call this. Bad input is raised; what is wrong with the engine is in the result.

    `builder` is a backend unless the case is only built, and may be None for outputs that were made elsewhere.
    """
    kernels = RuntimeCache(prepared)
    recording = execute(
        prepared, builder, world, run_step=options.run_step, save_plans=options.save_plans, runtime_cache=kernels
    )
    backend = ELSEWHERE if prepared.case.outputs else getattr(builder, "name", BUILD_ONLY)
    ahead = builder is not None and _is_worth_working_ahead(prepared, builder, world, options)
    with contextlib.closing(recording):
        result = judge_recording(prepared, recording, backend if prepared.steps else BUILD_ONLY, world, options, ahead)
    if result.passed:
        kernels.keep()
    return result


def judge_recording(
    prepared: PreparedCase,
    recording: Recording,
    backend: str,
    world: World,
    options: Options = _USUAL,
    working_ahead: bool = False,
) -> CaseResult:
    """As `run`, for a recording that `backend` has made, or makes as it is read."""
    references = References(prepared.whole, prepared.precision, world, options.searching)
    is_ours = backend in ("tensorrt", BUILD_ONLY) and not options.tensorrt
    context = Context(
        prepared, references, TENSOR_CORES, tensorrt=str(sessions.release()) if is_ours else options.tensorrt
    )
    result = begin(prepared, backend, world)
    if prepared.steps:
        job.stage(job.JUDGING, options.judging_timeout)
    checks = model_checks(context)
    if not any(map(stops_the_run, checks)):
        result = with_goldens(result, context, options)
        job.stage("building")
        entries = _supervised(recording, options)
        samples = dict.fromkeys(step.sample for step in prepared.steps)
        with references.working_ahead(samples) if working_ahead else contextlib.nullcontext():
            first = list(itertools.islice(entries, 1))
        if first and isinstance(started := first[0], Started):
            context = dataclasses.replace(context, arithmetic=started.arithmetic, started=started)
            result = result.replace(builds=(started.build,) if started.build else ()).with_notes(*started.notes)
        for check in judge(context, itertools.chain(first, entries), options.judge_run):
            checks.append(check)
            if options.ends_at_a_wrong_kernel and world.size == 1 and _shows_a_wrong_kernel(check):
                break
    result = conclude(result.replace(oracle=references.oracle), context, checks)
    job.stage("ending")
    return result


def _shows_a_wrong_kernel(check: Check) -> bool:
    return check.subject == Subject.KERNELS and check.failed and not check.by_rounding


def begin(prepared: PreparedCase, backend: str | None, world: World) -> CaseResult:
    """The result of a case before any check."""
    result = CaseResult(
        rank=world.rank,
        ranks=world.size,
        workload=prepared.case.name,
        revision=_revision(prepared.case),
        precision=prepared.precision,
        backend=backend,
        sharding=prepared.sharding,
    )
    return result.with_notes(*prepared.notes)


def _revision(case: Case) -> dict[str, Any]:
    """A model that was quantized has its float model's revision, so that it is one model in all precisions."""
    if float_model := float_model_of(case):
        own = revision_of(case.graph)
        return {**revision_of(float_model.graph), "quantization": own["graph"] + own["weights"]}
    return dict(revision_of(case.graph))


def model_checks(context: Context) -> list[Check]:
    """The checks in which no engine of the case has a part. All ranks call this."""
    checks = judge_model(context)
    if float_model := context.prepared.float_model:
        checks += context.world.once(lambda: _float_model_checks(float_model))
    return checks


def _float_model_checks(float_model: PreparedCase) -> list[Check]:
    """The float model is a case of its own, on the cpu backend."""
    backend = CpuBackend()
    context = Context(float_model, References(float_model.whole, float_model.precision, World()), backend.arithmetic)
    checks = judge_model(context)
    if not any(map(stops_the_run, checks)):
        checks += judge(context, execute(float_model, backend, World()))
    return [_of_the_float_model(check) for check in checks]


def _of_the_float_model(check: Check) -> Check:
    name = float_model_name(check.subject, check.output)
    message = check.message and f"in the float model, before it is quantized, {check.message}"
    return dataclasses.replace(check, subject=Subject.FLOAT_MODEL, output=name, message=message, details=None)


def with_goldens(result: CaseResult, context: Context, options: Options) -> CaseResult:
    """Load the goldens of the prepared steps, if the case has any. Raises `GoldenError` if they cannot be used."""
    prepared = context.prepared
    case = prepared.whole
    folder = case.goldens or options.goldens
    if options.ignores_goldens or prepared.calibrated or not folder:
        return result
    samples = [*dict.fromkeys(step.sample for step in prepared.steps if not isinstance(step.sample, DatasetSample))]
    try:
        notes, changes = context.references.load_goldens(Path(folder), samples, updating=options.updates_goldens)
    except GoldenStale as stale:
        goldens = [GoldenFile(Path(folder), case, sample, prepared.precision) for sample in samples]
        raise context.world.once(functools.partial(with_moves, stale, goldens)) from None
    used = () if case.goldens else tuple((case.name, sample.name) for sample in (*samples, *case.samples))
    return result.replace(golden_changes=tuple(changes), samples=used).with_notes(*notes)


def conclude(result: CaseResult, context: Context, checks: Sequence[Check]) -> CaseResult:
    """`result` with the checklist and its checks and, unless they make a pass, with an error that says why."""
    world = context.world
    checks = [dataclasses.replace(check, rank=world.rank) for check in checks]
    checklist, checks, notes = settled(context.prepared.checklist, checks)
    result = result.with_checks(checklist, checks).with_notes(*notes, *all_zero_notes(result.workload, checks))
    problems = by_importance(checks)
    is_alone = any(check.subject == Subject.ENGINE for check in problems)  # the other ranks may be waiting elsewhere
    if not is_alone:
        problems = by_importance(check for own in world.allgather(problems) for check in own)
    if not problems:
        items = result.open_items
        return result.replace(error=error_of_open_items(items, checks)) if items else result

    def diagnosed() -> Diagnosis:
        return diagnose(context, problems, result.backend or "")

    diagnosis = Diagnosis()
    if problems[0].failed and not context.references.searching:
        diagnosis = diagnosed() if is_alone else world.once(diagnosed)
    if diagnosis.cause == Cause.SHARDING:
        result = result.replace(sharding=SHARDING_WRONG)
    evidence = result.evidence if context.references.searching else None
    error = error_of(problems, world.size, diagnosis)
    return result.replace(error=error, failed_step=problems[0].position, evidence=evidence)


def all_zero_notes(name: str | None, checks: Sequence[Check]) -> Iterator[str]:
    """A note for each output whose expected values are zero in every sample."""
    shows_more: dict[str, bool] = {}
    for check in checks:
        if check.subject == Subject.OUTPUT and check.judged:
            shows_more[check.output] = shows_more.get(check.output, False) or not check.all_zero
    for output, shows in shows_more.items():
        if not shows:
            yield f"{name}: the expected {output!r} is all zero in every sample, so few faults can show"


def _supervised(recording: Recording, options: Options) -> Iterator[Entry]:
    """A crash or a hang between two entries is the reference's, and not the engine's."""
    for entry in recording:
        job.stage(job.JUDGING, options.judging_timeout)
        options.on_entry(entry)
        yield entry


def _is_worth_working_ahead(prepared: PreparedCase, builder: Builder, world: World, options: Options) -> bool:
    """Whether to run the oracle during the build.

    A user's reference and plugins are not called from a thread. A builder that times kernels gets a quiet GPU.
    """
    case = prepared.case
    if world.rank or options.searching or case.goldens or options.goldens or case.reference or case.outputs:
        return False
    if case.plugins or catalog.candidates(case.graph) or "tensorrt" not in builder.identity():
        return False
    return not sessions.times_tactics() and any(cost.is_long(case.graph, step.sample.inputs) for step in prepared.steps)
