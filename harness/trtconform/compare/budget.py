"""Measuring what errors are honest for an output, from the baseline's errors against the oracle."""

from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from trtconform import tensors
from trtconform.compare.scan import Noise, as_rows, pairs, scan
from trtconform.summation import Summation
from trtconform.tensors import Tensor

_SPARSE_BELOW = 16


@dataclass(frozen=True)
class Budget:
    """Measurements only. The multiples that turn them into limits are in `limits`, and are not stored in goldens."""

    noise: Noise
    rms: float
    """This and the next three are the baseline's own `Scan` figures."""
    worst: float
    gain: float
    mean: float
    relative_rms: float
    overflows: int
    """How many of the baseline's elements are NaN or infinite where the oracle's are not."""
    summation: Summation
    proportional: float | None = None
    """For rows of probabilities: the RMS of the baseline's relative errors, in its worst row."""
    ceiling: float | None = None
    """In place of the precision's, for a graph that quantizes."""

    def for_probabilities(self, shape: tuple[int, int], dtype: np.dtype) -> "Budget | None":
        """A second budget, by which every element's error is in proportion to it, however small it is."""
        if self.proportional is None:
            return None
        noise = _proportional_noise(shape, dtype, self.proportional)
        return replace(self, noise=noise, rms=1.0, worst=max(self.worst, 4.0), mean=1.0)


def measure_budget(
    oracle: Tensor, baseline: Tensor, dtype: np.dtype, summation: Summation, least_noise: float = 0.0
) -> Budget:
    probabilities = _are_probabilities(oracle)
    oracle, baseline = as_rows(oracle), as_rows(baseline)
    rows, relative = _row_noise(oracle, baseline, dtype)
    rows = np.maximum(rows, least_noise)
    columns = np.maximum(1, scan(baseline, oracle, Noise(rows, np.ones(oracle.shape[1]), relative)).column_rms)
    noise = Noise(rows, columns, relative)
    own = scan(baseline, oracle, noise)
    proportional = None
    if probabilities:
        in_proportion = scan(baseline, oracle, _proportional_noise(oracle.shape, dtype, relative))
        proportional = max(relative, relative * float(in_proportion.row_rms.max()), _exponent_noise(oracle, dtype))
    return Budget(
        noise, own.rms, own.worst, own.gain, own.mean, own.relative_rms, own.misplaced, summation, proportional
    )


def _are_probabilities(oracle: Tensor) -> bool:
    """A row's noise is that of its few largest values, and would hide any error in the many small ones."""
    if oracle.ndim == 0 or oracle.shape[-1] < _SPARSE_BELOW:
        return False
    return bool((abs(oracle.sum(-1) - 1) < 1e-6).all()) and float(oracle.min()) >= 0


def _exponent_noise(probabilities: Tensor, dtype: np.dtype) -> float:
    """A softmax may round each logit's distance from the largest, which the baseline does not."""
    xp, limits, worst = tensors.namespace(probabilities), ml_dtypes.finfo(dtype), 0.0
    for part in tensors.chunks(probabilities):
        rows = probabilities[part]
        largest = xp.amax(rows, 1)[:, None]
        distances = xp.log(xp.where(rows > float(limits.smallest_normal), rows, largest) / largest)
        worst = max(worst, float((distances**2).mean(1).max()))
    return float(limits.eps) / 5 * worst**0.5


def _proportional_noise(shape: tuple[int, int], dtype: np.dtype, relative: float) -> Noise:
    floor = max(relative * float(ml_dtypes.finfo(dtype).smallest_normal), 1e-30)
    return Noise(np.full(shape[0], floor), np.ones(shape[1]), relative)


def _row_noise(oracle: Tensor, baseline: Tensor, dtype: np.dtype) -> tuple[np.ndarray, float]:
    """Each row's noise, and the typical ratio of a row's noise to its magnitude."""
    height, width = oracle.shape
    second, fourth, energy, nonzero = np.zeros((4, height))
    for part, error, wanted, _ in pairs(baseline, oracle):
        squares = error * error
        for total, terms in (
            (second, squares),
            (fourth, squares * squares),
            (energy, wanted * wanted),
            (nonzero, wanted != 0),
        ):
            total[part] = tensors.to_host(terms.sum(1))
    error_rms, magnitude = np.sqrt(second / width), np.sqrt(energy / width)

    limits = ml_dtypes.finfo(dtype)
    live = magnitude > 0
    typical = float(np.median(error_rms[live] / magnitude[live])) if live.any() else 0.0
    relative = max(typical, float(limits.eps) / 4)  # about the RMS of one rounding: the floor for an exact baseline
    noise = np.maximum(error_rms, relative * magnitude)

    # After a ReLU, a row that is mostly zeros says little about the noise of the values that were cut off.
    sparse = (nonzero < min(_SPARSE_BELOW, width)) & (nonzero.sum() > 0)
    noise[sparse] = np.maximum(noise[sparse], np.sqrt(second.sum() / max(1, nonzero.sum())))

    # A row whose error sits in a few elements gives a poor estimate, and varies more itself.
    samples = np.clip(3 * second**2 / np.maximum(fourth, np.finfo(float).tiny), 1, width)
    samples[second == 0] = width
    smallest = float(limits.smallest_subnormal if dtype == np.float16 else limits.smallest_normal)
    return np.maximum(noise * (1 + 3 / np.sqrt(samples)), max(smallest / 2, 1e-100)), relative
