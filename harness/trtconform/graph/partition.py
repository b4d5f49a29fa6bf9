"""Cutting a graph at the nodes that a backend cannot run inside it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import onnx
from onnx import helper

from trtconform.errors import BuildError
from trtconform.graph import walk
from trtconform.graph.types import Types

_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")


@dataclass(frozen=True)
class Partitions:
    stages: list[onnx.ModelProto | onnx.NodeProto]
    """In order: stretches of ordinary nodes, and the nodes between them."""
    weights: list[onnx.TensorProto]
    """Those that are used outside any stretch."""
    types: dict[str, int]


def cut(model: onnx.ModelProto, at: Callable[[onnx.NodeProto], bool]) -> Partitions:
    """What is computed from shapes and constants is computed again in each stretch that needs it.

    TensorRT must know such values when it builds, and could not if they came from another engine.
    """
    graph = model.graph
    for node in (node for inner in list(walk.all_graphs(graph))[1:] for node in inner.node if at(node)):
        raise BuildError(f"{node.op_type} cannot run inside If, Loop or Scan here. Move it to the main graph.")
    cuts = [index for index, node in enumerate(graph.node) if at(node)]
    types = Types.infer(model).of if cuts else {}
    declared = {value.name: value.type for value in graph.input}
    weights = {tensor.name: tensor for tensor in graph.initializer}
    maker = {name: index for index, node in enumerate(graph.node) for name in node.output if name}
    again = repeatable(graph, cuts)

    def stretch(wanted: list[str], own: range) -> onnx.ModelProto:
        taken, needed, pending = set[int](), dict[str, None](), list(wanted)
        while pending:
            name = pending.pop()
            if not (maker.get(name) in own or name in again):
                needed[name] = None
            elif maker[name] not in taken:
                taken.add(maker[name])
                pending += walk.reads(graph.node[maker[name]])
        fed = sorted(needed.keys() - weights.keys())
        if unknown := [name for name in fed if name not in declared and name not in types]:
            raise BuildError(f"the graph uses {unknown[0]!r}, which no earlier node makes. Export it again.")
        part = helper.make_graph(
            [graph.node[index] for index in sorted(taken)],
            graph.name,
            [
                helper.make_value_info(name, declared.get(name) or helper.make_tensor_type_proto(types[name], None))
                for name in fed
            ],
            [onnx.ValueInfoProto(name=name) for name in wanted],
            [weights[name] for name in needed if name in weights],
        )
        return helper.make_model(part, opset_imports=model.opset_import, ir_version=max(4, model.ir_version))

    returned = [value.name for value in graph.output]
    stages: list[onnx.ModelProto | onnx.NodeProto] = []
    later = dict.fromkeys(returned)
    loose = set(returned)
    for start, stop in reversed(list(zip([0, *(index + 1 for index in cuts)], [*cuts, len(graph.node)], strict=True))):
        following = list(graph.node[stop].input) if stop < len(graph.node) else returned
        stages += graph.node[stop : stop + 1]
        loose.update(following)
        later.update(dict.fromkeys(following))
        own = range(start, stop)
        if wanted := [name for name in later if (name in following if name in again else maker.get(name) in own)]:
            stages.append(part := stretch(wanted, own))
            later.update(dict.fromkeys(value.name for value in part.graph.input))
    return Partitions(stages[::-1], [tensor for name, tensor in weights.items() if name in loose], types)


def is_random(node: onnx.NodeProto) -> bool:
    return node.op_type.startswith(_RANDOM)


def repeatable(graph: onnx.GraphProto, cuts: Iterable[int]) -> set[str]:
    """The tensors that are computed from shapes and constants alone, and not by the nodes at `cuts`."""
    apart = set(cuts)
    found, weights = set[str](), {tensor.name for tensor in graph.initializer}
    for index, node in enumerate(graph.node):
        known = node.op_type in ("Shape", "Size") or all(name in found or name in weights for name in walk.reads(node))
        if known and index not in apart and not is_random(node):
            found.update(filter(None, node.output))
    return found
