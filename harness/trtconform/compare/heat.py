"""Where an output's errors are, as a small picture."""

import math
from typing import Any

import numpy as np

from trtconform._util import tensors
from trtconform.compare.expected import ExpectedOutput
from trtconform.compare.scan import as_rows
from trtconform.compare.sketch import Sketch

_SIDE = 64
_CORRECT_UP_TO = 16
"""Times the expected rounding error. Each level above is twice the last."""


def _errors(got: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Infinite where just one side is NaN."""
    with np.errstate(invalid="ignore"):
        errors = np.where((got == wanted) | (np.isnan(got) & np.isnan(wanted)), 0, np.abs(got - wanted))
    return np.where(np.isnan(errors), np.inf, errors)


def largest_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Infinite for another shape, or where just one side is NaN."""
    if actual.shape != expected.shape:
        return math.inf
    return float(_errors(tensors.wide(actual), tensors.wide(expected)).max(initial=0))


def heat_map(actual: tensors.Tensor, expected: ExpectedOutput, axis: int, shards: int) -> dict[str, Any] | None:
    """Rows of digits, from 0 for a rounding error to 8, and 9 where one side is not finite. `axis` runs down."""
    if (
        tuple(actual.shape) != expected.shape
        or not math.prod(expected.shape)
        or tensors.dtype_of(actual).kind in "OSUc"
    ):
        return None
    if expected.sketch:
        got = Sketch.of(as_rows(actual)).projections
        wanted = expected.sketch.projections
        axis = 0
        across = "nothing, as the golden is a sketch"
    else:
        axis %= max(1, len(expected.shape))
        got, wanted = (_matrix(tensor, axis) for tensor in (actual, expected.values))
        across = "the other axes"
    rows, columns = (np.unique(np.arange(_SIDE) * size // _SIDE) for size in got.shape)
    errors = np.zeros((len(rows), len(columns)))
    energy = 0.0
    for part in tensors.chunks(got):
        values = tensors.wide(tensors.to_host(wanted[part]))
        error = _errors(tensors.wide(tensors.to_host(got[part])), values)
        bins = np.searchsorted(rows, np.arange(part.start, part.stop), "right") - 1
        np.maximum.at(errors, bins, np.maximum.reduceat(error, columns, axis=1))
        energy += float(np.square(values[np.isfinite(values)]).sum())
    correct = 0.0
    if expected.budget:
        correct = _CORRECT_UP_TO * expected.budget.noise.relative * math.sqrt(energy / math.prod(got.shape))
    with np.errstate(divide="ignore"):
        levels = np.clip(np.ceil(np.log2(errors / max(correct, 1e-100))), 0, 8)
    levels = np.where(np.isinf(errors), 9, levels).astype(int)
    name = expected.axes[axis] if axis < len(expected.axes) else ""
    if expected.sketch:
        levels = levels.max(1, keepdims=True)
    borders = []
    if expected.shape and not expected.shape[axis] % shards:
        borders = [index / shards for index in range(1, shards)]
    return {
        "rows": ["".join(map(str, row)) for row in levels],
        "down": f"axis {axis} ({name})" if name else f"axis {axis}",
        "across": across,
        "borders": borders,
    }


def _matrix(tensor: tensors.Tensor, axis: int) -> tensors.Tensor:
    moved = tensors.namespace(tensor).moveaxis(tensor, axis, 0) if tensor.ndim else tensor.reshape(1)
    return moved.reshape(len(moved), -1)
