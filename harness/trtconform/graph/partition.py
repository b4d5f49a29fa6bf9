"""Partitioning a graph at the nodes that a backend cannot run inside it."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from trtconform import ops
from trtconform.errors import BuildError
from trtconform.graph import walk
from trtconform.graph.extract import extract, inputs_of
from trtconform.graph.types import Types, element_types


@dataclass(frozen=True)
class Partitions:
    """A graph as parts that run one after the other, and pass tensors by name."""

    stages: list[ir.Model | ir.Node]
    """Subgraphs of ordinary nodes, and the nodes between them."""
    weights: dict[str, np.ndarray]
    """The weights that are used outside any subgraph."""
    types: Types


def partition(model: ir.Model, at: Callable[[ir.Node], bool]) -> Partitions:
    """Split at the nodes that `at` picks. What comes from shapes and constants is computed in each part that needs it.

    TensorRT must know such values when it builds, and could not if they came from another engine.
    """
    graph = model.graph
    for node in walk.all_nodes(graph):
        if node.graph is not graph and at(node):
            raise BuildError(f"{node.op_type} cannot run inside If, Loop or Scan here. Move it to the main graph.")
    borders = [node for node in graph if at(node)]
    types = element_types(model) if borders else {}
    again = repeatable(graph, borders)
    position = {node: index for index, node in enumerate(graph)}

    def nodes_for(wanted: list[ir.Value], own: set[ir.Node]) -> list[ir.Node]:
        taken: set[ir.Node] = set()
        pending = list(wanted)
        while pending:
            value = pending.pop()
            node = value.producer()
            if node is not None and node not in taken and (node in own or value in again):
                taken.add(node)
                pending += walk.reads(node)
        return sorted(taken, key=position.__getitem__)

    runs: list[set[ir.Node]] = [set()]
    for node in graph:
        if at(node):
            runs.append(set())
        else:
            runs[-1].add(node)

    stages: list[ir.Model | ir.Node] = []
    needed_later = dict.fromkeys(graph.outputs)
    outside = set(graph.outputs)
    for own, border in reversed(list(zip(runs, [*borders, None], strict=True))):
        following = walk.reads(border) if border else list(graph.outputs)
        if border:
            stages.append(border)
        outside.update(following)
        needed_later.update(dict.fromkeys(following))
        wanted = [
            value for value in needed_later if (value in following if value in again else value.producer() in own)
        ]
        if wanted:
            nodes = nodes_for(wanted, own)
            stages.append(extract(model, nodes, wanted, types))
            needed_later.update(dict.fromkeys(inputs_of(nodes)))
    weights = {walk.name_of(value): value.const_value.numpy() for value in outside if value.const_value is not None}
    return Partitions(stages[::-1], weights, types)


def is_random(node: ir.Node) -> bool:
    """Whether the node may draw random numbers."""
    return ops.of(node).is_random(node)


def repeatable(graph: ir.Graph, excluded: Collection[ir.Node] = ()) -> set[ir.Value]:
    """The tensors that are computed from shapes and constants alone, and not by the `excluded` nodes."""
    found: set[ir.Value] = set()
    for node in graph:
        from_known = all(value in found or value.is_initializer() for value in walk.reads(node))
        if (from_known or ops.of(node).measures) and node not in excluded and not is_random(node):
            found.update(walk.results(node))
    return found
