"""One pass over an output and its expected values, in chunks, on the device that holds the output."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from trtconform._util import tensors
from trtconform._util.tensors import Tensor

_NARROWEST_ROW = 16


def as_rows(tensor: Tensor) -> Tensor:
    """A matrix whose rows are the last axis, or the last few where that alone is too short to take statistics of."""
    return tensor.reshape(-1, row_width(tuple(tensor.shape)))


def row_width(shape: tuple[int, ...], narrowest: int = _NARROWEST_ROW) -> int:
    """The length of a row of `as_rows`."""
    width = 1
    for size in reversed(shape):
        if width >= narrowest:
            break
        width *= size
    return width


@dataclass(frozen=True)
class Noise:
    """An element's usual error: its row's noise times its column's factor, or `relative` times its size if more."""

    rows: np.ndarray
    columns: np.ndarray
    relative: float


@dataclass(frozen=True)
class Element:
    """One value of an output, with the expected one."""

    position: int
    """In the flattened output."""
    actual: float
    expected: float


@dataclass
class Scan:
    """Errors in units of the noise, except where it says otherwise. Elements that are not finite count as exact."""

    row_rms: np.ndarray
    column_rms: np.ndarray
    rows_hit: np.ndarray
    """Which rows hold an element that is beyond the threshold or wrongly not finite."""
    columns_hit: np.ndarray
    worst: float = 0.0
    worst_element: Element | None = None
    """Of the elements beyond the threshold, that with the largest plain error. If there is none, the `worst`."""
    beyond: int = 0
    misplaced: int = 0
    """How many elements are NaN or infinite on one side only, or differently."""
    first_misplaced: Element | None = None
    mean: float = 0.0
    gain: float = 0.0
    """The least-squares g in ``actual = (1 + g) * expected``."""
    gain_uncertainty: float = math.inf
    """The standard error of `gain`, were the errors independent and as large as the noise."""
    relative_rms: float = 0.0
    """RMS of the plain error over RMS of the expected values."""

    @property
    def rms(self) -> float:
        return float(np.sqrt(np.mean(self.row_rms**2)))


def pairs(actual: Tensor, expected: Tensor) -> Iterator[tuple[slice, Any, Any, Any]]:
    """For each chunk of two matrices: its rows, the errors, the expected values, and where non-finite ones differ."""
    xp = tensors.namespace(actual)
    for part in tensors.chunks(actual):
        with np.errstate(invalid="ignore"):
            got = tensors.wide(actual[part])
            wanted = tensors.wide(expected[part], got)
            error = got - wanted
        misplaced = None
        if not bool((finite := xp.isfinite(error)).all()):
            misplaced = ~(finite | (got == wanted) | (xp.isnan(got) & xp.isnan(wanted)))
            error = xp.where(finite, error, 0.0)
            wanted = xp.where(finite, wanted, 0.0)
        yield part, error, wanted, misplaced


def scan(actual: Tensor, expected: Tensor, noise: Noise, threshold: float = math.inf) -> Scan:
    """The errors of one matrix against another, in units of `noise`."""
    xp = tensors.namespace(actual)
    host = tensors.to_host
    height, width = actual.shape
    result = Scan(np.zeros(height), np.zeros(width), np.zeros(height, bool), np.zeros(width, bool))
    row_noise, column_factor = (tensors.wide(array, actual) for array in (noise.rows, noise.columns))
    sums = np.zeros(5)
    largest = 0.0

    def element(part: slice, offset: object) -> Element:
        row, column = divmod(part.start * width + int(offset), width)  # type: ignore[call-overload]
        values = (float(tensors.wide(matrix[row, column : column + 1])[0]) for matrix in (actual, expected))
        return Element(row * width + column, *values)

    for part, error, wanted, misplaced in pairs(actual, expected):
        scale = xp.maximum(row_noise[part, None] * column_factor, noise.relative * abs(wanted))
        with np.errstate(over="ignore"):
            units = error / scale
            signal = wanted / scale
            squares = units * units
            sums += [
                float(term.sum()) for term in (units, units * signal, signal * signal, error * error, wanted * wanted)
            ]
        result.row_rms[part] = host(squares.sum(1))
        result.column_rms += host(squares.sum(0))
        hit = squares > threshold**2
        count = int(hit.sum())
        result.beyond += count
        if (worst := math.sqrt(float(squares.max()))) > result.worst:
            result.worst = worst
            result.worst_element = result.worst_element if result.beyond else element(part, squares.argmax())
        if count and (damage := float((abs(error) * hit).max())) > largest:
            largest = damage
            result.worst_element = element(part, (abs(error) * hit).argmax())
        if misplaced is not None and bool(misplaced.any()):
            result.misplaced += int(misplaced.sum())
            result.first_misplaced = result.first_misplaced or element(part, (misplaced * 1).argmax())
            hit |= misplaced
        result.rows_hit[part] = host(hit.any(1))
        result.columns_hit |= host(hit.any(0))

    result.row_rms = np.sqrt(result.row_rms / width)
    result.column_rms = np.sqrt(result.column_rms / height)
    total, product, signal_energy, error_energy, energy = map(float, sums)
    result.mean = total / (height * width)
    if signal_energy:
        result.gain = product / signal_energy
        result.gain_uncertainty = signal_energy**-0.5
    if error_energy:
        result.relative_rms = math.sqrt(error_energy / energy) if energy else math.inf
    return result
