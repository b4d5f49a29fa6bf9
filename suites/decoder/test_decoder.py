"""A small language model: a prefill, and then single tokens on a cache that stays on the device."""

import dataclasses

import pytest

from fixtures.decoder import STALE_SLOT, Fault, decoder_case
from trtconform import CaseResult, Mismatch
from trtconform.pytest_plugin.decode_timing import BATCHES, MOMENTS, time_decoding
from trtconform.runner.steps import run_steps

pytestmark = pytest.mark.ranks(1, 2)
DECODER = decoder_case()


def test_decoding(build_engine, golden):
    """On two ranks, each carries the cache of its own heads."""
    run_steps(DECODER, build_engine, golden)


@pytest.mark.ranks(1)
@pytest.mark.precisions("fp16", by_default=True)
def test_decoding_in_place(build_engine, golden):
    """The cache has a fixed size, and TensorScatter writes into it."""
    run_steps(decoder_case(in_place=True), build_engine, golden)


@pytest.mark.ranks(1, on_request=2)
@pytest.mark.precisions("bf16", by_default=True)
@pytest.mark.parametrize("fault", Fault)
def test_planted_fault_fails_in_its_step(fault, build_engine, golden):
    """bf16 has the widest error budget."""
    require_caught(fault, build_engine, golden)


@pytest.mark.ranks(2)
@pytest.mark.precisions("bf16", by_default=True)
def test_planted_fault_in_a_sharded_cache(build_engine, golden):
    require_caught(Fault.STALE_ENTRY, build_engine, golden)


def require_caught(fault, build_engine, golden):
    judge = dataclasses.replace(golden, goldens=False, triage=None, record=CaseResult())
    with pytest.raises(Mismatch, match="The graph is at fault"):
        run_steps(decoder_case(fault), build_engine, judge)
    steps = {Fault.POSITIONS: [1, 1], Fault.STALE_ENTRY: [STALE_SLOT - 6, STALE_SLOT - 4], Fault.PADDING: [None, 1]}
    assert [decoded.first_wrong_step for decoded in judge.record.decoding] == steps[fault]
    golden.record.add_check(None, "first wrong step", "planted fault", True, 1.0, {})


@pytest.mark.ranks(1, on_request=2)
@pytest.mark.precisions("fp16", by_default=True)
@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("moment", MOMENTS)
def test_decoder_latency(moment, batch, build_engine, golden, latency):
    """The time to the first token, and that of a token on the shortest and on the longest past."""
    time_decoding(DECODER, build_engine, golden, latency, moment, batch)


@pytest.mark.ranks(1)
@pytest.mark.precisions("fp16", by_default=True)
def test_decoder_builds(build_plan):
    """TensorRT accepts a profile for the prefill, with an empty past, and one for the steps."""
    assert build_plan(DECODER).nbytes > 0
