"""Phrases that failure messages share."""

import math

import numpy as np

from trtconform._util import tensors
from trtconform.compare.scan import Element


def count_of(count: int, total: int, things: str = "values") -> str:
    """A count with its total and its percentage."""
    return f"{count:,} of {total:,} {things} ({100 * count / total:.3g}%)"


def describe(element: Element, shape: tuple[int, ...]) -> str:
    """An element's index and values."""
    index = [int(place) for place in np.unravel_index(element.position, shape)]
    got, wanted = (
        f"{value:.9g}" if isinstance(value, float) else value for value in (element.actual, element.expected)
    )
    return f"at {index}, got {got}, expected {wanted}"


def unwritten_line(actual: tensors.Tensor) -> list[str]:
    """A hint, if part of an output still holds what its buffer was filled with."""
    count = tensors.count_unwritten(actual)
    total = math.prod(actual.shape)
    by_chance = total / 100 if tensors.dtype_of(actual) in (np.int8, np.uint8) else 0
    if count <= by_chance:
        return []
    return [f"pattern: never written: {count_of(count, total)} still hold what the buffer was filled with"]
