"""Equal batch rows must give equal outputs, wherever the oracle's do."""

import numpy as np

from trtconform._util import tensors
from trtconform.compare.expected import Expectation, ExpectedOutput
from trtconform.compare.scan import row_width


def equal_axes(expectation: Expectation, rows: int) -> dict[str, int]:
    """By output, an axis of `rows` along which the oracle's values do not change."""
    found = {}
    for name, expected in expectation.outputs.items():
        shown, axes = summary(expected)
        for axis in (at for at in range(axes) if expected.shape[at] == rows and shown.size):
            size = np.abs(shown[np.isfinite(shown)]).max(initial=0)
            if np.allclose(shown, shown.take([0], axis), rtol=1e-6, atol=1e-7 * size, equal_nan=True):
                found[name] = axis
                break
    return found


def summary(expected: ExpectedOutput) -> tuple[np.ndarray, int]:
    """The values or, of a sketch, a few sums for each row; and how many of the output's axes that has."""
    if expected.sketch is None:
        return tensors.wide(tensors.to_host(expected.values)), len(expected.shape)
    shape = expected.shape
    width = row_width(shape)
    axes = next(at for at in range(len(shape), -1, -1) if np.prod(shape[at:]) == width)
    if len(expected.sketch.projections) != np.prod(shape[:axes]):
        return np.empty(0), 0
    return expected.sketch.projections.reshape(*shape[:axes], -1), axes
