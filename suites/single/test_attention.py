"""Attention on one device."""

import pytest

pytestmark = pytest.mark.ranks(1)


def test_attention(attention, build_engine, golden):
    """One context takes the smallest, an odd and the largest shape in turn, and each twice."""
    engine = build_engine(attention)
    for sample in attention.samples:
        outputs = engine.run(sample.inputs, on_device=True)
        golden.check(attention, sample, outputs)
        golden.check_same_bits(outputs, engine.run(sample.inputs, on_device=True))


def test_attention_builds(attention, build_plan):
    """TensorRT accepts the graph. TensorRT-RTX can show this without a GPU."""
    assert build_plan(attention).nbytes > 0
