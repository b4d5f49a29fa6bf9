"""Tensor parallelism, as in Megatron-LM: attention by heads, MLPs by column and row, and an all-reduce after each."""

from collections.abc import Mapping
from fractions import Fraction

import numpy as np
import onnx_ir as ir

from trtconform.errors import ShardingError
from trtconform.graph import editing, walk
from trtconform.graph.shapes import Shapes
from trtconform.ops.axes import CONTRACTED, HEADS, axis_of
from trtconform.ops.families.movement import sliced_axes
from trtconform.parallel.placement import RankGraphs, Shard
from trtconform.parallel.transformer.blocks import AttentionLayer, Layers, tally
from trtconform.parallel.transformer.propagation import HEAD_COUNTS, CannotSplit, NodeSplit, Split, divisors
from trtconform.parallel.transformer.rewriting import Plan, Rewriter
from trtconform.parallel.transformer.tensor_plan import SHARED, Planner, Region, kept_positions


def shard_by_tensor(model: ir.Model, shapes: Shapes, layers: Layers, ranks: int, *, uneven: bool) -> RankGraphs:
    """Inputs and outputs stay replicated, but for a KV cache."""
    planner = Planner(model.graph, shapes, layers)
    plan: dict[ir.Node, NodeSplit] = {}
    cache: dict[str, Split] = {}
    undivided = []

    def adopt(region: Region) -> None:
        if shared := plan.keys() & region.plan.keys():
            raise CannotSplit(f"{walk.describe(min(shared, key=walk.label))} belongs to two layers")
        plan.update(region.plan)
        cache.update(region.cache)

    whole_attentions = []
    for layer in layers.attentions:
        try:
            region = _attention_region(planner, layer, ranks, uneven=uneven)
            adopt(region)
        except CannotSplit as cause:
            whole_attentions.append(str(cause))
            continue
        if region.units % ranks:
            undivided.append(region.units)
    whole_mlps = []
    for last in layers.mlps:
        try:
            adopt(_mlp_region(planner, last, ranks))
        except CannotSplit as cause:
            whole_mlps.append(str(cause))

    attentions = tally("attention layer", len(layers.attentions), whole_attentions)
    summary = f"{attentions}, {tally('MLP', len(layers.mlps), whole_mlps)}"
    if not plan:
        raise layers.refusal(f"tensor parallelism can split {summary}")
    if undivided:
        shares = " + ".join(map(str, np.bincount(_owners(np.arange(undivided[0]), ranks))))
        summary += f"; heads or groups of heads go to the ranks as {shares}"
    graphs = [_TensorRewriter(model, shapes, plan, rank, ranks, cache).rewrite() for rank in range(ranks)]
    return RankGraphs(graphs, {name: _placement(split, ranks) for name, split in cache.items()}, summary=summary)


def _attention_region(planner: Planner, layer: AttentionLayer, ranks: int, *, uneven: bool) -> Region:
    if layer.projection is None:
        raise CannotSplit(f"no output projection follows {walk.describe(layer.core)}")
    region = planner.region(layer.projection)
    groups = region.units if layer.core in region.plan else 1
    if groups < ranks or (groups % ranks and not uneven):
        heads = "one head" if groups == 1 else f"{groups} heads, or groups of heads that share a KV head,"
        counts = " or ".join(map(str, divisors(groups)[1:]))
        remedy = f"Use {counts} ranks, or shard by context" if counts else "Shard by context"
        raise ShardingError(
            f"the attention at {walk.describe(layer.core)} has {heads} which cannot be divided among {ranks} ranks. "
            f"{remedy}."
        )
    return region


def _mlp_region(planner: Planner, last: ir.Node, ranks: int) -> Region:
    region = planner.region(last)
    if region.units < ranks:
        raise CannotSplit(f"the rows of {walk.describe(last)} cannot be cut into {ranks} parts")
    if region.cache:
        raise CannotSplit(f"{min(region.cache)!r} is an input or an output")
    return region


def _owners(units: np.ndarray, ranks: int) -> np.ndarray:
    """The rank of each position. Where the units do not divide, the first ranks get one more."""
    count = int(units.max()) + 1
    shares = count // ranks + (np.arange(ranks) < count % ranks)
    return np.asarray(np.repeat(np.arange(ranks), shares)[units])


def _placement(split: Split, ranks: int) -> Shard:
    return Shard(split.axis, tuple(int(size) for size in np.bincount(_owners(split.units, ranks))))


