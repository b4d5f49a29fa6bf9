"""The ScatterAdd plugin, which adds into its first input in place."""

import pytest

from fixtures.plugins.scatter.case import SCATTER_ADD, operands


@pytest.mark.ranks(1)
def test_graph_network(graph_network, build_engine, golden):
    engine = build_engine(graph_network)
    for sample in graph_network.samples:
        golden.check(graph_network, sample, engine.run(sample.inputs))


@pytest.mark.ranks(1)
def test_graph_network_builds(graph_network, build_plan):
    assert build_plan(graph_network).nbytes > 0


def test_scatter_add_keeps_the_contract(check_plugin):
    check_plugin(SCATTER_ADD, [operands(1, 1), operands(37, 1025), operands(1031, 50_021)])
