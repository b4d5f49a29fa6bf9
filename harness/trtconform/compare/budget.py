"""Measuring an output's expected rounding error, from the rounded run's errors against the oracle."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np

from trtconform._util import tensors
from trtconform._util.tensors import Tensor
from trtconform.compare import magnitudes
from trtconform.compare.elements import ElementNoise
from trtconform.compare.scan import Noise, Scan, as_rows, pairs, scan
from trtconform.compare.sketch import Sketch
from trtconform.model.summation import Summation

CONFIDENT = 0.5
"""A probability."""
_FAINT = 0.1
"""A row of values from 0 to this, beside larger rows, is a mask's background or the scores of an absent class."""
_SPARSE_BELOW = 16
_MOST_LEVELS = 3
"""How many times the small values are split off from the rest."""
_LARGEST_DRAW = 4.0
"""The largest draw of one cause of errors, in standard deviations."""
_HIGHEST_CEILING = 0.7
"""An output of zeros is off by 1, and an unrelated one by more."""
_LOST = 0.3
"""Small values of which the rounded run loses this share are the remains of a cancellation, or have underflowed."""


@dataclass(frozen=True)
class Truncation:
    """The errors of runs with a GPU's one-sided errors: the largest of each `Scan` figure.

    In fp32 and tf32 those are of truncated products, and in the half types of rounded reciprocals.
    """

    rms: float
    row: float
    column: float
    worst: float
    gain: float
    mean: float

    @classmethod
    def of(cls, scans: Sequence[Scan]) -> "Truncation":
        figures = [(run.rms, run.row_rms.max(), run.column_rms.max(), run.worst, run.gain, run.mean) for run in scans]
        return cls(*map(float, np.abs(figures).max(0)))


@dataclass(frozen=True)
class SmallValues:
    """The values that are far smaller than their neighbours. They are judged again, with zeros for the others."""

    mask: np.ndarray
    """In the layout of `as_rows`."""
    budget: "Budget"
    sketch: Sketch | None = None
    """The sketch of the small values, if the output's values are kept only as a sketch."""


@dataclass(frozen=True)
class Budget:
    """Measurements only. The multiples that turn them into limits are in `limits`, and are not stored in goldens."""

    noise: Noise
    rms: float
    """This and the next three are the `Scan` figures of the rounded run and its repeats."""
    worst: float
    gain: float
    mean: float
    relative_rms: float
    overflows: int
    """How many of the rounded run's elements are NaN or infinite where the oracle's are not."""
    summation: Summation
    proportional: float | None = None
    """For rows of probabilities: the RMS of the rounded run's relative errors, in its worst row."""
    proportional_worst: float | None = None
    proportional_column: float | None = None
    """In units of that, the worst element and the worst column. A class's weights give all its values one error."""
    column: float | None = None
    """The RMS of the worst column, where the noise has no factor for each."""
    ceiling: float | None = None
    """In place of the precision's, for a graph that quantizes."""
    truncation: Truncation | None = None
    """Where the products' was not measured, it is bounded from the lengths of the sums."""
    proportional_truncation: Truncation | None = None
    small: SmallValues | None = None
    elements: ElementNoise | None = None
    faintness: float | None = None
    """For a sigmoid's or a softmax's results: how many times smaller they are, all together, than one confident value.

    It is at least 1. The ceiling is a share of the larger of the two, or a blank mask could be right in no precision.
    """

    @property
    def error_for_the_ceiling(self) -> float:
        """The rounded run's relative error. It is that of a typical row if large rows hide that."""
        if self.faintness:
            return self.relative_rms / self.faintness
        return max(self.relative_rms, self.noise.relative)

    @property
    def chaotic(self) -> bool:
        """Whether so many quantized values are near ties that a correct result may lie beyond the ceiling."""
        return self.ceiling == _HIGHEST_CEILING

    def for_probabilities(self, shape: tuple[int, int], dtype: np.dtype) -> "Budget | None":
        """A second budget, by which every element's error is in proportion to it, however small it is."""
        if self.proportional is None:
            return None
        noise = _proportional_noise(shape, dtype, self.proportional)
        worst = max(self.worst, 4.0, self.proportional_worst or 0.0)
        own: dict[str, Any] = {"column": self.proportional_column, "truncation": self.proportional_truncation}
        return replace(self, noise=noise, rms=1.0, worst=worst, mean=1.0, **own)

    def at_least(self, relative_error: float) -> "Budget":
        """With room for a further error in each value, such as printing it causes."""
        return replace(
            self,
            noise=replace(self.noise, relative=max(self.noise.relative, relative_error)),
            proportional=self.proportional and max(self.proportional, relative_error),
            small=self.small and replace(self.small, budget=self.small.budget.at_least(relative_error)),
            elements=self.elements and replace(self.elements, relative=max(self.elements.relative, relative_error)),
        )


