"""The one loop: build a case's engine, run its steps in order, and judge each."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

from trtconform._util import progress
from trtconform._util.files import require_writable
from trtconform._util.tensors import Tensors
from trtconform.backends.base import Engine
from trtconform.case import Case
from trtconform.errors import InputError, Mismatch, NotJudged
from trtconform.model.kernel_verdict import LayersVerdict
from trtconform.model.result import ELSEWHERE
from trtconform.model.samples import Precomputed, Step
from trtconform.model.settings import Stage
from trtconform.parallel.unrolling import by_rank
from trtconform.processes import job
from trtconform.reference.quantized_outputs import wrong_as_one_step
from trtconform.runner import sharding
from trtconform.runner.ahead import expecting_ahead
from trtconform.runner.builders import EngineBuilder
from trtconform.runner.decoding import Decoding
from trtconform.runner.exported import record_export
from trtconform.runner.failures import Failures
from trtconform.runner.judge import JUDGING, Judge
from trtconform.runner.layers import Watcher, building_twin
from trtconform.runner.lifecycle import check_lifecycle
from trtconform.runner.precision import in_precision
from trtconform.runner.received import as_received
from trtconform.sources.resolving import resolved


def _run_once(engine: Engine, step: Step) -> Tensors:
    return engine.run(step.sample.inputs, profile=step.profile)


def run_steps(
    case: Case,
    build_engine: EngineBuilder | None,
    judge: Judge,
    *,
    steps: Sequence[Step] = (),
    execute: Callable[[Engine, Step], Tensors] = _run_once,
) -> None:
    """Take a case through one execution context. All ranks call this; the verdicts go into ``judge.record``.

    A wrong step does not end the loop, so that it cannot hide what is wrong with a later one.

    Args:
        case: What to run.
        build_engine: None for a case whose outputs were made elsewhere.
        judge: Holds the outputs against what is expected.
        steps: By default, all of the case's that fit the ranks.
        execute: Runs one step, for a caller that also times it.

    Raises:
        Mismatch: An output is wrong.
        NotJudged: No output is wrong, but one could not be judged.
    """
    result = judge.record
    if case.save_model and build_engine:
        require_writable(Path(case.save_model))
    case = in_precision(resolved(case), judge.precision)
    steps = steps or case.steps_on(judge.world.size)
    for note in (*case.notes, *(case.original.notes if case.original else ())):
        result.note(note)
    record_export(case, result)
    stages = Stage.chosen(case.lifecycle)
    engine = None
    watcher = None
    if case.outputs or not build_engine:
        if len(case.outputs) != len(steps):
            raise InputError(f"there are {len(steps)} sets of inputs and {len(case.outputs)} of outputs. Give as many.")
        result.backend = ELSEWHERE
        if case.layers:
            result.note(f"{case.name}: not judged step by step: outputs that were made elsewhere have no layers")
        if stages:
            result.note(f"{case.name}: outputs that were made elsewhere have no engine to take through its life")
    else:
        result.backend = build_engine.builder.name
        sharding.check_before_building(case, list(dict.fromkeys(step.sample for step in steps)), judge)
        with expecting_ahead(case, steps, build_engine, judge), building_twin(case, build_engine) as twin:
            engine = build_engine(case)
            watcher = Watcher.wanted(case, build_engine, twin)

    def judge_step(step: Step, outputs: Precomputed, judge: Judge) -> None:
        if watcher:
            watcher.run(step)
        job.stage(JUDGING, judge.timeout)
        _judge_step(case, step, outputs, judge, watcher.judge(step, outputs.values) if watcher else None)

    decoding = Decoding(case, judge, judge_step, watched=watcher is not None)
    failures = Failures(case, steps, judge)
    for index, step in decoding.steps(steps):
        result.failed_step = index
        if engine:
            job.stage("running")
            progress.report(f"{case.name} in {judge.precision}: running the sample {step.sample.name}")
        run = decoding.run if step.tokens else execute
        outputs = Precomputed(run(engine, step)) if engine else case.outputs[index]
        try:
            if step.tokens:
                decoding.judge(step, outputs.values)
            else:
                judge_step(step, outputs, judge)
        except (Mismatch, NotJudged) as problem:
            failures.add(index, step, outputs, problem)
    failures.raise_first(cause_is_known=decoding.blamed_graph)
    judge.finish()
    if engine and build_engine and stages:

        def judge_again(step: Step, outputs: Tensors) -> None:
            _judge_step(case, step, Precomputed(outputs), judge, None)

        check_lifecycle(case, stages, engine, build_engine, steps, judge_again)


def _judge_step(case: Case, step: Step, received: Precomputed, judge: Judge, layers: LayersVerdict | None) -> None:
    outputs = received.values
    adapt = None
    if case.outputs or case.engine:
        adapt = functools.partial(as_received, outputs=outputs, relative_error=received.relative_error)
    whole = case.unrolled()
    unwatched = adapt and case.layers is not False and not (layers and layers.steps)
    if unwatched and whole is case and not (case.tolerances or received.relative_error):
        arithmetic = judge.record.arithmetic
        wrong = wrong_as_one_step(case.graph, case.keep_fp32, judge.precision, step.sample.inputs, outputs, arithmetic)
        layers = wrong or layers
    if whole is not case:
        outputs = by_rank(judge.world.allgather(outputs), whole.graph)
    judge.check(whole, step.sample, outputs, adapt=adapt, layers=layers)
    if step.equal_rows and not whole.tolerances:
        judge.check_equal_rows(whole, step.sample, outputs, step.equal_rows)
