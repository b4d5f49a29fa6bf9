"""A summary of a large output that fits in a golden and still depends on every element."""

from dataclasses import dataclass

import numpy as np

from trtconform import seeded
from trtconform._util import tensors
from trtconform._util.tensors import Tensor

PROJECTIONS = 3
MOST_GROUPS = 57_344
_SAMPLED_VALUES = 1 << 15


@dataclass(frozen=True)
class Sketch:
    """A few whole rows, and sums over all elements."""

    rows: np.ndarray
    """The rows at `sampled_rows`, whole."""
    projections: np.ndarray
    """For each group of rows, a few sums of all its elements with random signs."""

    @classmethod
    def of(cls, matrix: Tensor) -> "Sketch":
        height, width = matrix.shape
        rows = tensors.to_host(tensors.wide(matrix[sampled_rows(height, width).tolist()]))
        return cls(rows, sum_groups(project(matrix) * _signs("rows", height)))


def sampled_rows(height: int, width: int) -> np.ndarray:
    """Evenly spread, with the first and the last."""
    count = min(height, max(2, _SAMPLED_VALUES // width))
    return np.arange(count) * (height - 1) // max(1, count - 1)


def group_size(height: int) -> int:
    """How many rows share their sums."""
    return -(-height // MOST_GROUPS)


def sum_groups(values: np.ndarray) -> np.ndarray:
    """The sum of each group of rows."""
    return np.add.reduceat(values, np.arange(0, len(values), group_size(len(values))))


def project(matrix: Tensor) -> np.ndarray:
    """Scaled so that errors of RMS e in a row give errors of RMS e in its projections."""
    height, width = matrix.shape
    directions = tensors.wide(_signs("columns", width) / np.sqrt(width), matrix)
    projections = np.empty((height, PROJECTIONS))
    with np.errstate(invalid="ignore"):
        for part in tensors.chunks(matrix):
            projections[part] = tensors.to_host(tensors.wide(matrix[part]) @ directions)
    return projections


def _signs(purpose: str, count: int) -> np.ndarray:
    """Part of the golden format: changing these makes every stored sketch wrong."""
    if purpose == "rows" and group_size(count) == 1:
        return np.ones((count, PROJECTIONS))
    return np.where(seeded.normal(f"sketch/{purpose}", (count, PROJECTIONS)) < 0, -1.0, 1.0)
