"""Making one rank's graph from a plan of which nodes are split.

As in DTensor, the graph's arithmetic on shapes still sees whole tensors: each Shape is scaled up, and the target of
each Reshape and Expand is scaled down. So dynamic axes stay dynamic, however an exporter computes them.
"""

import abc
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from trtconform.graph import editing, walk
from trtconform.graph.shapes import Shapes
from trtconform.parallel.collectives import Collective
from trtconform.parallel.transformer.propagation import NodeSplit, Split

Plan = Mapping[ir.Node, NodeSplit]
_END = np.iinfo(np.int32).max


class Rewriter(abc.ABC):
    """A strategy says how to take a part of a tensor, and how long that part is."""

    def __init__(self, model: ir.Model, shapes: Shapes, plan: Plan, rank: int, ranks: int) -> None:
        self.model = model.clone()
        self.graph = self.model.graph
        self.shapes = shapes
        self.rank = rank
        self.ranks = ranks
        self.names = editing.Names(self.graph)
        self.splits: dict[ir.Value, Split] = {}
        self.op = editing.NewNodes(lambda: self.names.fresh(f"shard/{next(self._numbers)}"))
        """Nodes that go before the one that is being rewritten."""
        self._numbers = iter(range(_END))
        self._plan = [(copy, plan.get(node)) for copy, node in zip(self.graph, model.graph, strict=True)]

    @abc.abstractmethod
    def operand(self, value: ir.Value, wanted: Split | None) -> ir.Value:
        """The tensor in a form in which it does not come: this rank's part of it, or for None all of it."""

    @abc.abstractmethod
    def part_size(self, size: ir.Value, split: Split) -> ir.Value:
        """The length of this rank's part of an axis, for the node that is being rewritten."""

    @abc.abstractmethod
    def whole_size(self, size: ir.Value, value: ir.Value) -> ir.Value:
        """The length of the axis of which `value` has `size` positions."""

    def rewrite(self) -> ir.Model:
        """This rank's model."""
        editing.drop_weight_inputs(self.graph)
        for node, split in self._plan:
            if node.op_type == "Shape" and node.inputs[0] in self.splits:
                self._report_whole_shape(node)
            else:
                self.rewrite_node(node, split or NodeSplit([None] * len(node.inputs), []))
                node.prepend(self.take_nodes())
        self.finish()
        editing.forget_inner_shapes(self.graph)
        RemoveUnusedNodesPass()(self.model)
        return self.model

    def rewrite_node(self, node: ir.Node, split: NodeSplit) -> None:
        """Give the node its operands in the form that it needs."""
        for index, (value, wanted) in enumerate(zip(node.inputs, split.inputs, strict=True)):
            if value is not None and self.splits.get(value) != wanted:
                node.replace_input_with(index, self.operand(value, wanted))
        self.splits |= {value: made for value, made in zip(node.outputs, split.outputs, strict=False) if made}
        if node.op_type in ("Reshape", "Expand") and split.outputs and split.outputs[0]:
            node.replace_input_with(1, self.target_of_part(node, split.outputs[0]))

    @abc.abstractmethod
    def finish(self) -> None:
        """See to the graph's inputs and outputs."""

    def take_nodes(self) -> list[ir.Node]:
        """The new nodes since the last call, each named after its result."""
        nodes = list(self.op)
        self.op.clear()
        for node in nodes:
            node.name = node.name or node.outputs[0].name
        return nodes

    def integers(self, values: object) -> ir.Value:
        """An int64 constant."""
        return self.op.constant(values, np.int64)

    def sizes(self, shape: ir.Value, start: int, end: int = _END) -> ir.Value:
        """A stretch of a shape."""
        return self.op("Slice", shape, self.integers([start]), self.integers([end]))

    def collective(self, value: ir.Value, operation: str, reduction: str, name: str) -> ir.Value:
        """Add a collective of all ranks."""
        template = Collective(operation, self.ranks, reduction).node("x", "y")
        attributes: dict[str, Any] = {entry.name: ir.serde.deserialize_attribute(entry) for entry in template.attribute}
        return self.op(template.op_type, value, output=self.names.fresh(f"{name}/{operation}"), **attributes)

    def take_over(self, old: ir.Value, new: ir.Value) -> None:
        """Give `new` the name and the declaration of `old`, which from now on holds only this rank's share."""
        name = walk.name_of(old)
        old.name = self.names.fresh(f"{name}/local")
        new.name = name
        new.type = old.type
        new.shape = old.shape

    def follow(self, node: ir.Node, change: Callable[[ir.Value], ir.Value]) -> None:
        """Put nodes between a node's result and all that read it."""
        node.prepend(self.take_nodes())
        result = node.outputs[0]
        readers = list(result.uses())
        changed = change(result)
        node.append(self.take_nodes())
        self.take_over(result, changed)
        for reader, index in readers:
            reader.replace_input_with(index, changed)
        self.graph.outputs[:] = [changed if value is result else value for value in self.graph.outputs]

    def within_axis(
        self, value: ir.Value, axis: int, dims: int, factors: list[ir.Value], change: Callable[[ir.Value], ir.Value]
    ) -> ir.Value:
        """Unfold an axis such as batch times heads into ``[-1, *factors]``, change the tensor, and fold it again."""
        shape = self.op("Shape", value)
        before = [self.sizes(shape, 0, axis)] if axis > 0 else []
        after = [self.sizes(shape, axis + 1)] if axis + 1 < dims else []
        rest = self.integers([-1])
        unfolded = self.op("Reshape", value, self.op("Concat", *before, rest, *factors, *after, axis=0))
        return self.op("Reshape", change(unfolded), self.op("Concat", *before, rest, *after, axis=0))

    def _with_size(self, shape: ir.Value, dims: int, axis: int, change: Callable[[ir.Value], ir.Value]) -> ir.Value:
        before = [self.sizes(shape, 0, axis)] if axis > 0 else []
        after = [self.sizes(shape, axis + 1)] if axis + 1 < dims else []
        return self.op("Concat", *before, change(self.sizes(shape, axis, axis + 1)), *after, axis=0)

    def _report_whole_shape(self, node: ir.Node) -> None:
        value = walk.reads(node)[0]
        start = node.attributes.get_int("start", 0)
        axes = range(len(self.shapes[value]))[start : node.attributes.get_int("end")]
        if self.splits[value].axis in axes:
            axis = axes.index(self.splits[value].axis)
            self.follow(
                node, lambda shape: self._with_size(shape, len(axes), axis, lambda size: self.whole_size(size, value))
            )

    def target_of_part(self, node: ir.Node, split: Split) -> ir.Value:
        """The shape that a Reshape or an Expand must be given to make this rank's part."""
        target = node.inputs[1]
        assert target is not None
        (dims,) = self.shapes[target]
        axis = split.axis - (len(self.shapes[node.outputs[0]]) - dims)
        sizes = self.shapes.integers(node, 1)
        # Reshape works out a 0 or a -1 by itself, and Expand a 1.
        if axis < 0 or (sizes is not None and sizes[axis] <= 1):
            return target
        return self._with_size(target, dims, axis, lambda size: self.part_size(size, split))
