"""Quantized engines, on request: ``--precision fp8,int8,int4``. Each also shows what quantizing cost."""

import pytest

from trtconform.runner.steps import run_steps


@pytest.mark.precisions("fp8", "int8", "int4")
def test_product(quantized_product, build_engine, golden):
    run_steps(quantized_product, build_engine, golden)


@pytest.mark.precisions("fp8", "int8")
def test_attention(quantized_attention, build_engine, golden):
    run_steps(quantized_attention, build_engine, golden)


@pytest.mark.precisions("fp8", "int8")
def test_convolution(quantized_convolution, build_engine, golden):
    run_steps(quantized_convolution, build_engine, golden)


@pytest.mark.precisions("fp8", "int8", "int4")
@pytest.mark.ranks(2)
def test_mlp(quantized_mlp, build_engine, golden):
    engine = build_engine(quantized_mlp)
    for sample in quantized_mlp.samples:
        outputs = engine.run(sample.inputs)
        golden.check(quantized_mlp, sample, outputs)
        golden.check_ranks_agree(outputs)


@pytest.mark.precisions("fp8", "int8", "int4")
def test_product_latency(quantized_product, build_engine, golden, latency):
    """With ``--size full`` the product is 4,096 by 4,096 by 4,096."""
    largest = quantized_product.samples[-1]
    outputs = latency(build_engine(quantized_product), largest.inputs, items=len(largest.inputs["x"]))
    golden.check(quantized_product, largest, outputs)


@pytest.mark.precisions("fp8", "int8")
def test_attention_latency(quantized_attention, build_engine, golden, latency):
    largest = quantized_attention.samples[-1]
    golden.check(quantized_attention, largest, latency(build_engine(quantized_attention), largest.inputs))


@pytest.mark.precisions("fp8")
def test_blackwell_format_builds(blackwell_product, build_plan):
    """NVFP4 and MXFP8 are built, and not run."""
    assert build_plan(blackwell_product).nbytes > 0
