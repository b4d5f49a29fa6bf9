"""Graphs that quantize their activations."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from trtconform.graph import walk

_NUDGE = 2.0**-7


def quantizes(model: onnx.ModelProto) -> bool:
    return bool(_quantizers(model.graph))


def _quantizers(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    constants = {tensor.name for each in walk.all_graphs(graph) for tensor in each.initializer}
    constants |= {node.output[0] for node in walk.all_nodes(graph) if node.op_type == "Constant"}
    kinds = ("QuantizeLinear", "DynamicQuantizeLinear")
    return [node for node in walk.all_nodes(graph) if node.op_type in kinds and node.input[0] not in constants]


def nudge(emulation: onnx.ModelProto) -> None:
    """Move each activation a little before it is quantized, in place, by an amount that looks random.

    The least error can tip a value into the next step. A baseline in which none tips would make that look like a fault.
    """
    names, sources = walk.Names(emulation.graph), {node.output[0] for node in _quantizers(emulation.graph)}
    for graph in reversed(list(walk.all_graphs(emulation.graph))):
        nodes: list[onnx.NodeProto] = []

        def add(operator: str, *inputs: str | float, nodes: list[onnx.NodeProto] = nodes) -> str:
            operands = [each if isinstance(each, str) else names.fresh("nudge") for each in inputs]
            for name, each in zip(operands, inputs, strict=True):
                if not isinstance(each, str):
                    value = numpy_helper.from_array(np.array(each, np.float32))
                    nodes.append(helper.make_node("Constant", [], [name], value=value))
            nodes.append(helper.make_node(operator, operands, [names.fresh("nudge")]))
            return nodes[-1].output[0]

        for node in graph.node:
            if node.output and node.output[0] in sources:
                phase = add("Mul", add("Log", add("Add", add("Abs", node.input[0]), 1e-30)), 1e4)
                node.input[0] = add("Mul", node.input[0], add("Add", add("Mul", add("Sin", phase), _NUDGE), 1.0))
            nodes.append(node)
        walk.replace(graph.node, nodes)