def measure_budget(
    oracle: Tensor,
    rounded: Tensor,
    dtype: np.dtype,
    summation: Summation,
    least_noise: float = 0.0,
    *,
    repeats: Sequence[Tensor] = (),
    truncated: Sequence[Tensor] = (),
    ceiling: float | None = None,
    levels: int = _MOST_LEVELS,
) -> Budget:
    """The budget of one output.

    Args:
        oracle: Its exact values.
        rounded: Its values with each node's result rounded.
        dtype: The type that it comes in.
        summation: The lengths of the sums that lead to it.
        least_noise: A floor for the noise of each row.
        repeats: More results like `rounded`, in which the roundings fell otherwise.
        truncated: Results with the errors of `Truncation`.
        ceiling: For a graph that quantizes.
        levels: How many times to split off the small values.
    """
    probabilities = _rows_sum_to_one(oracle)
    mask = magnitudes.small_values(oracle) if levels and not probabilities else None
    oracle = as_rows(oracle)
    runs = [as_rows(run) for run in (rounded, *repeats)]
    truncated = [as_rows(run) for run in truncated]

    rows, relative = _row_noise(oracle, runs, dtype)
    by_row = Noise(np.maximum(rows, least_noise), np.ones(oracle.shape[1]), relative)
    column_rms = np.array([scan(run, oracle, by_row).column_rms for run in runs])
    columns = np.maximum(column_rms[0], np.sqrt(np.mean(column_rms**2, 0)))
    budget = with_noise(replace(by_row, columns=np.maximum(1, columns)), oracle, runs, truncated, summation)
    if ceiling:
        budget = replace(budget, ceiling=_quantized_ceiling(budget, ceiling))

    if probabilities:
        unit = _proportional_noise(oracle.shape, dtype, relative)
        largest = Truncation.of([scan(run, oracle, unit) for run in runs])
        proportional = max(relative, relative * largest.row, _exponent_noise(oracle, dtype))
        worst, column = (figure * relative / proportional for figure in (largest.worst, largest.column))
        budget = replace(budget, proportional_worst=worst, proportional_column=column)
        truncation = _truncation(truncated, oracle, _proportional_noise(oracle.shape, dtype, proportional))
        budget = replace(budget, proportional=proportional, proportional_truncation=truncation)
    if mask is not None:
        small = measure_budget(
            magnitudes.select(oracle, mask),
            magnitudes.select(runs[0], mask),
            dtype,
            summation,
            repeats=[magnitudes.select(run, mask) for run in runs[1:]],
            truncated=[magnitudes.select(run, mask) for run in truncated],
            ceiling=ceiling,
            levels=levels - 1,
        )
        if small.relative_rms < _LOST:
            budget = replace(budget, small=SmallValues(mask, small))
    return budget


def of_probabilities(budget: Budget, oracle: Tensor) -> Budget:
    """The budget of an output that a sigmoid or a softmax makes. Rows that add up to 1 are never faint."""
    if budget.proportional:
        return budget
    size = float((oracle * oracle).sum()) ** 0.5
    return replace(budget, faintness=max(1.0, CONFIDENT / size) if size > 0 else 1.0)


def _quantized_ceiling(budget: Budget, least: float) -> float:
    """Each value that goes to the next quantization level makes more of them do so in later layers.

    Two correct results of a deep model so differ by about as much as quantizing cost, in any precision.
    """
    return min(_HIGHEST_CEILING, max(least, 2.5 * max(budget.relative_rms, budget.noise.relative)))


def with_noise(
    noise: Noise, oracle: Tensor, runs: Sequence[Tensor], truncated: Sequence[Tensor], summation: Summation
) -> Budget:
    """The budget of matrices whose noise is known. The rounded run is the first of `runs`."""
    scans = [scan(run, oracle, noise) for run in runs]
    return Budget(
        noise,
        rms=float(np.sqrt(np.mean([found.rms**2 for found in scans]))),
        worst=max(found.worst for found in scans),
        gain=max((found.gain for found in scans), key=abs),
        mean=max((found.mean for found in scans), key=abs),
        relative_rms=scans[0].relative_rms,
        overflows=scans[0].misplaced,
        summation=summation,
        truncation=_truncation(truncated, oracle, noise),
    )


def _truncation(truncated: Sequence[Tensor], oracle: Tensor, noise: Noise) -> Truncation | None:
    return Truncation.of([scan(run, oracle, noise) for run in truncated]) if truncated else None


def _rows_sum_to_one(oracle: Tensor) -> bool:
    """A row's noise is that of its few largest values, and would hide any error in the many small ones."""
    if oracle.ndim == 0 or oracle.shape[-1] < _SPARSE_BELOW:
        return False
    with np.errstate(invalid="ignore", over="ignore"):
        return bool((abs(oracle.sum(-1) - 1) < 1e-6).all()) and float(oracle.min()) >= 0


