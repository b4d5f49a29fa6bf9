"""An engine's life: whatever is done to it after its first build, its answers stay the same."""

import pytest

from fixtures.lifecycle import lifecycle_case
from trtconform import Stage
from trtconform.errors import NotJudged


@pytest.mark.ranks(1)
@pytest.mark.parametrize("stage", list(Stage), ids=str)
def test_stage(stage, run_case, trtconform_backend):
    if trtconform_backend.name != "tensorrt":
        pytest.skip("an engine's life needs a GPU")
    try:
        run_case(lifecycle_case().replace(lifecycle=[stage]))
    except NotJudged as reason:
        if "was not run" not in str(reason):
            raise
        pytest.skip(str(reason))
