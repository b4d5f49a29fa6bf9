"""Latency at the largest shape. The output is judged too: fast and wrong is a failure."""

import pytest


@pytest.mark.ranks(1, 2, 4, on_request=8)
def test_attention_latency(attention, build_engine, golden, latency):
    largest = attention.samples[-1]
    outputs = latency(build_engine(attention), largest.inputs, on_device=True)
    golden.check(attention, largest, outputs)


@pytest.mark.ranks(1)
def test_flash_attention_latency(flash_attention, build_engine, golden, latency):
    largest = flash_attention.samples[-1]
    golden.check(flash_attention, largest, latency(build_engine(flash_attention), largest.inputs))


@pytest.mark.ranks(1)
def test_graph_network_latency(graph_network, build_engine, golden, latency):
    largest = graph_network.samples[-1]
    golden.check(graph_network, largest, latency(build_engine(graph_network), largest.inputs))
