"""Measuring what errors are honest for an output, from the baseline's errors against the oracle."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from trtconform import tensors
from trtconform.summation import Summation
from trtconform.tensors import Tensor
from trtconform.verdicts.scan import Noise, as_rows, pairs, scan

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


def measure_budget(
    oracle: Tensor, baseline: Tensor, dtype: np.dtype, summation: Summation, least_noise: float = 0.0
) -> Budget:
    oracle, baseline = as_rows(oracle), as_rows(baseline)
    rows, relative = _row_noise(oracle, baseline, dtype)
    rows = np.maximum(rows, least_noise)
    columns = np.maximum(1, scan(baseline, oracle, Noise(rows, np.ones(oracle.shape[1]), relative)).column_rms)
    noise = Noise(rows, columns, relative)
    own = scan(baseline, oracle, noise)
    return Budget(noise, own.rms, own.worst, own.gain, own.mean, own.relative_rms, own.misplaced, summation)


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