class _TensorRewriter(Rewriter):
    def __init__(
        self, model: ir.Model, shapes: Shapes, plan: Plan, rank: int, ranks: int, cache: Mapping[str, Split]
    ) -> None:
        super().__init__(model, shapes, plan, rank, ranks)
        self.splits |= {value: cache[walk.name_of(value)] for value in self.graph.inputs if value.name in cache}
        self._parts: dict[tuple[ir.Value, Split], ir.Value] = {}

    def _own(self, split: Split) -> np.ndarray:
        """For each position, whether it is this rank's."""
        return np.asarray((_owners(split.units, self.ranks) == self.rank) | (split.units == SHARED))

    def _share(self, split: Split) -> Fraction:
        return Fraction(int(self._own(split).sum()), len(split.units))

    def _scaled(self, size: ir.Value, factor: Fraction) -> ir.Value:
        pieces = self.op("Div", size, self.integers([factor.denominator]))
        return self.op("Mul", pieces, self.integers([factor.numerator]))

    def part_size(self, size: ir.Value, split: Split) -> ir.Value:
        return self._scaled(size, self._share(split))

    def whole_size(self, size: ir.Value, value: ir.Value) -> ir.Value:
        return self._scaled(size, 1 / self._share(self.splits[value]))

    def operand(self, value: ir.Value, wanted: Split | None) -> ir.Value:
        if wanted is None:  # the plan lets only a CastLike read a split tensor so
            return value
        if (value, wanted) not in self._parts:
            self._parts[value, wanted] = self._part(value, wanted)
        return self._parts[value, wanted]

    def _part(self, value: ir.Value, split: Split) -> ir.Value:
        own = np.flatnonzero(self._own(split))
        axis = split.axis
        if (weight := ir.convenience.get_const_tensor(value)) is not None:
            part = editing.weight(self.names.fresh(f"{value.name}/shard"), _lazy_part(weight, own, axis))
            self.graph.register_initializer(part)
            return part
        period = split.period
        indices = self.integers(own[own < period])
        if period == len(split.units):
            return self.op("Gather", value, indices, axis=axis)
        return self.within_axis(
            value,
            axis,
            len(self.shapes[value]),
            [self.integers([period])],
            lambda unfolded: self.op("Gather", unfolded, indices, axis=axis + 1),
        )

    def rewrite_node(self, node: ir.Node, split: NodeSplit) -> None:
        first = split.inputs[0] if split.inputs else None
        if first and node.op_type in ("Slice", "Split"):
            self._move_cuts(node, first, split)
        elif first and split.label == HEADS:
            for name in HEAD_COUNTS:
                if (heads := node.attributes.get_int(name, 0)) > 1:
                    node.attributes[name] = ir.AttrInt64(name, int(heads * self._share(first)))
        super().rewrite_node(node, split)
        if split.label == CONTRACTED:
            if self.rank > 0:
                node.resize_inputs(2)  # a Gemm's bias must enter the sum once
            self.follow(node, lambda partial: self.collective(partial, "all_reduce", "sum", walk.label(node)))

    def _move_cuts(self, node: ir.Node, source: Split, split: NodeSplit) -> None:
        """Where a fused product is cut into Q, K and V, each piece is now shorter."""
        own = self._own(source)
        if node.op_type == "Slice" and source.axis in sliced_axes(node, self.shapes):
            kept = kept_positions(node, self.shapes)
            node.replace_input_with(1, self.integers([own[: kept.start].sum()]))
            node.replace_input_with(2, self.integers([own[: kept.stop].sum()]))
        elif node.op_type == "Split" and source.axis == axis_of(node, self.shapes, 0):
            ends = np.cumsum([self.shapes[piece][source.axis] for piece in node.outputs])
            sizes = [int(piece.sum()) for piece in np.split(own, ends[:-1])]
            if self.shapes.opset < 13:
                node.attributes["split"] = ir.AttrInt64s("split", sizes)
                return
            node.attributes.pop("num_outputs", None)
            node.resize_inputs(2)
            node.replace_input_with(1, self.integers(sizes))
            split.inputs[:] = [source, None]

    def finish(self) -> None:
        for value in {*self.graph.inputs, *self.graph.outputs} & self.splits.keys():
            if value.shape is not None:
                dims = list(value.shape)
                dims[self.splits[value].axis] = int(self._own(self.splits[value]).sum())
                value.shape = ir.Shape(dims)


def _lazy_part(weight: ir.TensorProtocol, positions: np.ndarray, axis: int) -> ir.LazyTensor:
    """A part of a weight that is read each time it is needed."""
    dims = list(weight.shape.numpy())
    dims[axis] = len(positions)
    return ir.LazyTensor(
        lambda: ir.Tensor(np.take(weight.numpy(), positions, axis), weight.dtype), weight.dtype, ir.Shape(dims)
    )
