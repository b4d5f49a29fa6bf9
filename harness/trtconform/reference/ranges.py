"""Finding the nodes whose values do not fit fp16, from the oracle's."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from trtconform import tensors
from trtconform.graph import walk

_LARGEST = 0.9 * float(np.finfo(np.float16).max)
"""With room for the rounding errors before it."""
_MASK_FILL = 0.99e9
"""From here on a value stands for infinity, as in an attention mask. Retyping clamps it, to the same effect."""
_SMALLEST_SCALE = 50 * float(np.finfo(np.float16).smallest_subnormal)
"""fp16 may be 1% off for a smaller one."""


class RangeWatcher:
    """Pass it to the oracle as `steer`. It collects the labels of the nodes that read or give what fp16 cannot hold."""

    def __init__(self) -> None:
        self.labels: set[str] = set()
        self._fits: dict[ir.Value, bool] = {}

    def __call__(
        self, node: ir.Node, inputs: Sequence[Any], compute: Callable[[Sequence[Any]], Sequence[Any]]
    ) -> Sequence[Any]:
        results = compute(inputs)
        for value, array in zip(node.inputs, inputs, strict=True):
            if value is not None and value not in self._fits:
                self._fits[value] = _fits(array)
        self._fits.update(zip(walk.results(node), map(_fits, results), strict=False))
        touched = (*filter(None, node.inputs), *walk.results(node))
        overflows = node.op_type not in ("Constant", "Shape", "Size") and not all(map(self._fits.get, touched))
        if overflows or (node.op_type in ("QuantizeLinear", "DequantizeLinear") and _is_tiny(inputs[1])):
            self.labels.add(walk.label(node))
        return results


def _fits(array: Any) -> bool:
    if not hasattr(array, "dtype") or tensors.dtype_of(array) != np.float64:
        return True
    magnitudes = abs(array)
    return not bool(((magnitudes > _LARGEST) & (magnitudes < _MASK_FILL)).any())


def _is_tiny(scale: Any) -> bool:
    magnitudes = abs(tensors.wide(scale))
    return bool(((magnitudes > 0) & (magnitudes < _SMALLEST_SCALE)).any())
