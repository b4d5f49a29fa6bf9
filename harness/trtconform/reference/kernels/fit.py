"""Holding one tensor to its estimate."""

import math
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from trtconform.compare.budget import few
from trtconform.compare.scan import as_rows
from trtconform.ops.arrays import as_array, fetched
from trtconform.ops.estimates import REACH, Estimate, is_continuous, rounding_of, storage_of, underflow_of

RMS_LIMIT = 1.5
"""In units of the noise. docs/evidence/kernels.md says how this and the others were calibrated."""
_SLICE_LIMIT = 4.0
_SAMPLED = 4096


@dataclass(frozen=True)
class Fit:
    """How well an engine's tensor agrees with the exact one."""

    usage: float
    """The share of the tightest limit that it uses."""
    level: float
    """The RMS of its errors, in units of the noise."""
    error: float
    """The RMS of its errors over the RMS of the expected values."""
    width: float
    """The RMS limit of a typical element, as a share of that element."""
    detail: str
    deviation: np.ndarray
    """The engine's values less the expected ones; 0 where either is not finite."""
    noise: np.ndarray

    @property
    def passed(self) -> bool:
        return self.usage <= 1


def fit(actual: Any, expected: Estimate, dtype: ir.DataType | None) -> Fit:
    """`actual` has the shape of `expected`, which the graph declares to be of type `dtype`.

    A quantized tensor is held to the values before their rounding: its errors are how far those would have to move.
    """
    got = actual.astype(np.float64, copy=False)
    wanted = expected.values.astype(np.float64, copy=False)
    noise = np.zeros_like(wanted, np.float64) if expected.noise is None else expected.noise
    with np.errstate(all="ignore"):
        deviation = as_array(got - wanted)
        if expected.unrounded:
            wanted = expected.unrounded.values
            deviation = as_array(expected.unrounded.excess(got))
            noise = np.where(expected.unrounded.noise > 0, expected.unrounded.noise, expected.unrounded.spacing / 100)
        misplaced = np.zeros((), bool)
        finite = np.isfinite(deviation)
        if not (all_finite := finite.all()):
            misplaced = ~finite & ~_may_be_infinite(got, wanted, noise, dtype)
            deviation = np.where(finite, deviation, 0.0)
            wanted = np.where(finite, wanted, 0.0)
        if is_continuous(expected.values):
            noise = np.maximum(noise, rounding_of(dtype) * np.abs(wanted) + underflow_of(dtype))
        stride = wanted.size // _SAMPLED | 1
        sizes, noises = fetched([np.abs(wanted.ravel()[::stride]), np.ravel(noise)[::stride]])
        if is_continuous(expected.values) or expected.unrounded:
            level, usage, where = _usage(np.square(deviation / noise), _draws(sizes, dtype))
        else:
            misplaced = misplaced | (np.abs(deviation) > noise)
            level, usage, where = 0.0, 0.0, ""
        energies = fetched([np.square(values).reshape(1, -1).sum(1) for values in (wanted, deviation)])
    size, distance = (math.sqrt(energy[0]) for energy in energies)
    error = distance / size if size else float(distance > 0)
    if misplaced.any():
        usage = math.inf
        index = tuple(_index(misplaced.argmax(), misplaced))
        detail = (
            f"has {int(misplaced.sum()):,} of {wanted.size:,} values wrong; "
            f"the first, at {list(index)}, is {float(got[index]):.6g} and should be {float(expected.values[index]):.6g}"
        )
    else:
        detail = _describe(error, usage, where)
    width = _width(sizes, noises) if all_finite or finite.any() else math.inf
    return Fit(usage, level, error, width, detail, deviation, as_array(noise))


def percent(share: float) -> str:
    """With two significant digits, as in 0.15% or 8.6%."""
    return np.format_float_positional(100 * share, 2, fractional=False, trim="-") + "%"


def _describe(error: float, usage: float, where: str) -> str:
    if where == "overall" and usage:
        return f"is {percent(error)} off, where rounding explains {percent(error / usage)}"
    return f"is off {where} by {usage:.3g}× what rounding explains, and {percent(error)} off overall"


def _may_be_infinite(got: np.ndarray, wanted: np.ndarray, noise: np.ndarray, dtype: ir.DataType | None) -> np.ndarray:
    """The type's largest value and infinity stand for each other, as they do in masks."""
    largest = float(ml_dtypes.finfo(storage_of(dtype)).max)
    beyond = (np.abs(wanted) + REACH * noise >= largest) & (np.abs(got) >= largest)
    overflowed = beyond & (np.sign(got) == np.sign(wanted))
    return (got == wanted) | np.isnan(wanted) | overflowed


def _draws(sizes: np.ndarray, dtype: ir.DataType | None) -> int:
    """Over how many values the errors average out. Values that are equal, or all within a level or two, round alike."""
    return min(len(np.unique(sizes)), len(np.unique(sizes.astype(storage_of(dtype)).astype(np.float32))) ** 2)


def _usage(squares: np.ndarray, draws: int) -> tuple[float, float, str]:
    """From the squared errors in units of the noise: their RMS, the share of the tightest limit, and which that is."""
    axes = range(squares.ndim)
    means = [squares.mean(tuple(other for other in axes if other != axis)) for axis in axes]
    flat = squares.reshape(1, -1)
    rows = as_rows(squares).mean(1)
    mean, largest, worst_row, *slices = fetched([flat.mean(1), flat.max(1), rows.reshape(1, -1).max(1), *means])
    level = math.sqrt(mean[0])
    overall = level / (RMS_LIMIT * few(draws))
    if overall > 1:
        return level, overall, "overall"
    element = math.sqrt(largest[0]) / REACH
    worst = _index(squares.argmax(), squares) if element > 1 else "one element"
    shares = [(overall, "overall"), (element, f"at {worst}")]
    for axis, own in enumerate(slices):
        share = math.sqrt(own.max()) / (_SLICE_LIMIT * few(squares.size // len(own)))
        shares.append((share, f"at index {own.argmax()} of axis {axis}"))
    width = squares.size // rows.size
    share = math.sqrt(worst_row[0]) / (_SLICE_LIMIT * few(width))
    shares.append((share, f"in the row from {_index(rows.argmax() * width, squares)}" if share > 1 else "in one row"))
    return level, *max(shares)


def _index(position: Any, array: np.ndarray) -> list[int]:
    return list(map(int, np.unravel_index(position, array.shape)))


def _width(sizes: np.ndarray, noises: np.ndarray) -> float:
    if not sizes.any():
        return 0.0 if noises.max() < 1 else math.inf
    return RMS_LIMIT * float(np.median(noises[sizes > 0] / sizes[sizes > 0]))
