"""Attention with its sequence split over ranks."""

import pytest

from trtconform import TrtconformError

pytestmark = pytest.mark.ranks(2, 4, on_request=8)


def test_attention(attention, build_engine, golden, world):
    sharded, single = build_engine(attention), build_engine(attention, sharded=False)
    even = [sample for sample in attention.samples if len(sample.inputs["input"]) % world.size == 0]
    assert even, f"no sample splits over {world.size} ranks"
    for sample in even:
        outputs, whole = (engine.run(sample.inputs, on_device=True) for engine in (sharded, single))
        golden.check(attention, sample, outputs)
        golden.check_against(attention, sample, outputs, whole, named="single-device output")
        golden.check_ranks_agree(outputs)


def test_a_sequence_that_does_not_divide_is_refused(attention, build_engine, world):
    """Shards of different lengths would give NCCL different counts, and it would hang or read past a buffer."""
    uneven = {"input": attention.samples[-1].inputs["input"][: world.size + 1]}
    with pytest.raises(TrtconformError, match=f"Use a multiple of {world.size}"):
        build_engine(attention).run(uneven)


def test_attention_builds(attention, build_plan):
    """TensorRT accepts the sharded graph. TensorRT-RTX can show this without a GPU."""
    assert build_plan(attention).nbytes > 0
