"""TensorRT's tensor formats, but for those of DLA."""

from typing import NamedTuple

import numpy as np


class Layout(NamedTuple):
    spatial: int
    """How many axes follow the channels."""
    vector: int
    channels_last: bool
    types: tuple[str, ...]


_HALVES = ("HALF", "BF16")
LAYOUTS = {
    "CHW2": Layout(2, 2, False, _HALVES),
    "CHW4": Layout(2, 4, False, ("INT8",)),
    "CHW32": Layout(2, 32, False, ("INT8", "FLOAT", "HALF")),
    "CDHW32": Layout(3, 32, False, ("INT8", "HALF")),
    "HWC": Layout(2, 1, True, ("FLOAT", "UINT8")),
    "HWC8": Layout(2, 8, True, _HALVES),
    "HWC16": Layout(2, 16, True, ("HALF", "INT8", "FP8")),
    "DHWC": Layout(3, 1, True, ("FLOAT",)),
    "DHWC8": Layout(3, 8, True, _HALVES),
}


def can_have(name: str, kind: str, fixed: tuple[bool, ...]) -> bool:
    layout = LAYOUTS[name]
    return kind in layout.types and len(fixed) > layout.spatial and fixed[-1 - layout.spatial]


def pack(array: np.ndarray, name: str) -> np.ndarray:
    """The elements in the order of memory, with zeros for padding."""
    if name == "LINEAR":
        return array.reshape(-1)
    layout = LAYOUTS[name]
    axis = array.ndim - 1 - layout.spatial
    padding = [(0, -size % layout.vector if index == axis else 0) for index, size in enumerate(array.shape)]
    array = np.pad(array, padding)
    if not layout.channels_last:
        array = array.reshape(*array.shape[:axis], -1, layout.vector, *array.shape[axis + 1 :])
        axis += 1
    return np.moveaxis(array, axis, -1).reshape(-1)


def places(shape: tuple[int, ...], name: str) -> tuple[int, np.ndarray | slice]:
    """How many elements the memory has, and where the tensor's are, in their own order."""
    count = int(np.prod(shape))
    if name == "LINEAR" or not count:
        return count, slice(count)
    numbers = pack(np.arange(1, count + 1).reshape(shape), name)
    return numbers.size, np.argsort(numbers)[numbers.size - count :]
