"""Which nodes, and which inputs and outputs of a node, stay in fp32 when a graph is retyped."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

import onnx
import onnx_ir as ir

from trtconform.errors import InputError
from trtconform.graph import walk

_MAKE_DATA_FROM_SHAPES = {"ConstantOfShape", "Expand", "Tile", "Where"}


def marked_nodes(graph: ir.Graph, patterns: Iterable[str]) -> set[str]:
    """The labels of the nodes that `patterns` name, exactly or with shell wildcards."""
    labels = [walk.label(node) for node in walk.all_nodes(graph)]
    marked: set[str] = set()
    for pattern in patterns:
        found = {label for label in labels if label == pattern or fnmatchcase(label, pattern)}
        if not found:
            raise InputError(
                f"keep_fp32: no node is named {pattern!r}. Give node names or wildcards; the graph begins with "
                f"{', '.join(map(repr, labels[:5]))}."
            )
        marked |= found
    return marked


def shape_arithmetic(graph: ir.Graph) -> set[ir.Node]:
    """The nodes that compute from shapes and constants alone. In bf16 a length of 257 would become 256."""
    derived: set[ir.Node] = set()
    for node in walk.all_nodes(graph):
        sources = [value.producer() for value in walk.reads(node) if not value.is_initializer()]
        variable = [source for source in sources if source is None or source.op_type != "Constant"]
        from_shapes = bool(variable) and derived.issuperset(variable)
        if node.op_type in ("Shape", "Size") or (from_shapes and node.op_type not in _MAKE_DATA_FROM_SHAPES):
            derived.add(node)
    return derived


def fp32_only(node: ir.Node, opset: int) -> tuple[list[bool], list[bool]]:
    """For each input and output, whether ONNX allows no half type there, as for the scales of Resize.

    fp16 stands for bf16 too: TensorRT takes bf16 in operators for which only the newest opsets list it.
    """
    try:
        schema = onnx.defs.get_schema(node.op_type, 1 if node.domain else opset, node.domain)
    except onnx.defs.SchemaError:
        return [False] * len(node.inputs), [False] * len(node.outputs)

    # A parameter's own ``types`` cannot be read in onnx 1.20.
    constraints = {constraint.type_param_str: constraint.allowed_type_strs for constraint in schema.type_constraints}

    def flags(formal: Sequence[onnx.defs.OpSchema.FormalParameter], count: int) -> list[bool]:
        names = [formal[min(index, len(formal) - 1)].type_str for index in range(count if formal else 0)]
        allowed = [constraints.get(name, [name]) for name in names]
        return [not any("float16" in name for name in names) for names in allowed]

    return flags(schema.inputs, len(node.inputs)), flags(schema.outputs, len(node.outputs))
