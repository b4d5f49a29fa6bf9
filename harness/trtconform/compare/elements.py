"""The noise that rounding gives each element of an output.

The budget of `budget` has one noise for a row, and widens it for the row's noisiest values. That hides faults in the
few values which matter, such as the confident boxes among thousands. So each element is also held to its own noise.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from trtconform._util import tensors
from trtconform._util.tensors import Tensor
from trtconform.compare.scan import Element, row_width

_SIZES = range(64, 1 << 22)
"""Values. Fewer do not show how their errors scatter, and more take too long."""
_LEAST_RUNS = 4
_LEAST_HEIGHT = 8
_NARROWEST_ROW = 4
_ENOUGH_FOR_A_MEAN = 16
_KEPT_IN_A_SKETCH = 1 << 14


@dataclass(frozen=True)
class ElementNoise:
    """Measurements only, as in a `Budget`."""

    noise: np.ndarray
    """The usual error of each element of the flattened output, or of each of those at `positions`."""
    worst: float
    """In units of the noise, the largest error of a run that the noise was not measured on."""
    relative: float = 0.0
    """The least noise of an element, as a share of it."""
    positions: np.ndarray | None = None
    values: np.ndarray | None = None
    """For a sketch, which keeps only some elements: their expected values."""

    def scaled(self, factor: float) -> "ElementNoise":
        return replace(self, noise=self.noise * factor)

    def for_a_sketch(self, expected: Tensor) -> "ElementNoise":
        """With only the elements of `expected` that stand out, and those that belong with them."""
        values = _as_matrix(expected)
        positions = _notable(values)
        return replace(self, noise=self.noise[positions], positions=positions, values=values.reshape(-1)[positions])

    def excess(self, actual: Tensor, expected: Tensor, multiple: float) -> "Excess":
        """How `actual` uses limits of so many times the worst run's error. `expected` is None for a sketch."""
        got = tensors.wide(tensors.to_host(actual)).reshape(-1)
        positions = np.arange(got.size) if self.positions is None else self.positions
        wanted = self.values if expected is None else tensors.wide(tensors.to_host(expected)).reshape(-1)[positions]
        assert wanted is not None
        errors = _finite(got[positions] - wanted)
        limits = multiple * self.worst * np.maximum(self.noise, self.relative * _finite(wanted))
        usage = errors / limits
        beyond = usage > 1
        at = int(np.argmax(errors * beyond if beyond.any() else usage))
        largest = Element(int(positions[at]), float(got[positions[at]]), float(wanted[at]))
        return Excess(float(usage.max()), positions[beyond], largest, float(limits[at]))


@dataclass(frozen=True)
class Excess:
    """How the elements of an output compare with their own limits."""

    usage: float
    beyond: np.ndarray
    """The positions of those over their limits."""
    largest: Element
    """Of those, the one with the largest error."""
    limit: float
    """Its limit."""


def can_be_measured(oracle: Tensor) -> bool:
    """Whether an output has a size for which its elements get a noise of their own."""
    return math.prod(np.shape(oracle)) in _SIZES


def measure_elements(
    oracle: Tensor, runs: Sequence[Tensor], accumulated: Sequence[Tensor], dtype: np.dtype
) -> ElementNoise | None:
    """From the rounded run and its repeats, and runs whose products have the errors of fp16 running sums."""
    if not can_be_measured(oracle) or len(runs) < _LEAST_RUNS:
        return None
    exact = _as_matrix(oracle)
    sizes = _finite(exact)

    def squared_errors(run: Tensor) -> np.ndarray:
        return np.square(_finite(_as_matrix(run) - exact))

    total = sum(map(squared_errors, runs), np.zeros(exact.shape))
    least = _least_noise(total / len(runs), sizes, dtype) ** 2
    variance = np.maximum(total / len(runs), least)
    worst = 0.0
    for squares in map(squared_errors, runs):
        of_the_others = np.maximum((total - squares) / (len(runs) - 1), least)
        worst = max(worst, float((squares / of_the_others).max()))
    if accumulated:
        with_sums = sum(map(squared_errors, accumulated), np.zeros(exact.shape)) / len(accumulated)
        variance = np.maximum(variance * _growth(with_sums / variance, total / len(runs) / variance), with_sums)
    return ElementNoise(np.sqrt(variance).reshape(-1), max(math.sqrt(worst), 4.0))


