"""Quantized engines, on request: ``--precision fp8,int8,int4``. Each also shows what quantizing cost."""

import pytest

from trtconform import Step


@pytest.mark.precisions("fp8", "int8", "int4")
def test_product(quantized_product, run_case):
    run_case(quantized_product)


@pytest.mark.precisions("fp8", "int8")
def test_attention(quantized_attention, run_case):
    run_case(quantized_attention)


@pytest.mark.precisions("fp8", "int8")
def test_convolution(quantized_convolution, run_case):
    run_case(quantized_convolution)


@pytest.mark.precisions("fp8", "int8", "int4")
@pytest.mark.ranks(2)
def test_mlp(quantized_mlp, build_engine, golden):
    engine = build_engine(quantized_mlp)
    for sample in quantized_mlp.samples:
        outputs = engine.run(sample.inputs)
        golden.check(quantized_mlp, sample, outputs)
        golden.check_ranks_agree(outputs)


@pytest.mark.precisions("fp8", "int8", "int4")
def test_product_latency(quantized_product, run_case, latency):
    """With ``--size full`` the product is 4,096 by 4,096 by 4,096."""
    time_largest(quantized_product, run_case, latency, items=len(quantized_product.samples[-1].inputs["x"]))


@pytest.mark.precisions("fp8", "int8")
def test_attention_latency(quantized_attention, run_case, latency):
    time_largest(quantized_attention, run_case, latency)


def time_largest(case, run_case, latency, items=None):
    steps = [Step(case.samples[-1])]
    run_case(case, steps=steps, run_step=lambda engine, step: latency(engine, step.sample.inputs, items=items))


@pytest.mark.precisions("fp8")
def test_blackwell_format_builds(blackwell_product, build_plan):
    """NVFP4 and MXFP8 are built, and not run."""
    assert build_plan(blackwell_product).nbytes > 0
