"""The TritonFlashAttention plugin, at lengths on both sides of its block of 128."""

import pytest

from fixtures.plugins.flash.case import FLASH_ATTENTION, flash_fields, operands


@pytest.mark.ranks(1)
def test_flash_attention(flash_attention, build_engine, golden):
    engine = build_engine(flash_attention)
    for sample in flash_attention.samples:
        outputs = engine.run(sample.inputs)
        golden.check(flash_attention, sample, outputs)
        golden.check_same_bits(outputs, engine.run(sample.inputs))


@pytest.mark.ranks(1)
def test_flash_attention_builds(flash_attention, build_plan):
    assert build_plan(flash_attention).nbytes > 0


@pytest.mark.parametrize(("head_size", "causal"), [(64, True), (128, False)], ids=["head64-causal", "head128"])
def test_flash_attention_keeps_the_contract(check_plugin, head_size, causal):
    samples = [operands((batch, 2, sequence, head_size)) for batch, sequence in ((1, 1), (2, 129), (3, 256))]
    check_plugin(FLASH_ATTENTION, samples, flash_fields(2, head_size, causal))
