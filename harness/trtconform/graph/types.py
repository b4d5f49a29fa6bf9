"""The element types of a graph's tensors."""

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from trtconform import ops
from trtconform.graph import walk
from trtconform.graph.saving import proto_graphs, skeleton
from trtconform.model.precision import HALF_PRECISIONS

FLOAT = ir.DataType.FLOAT
HALF_TYPES = tuple(ir.DataType.from_numpy(precision.dtype) for precision in HALF_PRECISIONS)
TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
"""The attributes by which operators name the type of their output."""

Types = dict[ir.Value, ir.DataType]

FOREIGN = "trtconform.foreign"
"""A domain whose operators ONNX's tools pass over."""
_ANY_SHAPE = "trtconform/shape"


def numpy_type(element: int) -> np.dtype:
    """NumPy's type for one of ONNX's."""
    return np.dtype(helper.tensor_dtype_to_np_dtype(element))


def onnx_type(dtype: np.dtype) -> ir.DataType:
    """ONNX's type for one of NumPy's."""
    return ir.DataType(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def is_standard(node: ir.Node) -> bool:
    """Whether ONNX defines the node's operator."""
    return onnx.defs.has(node.op_type, node.domain)


def element_types(model: ir.Model) -> Types:
    """The type of every tensor whose type can be inferred, in all subgraphs too.

    An operator that ONNX does not define has the types declared for it, or else that of its first input.
    """
    light = skeleton(model)
    light.ir_version = 10
    light.opset_import.add(domain=FOREIGN, version=1)
    light.graph.input.append(helper.make_tensor_value_info(_ANY_SHAPE, onnx.TensorProto.INT64, [None]))
    for message in reversed(list(proto_graphs(light.graph))):
        _keep_only_types(message)
    inferred = onnx.shape_inference.infer_shapes(light).graph
    types: Types = {}
    for graph, message in zip(walk.all_graphs(model.graph), proto_graphs(inferred), strict=True):
        found = _declared(message) | {tensor.name: tensor.data_type for tensor in message.initializer}
        types |= {value: ir.DataType(found[name]) for name, value in walk.defined(graph).items() if name in found}
    return types


def _leaf(declared: onnx.TypeProto) -> onnx.TypeProto.Tensor:
    """The tensor type inside any sequences and optionals."""
    kind = declared.WhichOneof("value")
    if kind in ("sequence_type", "optional_type"):
        return _leaf(getattr(declared, kind).elem_type)
    return declared.tensor_type


def _declared(graph: onnx.GraphProto) -> dict[str, int]:
    values = (*graph.input, *graph.output, *graph.value_info)
    return {value.name: element for value in values if (element := _leaf(value.type).elem_type)}


def _keep_only_types(graph: onnx.GraphProto) -> None:
    """Drop the shapes, which may be stale, and put stand-ins for the operators that ONNX does not know."""
    weights = {tensor.name for tensor in graph.initializer}  # without its shape, a Slice's axes count as left out
    for value in (*graph.output, *graph.value_info):
        if _leaf(value.type).HasField("shape") and value.name not in weights:
            _leaf(value.type).ClearField("shape")
    if not all(onnx.defs.has(node.op_type, node.domain) for node in graph.node):
        declared = set(_declared(graph))
        nodes = [stand_in for node in graph.node for stand_in in _stand_ins(node, declared)]
        del graph.node[:]
        graph.node.extend(nodes)


def _stand_ins(node: onnx.NodeProto, declared: set[str]) -> list[onnx.NodeProto]:
    """For each undeclared output a reshape, which keeps the type and forgets the shape that the operator may change."""
    if onnx.defs.has(node.op_type, node.domain):
        return [node]
    untyped = [name for name in node.output if name and name not in declared and node.input]
    rest = onnx.NodeProto(op_type=node.op_type, domain=FOREIGN, attribute=node.attribute)
    rest.output.extend(name for name in node.output if name not in untyped)
    like = dict(zip(node.output, ops.named(node.op_type, node.domain).typed_as, strict=False))
    return [rest, *(helper.make_node("Reshape", [node.input[like.get(own, 0)], _ANY_SHAPE], [own]) for own in untyped)]
