"""Finding the values of an output that large neighbours would hide: logits beside a mask's fill, scores by boxes."""

import math

import numpy as np

from trtconform._util import tensors
from trtconform._util.tensors import Tensor
from trtconform.compare.scan import as_rows

_LEAST_GAP = 16.0
_CHANCE = 1e-9
"""Of a gap that wide among values of one kind."""
_COLUMN_RATIO = 8.0
_LEAST_HEIGHT = 8


def small_values(oracle: Tensor) -> np.ndarray | None:
    """A mask in the layout of `as_rows`, or None if all values are of one kind."""
    rows = as_rows(oracle)
    mask = np.zeros(tuple(rows.shape), bool)
    for part in tensors.chunks(rows):
        if not tensors.is_torch(rows) or _may_have_a_gap(rows[part]):
            mask[part] = _below_a_gap(tensors.to_host(_sizes(rows[part])))
    if oracle.ndim > 1:
        by_column = mask.reshape(-1, oracle.shape[-1])
        by_column[:, _small_columns(oracle.reshape(by_column.shape))] = True
    return mask if mask.any() else None


def select(matrix: Tensor, mask: np.ndarray) -> Tensor:
    """`matrix` with zeros outside `mask`."""
    if not tensors.is_torch(matrix):
        return np.where(mask, matrix, np.zeros((), matrix.dtype))
    return matrix.masked_fill(tensors.namespace(matrix).from_numpy(~mask).to(matrix.device), 0)


def _sizes(values: Tensor) -> Tensor:
    return tensors.namespace(values).nan_to_num(abs(tensors.wide(values)), posinf=0.0)


def _may_have_a_gap(rows: Tensor) -> bool:
    """For torch tensors, a test that leaves them on their device."""
    ordered = _sizes(rows).sort(1).values
    lower = ordered[:, :-1]
    ratios = (ordered[:, 1:] / lower).masked_fill(lower == 0, 1)
    return bool(((ratios >= _LEAST_GAP / 2) & ((lower > 0).cumsum(1) * ratios.log() > -math.log(_CHANCE) - 1)).any())


def _below_a_gap(sizes: np.ndarray) -> np.ndarray:
    """In each row, what lies below the highest gap. By chance, k values lie a factor g below the rest once in g**k."""
    ordered = np.sort(sizes, 1)
    lower = ordered[:, :-1]
    with np.errstate(over="ignore"):
        row, place = np.nonzero((lower > 0) & (ordered[:, 1:] >= _LEAST_GAP * lower))
        magnitude = np.sqrt(np.mean(sizes**2, 1))
    top = lower[row, place]
    count = place + 1 - (sizes == 0).sum(1)[row]
    real = count * (np.log(ordered[row, place + 1]) - np.log(top)) > -math.log(_CHANCE)
    hidden = real & (magnitude[row] > 2 * top)
    limits = np.full(len(sizes), -1.0)
    np.maximum.at(limits, row[hidden], top[hidden])
    return sizes <= limits[:, None]


def _small_columns(matrix: Tensor) -> np.ndarray:
    """A column that is mostly zeros is not small: a ReLU has cut it off."""
    height, width = matrix.shape
    energy, zeros = np.zeros((2, width))
    for part in tensors.chunks(matrix):
        sizes = _sizes(matrix[part])
        with np.errstate(over="ignore"):
            energy += tensors.to_host((sizes**2).sum(0))
        zeros += tensors.to_host((sizes == 0).sum(0))
    return (_COLUMN_RATIO**2 * energy < energy.mean()) & (2 * zeros < height) & (height >= _LEAST_HEIGHT)
