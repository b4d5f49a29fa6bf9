"""The tests that every case file has."""

from trtconform.pytest_plugin.benchmarks import Latency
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


def test_builds(model: LoadedModel, build_plan: PlanBuilder) -> None:
    """TensorRT accepts the model. TensorRT-RTX can show this without a GPU."""
    assert build_plan(model.case(build_plan.precision)).nbytes > 0


def test_given_outputs(model: LoadedModel, golden: Judge) -> None:
    """Outputs that were made elsewhere."""
    run_steps(model.case(golden.precision), None, golden)
