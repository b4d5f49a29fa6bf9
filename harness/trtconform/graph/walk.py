"""Walking a graph and the graphs inside it."""

from collections.abc import Iterator
from typing import Any

import onnx


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.type == onnx.AttributeProto.GRAPH:
            yield attribute.g
        yield from attribute.graphs


def all_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """`graph` and every graph inside it, outer ones first."""
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from all_graphs(inner)


def all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for each in all_graphs(graph):
        yield from each.node


def reads(node: onnx.NodeProto) -> list[str]:
    """Every tensor that a node needs from its graph, with those that its subgraphs take from outside."""
    names = [name for name in node.input if name]
    for inner in subgraphs(node):
        own = defined(inner)
        wanted = [name for each in inner.node for name in reads(each)] + [output.name for output in inner.output]
        names += [name for name in wanted if name not in own]
    return list(dict.fromkeys(names))


def defined(graph: onnx.GraphProto) -> set[str]:
    return (
        {value.name for value in graph.input}
        | {tensor.name for tensor in graph.initializer}
        | {name for node in graph.node for name in node.output if name}
    )


def real_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """The inputs that have to be fed. Old exporters list the weights as inputs too."""
    weights = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in weights]


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    values = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    return {
        name: value.decode(errors="replace") if isinstance(value, bytes) else value for name, value in values.items()
    }


def label(node: onnx.NodeProto) -> str:
    """A node's name, or for a nameless one its first output."""
    return node.name or next(iter(node.output), node.op_type)


def opset(model: onnx.ModelProto) -> int:
    return next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), 0)


def replace(repeated: Any, items: list[Any]) -> None:
    """Set a repeated protobuf field."""
    del repeated[:]
    repeated.extend(items)


def copy_of(model: onnx.ModelProto) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy


class Names:
    """Hands out tensor names that no graph of a model uses."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._taken = {name for each in all_graphs(graph) for name in defined(each)}

    def fresh(self, wanted: str) -> str:
        name, count = wanted, 1
        while name in self._taken:
            count += 1
            name = f"{wanted}{count}"
        self._taken.add(name)
        return name
