"""Attention in blocks of queries, so that its scores and their noise never exist as a whole."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from trtconform.reference.kernels.arrays import DeviceArray, is_array
from trtconform.reference.kernels.estimates import Estimate, is_continuous
from trtconform.reference.kernels.operators import Operator
from trtconform.reference.oracle.blocks import MATRIX_PRODUCTS, keeps_rows_apart, product_shape

Compute = Callable[[Sequence[Estimate]], list[Estimate]]

BLOCK = {False: 1 << 20, True: 1 << 24}
"""The elements of one block, on the host and on a GPU."""
MOST_SCORES = {False: 1 << 30, True: 1 << 34}
"""Beyond so many in one attention, judging it would take minutes."""
_LEAST_ROWS = 16


class TooManyScores(Exception):
    """An attention is too large to be judged as a step."""


@dataclass(frozen=True)
class Scores:
    """In place of the values of an `Estimate`: a tensor that is computed some rows at a time, when they are needed."""

    shape: tuple[int, ...]
    rows: int
    """Of each block, along the last axis but one."""
    block: Callable[[int], Estimate]
    """From the given row on."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __iter__(self) -> Iterator[Estimate]:
        return map(self.block, range(0, self.shape[-2], self.rows))


def parts(estimate: Estimate) -> Iterator[Estimate]:
    """Its blocks, or itself."""
    return iter(estimate.values) if isinstance(estimate.values, Scores) else iter([estimate])


def whole(estimate: Estimate) -> Estimate:
    """With all its values at hand."""
    return _joined(list(estimate.values)) if isinstance(estimate.values, Scores) else estimate


def changed(estimate: Estimate, change: Callable[[Estimate], Estimate]) -> Estimate:
    """`change` treats each element alone."""
    scores = estimate.values
    if isinstance(scores, Scores):
        return Estimate(Scores(scores.shape, scores.rows, lambda start: change(scores.block(start))))
    return change(estimate)


def in_blocks(operator: Operator, inputs: Sequence[Estimate], compute: Compute) -> list[Estimate]:
    """What `compute` gives, but scores stay in blocks from the product that makes them to the one that uses them."""
    blocked = [operand.values for operand in inputs if isinstance(operand.values, Scores)]
    if not blocked:
        return _begin(operator, inputs, compute) if operator.kind in MATRIX_PRODUCTS else compute(inputs)
    scores = blocked[0]
    if operator.kind == "Shape":
        return compute([Estimate(np.broadcast_to(0.0, scores.shape))])
    shapes = [getattr(operand.values, "shape", None) for operand in inputs]
    alike = all((other.shape, other.rows) == (scores.shape, scores.rows) for other in blocked)
    needs_all = operator.kind in MATRIX_PRODUCTS and not is_array(inputs[-1].values)
    if needs_all or not alike or operator.kind.endswith("Linear") or not keeps_rows_apart(operator.node, shapes):
        return compute([whole(operand) for operand in inputs])
    if operator.kind in MATRIX_PRODUCTS:
        return [_joined([compute([block, inputs[1]])[0] for block in scores])]
    shape = np.broadcast_shapes(*filter(None, shapes))

    @functools.lru_cache(maxsize=1)
    def block(start: int) -> Estimate:
        return compute([_rows(operand, start, scores.rows) for operand in inputs])[0]

    return [Estimate(Scores(shape, scores.rows, block))]


def _begin(operator: Operator, inputs: Sequence[Estimate], compute: Compute) -> list[Estimate]:
    queries = inputs[0].values
    shapes = [operand.values.shape for operand in inputs]
    shape = product_shape(operator.node, shapes) if is_continuous(queries) and min(map(len, shapes)) >= 3 else None
    if shape is None or shape[-1] <= queries.shape[-1]:
        return compute(inputs)
    size = math.prod(shape)
    on_gpu = isinstance(queries, DeviceArray)
    if size <= 2 * BLOCK[on_gpu] or shape[-2] <= _LEAST_ROWS:
        return compute(inputs)
    if size > MOST_SCORES[on_gpu]:
        raise TooManyScores(f"an attention has {size:,} scores, and the limit is {MOST_SCORES[on_gpu]:,}")
    rows = max(_LEAST_ROWS, BLOCK[on_gpu] * shape[-2] // size)
    return [Estimate(Scores(shape, rows, lambda start: compute([_rows(inputs[0], start, rows), inputs[1]])[0]))]


def _rows(estimate: Estimate, start: int, count: int) -> Estimate:
    if isinstance(estimate.values, Scores):
        return estimate.values.block(start)
    if estimate.values is None or estimate.values.ndim < 2 or estimate.values.shape[-2] == 1:
        return estimate
    rows = (..., slice(start, start + count), slice(None))
    return Estimate(estimate.values[rows], None if estimate.noise is None else estimate.noise[rows])


def _joined(blocks: Sequence[Estimate]) -> Estimate:
    values = np.concatenate([block.values for block in blocks], -2)
    if all(block.noise is None for block in blocks):
        return Estimate(values)
    noises = [np.zeros(block.values.shape) if block.noise is None else block.noise for block in blocks]
    return Estimate(values, np.concatenate(noises, -2))
