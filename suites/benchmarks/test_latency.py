"""Latency at the largest shape. The output is judged too: fast and wrong is a failure."""

import pytest


@pytest.mark.ranks(1, 2, 4, on_request=8)
def test_attention_latency(attention, build_engine, golden, latency):
    largest = attention.samples[-1]
    outputs = latency(build_engine(attention), largest.inputs, on_device=True)
    golden.check(attention, largest, outputs)
