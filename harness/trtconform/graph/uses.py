"""What a graph does with an input, and so which values are valid for it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from trtconform import ops
from trtconform.graph import walk


@dataclass(frozen=True)
class Use:
    """What a graph does with one input."""

    tables: tuple[tuple[str, int], ...]
    """The tensors that its values index, each with the axis."""
    exacting: str | None
    """A node that takes it, or something computed from it, as a size or as an index of unknown range."""
    operators: frozenset[str]
    """The operators that see its values unchanged. A divisor counts as ``Reciprocal``, a cast to bool as ``Not``."""


def use_of(value: ir.Value, *, integer: bool) -> Use:
    """What the graph does with one of its inputs."""
    direct = list(_reached(value, _rearranges))
    lookups = [node for node, index in direct if ops.of(node).indexes_axis and index == 1]
    exacting = (
        walk.describe(node)
        for node, index in (_reached(value, _computes_integers) if integer else direct)
        if index in ops.of(node).indices and not (index == 1 and node in lookups)
    )
    tables = [(walk.name_of(node.inputs[0]), walk.attributes(node).get("axis", 0)) for node in lookups]
    fused = ((node, dict(ops.of(node).tables).get(index)) for node, index in direct)
    tables += [(walk.name_of(node.inputs[table]), 0) for node, table in fused if table]
    return Use(
        tuple(tables),
        next(exacting, None),
        frozenset(_operator(node, index) for node, index in direct),
    )


def compared_with(value: ir.Value, *, only: bool) -> list[int]:
    """The whole numbers that the graph tests an input against. With `only`, none if it also computes with it."""
    numbers = set()
    for node, index in _reached(value, _rearranges):
        other = node.inputs[1 - index] if node.op_type == "Equal" else None
        constant = _constant(other) if other else None
        if constant is not None and constant.size == 1 and float(constant.numpy().item()).is_integer():
            numbers.add(int(constant.numpy().item()))
        elif only and not _rearranges(node, index):
            return []
    return sorted(numbers)


def is_sequence_lengths(value: ir.Value) -> bool:
    """Whether a recurrent layer, or a ReverseSequence, takes an input as the lengths of its sequences."""
    readers = _reached(value, _rearranges)
    return any(
        (ops.of(node).recurrent and at == 4) or (node.op_type, at) == ("ReverseSequence", 1) for node, at in readers
    )


def _constant(value: ir.Value) -> ir.TensorProtocol | None:
    while (node := value.producer()) and node.op_type in ("Cast", "CastLike", "Identity") and node.inputs[0]:
        value = node.inputs[0]
    return ir.convenience.get_const_tensor(value)


def _reached(start: ir.Value, passes: Callable[[ir.Node, int], bool]) -> Iterator[tuple[ir.Node, int]]:
    """The readers of `start`, each with the position of the input, and those of the results that it `passes` into."""
    seen = {start}
    pending = [start]
    while pending:
        for node, index in pending.pop().uses():
            yield node, index
            if passes(node, index):
                pending += [value for value in node.outputs if value not in seen]
                seen.update(node.outputs)


def _rearranges(node: ir.Node, index: int) -> bool:
    info = ops.of(node)
    return node.op_type == "Cast" or (info.copies and index in info.moves)


def _computes_integers(node: ir.Node, index: int) -> bool:
    to_float = node.op_type == "Cast" and "INT" not in _target(node)
    info = ops.of(node)
    forgets_values = info.measures or info.compares or (info.ranks and len(node.outputs) == 1)
    return not (to_float or forgets_values or index in info.indices)


def _target(cast: ir.Node) -> str:
    return ir.DataType(cast.attributes["to"].as_int()).name


def _operator(node: ir.Node, index: int) -> str:
    if node.op_type in ("Div", "Mod") and index == 1:
        return "Reciprocal"
    return "Not" if node.op_type == "Cast" and _target(node) == "BOOL" else node.op_type


def are_probabilities(value: ir.Value) -> bool:
    """Whether all of a tensor comes from sigmoids or softmaxes, and has at most been moved or resized since."""
    node = value.producer()
    if node is None:
        return False
    info = ops.of(node)
    if info.casts or info.interpolates or info.moves:
        moved = [source for index, source in enumerate(node.inputs) if source and (not index or index in info.moves)]
        return all(map(are_probabilities, moved))
    return info.probabilities
