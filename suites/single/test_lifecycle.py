"""An engine's life: whatever is done to it after its first build, its answers stay the same."""

import pytest

from fixtures.lifecycle import lifecycle_case
from trtconform import Stage
from trtconform.runner.steps import run_steps


@pytest.mark.ranks(1)
@pytest.mark.parametrize("stage", list(Stage), ids=str)
def test_stage(stage, build_engine, golden):
    if build_engine.builder.name != "tensorrt":
        pytest.skip("an engine's life needs a GPU")
    run_steps(lifecycle_case().replace(lifecycle=[stage]), build_engine, golden)
