"""``--shard tensor|context``: from a transformer's graph to a graph for each rank."""

import dataclasses
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from trtconform.errors import InputError, ShardingError
from trtconform.graph import walk
from trtconform.graph.runtime import in_opset
from trtconform.graph.shapes import Shapes
from trtconform.parallel.collectives import collectives
from trtconform.parallel.placement import RankGraphs
from trtconform.parallel.transformer.blocks import Layers
from trtconform.parallel.transformer.context import shard_by_context
from trtconform.parallel.transformer.tensor import shard_by_tensor

STRATEGIES = ("tensor", "context")
_OLDEST_OPSET = 12
"""The first with all that the ranks' new nodes need, such as the Min of integers."""


def shard_model(
    model: ir.Model, strategy: str, ranks: int, sample: Mapping[str, np.ndarray], *, uneven: bool = False
) -> RankGraphs:
    """Split a transformer over ranks. `model` is left as it is, and its weights are not read.

    Args:
        model: The single-device model.
        strategy: ``"tensor"`` or ``"context"``.
        ranks: At least 2.
        sample: Valid inputs, whose shapes tell the axes apart. The graphs still take every shape that `model` takes.
        uneven: Whether heads that do not divide are dealt out unevenly, as long as every rank gets some.

    Raises:
        ShardingError: If nothing can be split, or an attention layer's heads do not divide.
    """
    if strategy not in STRATEGIES:
        raise InputError(f"cannot shard by {strategy!r}. Use one of {', '.join(STRATEGIES)}.")
    if ranks < 2:
        raise InputError(f"sharding takes at least 2 ranks, not {ranks}. Ask for more.")
    if collectives(model):
        raise ShardingError("the model has collectives, so it is sharded already. Give the single-device model.")
    model = in_opset(model, max(walk.opset(model), _OLDEST_OPSET))
    shapes = Shapes(model, _without_single_rows(model, sample, only_batch=strategy == "tensor"))
    layers = Layers(model.graph, shapes)
    if not layers.attentions and not (strategy == "tensor" and layers.mlps):
        missing = "no attention (an Attention node, or a Softmax whose result multiplies the values)"
        if strategy == "tensor":
            missing += " and no MLP (two products with weights, and an activation between them)"
        raise layers.refusal(f"{strategy} parallelism found {missing}")
    if strategy == "tensor":
        made = shard_by_tensor(model, shapes, layers, ranks, uneven=uneven)
    else:
        made = shard_by_context(model, shapes, layers, ranks)
    return dataclasses.replace(made, summary=made.summary + layers.unseen())


def _without_single_rows(
    model: ir.Model, sample: Mapping[str, np.ndarray], *, only_batch: bool
) -> dict[str, np.ndarray]:
    """Repeat each dynamic axis of length 1: it would look like one that is broadcast, and vanish in a Reshape."""
    repeated = {}
    for value in walk.real_inputs(model.graph):
        name = walk.name_of(value)
        if name not in sample:
            raise InputError(f"the sample to shard by has no input {name!r}. Give it all of the model's inputs.")
        array = np.asarray(sample[name])
        for axis, dim in enumerate(list(value.shape or ())[: 1 if only_batch else None]):
            if not isinstance(dim, int) and array.shape[axis] == 1:
                array = array.repeat(2, axis)
        repeated[name] = array
    return repeated
