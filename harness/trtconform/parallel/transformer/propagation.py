"""Carrying the split of one tensor through a node, to its other operands and results."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from trtconform import ops
from trtconform.graph import walk
from trtconform.graph.shapes import Shapes
from trtconform.ops.axes import HEADS, Axes, Label, labels_of, operand

HEAD_COUNTS = ("num_heads", "q_num_heads", "kv_num_heads")
"""The attributes by which operators cut an axis into heads."""


class CannotSplit(Exception):
    """A node needs all of the axis. The message is the cause."""


class TooFine(CannotSplit):
    """Larger units may do, such as whole heads in place of columns."""


@dataclass(frozen=True, eq=False)
class Split:
    """An axis whose positions are dealt out to the ranks in units: tokens, groups of heads, or an MLP's neurons."""

    axis: int
    units: np.ndarray
    """For each position along the axis, the number of its unit. A fused QKV product has each number in three runs."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Split) and self.axis == other.axis and np.array_equal(self.units, other.units)

    def __hash__(self) -> int:
        return hash((self.axis, self.units.tobytes()))

    @property
    def count(self) -> int:
        """How many units there are."""
        return int(self.units.max()) + 1

    @property
    def run(self) -> int:
        """The largest number of positions that divides every run of one unit."""
        return int(np.gcd.reduce(np.flatnonzero(np.diff(self.units)) + 1, initial=len(self.units)))

    @property
    def period(self) -> int:
        """After how many positions the units repeat, as they do in an axis of batch times heads."""
        units = self.units
        return next(size for size in divisors(len(units)) if np.array_equal(units[size:], units[:-size]))


@dataclass
class NodeSplit:
    """How each operand and result of a node is split. None stands for a whole tensor."""

    inputs: list[Split | None]
    outputs: list[Split | None]
    label: Label = None


def divisors(number: int) -> list[int]:
    """The divisors of a number, in rising order."""
    candidates = np.arange(1, number + 1)
    return [int(divisor) for divisor in candidates[number % candidates == 0]]


def from_result(node: ir.Node, index: int, split: Split, shapes: Shapes) -> NodeSplit:
    """What the node needs to make only a rank's part of one result."""
    _require_shapes(node, shapes)
    if _regroups(node):
        source = _reshaped(node, split, shapes[node.outputs[0]], shapes[node.inputs[0]])
        return NodeSplit([source, *[None] * (len(node.inputs) - 1)], [split])
    return along(node, _label(node, labels_of(node, shapes).outputs, index, split.axis), split.units, shapes)


def from_operand(node: ir.Node, index: int, split: Split, shapes: Shapes) -> NodeSplit:
    """What the node makes of a rank's part of one operand."""
    _require_shapes(node, shapes)
    if _regroups(node) and index == 0:
        return from_result(node, 0, _reshaped(node, split, shapes[node.inputs[0]], shapes[node.outputs[0]]), shapes)
    found = along(node, _label(node, labels_of(node, shapes).inputs, index, split.axis), split.units, shapes)
    if found.outputs[0] is None:
        raise CannotSplit(f"{walk.describe(node)} sums over the axis")
    return found


def along(node: ir.Node, label: Label, units: np.ndarray, shapes: Shapes) -> NodeSplit:
    """Split every axis that has the label, but for those that are broadcast."""

    def splits(values: Sequence[ir.Value | None], labels: Sequence[Axes]) -> list[Split | None]:
        found: list[Split | None] = [None] * len(values)
        for index, (value, axes) in enumerate(zip(values, labels, strict=False)):
            if label in axes and shapes[value] and (size := shapes[value][axes.index(label)]) > 1:
                found[index] = Split(axes.index(label), _resampled(node, units, size))
        return found

    if label == HEADS:
        for name in HEAD_COUNTS:
            heads = node.attributes.get_int(name, 0)
            if heads > 1 or (heads == 1 and name != "kv_num_heads"):
                _resampled(node, units, heads)
    labels = labels_of(node, shapes)
    return NodeSplit(splits(node.inputs, labels.inputs), splits(node.outputs, labels.outputs), label)


def _regroups(node: ir.Node) -> bool:
    """Whether it gives the same values other axes."""
    return ops.of(node).reshapes and not ops.of(node).pointwise


def _require_shapes(node: ir.Node, shapes: Shapes) -> None:
    if not shapes.covers(node):
        raise CannotSplit(f"the shapes at {walk.describe(node)} cannot be inferred")


def _label(node: ir.Node, labels: Sequence[Axes], index: int, axis: int) -> Label:
    if index >= len(labels) or axis >= len(labels[index]) or labels[index][axis] is None:
        raise CannotSplit(f"{walk.describe(node)} cannot be computed in parts along that axis")
    return labels[index][axis]


def _resampled(node: ir.Node, units: np.ndarray, size: int) -> np.ndarray:
    """The same units on an axis of another length: that of the KV heads, or of a weight's blocks."""
    length = len(units)
    resampled = units[np.arange(size) * length // size]
    if not np.array_equal(resampled[np.arange(length) * size // length], units):
        raise TooFine(f"{walk.describe(node)} has only {size} parts along the axis")
    return resampled


def _reshaped(node: ir.Node, split: Split, shape: tuple[int, ...], other: tuple[int, ...]) -> Split:
    """The one axis of `other` on which the units lie."""
    if node.op_type == "Squeeze" and operand(node, 1) is None and "axes" not in node.attributes:
        raise CannotSplit(f"{walk.describe(node)} names no axes, so it would also drop one of a single head or token")
    if 0 in shape:
        raise CannotSplit(f"{walk.describe(node)} is empty for the sample")
    stride = math.prod(shape[split.axis + 1 :])
    run = split.run * stride
    period = split.period * stride
    for axis, size in enumerate(other):
        step = math.prod(other[axis + 1 :])
        if size > 1 and run % step == 0 and step * size % period == 0:
            return Split(axis, split.units[np.arange(size) * step // stride % len(split.units)])
    raise TooFine(f"{walk.describe(node)} spreads the axis over several")
