"""A small language model: a prefill, and then single tokens on a cache that stays on the device."""

import dataclasses

import pytest

from fixtures.decoder import STALE_SLOT, Fault, decoder_case
from trtconform import CaseResult, Mismatch
from trtconform.runner.steps import run_steps

pytestmark = pytest.mark.ranks(1, 2)


def test_decoding(build_engine, golden):
    """On two ranks, each carries the cache of its own heads."""
    run_steps(decoder_case(), build_engine, golden)


@pytest.mark.ranks(1)
def test_decoding_in_place(build_engine, golden):
    """The cache has a fixed size, and TensorScatter writes into it."""
    run_steps(decoder_case(in_place=True), build_engine, golden)


@pytest.mark.precisions("bf16", by_default=True)
@pytest.mark.parametrize("fault", Fault)
def test_planted_fault_fails_in_its_step(fault, build_engine, golden):
    """bf16 has the widest error budget."""
    judge = dataclasses.replace(golden, goldens=False, triage=None, record=CaseResult())
    with pytest.raises(Mismatch, match="The graph is at fault"):
        run_steps(decoder_case(fault), build_engine, judge)
    steps = {Fault.POSITIONS: [1, 1], Fault.STALE_ENTRY: [STALE_SLOT - 6, STALE_SLOT - 4], Fault.PADDING: [None, 1]}
    assert [decoded.first_wrong_step for decoded in judge.record.decoding] == steps[fault]
    golden.record.add_check(None, "first wrong step", "planted fault", True, 1.0, {})


@pytest.mark.ranks(1)
def test_decoder_builds(build_plan):
    """TensorRT accepts a profile for the prefill, with an empty past, and one for the steps."""
    assert build_plan(decoder_case()).nbytes > 0
