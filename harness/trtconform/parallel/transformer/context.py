"""Context parallelism: each rank has a stretch of the tokens, and gathers all keys and values for its queries.

The token axis is carried backwards from each attention's queries to where it begins, and then forwards for as long as
nodes allow. Any length will do: the last ranks repeat the last token, and each all-gather drops the repeats.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from trtconform import ops
from trtconform.graph import walk
from trtconform.graph.shapes import Shapes
from trtconform.ops.axes import operand
from trtconform.parallel.placement import RankGraphs
from trtconform.parallel.transformer.blocks import Layers, tally
from trtconform.parallel.transformer.propagation import CannotSplit, NodeSplit, Split, from_operand, from_result
from trtconform.parallel.transformer.rewriting import Plan, Rewriter

_TRIAL_LENGTH = 8


def shard_by_context(model: ir.Model, shapes: Shapes, layers: Layers, ranks: int) -> RankGraphs:
    """Inputs, outputs and weights stay replicated."""
    queries = {}
    whole = []
    for layer in layers.attentions:
        try:
            queries[layer.core.outputs[0]] = _query_axis(layer.core, shapes)
        except CannotSplit as cause:
            whole.append(str(cause))
    plan = _plan(model.graph, shapes, _token_axes(model.graph, shapes, layers, queries), {})
    cores = [layer.core for layer in layers.attentions if layer.core.outputs[0] in queries]
    whole += [
        f"the queries of {walk.describe(core)} cannot be traced"
        for core in cores
        if core not in plan or plan[core].outputs[0] != queries[core.outputs[0]]
    ]
    attentions = tally("attention layer", len(layers.attentions), whole)
    if len(whole) == len(layers.attentions):
        raise layers.refusal(f"context parallelism can split {attentions}")
    whole_mlps = [f"{walk.describe(last)} gets all tokens" for last in layers.mlps if last not in plan]
    graphs = [_ContextRewriter(model, shapes, plan, rank, ranks).rewrite() for rank in range(ranks)]
    return RankGraphs(graphs, summary=f"{attentions}, {tally('MLP', len(layers.mlps), whole_mlps)}")


def attentions_along(model: ir.Model, axes: Mapping[str, int]) -> int:
    """How many attention layers need a gather of their keys and values, once these tensors are split along these axes.

    It leaves out those whose shapes cannot be inferred with one length for all dynamic axes.
    """
    sample = {}
    for value in walk.real_inputs(model.graph):
        dims = [dim if isinstance(dim, int) else _TRIAL_LENGTH for dim in value.shape or ()]
        sample[walk.name_of(value)] = np.broadcast_to(np.int8(1), dims)
    shapes = Shapes(model, sample)
    tensors = walk.defined(model.graph)
    splits: dict[ir.Value | None, Split] = {}
    for name, axis in axes.items():
        with contextlib.suppress(KeyError, IndexError):
            shape = shapes[tensors[name]]
            splits[tensors[name]] = Split(range(len(shape))[axis], np.arange(shape[axis]))
    plan = _plan(model.graph, shapes, {}, splits)
    layers = Layers(model.graph, shapes)
    from_split = layers.made_from({tensors[name] for name in axes})

    def has_split_queries(core: ir.Node) -> bool:
        split = plan[core].outputs[0] if core in plan else None
        return split is not None and split.axis == len(shapes[core.outputs[0]]) - 2

    return sum(has_split_queries(layer.core) and layer.values in from_split for layer in layers.attentions)


def _query_axis(core: ir.Node, shapes: Shapes) -> Split:
    if not shapes.covers(core):
        raise CannotSplit(f"the shapes at {walk.describe(core)} cannot be inferred")
    shape = shapes[core.outputs[0]]
    if len(shape) < 2 or shape[-2] < 2:
        raise CannotSplit(f"{walk.describe(core)} has a single query")
    split = Split(len(shape) - 2, np.arange(shape[-2]))
    from_result(core, 0, split, shapes)
    return split


def _token_axes(
    graph: ir.Graph, shapes: Shapes, layers: Layers, queries: Mapping[ir.Value, Split]
) -> dict[ir.Value, Split]:
    """For the activations that lead to queries. Masks and positions are left out: other nodes may need them whole."""
    sources = {value for value in walk.real_inputs(graph) if shapes.dtype(value).is_floating_point()}
    sources |= {node.outputs[0] for node in graph if node in layers.linears or _is_embedding(node, shapes)}
    activations = layers.made_from(sources)
    axes = dict(queries)
    for node in reversed(graph):
        for index in (index for index, value in enumerate(node.outputs) if value in axes):
            with contextlib.suppress(CannotSplit):
                needed = from_result(node, index, axes[node.outputs[index]], shapes)
                for value, split in zip(node.inputs, needed.inputs, strict=True):
                    if split and value in activations:
                        axes.setdefault(value, split)
    return axes


def _is_embedding(node: ir.Node, shapes: Shapes) -> bool:
    return node.op_type == "Gather" and shapes.covers(node) and shapes.dtype(node.outputs[0]).is_floating_point()


def _plan(
    graph: ir.Graph, shapes: Shapes, token_axes: Mapping[ir.Value, Split], splits: dict[ir.Value | None, Split]
) -> Plan:
    """`splits` has the tensors that come split, and gets those that are made so."""
    plan = {}

    def options(node: ir.Node) -> Iterator[NodeSplit]:
        for index, result in enumerate(node.outputs):
            if result in token_axes:
                with contextlib.suppress(CannotSplit):
                    yield from_result(node, index, token_axes[result], shapes)
        if node.op_type == "Expand":  # KV heads are gathered before they are repeated
            return
        for index, value in enumerate(node.inputs):
            if value in splits:
                with contextlib.suppress(CannotSplit):
                    yield from_operand(node, index, splits[value], shapes)

    def shows_length(node: ir.Node, option: NodeSplit) -> bool:
        wanted = zip(node.inputs, option.inputs, strict=True)
        return any(split and (splits.get(value) == split or _is_only_tokens(split)) for value, split in wanted)

    for node in graph:
        if any(reader.graph is not graph for reader in node.successors()):  # an If or a Loop needs all of it
            continue
        if chosen := next((option for option in options(node) if shows_length(node, option)), None):
            plan[node] = chosen
            splits |= {value: split for value, split in zip(node.outputs, chosen.outputs, strict=True) if split}
    return plan


def _is_only_tokens(split: Split) -> bool:
    """Whether the axis is not one of batch times tokens."""
    return split.count == len(split.units)


class _Tokens(NamedTuple):
    """One sequence, as tensors of the graph."""

    length: ir.Value
    share: ir.Value
    """How many tokens each rank has."""
    positions: ir.Value
    """The positions of this rank's tokens."""


