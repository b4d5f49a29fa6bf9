"""Index outputs, which may differ where the ranked values tie."""

import numpy as np

from trtconform.compare.expected import Ties


def forgive(actual: np.ndarray, expected: np.ndarray, ties: Ties) -> np.ndarray:
    """`expected`, with the indices of `actual` wherever those are as good."""
    layout = list(ties.scores.shape)
    layout[ties.axis] = -1
    got, wanted = (each.reshape(layout).astype(np.int64) for each in (actual, expected))
    valid = (got >= 0) & (got < ties.scores.shape[ties.axis])
    distinct = (np.diff(np.sort(got, ties.axis), axis=ties.axis) != 0).all(ties.axis, keepdims=True)
    indices = np.where(valid, got, 0), wanted
    chosen, best = (np.take_along_axis(ties.scores, each, ties.axis) for each in indices)
    margin = np.minimum(*(np.take_along_axis(ties.margins, each, ties.axis) for each in indices))
    with np.errstate(invalid="ignore"):
        tied = (chosen == best) | (np.abs(chosen - best) <= margin)
    return np.where(valid & distinct & tied, got, wanted).astype(expected.dtype).reshape(expected.shape)
