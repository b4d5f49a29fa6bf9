"""Finding the nodes whose values fp16 does not hold, or holds too coarsely, from the oracle's."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from trtconform import ops
from trtconform._util import tensors
from trtconform.graph import walk

_LARGEST = 0.9 * float(np.finfo(np.float16).max)
"""With room for the rounding errors before it."""
_COARSE = 512.0
"""From here on the values of fp16 are half a unit apart, which is about what one layer adds to a residual stream."""
_MASK_FILL = 0.99e9
"""From here on a value stands for infinity, as in an attention mask. Retyping clamps it, to the same effect."""
_SMALLEST_SCALE = 50 * float(np.finfo(np.float16).smallest_subnormal)
"""fp16 may be 1% off for a smaller one."""


class RangeWatcher:
    """Pass it to the oracle as `hook`. It collects the labels of nodes."""

    def __init__(self) -> None:
        self.overflowing: set[str] = set()
        """The nodes that read or give what fp16 cannot hold."""
        self.coarse: set[str] = set()
        """The nodes that give large values."""
        self._peaks: dict[ir.Value, float] = {}

    def __call__(
        self, node: ir.Node, inputs: Sequence[Any], compute: Callable[[Sequence[Any]], Sequence[Any]]
    ) -> Sequence[Any]:
        results = compute(inputs)
        for value, array in zip(node.inputs, inputs, strict=True):
            if value is not None and value not in self._peaks:
                self._peaks[value] = _peak(array)
        given = list(map(_peak, results))
        self._peaks.update(zip(walk.results(node), given, strict=False))
        if node.op_type == "Constant" or ops.of(node).measures:
            return results
        read = [self._peaks[value] for value in node.inputs if value is not None]
        is_tiny = ops.of(node).scales and _is_tiny(inputs[1])
        if is_tiny or max((*read, *given), default=0.0) > _LARGEST:
            self.overflowing.add(walk.label(node))
        if max(given, default=0.0) > _COARSE:
            self.coarse.add(walk.label(node))
        return results


def around_outliers(graph: ir.Graph, coarse: Collection[str]) -> set[str]:
    """For a residual stream with outliers, as trained transformers have: the nodes that add most to the error.

    They are the `coarse` nodes, those that read them, the rest of a variance that one of these begins, and the head,
    whose error no later layer averages out. Outliers differ much from one input to the next, so a reader in fp16 might
    also overflow. A graph without such a stream has none.
    """
    sums = [node for node in graph if node.op_type == "Add" and all(map(_is_computed, node.inputs))]
    stream = [node for node in sums if walk.label(node) in coarse]
    if len(stream) < 2:
        return set()
    readers = [reader for node in graph if walk.label(node) in coarse for reader in node.successors()]
    roots = [node for mean in readers if mean.op_type == "ReduceMean" for node in _up_to_its_root(mean)]
    return {*coarse, *map(walk.label, (*readers, *roots, *_up_to_a_product(sums[-1])))}


def _up_to_its_root(variance: ir.Node) -> list[ir.Node]:
    """The Add of a normalization's epsilon, and its Sqrt. Their rounding would scale a whole row."""
    sums = [node for node in variance.successors() if node.op_type == "Add"]
    return [node for total in sums for root in total.successors() if root.op_type == "Sqrt" for node in (total, root)]


def _up_to_a_product(start: ir.Node) -> set[ir.Node]:
    """The nodes after `start`, as far as the first products, and those that lay out their weights."""
    found: set[ir.Node] = set()
    pending = list(start.successors())
    while pending:
        node = pending.pop()
        if node in found:
            continue
        found.add(node)
        if ops.of(node).product:
            found.update(source for source in node.predecessors() if source.op_type == "Transpose")
        else:
            pending += node.successors()
    return found


def _is_computed(value: ir.Value | None) -> bool:
    return value is not None and ir.convenience.get_const_tensor(value) is None


def _peak(array: Any) -> float:
    """The largest magnitude that is not a mask's."""
    if not isinstance(array, np.ndarray) or array.dtype != np.float64:
        return 0.0
    magnitudes = np.abs(array)
    return float(np.max(magnitudes, initial=0.0, where=magnitudes < _MASK_FILL))


def _is_tiny(scale: Any) -> bool:
    magnitudes = abs(tensors.wide(scale))
    return bool(((magnitudes > 0) & (magnitudes < _SMALLEST_SCALE)).any())
