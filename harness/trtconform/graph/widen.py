"""Computing a graph in a wider type than it declares: the basis of the cpu backend and of the oracle."""

from collections.abc import Collection

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from trtconform.graph import walk, weights
from trtconform.graph.types import HALF_TYPES, TYPE_ATTRIBUTES, Types, declarations, is_standard, leaf, numpy_type

TENSOR_CORE_OPERATORS = ("MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum")
ROUNDING_ATTRIBUTE = "trtconform/rounding"
"""On an emulated node that ONNX does not define: the half type that it computes in."""
_MOVE_VALUES = {"Constant", "Identity", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "If", "Loop", "Scan"}


def widen(model: onnx.ModelProto, narrow: Collection[int], wide: int) -> None:
    """Replace the `narrow` types by `wide`, in place."""

    def widen_tensor(tensor: onnx.TensorProto) -> None:
        if tensor.data_type in narrow and weights.in_file(tensor):
            tensor.CopyFrom(weights.converted(tensor, wide, tensor.name))
        elif tensor.data_type in narrow:
            values = numpy_helper.to_array(tensor).astype(numpy_type(wide))
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))

    for graph in walk.all_graphs(model.graph):
        for value in declarations(graph):
            if leaf(value.type).elem_type in narrow:
                leaf(value.type).elem_type = wide
        for tensor in graph.initializer:
            widen_tensor(tensor)
        for node in graph.node:
            _spell_out_float_values(node)
            for attribute in node.attribute:
                if attribute.name in TYPE_ATTRIBUTES and attribute.i in narrow:
                    attribute.i = wide
                elif attribute.type == attribute.TENSOR:
                    widen_tensor(attribute.t)


def upcast(model: onnx.ModelProto) -> onnx.ModelProto:
    """A model in a half type as an fp32 one."""
    copy = walk.copy_of(model)
    widen(copy, HALF_TYPES, TensorProto.FLOAT)
    return copy


def _spell_out_float_values(node: onnx.NodeProto) -> None:
    """Write as a tensor the constants that are fp32 without saying so."""
    if node.op_type == "Constant" and node.attribute[0].name in ("value_float", "value_floats"):
        value = np.array(helper.get_attribute_value(node.attribute[0]), np.float32)
    elif node.op_type == "ConstantOfShape" and not node.attribute:
        value = np.zeros(1, np.float32)
    else:
        return
    walk.replace(node.attribute, [helper.make_attribute("value", numpy_helper.from_array(value))])


def emulate(model: onnx.ModelProto, *, tf32: bool = False) -> onnx.ModelProto:
    """A float32 graph in which each node's result is rounded to the type that `model` declares for it.

    With `tf32`, the fp32 operands of matrix products and convolutions are rounded to 11 significant bits.
    """
    emulation = walk.copy_of(model)
    types = Types.infer(model)
    widen(emulation, HALF_TYPES, TensorProto.FLOAT)
    _add_rounding(emulation.graph, types, walk.Names(model.graph), tf32)
    return emulation


def _add_rounding(graph: onnx.GraphProto, types: Types, names: walk.Names, tf32: bool) -> None:
    nodes: list[onnx.NodeProto] = []
    for node, inner in zip(graph.node, types.inner, strict=True):
        for subgraph, inner_types in zip(walk.subgraphs(node), inner, strict=True):
            _add_rounding(subgraph, inner_types, names, tf32)
        if tf32 and node.op_type in TENSOR_CORE_OPERATORS:
            for index, name in enumerate(node.input[:2]):
                if types.of.get(name) == TensorProto.FLOAT:
                    node.input[index] = _round_to_tf32(name, nodes, names)
        nodes.append(node)
        if node.op_type in _MOVE_VALUES or "Sequence" in node.op_type or "Optional" in node.op_type:
            continue
        halves = [types.of[name] for name in (*node.output, *node.input) if types.of.get(name) in HALF_TYPES]
        if halves and not is_standard(node) and not node.domain.startswith("com.microsoft"):
            node.attribute.append(helper.make_attribute(ROUNDING_ATTRIBUTE, halves[0]))
        for index, name in enumerate(node.output):
            if (declared := types.of.get(name)) in HALF_TYPES:
                exact, rounded = names.fresh(f"{name}/exact"), names.fresh(f"{name}/rounded")
                node.output[index] = exact
                if not is_standard(node):
                    graph.value_info.append(helper.make_tensor_value_info(exact, TensorProto.FLOAT, None))
                nodes.append(helper.make_node("Cast", [exact], [rounded], to=declared))
                nodes.append(helper.make_node("Cast", [rounded], [name], to=TensorProto.FLOAT))
    walk.replace(graph.node, nodes)


def _round_to_tf32(name: str, nodes: list[onnx.NodeProto], names: walk.Names) -> str:
    """Veltkamp's split: with c = x * (2**13 + 1), c - (c - x) is x rounded to 24 - 13 bits."""
    factor, scaled, rest, rounded = (names.fresh(f"{name}/tf32") for _ in range(4))
    nodes += [
        helper.make_node("Constant", [], [factor], value=numpy_helper.from_array(np.array(2**13 + 1, np.float32))),
        helper.make_node("Mul", [name, factor], [scaled]),
        helper.make_node("Sub", [scaled, name], [rest]),
        helper.make_node("Sub", [scaled, rest], [rounded]),
    ]
    return rounded
