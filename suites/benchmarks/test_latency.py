"""Latency at the largest shape. The output is judged too: fast and wrong is a failure."""

import pytest

from trtconform.parallel.collectives import OPERATIONS


@pytest.mark.ranks(1, 2, 4, on_request=8)
def test_attention_latency(attention, build_engine, golden, latency):
    largest = attention.samples[-1]
    sequence, batch, _ = largest.inputs["input"].shape
    outputs = latency(build_engine(attention), largest.inputs, on_device=True, items=sequence * batch)
    golden.check(attention, largest, outputs)


@pytest.mark.ranks(1)
def test_flash_attention_latency(flash_attention, build_engine, golden, latency):
    largest = flash_attention.samples[-1]
    golden.check(flash_attention, largest, latency(build_engine(flash_attention), largest.inputs))


@pytest.mark.ranks(1)
def test_graph_network_latency(graph_network, build_engine, golden, latency):
    largest = graph_network.samples[-1]
    golden.check(graph_network, largest, latency(build_engine(graph_network), largest.inputs))


@pytest.mark.ranks(1, 2, 4, on_request=8)
def test_swiglu_latency(swiglu, build_engine, golden, latency):
    largest = swiglu.samples[-1]
    golden.check(swiglu, largest, latency(build_engine(swiglu), largest.inputs, items=len(largest.inputs["input"])))


@pytest.mark.ranks(2, on_request=(1, 4, 8))
def test_layer_latency(sharded_layer, build_engine, golden, latency):
    largest = sharded_layer.samples[-1]
    tokens = largest.inputs["input"][..., 0].size
    golden.check(sharded_layer, largest, latency(build_engine(sharded_layer), largest.inputs, items=tokens))


@pytest.mark.ranks(1)
def test_normalization_latency(normalization, build_engine, golden, latency):
    largest = normalization.samples[-1]
    golden.check(normalization, largest, latency(build_engine(normalization), largest.inputs))


@pytest.mark.ranks(2, 4, on_request=8)
@pytest.mark.parametrize("operation", OPERATIONS)
def test_collective_bandwidth(operation, check_collective, latency, trtconform_settings):
    """Each rank brings 64 Ki values, or 16 Mi with --size full."""
    check_collective(operation, latency=latency, rows=1 << (10 if trtconform_settings.size == "small" else 18))
