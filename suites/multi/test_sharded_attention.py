"""Attention with its sequence split over ranks."""

import pytest

pytestmark = pytest.mark.ranks(2, 4, on_request=8)


def test_attention(attention, build_engine, golden, world):
    sharded, single = build_engine(attention), build_engine(attention, sharded=False)
    for sample in attention.samples_on(world.size):
        outputs, whole = (engine.run(sample.inputs, on_device=True) for engine in (sharded, single))
        golden.check(attention, sample, outputs)
        golden.check_against(attention, sample, outputs, whole, named="single-device output")
        golden.check_ranks_agree(outputs)


def test_attention_builds(attention, build_plan):
    """TensorRT accepts the sharded graph. TensorRT-RTX can show this without a GPU."""
    assert build_plan(attention).nbytes > 0
