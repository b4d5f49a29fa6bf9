"""The tests that every case file has."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from trtconform._util import progress
from trtconform.backends.base import Engine
from trtconform.errors import InputError
from trtconform.parallel.unrolling import on_rank
from trtconform.pytest_plugin.benchmarks import Latency
from trtconform.pytest_plugin.building import BuildEngine, BuildPlan
from trtconform.reporting.environment import ELSEWHERE
from trtconform.runner.judge import Golden
from trtconform.sources.generating import ASK
from trtconform.sources.loaded_model import LoadedModel, Step
from trtconform.sources.precomputed import as_received, given_outputs
from trtconform.tensors import Tensor, Tensors


def test_outputs(subject: LoadedModel, build_engine: BuildEngine, golden: Golden) -> None:
    """One context takes every sample in turn."""
    engine = _engine(subject, build_engine)
    for step in subject.steps_on(golden.world.size):
        progress.report(f"{subject.spec.title} in {golden.precision}: running the sample {step.sample.name}")
        _judge(subject, step, engine.run(step.sample.inputs, profile=step.profile), golden)


def test_latency(subject: LoadedModel, build_engine: BuildEngine, golden: Golden, latency: Latency) -> None:
    step = subject.typical(golden.world.size)
    _judge(subject, step, latency(_engine(subject, build_engine), step.sample.inputs), golden)


def test_builds(subject: LoadedModel, build_plan: BuildPlan) -> None:
    """TensorRT accepts the model. TensorRT-RTX can show this without a GPU."""
    assert build_plan(subject.case(build_plan.precision, build_plan.world.rank)).nbytes > 0


def test_given_outputs(subject: LoadedModel, golden: Golden) -> None:
    """Outputs that were made elsewhere."""
    golden.record.backend, case = ELSEWHERE, subject.case(golden.precision)
    for step, given in zip(subject.steps, given_outputs(subject), strict=True):
        adapt = partial(as_received, outputs=given.values, relative_error=given.relative_error)
        golden.check(case, step.sample, given.values, tolerances=subject.spec.tolerances, adapt=adapt)


def _engine(subject: LoadedModel, build_engine: BuildEngine) -> Engine:
    spec = subject.spec
    for note in subject.notes(build_engine.precision):
        build_engine.record.note(note)
    if spec.engine:
        return build_engine.load(spec.path(spec.engine), spec.title)
    return build_engine(subject.case(build_engine.precision, build_engine.world.rank))


def _judge(subject: LoadedModel, step: Step, outputs: Tensors, golden: Golden) -> None:
    case, tolerances = subject.case(golden.precision), subject.spec.tolerances
    if subject.sharded:
        written = {str(value.name) for value in case.graph.graph.outputs}
        outputs = _by_rank(golden.world.allgather(outputs), written)
        tolerances = _by_rank([tolerances] * golden.world.size, written)
    for name, expected in golden.expectation(case, step.sample).outputs.items():
        if expected.budget and not expected.sketch and np.isnan(expected.values).all():
            raise InputError(f"even in float64, output {name!r} is all NaN for the sample {step.sample.name}. {ASK}")
    adapt = partial(as_received, outputs=outputs) if subject.spec.engine else None
    golden.check(case, step.sample, outputs, tolerances=tolerances, adapt=adapt)
    if step.rows and not tolerances:
        golden.check_equal_rows(case, step.sample, outputs, step.rows)


def _by_rank(ranks: list[Mapping[str, Tensor]], wanted: set[str]) -> dict[str, Tensor]:
    named = {on_rank(name, rank): value for rank, own in enumerate(ranks) for name, value in own.items()}
    return {name: value for name, value in named.items() if name in wanted}
