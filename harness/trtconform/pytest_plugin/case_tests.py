"""The tests that every case file has."""

import pytest

from trtconform.pytest_plugin.benchmarks import Latency
from trtconform.pytest_plugin.decode_timing import BATCHES, MOMENTS, time_decoding
from trtconform.runner.builders import EngineBuilder, PlanBuilder
from trtconform.runner.judge import Judge
from trtconform.runner.steps import run_steps
from trtconform.sources.loaded_model import LoadedModel


def test_outputs(model: LoadedModel, build_engine: EngineBuilder, golden: Judge) -> None:
    """One context takes every sample in turn."""
    run_steps(model.case(golden.precision), build_engine, golden)


def test_latency(model: LoadedModel, build_engine: EngineBuilder, golden: Judge, latency: Latency) -> None:
    """The typical sample is timed, and the outputs of a timed round are judged."""
    run_steps(
        model.case(golden.precision).replace(lifecycle=False),
        build_engine,
        golden,
        steps=[model.typical(golden.world.size)],
        execute=lambda engine, step: latency(engine, step.sample.inputs),
    )


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("moment", MOMENTS)
def test_decode_latency(
    model: LoadedModel, build_engine: EngineBuilder, golden: Judge, latency: Latency, moment: str, batch: str
) -> None:
    """The time to the first token, and that of a token on the shortest and on the longest past."""
    time_decoding(model.case(golden.precision), build_engine, golden, latency, moment, batch)


def test_builds(model: LoadedModel, build_plan: PlanBuilder) -> None:
    """TensorRT accepts the model. TensorRT-RTX can show this without a GPU."""
    assert build_plan(model.case(build_plan.precision)).nbytes > 0


def test_given_outputs(model: LoadedModel, golden: Judge) -> None:
    """Outputs that were made elsewhere."""
    run_steps(model.case(golden.precision), None, golden)
