"""Reading a graph and the graphs inside it."""

from collections.abc import Iterator
from typing import Any

import onnx_ir as ir


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    """The branches or the body of a control-flow node."""
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            yield attribute.as_graph()
        elif attribute.type == ir.AttributeType.GRAPHS:
            yield from attribute.as_graphs()


def all_graphs(graph: ir.Graph) -> Iterator[ir.Graph]:
    """`graph` and every graph inside it, outer ones first."""
    yield graph
    for node in graph:
        for inner in subgraphs(node):
            yield from all_graphs(inner)


def all_nodes(graph: ir.Graph) -> Iterator[ir.Node]:
    """The nodes of `all_graphs`."""
    for inner in all_graphs(graph):
        yield from inner


def reads(node: ir.Node) -> list[ir.Value]:
    """Every tensor that a node needs, with those that its subgraphs take from outside."""
    values = [value for value in node.inputs if value is not None]
    for inner in subgraphs(node):
        own = set(defined(inner).values())
        values += [value for child in inner for value in reads(child) if value not in own]
    return list(dict.fromkeys(values))


def results(node: ir.Node) -> list[ir.Value]:
    """A node's outputs, without the optional ones that are left out."""
    return [value for value in node.outputs if value.name]


def defined(graph: ir.Graph) -> dict[str, ir.Value]:
    """The inputs, weights and node results of one graph, by name."""
    made = [value for node in graph for value in results(node)]
    return {name_of(value): value for value in (*graph.inputs, *graph.initializers.values(), *made)}


def real_inputs(graph: ir.Graph) -> list[ir.Value]:
    """The inputs that have to be fed. Old exporters list the weights as inputs too."""
    return [value for value in graph.inputs if not value.is_initializer()]


def attributes(node: ir.Node) -> dict[str, Any]:
    """A node's attributes as Python values, NumPy arrays and graphs."""
    return {name: _plain(attribute) for name, attribute in node.attributes.items()}


def _plain(attribute: ir.Attr) -> Any:
    if attribute.type == ir.AttributeType.TENSOR:
        return attribute.value.numpy()
    return list(attribute.value) if isinstance(attribute.value, tuple) else attribute.value


def name_of(value: ir.Value | None) -> str:
    """A tensor's name; empty for an optional one that is left out."""
    return "" if value is None else value.name or ""


def label(node: ir.Node) -> str:
    """A node's name, or for a nameless one its first output."""
    return node.name or (name_of(node.outputs[0]) if node.outputs else node.op_type)


def describe(node: ir.Node) -> str:
    """How messages name a node."""
    return f"node {label(node)!r} ({node.op_type})"


def opset(model: ir.Model) -> int:
    """The version of ONNX's own operators."""
    return model.opset_imports.get("") or model.opset_imports.get("ai.onnx", 0)


def axis_names(value: ir.Value) -> tuple[str, ...]:
    """The declared name of each axis; empty where it has none."""
    return tuple("" if isinstance(dim, int) else dim.value or "" for dim in value.shape or ())
