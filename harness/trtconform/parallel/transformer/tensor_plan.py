"""Tensor parallelism: which nodes to split.

A layer's last product is split by rows. That split is carried backwards until it reaches the columns of the layer's
first products. The finest units that get through every node are the ones that are dealt out: neurons, blocks of a
quantized weight, heads, or the groups of heads that share a KV head.
"""

import heapq
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from trtconform import ops
from trtconform.graph import walk
from trtconform.graph.shapes import Shapes
from trtconform.ops.axes import CONTRACTED, axis_of
from trtconform.ops.families.movement import sliced_axes
from trtconform.parallel.transformer.blocks import Layers
from trtconform.parallel.transformer.propagation import (
    CannotSplit,
    NodeSplit,
    Split,
    TooFine,
    along,
    divisors,
    from_operand,
    from_result,
)

SHARED = -1
"""In place of a unit: every rank has this position, as with the one KV head in a fused product."""
_UNCLAIMED = -2


@dataclass
class Region:
    """The nodes of one layer that are split."""

    units: int
    plan: dict[ir.Node, NodeSplit] = field(default_factory=dict)
    cache: dict[str, Split] = field(default_factory=dict)
    """The graph's inputs and outputs that are split with it."""


class Planner:
    """Finds the region of each layer."""

    def __init__(self, graph: ir.Graph, shapes: Shapes, layers: Layers) -> None:
        self._shapes = shapes
        self._layers = layers
        self._nodes = list(graph)
        self._positions = {node: position for position, node in enumerate(self._nodes)}
        self._products = layers.made_from({node.outputs[0] for node in layers.linears})

    def region(self, last: ir.Node) -> Region:
        """The finest split of the layer that ends in this linear one. If only one unit is left, its plan is empty."""
        width = self._layers.width(last)
        for size in divisors(width)[:-1]:
            try:
                return self._walk_back(last, np.arange(width) // size)
            except TooFine:
                continue
        return Region(1)

    def _walk_back(self, last: ir.Node, units: np.ndarray) -> Region:
        region = Region(int(units[-1]) + 1)
        waiting: list[int] = []

        def add(node: ir.Node, split: NodeSplit) -> None:
            region.plan[node] = split
            for value in (value for value, wanted in zip(node.inputs, split.inputs, strict=True) if value and wanted):
                producer = value.producer()
                if producer is not None and -self._positions[producer] not in waiting:
                    heapq.heappush(waiting, -self._positions[producer])

        add(last, along(last, CONTRACTED, units, self._shapes))
        while waiting:  # the latest first, so that all readers of a node have had their say
            node = self._nodes[-heapq.heappop(waiting)]
            try:
                add(node, self._split_node(node, region))
            except TooFine:
                raise
            except CannotSplit:
                if not self._products.isdisjoint(node.outputs):
                    raise
                # A mask or a table of position biases is made whole, and each rank takes its part.
        for value in _past_inputs(region):
            wanted = self._wanted(value, region)
            assert wanted is not None
            region.cache[walk.name_of(value)] = _in_rank_order(value, wanted)
        return region

    def _split_node(self, node: ir.Node, region: Region) -> NodeSplit:
        wanted = [self._wanted(value, region) for value in node.outputs]
        index, first = next((index, split) for index, split in enumerate(wanted) if split)
        if self._cuts(node, first.axis):
            split = self._uncut(node, wanted, first.axis)
        else:
            split = from_result(node, index, first, self._shapes)
        for value, asked, made in zip(node.outputs, wanted, split.outputs, strict=True):
            if asked != made and (asked or self._readers(value)):
                raise CannotSplit(f"the results of {walk.describe(node)} are not all needed in the same parts")
            if made is not None and value.is_graph_output():
                if value not in self._products:
                    raise CannotSplit(f"{value.name!r} is an output")
                region.cache[walk.name_of(value)] = _in_rank_order(value, made)
        return split

    def _wanted(self, value: ir.Value, region: Region) -> Split | None:
        """What its readers ask for together. Each Slice of a fused product claims only some of the columns."""
        uses = self._readers(value)
        asked = [region.plan[reader].inputs[index] if reader in region.plan else None for reader, index in uses]
        claims = [claim for claim in asked if claim]
        if not claims:
            return None
        for (reader, index), claim in zip(uses, asked, strict=True):
            if claim is None:
                region.plan[reader] = self._beside_the_layer(reader, index, claims[0])
                claims += filter(None, region.plan[reader].inputs)
        if len({claim.axis for claim in claims}) > 1:
            raise CannotSplit(f"{value.name!r} would have to be split along two axes")
        merged = Split(claims[0].axis, np.max([claim.units for claim in claims], axis=0))
        agreed = all(np.all((claim.units == merged.units) | (claim.units == _UNCLAIMED)) for claim in claims)
        if not agreed or _UNCLAIMED in merged.units:
            raise CannotSplit(f"the readers of {value.name!r} do not share it out among them")
        for reader, index in uses:
            region.plan[reader].inputs[index] = merged
        return merged

    def _beside_the_layer(self, reader: ir.Node, index: int, split: Split) -> NodeSplit:
        """For a reader that asks for no part: the Slice that takes the one KV head, or a view that is only measured."""
        if reader.op_type == "Slice" and self._cuts(reader, split.axis):
            return self._uncut(reader, [None], split.axis)
        result = reader.outputs[0]
        is_view = reader in self._positions and ops.of(reader).rearranges
        if is_view and not self._readers(result) and not result.is_graph_output():
            return from_operand(reader, index, split, self._shapes)
        raise CannotSplit(f"{walk.describe(reader)} needs all of {walk.name_of(reader.inputs[index])!r}")

    def _readers(self, value: ir.Value) -> list[tuple[ir.Node, int]]:
        """The nodes that read its values, and not just its shape or type, each with the operand's position."""
        return [
            (reader, index)
            for reader, index in value.uses()
            if reader not in self._positions or (reader.op_type, index) not in (("Shape", 0), ("CastLike", 1))
        ]

    def _cuts(self, node: ir.Node, axis: int) -> bool:
        """Whether it is a Slice or a Split of a product, along just this axis."""
        if node not in self._positions or not self._shapes.covers(node) or self._products.isdisjoint(node.inputs[:1]):
            return False
        if node.op_type == "Slice":
            return sliced_axes(node, self._shapes) == [axis]
        return node.op_type == "Split" and axis_of(node, self._shapes, 0) == axis

    def _uncut(self, node: ir.Node, wanted: list[Split | None], axis: int) -> NodeSplit:
        """For a Slice or a Split that takes Q, K and V, or gate and up, out of one product."""
        if any(split and split.axis != axis for split in wanted):
            raise CannotSplit(f"the results of {walk.describe(node)} are needed along different axes")
        pieces = [
            split.units if split else np.full(self._shapes[value][axis], SHARED)
            for value, split in zip(node.outputs, wanted, strict=True)
        ]
        units = np.full(self._shapes[node.inputs[0]][axis], _UNCLAIMED)
        units[kept_positions(node, self._shapes)] = np.concatenate(pieces)
        return NodeSplit([Split(axis, units), *[None] * (len(node.inputs) - 1)], wanted)


def _past_inputs(region: Region) -> set[ir.Value]:
    """The graph's inputs from which the region's outputs are made. A mask for each head is not among them."""
    reached = {value for node in region.plan for value in node.outputs if value.name in region.cache}
    for node, split in region.plan.items():  # from the last node to the first
        if not reached.isdisjoint(node.outputs):
            operands = [value if part else None for value, part in zip(node.inputs, split.inputs, strict=True)]
            reached.update(filter(None, operands[4:] if node.op_type == "Attention" else operands))
    return {value for value in reached if value.is_graph_input() and not value.is_initializer()}


def kept_positions(node: ir.Node, shapes: Shapes) -> slice:
    """What a Slice of one axis keeps of it. A Split keeps all."""
    if node.op_type == "Split":
        return slice(None)
    starts = shapes.integers(node, 1)
    ends = shapes.integers(node, 2)
    if starts is None or ends is None or shapes.integers(node, 4) not in (None, [1]):
        raise CannotSplit(f"{walk.describe(node)} does not take one fixed stretch of the axis")
    return slice(starts[0], ends[0])


def _in_rank_order(value: ir.Value, split: Split) -> Split:
    if np.any(np.diff(split.units) < 0) or SHARED in split.units:
        raise CannotSplit(f"the heads of {value.name!r} do not have an axis of their own")
    return split