class _ContextRewriter(Rewriter):
    def __init__(self, model: ir.Model, shapes: Shapes, plan: Plan, rank: int, ranks: int) -> None:
        super().__init__(model, shapes, plan, rank, ranks)
        self._sequences: dict[ir.Value, _Tokens] = {}
        self._parts: dict[tuple[ir.Value, Split, _Tokens], ir.Value] = {}
        self._gathered: dict[ir.Value, ir.Value] = {}
        self._tokens: _Tokens
        """The sequence of the node that is being rewritten."""

    def rewrite_node(self, node: ir.Node, split: NodeSplit) -> None:
        if not any(split.inputs):
            super().rewrite_node(node, split)
            return
        self._tokens = self._sequence_of(node, split)
        mask = operand(node, 3)
        super().rewrite_node(node, split)
        self._sequences |= dict.fromkeys(node.outputs, self._tokens)
        if node.op_type == "Attention" and node.attributes.get_int("is_causal"):
            self._spell_out_causal_mask(node, is_bool=mask is not None and self.shapes.dtype(mask) == ir.DataType.BOOL)

    def _sequence_of(self, node: ir.Node, split: NodeSplit) -> _Tokens:
        wanted = [(value, part) for value, part in zip(node.inputs, split.inputs, strict=True) if value and part]
        for value, part in wanted:
            if self.splits.get(value) == part:
                return self._sequences[value]
        value, part = next((value, part) for value, part in wanted if _is_only_tokens(part))
        op = self.op
        one = self.integers([1])
        length = self.sizes(op("Shape", self._whole(value)), part.axis, part.axis + 1)
        share = op("Div", op("Add", length, self.integers([self.ranks - 1])), self.integers([self.ranks]))
        positions = op("Add", self._count_to(share), op("Mul", share, self.integers([self.rank])))
        return _Tokens(length, share, op("Min", positions, op("Sub", length, one)))

    def _count_to(self, size: ir.Value) -> ir.Value:
        return self.op("Range", self.integers(0), self.op("Gather", size, self.integers(0)), self.integers(1))

    def part_size(self, size: ir.Value, split: Split) -> ir.Value:
        if _is_only_tokens(split):
            return self._tokens.share
        return self.op("Mul", self.op("Div", size, self._tokens.length), self._tokens.share)

    def whole_size(self, size: ir.Value, value: ir.Value) -> ir.Value:
        tokens = self._sequences[value]
        if _is_only_tokens(self.splits[value]):
            return tokens.length
        return self.op("Mul", self.op("Div", size, tokens.share), tokens.length)

    def operand(self, value: ir.Value, wanted: Split | None) -> ir.Value:
        whole = self._whole(value)
        if wanted is None:
            return whole
        key = (value, wanted, self._tokens)
        if key not in self._parts:
            self._parts[key] = self._made_in_part(whole, wanted) or self._part(whole, len(self.shapes[value]), wanted)
        return self._parts[key]

    def _made_in_part(self, whole: ir.Value, split: Split) -> ir.Value | None:
        """This rank's rows of a mask, made from the rows of its operands, so that the whole mask never exists."""
        node = whole.producer()
        if node is None or not (ops.of(node).pointwise or ops.of(node).expands) or len(node.outputs) > 1:
            return None
        try:
            needed = from_result(node, 0, split, self.shapes)
        except CannotSplit:
            return None
        operands = [value and self.operand(value, part) for value, part in zip(node.inputs, needed.inputs, strict=True)]
        if node.op_type == "Expand":
            operands[1] = self.target_of_part(node, split)
        part = ir.Value(name=self.names.fresh(f"{whole.name}/shard"))
        self.op.append(ir.Node("", node.op_type, operands, node.attributes.values(), outputs=[part]))
        return part

    def _part(self, whole: ir.Value, dims: int, split: Split) -> ir.Value:
        def take(source: ir.Value, axis: int) -> ir.Value:
            return self.op("Gather", source, self._tokens.positions, axis=axis)

        if _is_only_tokens(split):
            return take(whole, split.axis)
        factors = [self._tokens.length, self.integers([split.run])]
        return self.within_axis(whole, split.axis, dims, factors, lambda unfolded: take(unfolded, split.axis + 1))

    def _whole(self, value: ir.Value) -> ir.Value:
        if value in self.splits and value not in self._gathered:
            self._gathered[value] = self._all_gather(value)
        return self._gathered.get(value, value)

    def _all_gather(self, value: ir.Value) -> ir.Value:
        split = self.splits[value]
        tokens = self._sequences[value]
        dims = len(self.shapes[value])
        is_bool = self.shapes.dtype(value) == ir.DataType.BOOL

        def gather(part: ir.Value, axis: int, dims: int) -> ir.Value:
            order = list(range(dims))
            order[0], order[axis] = axis, 0  # a collective acts on axis 0
            padded = self.collective(self.op("Transpose", part, perm=order), "all_gather", "none", walk.name_of(value))
            start = self.integers([0])
            return self.op("Transpose", self.op("Slice", padded, start, tokens.length, start), perm=order)

        # TensorRT-RTX 1.6 cannot enqueue an all-gather of bool.
        sent = self.op("Cast", value, to=int(ir.DataType.INT32)) if is_bool else value
        if _is_only_tokens(split):
            whole = gather(sent, split.axis, dims)
        else:
            factors = [tokens.share, self.integers([split.run])]
            whole = self.within_axis(sent, split.axis, dims, factors, lambda x: gather(x, split.axis + 1, dims + 2))
        return self.op("Cast", whole, to=int(ir.DataType.BOOL)) if is_bool else whole

    def _spell_out_causal_mask(self, node: ir.Node, *, is_bool: bool) -> None:
        """``is_causal`` takes a rank's first query for the first token."""
        op = self.op
        key = node.inputs[1]
        assert key is not None
        keys = self.sizes(op("Shape", key), -2, -1)
        positions = self._tokens.positions
        if past := operand(node, 4):
            cached = self.sizes(op("Shape", past), 2, 3)
            keys = op("Add", keys, cached)
            positions = op("Add", positions, cached)
        visible = op("LessOrEqual", self._count_to(keys), op("Unsqueeze", positions, self.integers([1])))
        if mask := operand(node, 3):
            if is_bool:
                visible = op("And", visible, mask)
            else:
                visible = op("Where", visible, mask, op("CastLike", op.constant(-np.inf), mask))
        node.resize_inputs(max(4, len(node.inputs)))
        node.replace_input_with(3, visible)
        del node.attributes["is_causal"]

    def finish(self) -> None:
        split_outputs = [value for value in dict.fromkeys(self.graph.outputs) if value in self.splits]
        for value in split_outputs:
            self.take_over(value, self._whole(value))
        self.graph.extend(self.take_nodes())
        self.graph.outputs[:] = [self._gathered.get(value, value) for value in self.graph.outputs]
