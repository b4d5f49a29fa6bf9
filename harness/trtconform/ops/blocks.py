"""Tensors that exist only a block of rows at a time, as the scores of an attention that is spelled out do.

A block may be an array of NumPy's or torch's, or an `Estimate`: the oracle and the judge of kernels both use this.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from trtconform._util import tensors
from trtconform.ops.operands import Operands, Shape
from trtconform.ops.registry import OpInfo, of

Index = tuple[slice, ...]
"""A block: a slice of every axis but the last."""
Compute = Callable[[Sequence[Any]], Sequence[Any]]


def blocks(shape: Shape, limit: int, *, whole_batches: bool = False) -> Iterator[Index]:
    """Blocks of whole rows, of at most `limit` values where that can be. `whole_batches` splits only the rows."""
    size = shape[-1] * (math.prod(shape[:-2]) if whole_batches else 1)
    axes = []
    for position, length in enumerate(reversed(shape[:-1])):
        if position and whole_batches:
            axes.append([slice(None)])
            continue
        step = max(1, min(length, limit // max(1, size)))
        axes.append([slice(start, start + step) for start in range(0, length, step)])
        size *= max(1, length)
    return itertools.product(*reversed(axes))


def part_of(operand: Any, index: Index) -> Any:
    """What an operand that is broadcast gives to a block."""
    if operand is None or len(operand.shape) < 2:
        return operand
    return operand[_own(operand.shape, index)]


def _own(shape: Shape, index: Index) -> Index:
    padded = (slice(None),) * len(shape) + index
    return tuple(
        slice(None) if size == 1 else part for size, part in zip(shape[:-1], padded[1 - len(shape) :], strict=True)
    )


def shape_in_blocks(operands: Operands) -> Shape | None:
    """The shape of a node's one result, or None unless that can be computed in blocks."""
    info = of(operands.node)
    has_other_results = any(value.name for value in operands.node.outputs[1:])
    if info.rows is None or has_other_results or not hasattr(operands.values[0], "shape"):
        return None
    if info.product and isinstance(operands.values[-1], Deferred):
        return None
    try:
        shape = info.rows(operands)
    except (ValueError, IndexError):  # computing the node says what is wrong
        return None
    return shape if shape and len(shape) >= 2 and math.prod(shape) else None


class Deferred:
    """A node's result that is computed block by block, each time that it is needed."""

    def __init__(self, info: OpInfo, inputs: Sequence[Any], compute: Compute, shape: Shape, limit: int) -> None:
        self.info = info
        self.inputs = inputs
        self.shape = shape
        self.ndim = len(shape)
        self.size = math.prod(shape)
        self.limit = limit
        """The most values of a block."""
        self._compute = compute
        self._regroups = info.reshapes and not info.pointwise
        self._sources = [source for source in inputs if isinstance(source, Deferred)]
        self._earlier: list[Deferred] = list(dict.fromkeys(link for source in self._sources for link in source.chain()))

    def chain(self) -> list["Deferred"]:
        """In order, the deferred results that this one needs, and itself."""
        return [*self._earlier, self]

    def indices(self, *, whole_batches: bool = False) -> Iterator[Index]:
        """Where its blocks lie."""
        regrouped = any(link._regroups for link in self.chain())
        widest = max(link.shape[-1] for link in self.chain())
        return blocks((*self.shape[:-1], widest), self.limit, whole_batches=whole_batches or regrouped)

    def block(self, index: Index) -> Any:
        """One block. That of each earlier result is dropped after its last use."""
        chain = self.chain()
        uses = Counter(source for link in chain for source in link._sources)
        made: dict[Deferred, Any] = {}
        for link in chain:
            made[link] = link._one_block(index, made)
            for source in link._sources:
                uses[source] -= 1
                if not uses[source]:
                    del made[source]
        return made[self]

    def _one_block(self, index: Index, made: dict["Deferred", Any]) -> Any:
        parts = [made[source] if isinstance(source, Deferred) else part_of(source, index) for source in self.inputs]
        if self.info.product:
            parts[1] = part_of(self.inputs[1], (*index[:-1], slice(None)))
        elif self._regroups:
            return parts[0].reshape((*self.shape[:-2], *parts[0].shape[-2:]))
        elif self.info.expands:
            rows = [len(range(size)[part]) for size, part in zip(self.shape, _own(self.shape, index), strict=False)]
            return tensors.namespace(parts[0]).broadcast_to(parts[0], (*rows, self.shape[-1]))
        return self._compute(parts)[0]