def _as_matrix(tensor: Tensor) -> np.ndarray:
    """Its rows are shorter than those of the budget: one may be a single box."""
    return tensors.wide(tensors.to_host(tensor)).reshape(-1, row_width(tuple(tensor.shape), _NARROWEST_ROW))


def _finite(values: np.ndarray) -> np.ndarray:
    """The magnitudes, with 0 for what is not finite. The budget judges those values."""
    return np.nan_to_num(np.abs(values), nan=0.0, posinf=0.0)


def _least_noise(variance: np.ndarray, sizes: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A few runs may all be lucky. So an element is as noisy as its row or its column, whichever is the quieter.

    Boxes and scores lie side by side along one of the two, and so do not take each other's noise. Values that a Relu or
    a Clip has cut off do not count: they show no error, until a rounding carries one over the edge.

    In a line of large values, the smallest quarter has a noise of its own. A background's logits of -100 would hide the
    errors of a detection's 2. Among probabilities that would leave too little noise for the faint ones.
    """
    is_live = (variance > 0) & (sizes > 0)
    axes = (1, 0) if len(variance) >= _LEAST_HEIGHT else (1,)
    absolute = relative = np.array(np.inf)
    for axis in axes:
        absolute = np.minimum(absolute, _typical_noise(variance, is_live, axis, 1))
        quartile = np.quantile(sizes, 0.25, axis, keepdims=True)
        is_small = (sizes <= quartile) & (quartile > 1)
        of_the_small = _typical_noise(variance, is_live & is_small, axis, _ENOUGH_FOR_A_MEAN)
        absolute = np.where(is_small, np.minimum(absolute, of_the_small), absolute)
        share = np.sqrt(variance).sum(axis, keepdims=True) / np.maximum(sizes.sum(axis, keepdims=True), 1e-100)
        relative = np.minimum(relative, share)
    absolute = np.where(np.isinf(absolute), _typical_noise(variance, is_live, None, 0), absolute)
    limits = ml_dtypes.finfo(dtype)
    smallest = float(limits.smallest_subnormal if dtype == np.float16 else limits.smallest_normal)
    return np.maximum(np.maximum(absolute, smallest), np.maximum(relative, float(limits.eps) / 4) * sizes)


def _typical_noise(variance: np.ndarray, chosen: np.ndarray, axis: int | None, fewest: int) -> np.ndarray:
    """The RMS error of the chosen elements of each line, or of all lines. It is infinite where there are too few."""
    counts = chosen.sum(axis, keepdims=True)
    mean = variance.sum(axis, keepdims=True, where=chosen) / np.maximum(counts, 1)
    return np.where(counts >= fewest, np.sqrt(mean), np.inf)


def _growth(with_sums: np.ndarray, without: np.ndarray) -> np.ndarray:
    """By row, how many times the variance grows with running sums in fp16."""
    axes = 1 if with_sums.shape[1] >= _ENOUGH_FOR_A_MEAN else None
    return np.maximum(1.0, with_sums.mean(axes, keepdims=True) / np.maximum(without.mean(axes, keepdims=True), 1e-3))


def _notable(matrix: np.ndarray) -> np.ndarray:
    """The positions in those lines along the shorter axis that hold the most unusual values.

    A detection is such a line, and its score is far above the others of its class.
    """
    positions = np.arange(matrix.size).reshape(matrix.shape)
    if matrix.shape[0] > matrix.shape[1]:
        matrix, positions = matrix.T, positions.T
    distances = _finite(matrix - np.median(matrix, 1, keepdims=True))
    unusual = (distances**2 / np.maximum(distances.mean(1, keepdims=True), 1e-100)).max(0)
    chosen = np.argsort(-unusual, kind="stable")[: max(1, _KEPT_IN_A_SKETCH // len(matrix))]
    return np.sort(positions[:, chosen].reshape(-1))
