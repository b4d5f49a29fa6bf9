"""The parts of an output that differ in kind, such as pixel coordinates and scores. One error for both says little."""

import math
from collections.abc import Mapping

import numpy as np

from trtconform._util import tensors
from trtconform.compare import rows
from trtconform.compare.budget import CONFIDENT
from trtconform.compare.elements import can_be_measured
from trtconform.compare.expected import ExpectedOutput
from trtconform.compare.scan import as_rows
from trtconform.compare.sketch import Sketch

FAR_LARGER = 8.0
_LEAST_SHARE = 0.1
"""Of the slices along an axis. Fewer small ones are dead channels or padding, and not what the output is for."""
_MOST_STRETCHES = 3


def where_finite(actual: np.ndarray, expected: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Both in float64, with 0 where either is not finite; and where both are."""
    actual, expected = tensors.wide(actual), tensors.wide(expected)
    finite = np.isfinite(actual) & np.isfinite(expected)
    return np.where(finite, actual, 0.0), np.where(finite, expected, 0.0), finite


def look_like_probabilities(values: np.ndarray) -> bool:
    """Whether all lie between 0 and 1."""
    return bool(values.min() >= 0 and values.max() <= 1)


def in_small_slices(expected: np.ndarray, axis: int) -> np.ndarray:
    """Whether each slice along an axis lies below the first wide gap among their sizes. It broadcasts."""
    others = tuple(other for other in range(expected.ndim) if other != axis)
    sizes = np.sqrt(np.square(expected).mean(others, keepdims=True))
    ordered = np.sort(sizes[sizes > 0])[::-1]
    gaps = np.flatnonzero(ordered[:-1] >= FAR_LARGER * ordered[1:])
    if not gaps.size or ordered.size - gaps[0] - 1 < _LEAST_SHARE * ordered.size:
        return np.zeros(sizes.shape, bool)
    return (sizes > 0) & (sizes <= ordered[gaps[0] + 1])


def energy_of(expected: np.ndarray) -> float:
    """What a squared error is a share of. For probabilities that is at least one confident value."""
    energy = float(np.square(expected).sum())
    return max(energy, CONFIDENT**2) if look_like_probabilities(expected) else energy


class PartErrors:
    """Adds up the errors of the large and of the small slices of an output, over its samples."""

    def __init__(self) -> None:
        self._sums: dict[str, np.ndarray] = {}

    def add(self, actual: np.ndarray, expected: np.ndarray, axes: Mapping[int, int] | None = None) -> None:
        """One sample. For a summary of an output, `axes` gives each axis that it has kept the output's number."""
        actual, expected, _ = where_finite(actual, expected)
        if expected.ndim < 2 or not expected.size or look_like_probabilities(expected):
            return
        with np.errstate(over="ignore", invalid="ignore"):
            for axis in range(expected.ndim) if axes is None else axes:
                small = in_small_slices(expected, axis).reshape(-1)
                for chosen in (~small, small) if small.any() else ():
                    got, wanted = (values.compress(chosen, axis) for values in (actual, expected))
                    sums = self._sums.setdefault(_index(chosen, axes[axis] if axes else axis), np.zeros(2))
                    sums += np.square(got - wanted).sum(), energy_of(wanted)
                if small.any():
                    return

    @property
    def errors(self) -> dict[str, float]:
        """By the index of each part, as in ``[:, 4:22]``, its relative error. Empty for an output of one kind."""
        return {part: math.sqrt(error / energy) for part, (error, energy) in self._sums.items() if energy < math.inf}


def _index(chosen: np.ndarray, axis: int) -> str:
    edges = np.flatnonzero(np.diff(chosen, prepend=False, append=False)).reshape(-1, 2)
    stretches = [f"{start}:{stop}" if stop > start + 1 else f"{start}" for start, stop in edges[:_MOST_STRETCHES]]
    shown = " and ".join(stretches) + " and more" * (len(edges) > _MOST_STRETCHES)
    return f"[{':, ' * axis}{shown}]"


def errors_by_part(actual: tensors.Tensor, expected: ExpectedOutput) -> dict[str, float]:
    """The `PartErrors` of one output. A sketch shows its leading axes by its sums, and its last by its whole rows."""
    meter = PartErrors()
    if expected.sketch is None:
        if can_be_measured(actual):
            meter.add(tensors.to_host(actual), tensors.to_host(expected.values))
        return meter.errors
    got = Sketch.of(as_rows(actual))
    sums, axes = rows.summary(expected)
    if sums.size:
        meter.add(got.projections.reshape(sums.shape), sums, {axis: axis for axis in range(axes)})
    if not meter.errors and got.rows.shape[1] == expected.shape[-1]:
        meter.add(got.rows, expected.sketch.rows, {1: len(expected.shape) - 1})
    return meter.errors
