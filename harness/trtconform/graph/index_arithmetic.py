"""Floating-point nodes that work out indices, such as T5's position buckets: a logarithm cast to an integer."""

import onnx_ir as ir

from trtconform.graph import walk
from trtconform.graph.types import FLOAT, HALF_TYPES, Types, element_types

STEPS = frozenset({"Cast", "Floor", "Ceil", "Round", "Sign"})
COMPARISONS = frozenset({"Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal"})
_COUNTS = frozenset({"Range", "Resize"})
_ROUNDING = frozenset(
    {"Add", "Sub", "Mul", "Div", "Mod", "Log", "Exp", "Sqrt", "Pow", "Reciprocal", "CumSum", "Range", "ReduceProd"}
)
_EXACT = STEPS | {
    *("Constant", "ConstantOfShape", "CastLike", "Neg", "Abs", "Min", "Max", "Clip", "Where", "Identity", "Reshape"),
    *("Squeeze", "Unsqueeze", "Expand", "Concat", "Slice", "Transpose", "Tile", "Gather", "ReduceMax", "ReduceMin"),
}


def from_integers(model: ir.Model, types: Types) -> set[ir.Value]:
    """The floating-point tensors that plain arithmetic makes from integers and constants alone."""
    floats = {value for value, dtype in types.items() if dtype.is_floating_point()}
    found = {value for value in floats if value.is_initializer()}
    for node in walk.all_nodes(model.graph):
        if node.op_type in _ROUNDING | _EXACT and found.issuperset(floats.intersection(node.inputs)):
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
        if node is not None and node.op_type in _ROUNDING | _EXACT and value not in leading:
            leading.add(value)
            pending += walk.reads(node)
    if not any(getattr(value.producer(), "op_type", "") in _ROUNDING for value in leading):
        return {}
    types = element_types(model)
    narrow = (FLOAT, *HALF_TYPES)
    return {value: types[value] for value in leading & from_integers(model, types) if types[value] in narrow}


def is_discrete(node: ir.Node) -> bool:
    """Whether the node turns values into integers, sizes or truth values."""
    if node.op_type == "Cast":
        return not ir.DataType(node.attributes["to"].as_int()).is_floating_point()
    return node.op_type in STEPS | COMPARISONS | _COUNTS
