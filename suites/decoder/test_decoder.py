"""A small language model: a prefill, and then single tokens on a cache that stays on the device."""

import pytest

from fixtures.decoder import STALE_SLOT, Fault, decoder_case
from trtconform import Cause, Check, Subject
from trtconform.pytest_plugin.decode_timing import BATCHES, MOMENTS, time_decoding

pytestmark = pytest.mark.ranks(1, 2)
DECODER = decoder_case()


def test_decoding(run_case):
    """On two ranks, each carries the cache of its own heads."""
    run_case(DECODER)


@pytest.mark.ranks(1)
@pytest.mark.precisions("fp16", by_default=True)
def test_decoding_in_place(run_case):
    """The cache has a fixed size, and TensorScatter writes into it."""
    release = getattr(run_case.build_engine.builder, "release", None)
    if release and not release.has_tensor_scatter:
        pytest.skip(f"{release} has no TensorScatter, which came with TensorRT 10.15")
    run_case(decoder_case(in_place=True))


@pytest.mark.ranks(1, on_request=2)
@pytest.mark.precisions("bf16", by_default=True)
@pytest.mark.parametrize("fault", Fault)
def test_planted_fault_fails_in_its_step(fault, run_case):
    """bf16 has the widest error budget."""
    require_caught(fault, run_case)


@pytest.mark.ranks(2)
@pytest.mark.precisions("bf16", by_default=True)
def test_planted_fault_in_a_sharded_cache(run_case):
    require_caught(Fault.STALE_ENTRY, run_case)


def require_caught(fault, run_case):
    result = run_case.result_of(decoder_case(fault), goldens=False)
    assert result.cause == (Cause.CONVERSION if fault == Fault.PADDING else Cause.GRAPH), str(result)
    steps = {Fault.POSITIONS: [1, 1], Fault.STALE_ENTRY: [STALE_SLOT - 6, STALE_SLOT - 4], Fault.PADDING: [None, 1]}
    assert [decoded.first_wrong_step for decoded in result.decoding] == steps[fault]
    run_case.golden.record.add_check(Check.on(Subject.AGREEMENT, "first wrong step", "planted fault", problem=None))


@pytest.mark.ranks(1, on_request=2)
@pytest.mark.precisions("fp16", by_default=True)
@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("moment", MOMENTS)
def test_decoder_latency(moment, batch, run_case, latency):
    """The time to the first token, and that of a token on the shortest and on the longest past."""
    time_decoding(DECODER, run_case, latency, moment, batch)


@pytest.mark.ranks(1)
@pytest.mark.precisions("fp16", by_default=True)
def test_decoder_builds(build_plan):
    """TensorRT accepts a profile for the prefill, with an empty past, and one for the steps."""
    assert build_plan(DECODER).nbytes > 0
