"""Cutting a graph at the nodes that ONNX Runtime cannot run."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from trtconform.errors import BuildError, RunError
from trtconform.graphs import walk
from trtconform.graphs.collectives import OP_TYPE, Collective
from trtconform.graphs.runtime import open_session
from trtconform.graphs.types import Types


class Computation:
    """A stretch of ordinary nodes."""

    def __init__(self, model: onnx.ModelProto, threads: int) -> None:
        self._inputs = [value.name for value in model.graph.input]
        self._outputs = [value.name for value in model.graph.output]
        try:
            self._session = open_session(model, threads=threads)
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise BuildError(f"ONNX Runtime refused the graph: {error}") from None

    def run(self, values: Mapping[str, Any]) -> dict[str, Any]:
        try:
            results = self._session.run(None, {name: values[name] for name in self._inputs})
        except Exception as error:
            raise RunError(f"ONNX Runtime could not run the graph: {error}") from None
        return dict(zip(self._outputs, results, strict=True))


@dataclass(frozen=True)
class Exchange:
    collective: Collective
    source: str
    result: str


def cut(model: onnx.ModelProto, threads: int) -> tuple[list[Computation | Exchange], dict[str, np.ndarray]]:
    """The stages in order, and the weights that are used outside any computation."""
    graph = model.graph
    exchanges = [index for index, node in enumerate(graph.node) if node.op_type == OP_TYPE]
    if len(exchanges) != sum(node.op_type == OP_TYPE for node in walk.all_nodes(graph)):
        raise BuildError("the cpu backend cannot run a collective inside If, Loop or Scan. Move it to the main graph.")
    types = Types.infer(model).of if exchanges else {}
    declared = {value.name: value.type for value in graph.input}
    weights = {tensor.name: tensor for tensor in graph.initializer}
    returned = [value.name for value in graph.output]

    def typed(name: str) -> onnx.ValueInfoProto:
        return helper.make_value_info(name, declared.get(name) or helper.make_tensor_type_proto(types[name], None))

    stages: list[Computation | Exchange] = []
    for start, stop in zip([0, *(index + 1 for index in exchanges)], [*exchanges, len(graph.node)], strict=True):
        nodes = graph.node[start:stop]
        made = dict.fromkeys(name for node in nodes for name in node.output if name)
        later = {*returned, *(name for node in graph.node[stop:] for name in walk.reads(node))}
        needed = dict.fromkeys(name for node in nodes for name in walk.reads(node) if name not in made)
        if unknown := [name for name in needed if name not in weights and name not in declared and name not in types]:
            raise BuildError(f"the graph uses {unknown[0]!r}, which no earlier node makes. Export it again.")
        if outputs := [onnx.ValueInfoProto(name=name) for name in made if name in later]:
            inputs = [typed(name) for name in needed if name not in weights]
            part = helper.make_graph(
                nodes, "stage", inputs, outputs, [weights[name] for name in needed if name in weights]
            )
            stages.append(Computation(helper.make_model(part, opset_imports=model.opset_import), threads))
        for node in graph.node[stop : stop + 1]:
            stages.append(Exchange(Collective.of(node), node.input[0], node.output[0]))
    loose = weights.keys() & {*returned, *(graph.node[index].input[0] for index in exchanges)}
    return stages, {name: numpy_helper.to_array(weights[name]) for name in loose}
