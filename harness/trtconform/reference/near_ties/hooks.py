"""Making one decision fall another way, within the bounds of the values that it turns on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from trtconform import ops, seeded
from trtconform.graph import walk
from trtconform.graph.decisions import ranked_axis
from trtconform.reference.near_ties.bounds import Bounds

Compute = Callable[[Sequence[Any]], Sequence[Any]]


@dataclass(frozen=True)
class Lean:
    """One way for all decisions to fall."""

    share: float = 0.0
    """How far values go to their upper bound, or to the lower if negative. With 0, those that may be equal are."""
    place: int = 0
    """ArgMax and ArgMin give the index in this place of the ranking, if that may be the best."""
    seed: str = ""
    """In place of both: each value goes to one of its bounds, at random."""

    def shares(self, node: ir.Node, shape: tuple[int, ...]) -> np.ndarray | float:
        if not self.seed:
            return self.share
        return 2.0 * seeded.integers(f"{self.seed}/{walk.label(node)}", shape, 2) - 1


def decide(node: ir.Node, inputs: Sequence[Any], bounds: Sequence[Bounds], lean: Lean, compute: Compute) -> Sequence:
    """The node's results. `bounds` are those of its first inputs, and `compute` is the operator itself."""
    if ops.of(node).ranks:
        return _rank(node, inputs, bounds[0], lean, compute)
    values = bounds[0]
    rest = inputs[1:]
    if ops.of(node).compares:
        values = _difference(*bounds)
        rest = [np.zeros(())]
    moved = values.at(lean.shares(node, values.exact.shape))
    if lean.share == 0 and not lean.seed:
        moved = np.where((values.low <= 0) & (values.high >= 0), 0.0, moved)
    return compute([moved, *rest])


def _difference(first: Bounds, second: Bounds) -> Bounds:
    def minus(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return np.where(left == right, 0.0, left - right)  # also for two infinities

    return Bounds(minus(first.low, second.high), minus(first.exact, second.exact), minus(first.high, second.low))


def falling(node: ir.Node, scores: Bounds) -> Bounds:
    """The scores of a ranking, negated if it takes the smallest."""
    smallest = node.op_type == "ArgMin" or not walk.attributes(node).get("largest", 1)
    return scores.negated() if smallest else scores


def contenders(node: ir.Node, scores: Bounds) -> np.ndarray:
    """Which scores of an ArgMax or ArgMin may beat the others by rounding."""
    scores = falling(node, scores)
    return scores.high > scores.low.max(ranked_axis(node), keepdims=True)


def _rank(node: ir.Node, inputs: Sequence[Any], scores: Bounds, lean: Lean, compute: Compute) -> Sequence[Any]:
    axis = ranked_axis(node)
    if lean.seed or node.op_type == "TopK":
        shares = lean.shares(node, scores.exact.shape)
        if not lean.seed:  # those that were taken get worse, and the others better
            better = -1.0 if falling(node, scores) is not scores else 1.0
            shares = np.full(scores.exact.shape, better * abs(lean.share))
            np.put_along_axis(shares, compute(inputs)[-1], -better * abs(lean.share), axis)
        results = compute([scores.at(shares).astype(inputs[0].dtype), *inputs[1:]])
        return with_indices(node, inputs[0], results[-1]) if node.op_type == "TopK" else results
    (best,) = compute(inputs)
    eligible = contenders(node, scores)
    order = np.argsort(np.where(eligible, -falling(node, scores).exact, np.inf), axis, kind="stable")
    other = order.take([lean.place % order.shape[axis]], axis)
    return [np.where(np.take_along_axis(eligible, other, axis).reshape(best.shape), other.reshape(best.shape), best)]


def with_indices(node: ir.Node, scores: np.ndarray, indices: np.ndarray) -> list[np.ndarray]:
    """The results of a selection that takes these indices."""
    if node.op_type != "TopK":
        return [indices]
    results = [np.take_along_axis(scores, indices, ranked_axis(node)), indices]
    return [result for value, result in zip(node.outputs, results, strict=True) if value.name]