def _exponent_noise(probabilities: Tensor, dtype: np.dtype) -> float:
    """A softmax may round each logit's distance from the largest, which the rounded run does not."""
    xp = tensors.namespace(probabilities)
    limits = ml_dtypes.finfo(dtype)
    worst = 0.0
    for part in tensors.chunks(probabilities):
        rows = probabilities[part]
        largest = xp.amax(rows, 1)[:, None]
        distances = xp.log(xp.where(rows > float(limits.smallest_normal), rows, largest) / largest)
        worst = max(worst, float((distances**2).mean(1).max()))
    return float(limits.eps) / 5 * worst**0.5


def _proportional_noise(shape: tuple[int, int], dtype: np.dtype, relative: float) -> Noise:
    floor = max(relative * float(ml_dtypes.finfo(dtype).smallest_normal), 1e-30)
    return Noise(np.full(shape[0], floor), np.ones(shape[1]), relative)


def _row_noise(oracle: Tensor, runs: Sequence[Tensor], dtype: np.dtype) -> tuple[np.ndarray, float]:
    """Each row's noise, and the typical ratio of a row's noise to its magnitude."""
    height, width = oracle.shape
    second, fourth, energy, nonzero = np.zeros((4, height))
    faint = np.zeros(height, bool)
    for part, error, wanted, _ in pairs(runs[0], oracle):
        squares = error * error
        second[part] = tensors.to_host(squares.sum(1))
        with np.errstate(over="ignore"):
            fourth[part] = tensors.to_host((squares * squares).sum(1))
        energy[part] = tensors.to_host((wanted * wanted).sum(1))
        nonzero[part] = tensors.to_host((wanted != 0).sum(1))
        faint[part] = tensors.to_host(((wanted > 0) & (wanted < _FAINT)).all(1))
    error_rms = np.sqrt(second / width)
    magnitude = np.sqrt(energy / width)

    limits = ml_dtypes.finfo(dtype)
    live = magnitude > 0
    if (live & ~faint).any():  # the relative error of such rows is the absolute error of their logits
        live &= ~faint
    typical = float(np.median(error_rms[live] / magnitude[live])) if live.any() else 0.0
    relative = max(typical, float(limits.eps) / 4)  # about the RMS of one rounding: the floor for an exact run
    noise = np.maximum(error_rms, relative * magnitude)

    # After a ReLU, a row that is mostly zeros says little about the noise of the values that were cut off.
    sparse = (nonzero < min(_SPARSE_BELOW, width)) & (nonzero.sum() > 0)
    noise[sparse] = np.maximum(noise[sparse], np.sqrt(second.sum() / max(1, nonzero.sum())))

    # A row whose error sits in a few elements gives a poor estimate, and varies more itself.
    samples = np.clip(3 * second**2 / np.maximum(fourth, np.finfo(float).tiny), 1, width)
    samples[second == 0] = width
    noise *= few(samples)
    if len(runs) > 2:
        noise = np.maximum(noise, _noise_over_runs(oracle, runs))
    smallest = float(limits.smallest_subnormal if dtype == np.float16 else limits.smallest_normal)
    return np.maximum(noise, max(smallest / 2, 1e-100)), relative


def _noise_over_runs(oracle: Tensor, runs: Sequence[Tensor]) -> np.ndarray:
    """Each row's noise, from how the runs differ.

    All errors of a row can have one cause, such as a near tie in a sharp softmax. They are then a single draw, however
    wide the row is, and the differences between the runs all point the same way.
    """
    height, width = oracle.shape
    freedom = len(runs) - 1
    noise = np.zeros(height)
    for chunks in zip(*(pairs(run, oracle) for run in runs), strict=True):
        errors = tensors.namespace(runs[0]).stack([error for _, error, _, _ in chunks], 1)
        overall = np.sqrt(tensors.to_host((errors**2).mean((1, 2))))
        errors -= errors.mean(1)[:, None]
        products = tensors.to_host(errors @ errors.swapaxes(1, 2))
        energy = np.trace(products, axis1=1, axis2=2)
        products /= np.maximum(energy, np.finfo(float).tiny)[:, None, None]
        alignment = (freedom * (products**2).sum((1, 2)) - 1) / (freedom - 1)
        main_cause = np.clip(alignment - 1 / width, 0, 1) ** 0.25  # its share of the RMS
        inflation = np.maximum(few(width), np.hypot(1, _LARGEST_DRAW * main_cause))
        noise[chunks[0][0]] = np.maximum(overall, np.sqrt(energy / freedom / width) * inflation)
    return noise


def few(samples: Tensor) -> Tensor:
    """How much an RMS over so few samples may exceed the true one."""
    return 1 + 3 / samples**0.5
