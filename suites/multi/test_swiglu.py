"""A SwiGLU MLP with its weights split over ranks: each rank has a graph and an engine of its own."""

import pytest

pytestmark = pytest.mark.ranks(2, 4, on_request=8)


def test_swiglu(swiglu, build_engine, golden):
    engine = build_engine(swiglu)
    for sample in swiglu.samples:
        outputs = engine.run(sample.inputs)
        golden.check(swiglu, sample, outputs)
        golden.check_ranks_agree(outputs)


def test_swiglu_builds(swiglu, build_plan):
    """TensorRT accepts each rank's graph."""
    assert build_plan(swiglu).nbytes > 0
