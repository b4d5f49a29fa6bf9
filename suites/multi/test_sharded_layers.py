"""Transformer layers under tensor, context and expert parallelism. Each rank has a graph and an engine of its own."""

import pytest

from trtconform import Mismatch


@pytest.mark.ranks(2, 4, on_request=8)
def test_layer(sharded_layer, build_engine, golden):
    engine = build_engine(sharded_layer)
    for sample in sharded_layer.samples:
        outputs = engine.run(sample.inputs)
        golden.check(sharded_layer, sample, outputs)
        golden.check_ranks_agree(outputs)


@pytest.mark.ranks(2, on_request=(4, 8))
@pytest.mark.precisions("bf16")
def test_a_planted_fault_fails(wrongly_sharded_layer, build_engine, unrecorded_golden):
    """In the precision with the widest error budget."""
    sample = wrongly_sharded_layer.samples[-1]
    outputs = build_engine(wrongly_sharded_layer).run(sample.inputs)
    with pytest.raises(Mismatch, match="rounding explains"):
        unrecorded_golden.check(wrongly_sharded_layer, sample, outputs)
