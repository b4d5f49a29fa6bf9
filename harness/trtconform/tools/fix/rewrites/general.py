"""Rewrites that fit any operator: by ONNX's own definition of it, and by computing what is constant."""

from collections.abc import Sequence
from typing import Any

import onnx
import onnx_ir as ir
from onnx import helper

from trtconform._util import tensors
from trtconform.graph import walk
from trtconform.graph.extract import extract
from trtconform.graph.types import is_standard
from trtconform.reference.oracle.evaluate import evaluate
from trtconform.tools.fix.rewrites.base import Editor, operands, rewrite


@rewrite("", "spelled out by ONNX's definition")
def definition(node: ir.Node, op: Editor) -> Sequence[ir.Value | None] | None:
    function = _function_of(node, op)
    if function is None or any(any(walk.subgraphs(inner)) for inner in function):
        return None
    schema = onnx.defs.get_schema(node.op_type, op.opset)
    defaults = (attribute.default_value for attribute in schema.attributes.values())
    attributes = {own.name: ir.serde.deserialize_attribute(own) for own in defaults if own.name} | dict(node.attributes)
    known: dict[Any, Any] = dict(zip(function.inputs, node.inputs, strict=False))
    for inner in function:
        own = {}
        for name, attribute in inner.attributes.items():
            if given := attributes.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute:
                own[name] = ir.Attr(name, given.type, given.value)
        inputs = [known.get(value) for value in inner.inputs]
        known |= dict(zip(inner.outputs, op.several(len(inner.outputs), inner.op_type, *inputs, **own), strict=True))
    return [known.get(value) for value in function.outputs]


def _function_of(node: ir.Node, op: Editor) -> ir.Function | None:
    """The newest that the model's opset allows."""
    if node.domain or not onnx.defs.has(node.op_type, op.opset):
        return None
    schema: Any = onnx.defs.get_schema(node.op_type, op.opset)
    if versions := [own for own in schema.context_dependent_function_opset_versions if own <= op.opset]:
        types = [
            helper.make_tensor_type_proto(op.shapes.types.get(value, 0), _axes(value, op))
            if value
            else onnx.TypeProto()
            for value in node.inputs
        ]
        message = ir.to_proto(node).SerializeToString()
        data = schema.get_context_dependent_function_with_opset_version(
            max(versions), message, [own.SerializeToString() for own in types]
        )
    elif versions := [own for own in schema.function_opset_versions if own <= op.opset]:
        data = schema.get_function_with_opset_version(max(versions))
    else:
        return None
    function = onnx.FunctionProto.FromString(data)
    del function.output[len(node.outputs) :]
    is_whole = set(function.output) <= {name for inner in function.node for name in inner.output}
    return ir.serde.deserialize_function(function) if function.node and is_whole else None


def _axes(value: ir.Value, op: Editor) -> list[None] | None:
    rank = op.shapes.rank(value)
    return None if rank is None else [None] * rank


@rewrite("", "constant inputs are folded")
def folded_inputs(node: ir.Node, op: Editor) -> Sequence[ir.Value] | None:
    inputs = [_folded(value, op) for value in node.inputs]
    if not is_standard(node) or node.domain or any(walk.subgraphs(node)) or inputs == list(node.inputs):
        return None
    return op.several(len(node.outputs), node.op_type, *inputs, **node.attributes)


@rewrite("Conv", "given float weights with the values of the quantized ones")
def float_filter(node: ir.Node, op: Editor) -> ir.Value | None:
    x, weights, bias = operands(node, 3)
    if getattr(weights.producer(), "op_type", "") != "DequantizeLinear":
        return None
    folded = [_folded(own, op) for own in (weights, bias) if own is not None]
    return None if folded[0] is weights else op("Conv", x, *folded, **op.attributes)


@rewrite("DequantizeLinear", "the int32 bias is given as floats")
def float_bias(node: ir.Node, op: Editor) -> ir.Value | None:
    (bias,) = node.outputs
    if op.shapes.types.get(operands(node, 1)[0]) != ir.DataType.INT32:
        return None
    folded = _folded(bias, op)
    return None if folded is bias else op("Identity", folded)


def _folded(value: ir.Value | None, op: Editor) -> ir.Value | None:
    """A constant with the tensor's values, if nodes of the main graph compute it from weights alone."""
    model = op.shapes.model
    if value is None or value not in op.shapes.types or getattr(value.producer(), "op_type", "Constant") == "Constant":
        return value
    nodes: set[ir.Node] = set()
    pending = [value]
    while pending:
        source = pending.pop()
        producer = source.producer()
        if producer is None and not source.is_initializer():
            return value
        if producer is not None and producer not in nodes:
            if producer.graph is not model.graph or producer.op_type.startswith("Random"):
                return value
            nodes.add(producer)
            pending += walk.reads(producer)
    part = extract(model, [node for node in model.graph if node in nodes], [value], op.shapes.types)
    exact = evaluate(part, {}).values[walk.name_of(value)]
    return op.constant(tensors.convert(exact, op.shapes.types[value].numpy()))
