"""Which nodes, and which inputs and outputs of a node, stay in fp32 when a graph is retyped."""

import fnmatch
import glob
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import TypeVar

import onnx
import onnx_ir as ir

from trtconform import ops
from trtconform.errors import InputError
from trtconform.graph import walk
from trtconform.graph.editing import Names, NewNodes

Named = TypeVar("Named")

AUTO = "auto"
"""In ``keep_fp32``: the nodes that the runner finds. By itself it marks none."""
INPUT = "input:"
OUTPUT = "output:"
"""In ``keep_fp32``, what follows these names the graph's inputs or outputs."""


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
        if not found and pattern != AUTO and not marked_ports(graph, [pattern]):
            examples = [walk.label(node) for node in nodes[:3]]
            examples += [path for node in nodes[-1:] for path, _ in modules(node)[-1:]]
            raise InputError(
                f"keep_fp32: no node is named {pattern!r}. Give {AUTO}, {INPUT}NAME, {OUTPUT}NAME, or node names, "
                f"operator types or module paths, with or without wildcards, such as {', '.join(map(repr, examples))}."
            )
        marked.update(found)
    for operator in ("DequantizeLinear", "QuantizeLinear"):  # a cast in between would keep TensorRT from fusing them
        marked |= {source for node in marked for source in node.predecessors() if source.op_type == operator}
    return set(map(walk.label, marked))


def float_ports(graph: ir.Graph) -> dict[str, list[ir.Value]]:
    """The floating-point inputs and outputs, by their names in ``keep_fp32``."""
    sides = {INPUT: walk.real_inputs(graph), OUTPUT: graph.outputs}
    ports = ((side, value) for side, values in sides.items() for value in values)
    return {f"{side}{value.name}": [value] for side, value in ports if value.dtype and value.dtype.is_floating_point()}


def marked_ports(graph: ir.Graph, patterns: Iterable[str]) -> set[str]:
    """The names of the inputs and outputs that `patterns` name."""
    ports = float_ports(graph)
    own = (pattern for pattern in patterns if pattern.startswith((INPUT, OUTPUT)))
    return {walk.name_of(value) for pattern in own for value in _matching(ports, pattern)}


def _matching(known: Mapping[str, list[Named]], pattern: str) -> list[Named]:
    names = fnmatch.filter(known, pattern) if glob.has_magic(pattern) else []
    return [found for name in (pattern, *names) for found in known.get(name, ())]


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
