"""Finding and changing the element types of a graph's tensors."""

import math
from collections.abc import Iterator

import numpy as np
import onnx
from onnx import TensorProto, helper

from trtconform.graph import walk

HALF_TYPES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
"""The attributes by which operators name the type of their output."""
_STAND_IN = "trtconform/stand-in"


def numpy_type(element: int) -> np.dtype:
    return np.dtype(helper.tensor_dtype_to_np_dtype(element))


def onnx_type(dtype: np.dtype) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def leaf(declared: onnx.TypeProto) -> onnx.TypeProto.Tensor:
    """The tensor type inside any sequences and optionals."""
    kind = declared.WhichOneof("value")
    if kind in ("sequence_type", "optional_type"):
        return leaf(getattr(declared, kind).elem_type)
    return declared.tensor_type


def declarations(graph: onnx.GraphProto) -> Iterator[onnx.ValueInfoProto]:
    yield from graph.input
    yield from graph.output
    yield from graph.value_info


def is_standard(node: onnx.NodeProto) -> bool:
    return onnx.defs.has(node.op_type, "" if node.domain == "ai.onnx" else node.domain)


class Types:
    """The element type of every tensor of one graph, and the same for the graphs inside it.

    Sibling subgraphs may use one name for different tensors, so each has a table of its own.
    """

    def __init__(self, graph: onnx.GraphProto, outer: dict[str, int]) -> None:
        self.of = dict(outer)
        self.of.update(
            {value.name: element for value in declarations(graph) if (element := leaf(value.type).elem_type)}
        )
        self.of.update({tensor.name: tensor.data_type for tensor in graph.initializer})
        nodes = [node for node in graph.node if node.name != _STAND_IN]
        self.inner = [[Types(each, self.of) for each in walk.subgraphs(node)] for node in nodes]
        """By the node's position, then the subgraph's."""

    @classmethod
    def infer(cls, model: onnx.ModelProto) -> "Types":
        """An operator that ONNX does not define has the types declared for it, or else that of its first input."""
        opsets = [*model.opset_import, helper.make_opsetid("trtconform.foreign", 1)]
        skeleton = helper.make_model(_skeleton(model.graph), opset_imports=opsets, ir_version=10)
        return cls(onnx.shape_inference.infer_shapes(skeleton).graph, {})


def without_weights(graph: onnx.GraphProto) -> onnx.GraphProto:
    """A copy in which the large weights have no values."""
    copy = onnx.GraphProto(name="skeleton", input=graph.input, output=graph.output, value_info=graph.value_info)
    for tensor in graph.initializer:
        if math.prod(tensor.dims) <= 64:
            copy.initializer.append(tensor)
        else:
            copy.initializer.add(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
    copy.node.extend(graph.node)
    return copy


def _skeleton(graph: onnx.GraphProto) -> onnx.GraphProto:
    """A copy without the large weights or any shapes."""
    copy = without_weights(graph)
    for each in reversed(list(walk.all_graphs(copy))):
        declared = {value.name for value in declarations(each) if leaf(value.type).elem_type}
        for value in (*each.output, *each.value_info):
            if leaf(value.type).HasField("shape"):
                leaf(value.type).ClearField("shape")
        if not all(map(is_standard, each.node)):
            walk.replace(each.node, [stand_in for node in each.node for stand_in in _stand_ins(node, declared)])
    copy.input.append(helper.make_tensor_value_info("trtconform/shape", TensorProto.INT64, [None]))
    return copy


def _stand_ins(node: onnx.NodeProto, declared: set[str]) -> list[onnx.NodeProto]:
    """For each undeclared output a reshape, which keeps the type and forgets the shape that the operator may change."""
    if is_standard(node):
        return [node]
    untyped = [name for name in node.output if name and name not in declared] if node.input else []
    rest = onnx.NodeProto(op_type=node.op_type, domain="trtconform.foreign", attribute=node.attribute)
    rest.output.extend(name for name in node.output if name not in untyped)
    return [
        rest,
        *(helper.make_node("Reshape", [node.input[0], "trtconform/shape"], [name], _STAND_IN) for name in untyped),
    ]
