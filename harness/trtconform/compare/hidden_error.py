"""The relative error of an output, apart from the large values that would hide it.

A mask's fill, a column of pixel coordinates or an offset that all logits share makes the RMS of an output large, and
so its relative error small, however wrong the other values are.
"""

import math

import numpy as np

from trtconform.compare.parts import FAR_LARGER, energy_of, in_small_slices, look_like_probabilities, where_finite

_UNTOUCHED = 1e-3
"""A value that changes by less than this share is a fill, or is ruled by one."""
_LEAST_VALUES = 8
_LEAST_CLASSES = 16


class HiddenError:
    """Adds up the samples of one output, in each of the views in which its small values count."""

    def __init__(self, are_logits: bool) -> None:
        self._are_logits = are_logits
        self._sums: dict[str, np.ndarray] = {}

    @property
    def error(self) -> float:
        """The largest relative error in a view; 0 if nothing is hidden."""
        return max((math.sqrt(errors / size) for errors, size in self._sums.values() if size), default=0.0)

    def add(self, actual: np.ndarray, expected: np.ndarray) -> None:
        """One sample. Values that are not finite are left to the error of the whole."""
        actual, expected, finite = where_finite(actual, expected)
        if not expected.ndim or not expected.size or look_like_probabilities(expected):
            return
        with np.errstate(over="ignore", invalid="ignore"):
            counts = finite & ~_fills(actual, expected)
            self._add("apart from fills", actual[counts], expected[counts])
            for axis in range(expected.ndim):
                small = counts & in_small_slices(np.where(counts, expected, 0.0), axis)
                self._add(f"apart from large slices along {axis}", actual[small], expected[small])
            if self._are_logits and expected.shape[-1] >= _LEAST_CLASSES:  # a softmax ignores what a row shares
                self._add("centred", _centred(actual, counts), _centred(expected, counts))

    def _add(self, view: str, actual: np.ndarray, expected: np.ndarray) -> None:
        if np.count_nonzero(expected) < _LEAST_VALUES:
            return
        sums = self._sums.setdefault(view, np.zeros(2))
        sums += np.square(actual - expected).sum(), energy_of(expected)


def _fills(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """The values that hardly change, and are far larger than those that do."""
    sizes = np.abs(expected)
    untouched = np.abs(actual - expected) <= _UNTOUCHED * sizes
    if untouched.all():
        return ~untouched
    return untouched & (sizes > FAR_LARGER * np.sqrt(np.square(expected[~untouched]).mean()))


def _centred(logits: np.ndarray, counts: np.ndarray) -> np.ndarray:
    means = np.sum(logits, -1, keepdims=True, where=counts) / np.maximum(counts.sum(-1, keepdims=True), 1)
    return (logits - means)[counts]
