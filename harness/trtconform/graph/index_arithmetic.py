"""Floating-point nodes that work out indices, such as T5's position buckets: a logarithm cast to an integer."""

import onnx_ir as ir

from trtconform import ops
from trtconform.graph import walk
from trtconform.graph.types import FLOAT, HALF_TYPES, Types, element_types


def from_integers(model: ir.Model, types: Types) -> set[ir.Value]:
    """The floating-point tensors that plain arithmetic makes from integers and constants alone."""
    floats = {value for value, dtype in types.items() if dtype.is_floating_point()}
    found = {value for value in floats if value.is_initializer()}
    for node in walk.all_nodes(model.graph):
        if _is_plain(node) and found.issuperset(floats.intersection(node.inputs)):
            table = node.inputs[0] if node.op_type == "Gather" else None
            if table is None or not table.is_initializer() or len(table.shape or ()) < 2:  # an embedding is data
                found.update(floats.intersection(node.outputs))
    return found


def index_arithmetic(model: ir.Model) -> Types:
    """The results of such arithmetic that lead to an index, a size or a comparison, with their types."""
    pending = [value for node in walk.all_nodes(model.graph) if is_discrete(node) for value in walk.reads(node)]
    leading: set[ir.Value] = set()
    while pending:
        value = pending.pop()
        node = value.producer()
        if node is not None and _is_plain(node) and value not in leading:
            leading.add(value)
            pending += walk.reads(node)
    if not any(ops.of(value.producer()).plain_arithmetic for value in leading):
        return {}
    types = element_types(model)
    narrow = (FLOAT, *HALF_TYPES)
    return {value: types[value] for value in leading & from_integers(model, types) if types[value] in narrow}


def is_discrete(node: ir.Node) -> bool:
    """Whether the node turns values into integers, sizes or truth values."""
    if node.op_type == "Cast":
        return not ir.DataType(node.attributes["to"].as_int()).is_floating_point()
    info = ops.of(node)
    return info.jumps or info.compares or info.counts


def _is_plain(node: ir.Node) -> bool:
    info = ops.of(node)
    return info.plain_arithmetic or info.exact or info.copies
