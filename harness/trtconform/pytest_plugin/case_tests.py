"""The tests that every case file has."""

import pytest

from trtconform.processes.world import World
from trtconform.pytest_plugin.benchmarks import Latency
from trtconform.pytest_plugin.decode_timing import BATCHES, MOMENTS, time_decoding
from trtconform.runner.builders import PlanBuilder
from trtconform.runner.run_case import RunCase
from trtconform.sources.loaded_model import LoadedModel


def test_outputs(model: LoadedModel, run_case: RunCase, world: World) -> None:
    """One context takes every sample in turn."""
    run_case(model.case(world.size), goldens=model.spec.goldens)


def test_latency(model: LoadedModel, run_case: RunCase, world: World, latency: Latency) -> None:
    """The typical sample is timed, and the outputs of a timed round are judged."""
    case = model.case(world.size)
    run_case(
        case.replace(lifecycle=False) if case.lifecycle else case,
        steps=[model.typical(world.size)],
        run_step=lambda engine, step: latency(engine, step.sample.inputs),
        goldens=model.spec.goldens,
    )


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("moment", MOMENTS)
def test_decode_latency(
    model: LoadedModel, run_case: RunCase, world: World, latency: Latency, moment: str, batch: str
) -> None:
    """The time to the first token, and that of a token on the shortest and on the longest past."""
    time_decoding(model.case(world.size), run_case, latency, moment, batch)


def test_builds(model: LoadedModel, build_plan: PlanBuilder) -> None:
    """TensorRT accepts the model. TensorRT-RTX can show this without a GPU."""
    assert build_plan(model.case(build_plan.world.size)).nbytes > 0


def test_given_outputs(model: LoadedModel, run_case: RunCase) -> None:
    """Outputs that were made elsewhere."""
    run_case(model.case(), goldens=model.spec.goldens)
