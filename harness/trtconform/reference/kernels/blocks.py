"""Attention in blocks of queries, so that its scores and their noise never exist as a whole.

The values of an `Estimate` may be `Deferred`. Each of their blocks is then an `Estimate` again.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from trtconform import ops
from trtconform.ops.arrays import DeviceArray
from trtconform.ops.blocks import Compute, Deferred, shape_in_blocks
from trtconform.ops.estimates import Estimate, is_continuous
from trtconform.ops.operands import Operands, Shape
from trtconform.reference.kernels.operators import Operator

BLOCK = {False: 1 << 20, True: 1 << 24}
"""The elements of one block, on the host and on a GPU."""
MOST_SCORES = {False: 1 << 30, True: 1 << 34}
"""Beyond so many in one attention, judging it would take minutes."""
_LEAST_ROWS = 16


class TooManyScores(Exception):
    """An attention is too large for its kernels to be judged."""


def parts(estimate: Estimate) -> Iterator[Estimate]:
    """The blocks of an estimate, or the estimate itself."""
    if isinstance(estimate.values, Deferred):
        return map(estimate.values.block, estimate.values.indices(whole_batches=True))
    return iter([estimate])


def whole(estimate: Estimate) -> Estimate:
    """The estimate with all its values at hand."""
    if not isinstance(estimate.values, Deferred):
        return estimate
    blocks = list(parts(estimate))
    values = np.concatenate([block.values for block in blocks], -2)
    if all(block.noise is None for block in blocks):
        return Estimate(values)
    noises = [np.zeros(block.shape) if block.noise is None else block.noise for block in blocks]
    return Estimate(values, np.concatenate(noises, -2))


def changed(estimate: Estimate, change: Callable[[Estimate], Estimate]) -> Estimate:
    """`change` treats each element alone."""
    scores = estimate.values
    if not isinstance(scores, Deferred):
        return change(estimate)
    info = ops.OpInfo(pointwise=True)
    return Estimate(Deferred(info, [scores], lambda blocks: [change(*blocks)], scores.shape, scores.limit))


def in_blocks(operator: Operator, inputs: Sequence[Estimate], compute: Compute) -> Sequence[Estimate]:
    """What `compute` gives, but scores stay in blocks from the product that makes them to the one that uses them."""
    info = operator.info
    values = [operand.values for operand in inputs]
    scores = next((value for value in values if isinstance(value, Deferred)), None)
    if scores is None and not info.product:
        return compute(inputs)
    if scores and info.measures:
        return compute([Estimate(np.broadcast_to(0.0, scores.shape))])
    shape = shape_in_blocks(Operands(operator.node, operator.opset, values))
    limit = scores.limit if scores else _limit(values, shape)
    if not shape or not limit or info.scales or info.expands:  # a block has no `unrounded`, and is not broadcast
        return compute([whole(operand) for operand in inputs])
    sources = [operand.values if isinstance(operand.values, Deferred) else operand for operand in inputs]
    result = Estimate(Deferred(info, sources, compute, shape, limit))
    ends = scores and (info.product or shape[-1] < scores.shape[-1])
    return [whole(result) if ends else result]


def _limit(operands: Sequence[Any], shape: Shape | None) -> int:
    """The elements of a block, for a product that makes scores of this shape. It is 0 for any other."""
    queries = operands[0]
    if shape is None or not is_continuous(queries) or min(operand.ndim for operand in operands) < 3:
        return 0
    size = math.prod(shape)
    on_gpu = isinstance(queries, DeviceArray)
    if shape[-1] <= queries.shape[-1] or size <= 2 * BLOCK[on_gpu] or shape[-2] <= _LEAST_ROWS:
        return 0
    if size > MOST_SCORES[on_gpu]:
        raise TooManyScores(f"an attention has {size:,} scores, and the limit is {MOST_SCORES[on_gpu]:,}")
    return max(BLOCK[on_gpu], _LEAST_ROWS * size // shape[-2])
