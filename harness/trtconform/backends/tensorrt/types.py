"""TensorRT's tensor types as NumPy's, and arrays to and from the plain bytes that `target` works with."""

import math

import numpy as np

from trtconform._util import tensors
from trtconform.errors import InputError
from trtconform.target.tensors import KINDS, Tensor, bits_of

DTYPES = {name: tensors.dtype_named(kind) for name, kind in KINDS.items()}
"""By the name of the ``trt.DataType``."""


def type_name(dtype: np.dtype) -> str:
    """The name of a NumPy type in ``trt.DataType``."""
    if name := next((name for name, each in DTYPES.items() if each == dtype), None):
        return name
    raise InputError(f"TensorRT has no {dtype} tensors. Use one of {', '.join(map(str, DTYPES.values()))}.")


def to_target(array: np.ndarray) -> Tensor:
    """Its bytes, as TensorRT packs them."""
    tensor = Tensor.of(array.astype(tensors.dtype_of(array), copy=False))
    if tensor.kind not in KINDS.values() or bits_of(tensor.kind) > 4:
        return tensor
    halves = np.pad(tensor.data & 0xF, (0, tensor.data.size % 2))
    return tensor._replace(data=halves[::2] | halves[1::2] << 4)


def from_target(tensor: Tensor) -> np.ndarray:
    """The reverse of `to_target`."""
    data = tensor.data
    if bits_of(tensor.kind) == 4:
        data = np.stack([data & 0xF, data >> 4], axis=1).reshape(-1)[: math.prod(tensor.shape)]
    return data.view(tensors.dtype_named(tensor.kind)).reshape(tensor.shape)


def all_to_target(arrays: tensors.Tensors) -> dict[str, Tensor]:
    """`to_target` of each."""
    return {name: to_target(array) for name, array in arrays.items()}


def all_from_target(named: tensors.Tensors) -> dict[str, np.ndarray]:
    """`from_target` of each."""
    return {name: from_target(tensor) for name, tensor in named.items()}
