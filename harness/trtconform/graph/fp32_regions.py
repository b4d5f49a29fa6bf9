"""Which nodes, and which inputs and outputs of a node, stay in fp32 when a graph is retyped."""

import fnmatch
import glob
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain

import onnx
import onnx_ir as ir

from trtconform import ops
from trtconform.errors import InputError
from trtconform.graph import walk
from trtconform.graph.editing import Names, NewNodes

AUTO = "auto"
"""In ``keep_fp32``: the nodes that the runner finds. By itself it marks none."""


def marked_nodes(graph: ir.Graph, patterns: Iterable[str]) -> set[str]:
    """The labels of the nodes that `patterns` name, exactly or with shell wildcards, and of their Q/DQ nodes.

    A pattern that fits no node's name is tried on operator types, and on the paths and classes of torch's modules.
    """
    nodes = list(walk.all_nodes(graph))
    by_name: dict[str, list[ir.Node]] = {}
    by_kind: dict[str, list[ir.Node]] = {}
    for node in nodes if patterns else ():
        by_name.setdefault(walk.label(node), []).append(node)
        for kind in (node.op_type, *chain.from_iterable(modules(node))):
            by_kind.setdefault(kind, []).append(node)
    marked: set[ir.Node] = set()
    for pattern in patterns:
        found = _matching(by_name, pattern) or _matching(by_kind, pattern)
        if not found and pattern != AUTO:
            examples = [walk.label(node) for node in nodes[:3]]
            examples += [path for node in nodes[-1:] for path, _ in modules(node)[-1:]]
            raise InputError(
                f"keep_fp32: no node is named {pattern!r}. Give {AUTO}, or node names, operator types or module paths, "
                f"with or without wildcards, such as {', '.join(map(repr, examples))}."
            )
        marked.update(found)
    for operator in ("DequantizeLinear", "QuantizeLinear"):  # a cast in between would keep TensorRT from fusing them
        marked |= {source for node in marked for source in node.predecessors() if source.op_type == operator}
    return set(map(walk.label, marked))


def _matching(nodes: Mapping[str, list[ir.Node]], pattern: str) -> list[ir.Node]:
    names = fnmatch.filter(nodes, pattern) if glob.has_magic(pattern) else []
    return [node for name in (pattern, *names) for node in nodes.get(name, ())]


def modules(node: ir.Node) -> list[tuple[str, str]]:
    """The path and the class of each torch module that a node came from, the outermost first.

    torch's dynamo exporter writes them as ``: Net/layers.0: net.Block/layers.0.norm: net.Norm/pow_1: aten.pow``.
    """
    scopes = [scope.partition(": ") for scope in node.metadata_props.get("namespace", "").split("/")[:-1]]
    return [(path, qualified.rpartition(".")[2]) for path, _, qualified in scopes if path]


def separate_from_cast(node: ir.Node, names: Names) -> None:
    """Add 0 to the sequence of a recurrent node in fp32. TensorRT's builder fails if that comes from a Cast."""
    if ops.of(node).recurrent and (sequence := node.inputs[0]):
        op = NewNodes(lambda: names.fresh(f"{sequence.name}/copy"))
        node.replace_input_with(0, op("Add", sequence, op.constant(0.0)))
        node.prepend(op)


def shape_arithmetic(graph: ir.Graph) -> set[ir.Node]:
    """The nodes that compute from shapes and constants alone. In bf16 a length of 257 would become 256."""
    derived: set[ir.Node] = set()
    for node in walk.all_nodes(graph):
        sources = [value.producer() for value in walk.reads(node) if not value.is_initializer()]
        variable = [source for source in sources if source is None or source.op_type != "Constant"]
        from_shapes = bool(variable) and derived.issuperset(variable)
        if ops.of(node).measures or (from_shapes and not ops.of(node).makes_data):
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
