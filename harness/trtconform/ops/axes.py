"""Which axes of a node's operands and results run together, written as in an einsum.

A node can be computed in parts along an axis that has a label. An operand without that label is needed whole.
"""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

import onnx_ir as ir

from trtconform.ops.registry import of

Label = int | str | None
Axes = tuple[Label, ...]

HEADS = "heads"
CONTRACTED = "contracted"


class Shapes(Protocol):
    """What the rules ask of `graph.shapes.Shapes`."""

    opset: int

    def __getitem__(self, value: ir.Value | None) -> tuple[int, ...]: ...

    def integers(self, node: ir.Node, index: int, attribute: str = "") -> list[int] | None: ...


class Labels(NamedTuple):
    """Operands and results past the end of these lists have no labels."""

    inputs: list[Axes]
    outputs: list[Axes]


def labels_of(node: ir.Node, shapes: Shapes) -> Labels:
    """The labels of a node's axes. An operator without a rule has none."""
    rule = of(node).axes
    return rule(node, shapes) if rule else Labels([], [])


def operand(node: ir.Node, index: int) -> ir.Value | None:
    """An input of a node, or None if it is left out."""
    value = node.inputs[index] if index < len(node.inputs) else None
    return value if value is not None and value.name else None


def axis_of(node: ir.Node, shapes: Shapes, default: int) -> int:
    """The attribute ``axis``, counted from the front of the first operand."""
    return int(node.attributes.get_int("axis", default)) % len(shapes[node.inputs[0]])


def all_but(dims: int, excluded: Iterable[int] = ()) -> Axes:
    """Labels for all axes that are not `excluded`."""
    left_out = set(excluded)
    return tuple(None if axis in left_out else axis for axis in range(dims))


def broadcast(result: Axes, shape: tuple[int, ...]) -> Axes:
    """The labels of an operand that is broadcast to `result`."""
    return result[max(0, len(result) - len(shape)) :]


def alike(node: ir.Node, shapes: Shapes, excluded: Iterable[int] = (), operands: int | None = None) -> Labels:
    """The first so many operands are broadcast to the results."""
    result = all_but(len(shapes[node.outputs[0]]), excluded)
    return Labels([broadcast(result, shapes[value]) for value in node.inputs[:operands]], [result] * len(node.outputs))
