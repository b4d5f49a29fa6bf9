"""The nodes whose result jumps when a value moves a little: thresholds, casts to integers, rankings and selections."""

from collections.abc import Sequence

import onnx_ir as ir

from trtconform import ops
from trtconform.graph import editing, walk
from trtconform.graph.index_arithmetic import from_integers, is_discrete
from trtconform.graph.types import Types, element_types

_GATHER_ELEMENTS_OPSET = 11


def may_decide(graph: ir.Graph) -> bool:
    """A quick test that needs no types."""
    return any(_is_decision(node) for node in graph)


def decisions(model: ir.Model, types: Types) -> list[ir.Node]:
    """The decisions of the main graph that rounding errors can reach, in order."""
    exact = from_integers(model, types)
    found: list[ir.Node] = []
    for node in filter(_is_decision, model.graph):
        if not all(value in types for value in (*deciding_values(node), node.outputs[-1])):
            continue
        inexact = [value for value in deciding_values(node) if types[value].is_floating_point() and value not in exact]
        if inexact or ops.of(node).ranks or (ops.of(node).lists and node in downstream(model.graph, found)):
            found.append(node)
    return found


def _is_decision(node: ir.Node) -> bool:
    info = ops.of(node)
    if node.domain or (info.compares and node.inputs[0] is node.inputs[1]):
        return False
    if node.op_type == "QuantizeLinear":  # inside a graph, its levels are the noise: see `quantized`
        return node.outputs[0].is_graph_output() and node.outputs[0].dtype in (ir.DataType.INT8, ir.DataType.UINT8)
    if node.op_type == "TopK":  # sorted values move no further than the values do
        indices = node.outputs[1]
        return bool(indices.uses()) or indices.is_graph_output() or not walk.attributes(node).get("sorted", 1)
    return info.ranks or info.lists or ((info.jumps or info.compares) and is_discrete(node))


def deciding_values(node: ir.Node) -> list[ir.Value]:
    """The inputs on which a decision turns."""
    count = 2 if ops.of(node).compares or node.op_type == "NonMaxSuppression" else 1
    return [value for value in node.inputs[:count] if value]


def downstream(graph: ir.Graph, sources: Sequence[ir.Node]) -> list[ir.Node]:
    """The nodes that depend on the results of `sources`, in order."""
    reached = {value for node in sources for value in node.outputs}
    found = []
    for node in graph:
        if not reached.isdisjoint(walk.reads(node)):
            found.append(node)
            reached.update(node.outputs)
    return found


def returned_indices(node: ir.Node) -> ir.Value | None:
    """For a ranking in order whose indices are an output, and are used for nothing else: that output."""
    if not ops.of(node).ranks or not walk.attributes(node).get("sorted", 1):
        return None
    value = node.outputs[-1]
    while not value.is_graph_output():
        users = value.consumers()
        if len(users) != 1 or users[0].inputs[0] is not value:
            return None
        if not (ops.of(users[0]).reshapes or ops.of(users[0]).casts):
            return None
        value = users[0].outputs[0]
    return None if value.uses() else value


def ranked_axis(node: ir.Node) -> int:
    """The axis along which a ranking compares."""
    return walk.attributes(node).get("axis", -1 if node.op_type == "TopK" else 0)


def freeze(model: ir.Model, results: Sequence[str]) -> dict[str, str]:
    """Take these results of decisions from new inputs, in place. Returns each one's input."""
    names = editing.Names(model.graph)
    known = walk.defined(model.graph)
    types = element_types(model) if results else {}
    inputs = {}
    for name in results:
        node = known[name].producer()
        assert node is not None
        decided = ir.val(names.fresh(f"{name}/decided"), types[known[name]])
        model.graph.inputs.append(decided)
        inputs[name] = walk.name_of(decided)
        editing.redirect(known[name], names, "Identity", decided)
        if node.op_type == "TopK" and node.outputs[0].name and walk.opset(model) >= _GATHER_ELEMENTS_OPSET:
            scores = walk.reads(node)[0]
            editing.redirect(node.outputs[0], names, "GatherElements", scores, decided, axis=ranked_axis(node))
    return inputs
