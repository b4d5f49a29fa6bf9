"""The few operations that must work alike on NumPy arrays and on torch tensors, wherever those live.

torch is never imported here: whoever holds a torch tensor has imported it.
"""

import functools
import hashlib
import sys
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from trtconform._util import resources
from trtconform.target.tensors import fill_byte

Tensor: TypeAlias = Any
Tensors: TypeAlias = Mapping[str, Tensor]

_HOST_CHUNK = 1 << 17
_DEVICE_CHUNK = 1 << 22


def is_torch(tensor: Tensor) -> bool:
    """Whether it is a torch tensor."""
    return type(tensor).__module__.startswith("torch")


def namespace(tensor: Tensor) -> ModuleType:
    """torch or NumPy, whichever the tensor belongs to."""
    return sys.modules["torch"] if is_torch(tensor) else np


def dtype_of(tensor: Tensor) -> np.dtype:
    """Its NumPy type, in the machine's byte order."""
    if not is_torch(tensor):
        return tensor.dtype.newbyteorder("=") if not tensor.dtype.isnative else tensor.dtype
    return _numpy_type(tensor.dtype)


@functools.cache
def _numpy_type(dtype: object) -> np.dtype:
    return dtype_named(str(dtype).removeprefix("torch."))


def dtype_named(name: str) -> np.dtype:
    """The type of this name in NumPy or ml_dtypes."""
    return np.dtype(getattr(ml_dtypes, name, name))


def shapes(arrays: Tensors) -> dict[str, tuple[int, ...]]:
    """Each tensor's shape, by its name."""
    return {name: tuple(array.shape) for name, array in arrays.items()}


def is_float(dtype: np.dtype) -> bool:
    """Also for bf16 and the 8-bit floats."""
    return "float" in dtype.name


def to_host(tensor: Tensor) -> np.ndarray:
    """As a NumPy array."""
    if not is_torch(tensor):
        return np.asarray(tensor)
    raw = tensor.detach().contiguous().reshape(-1).view(sys.modules["torch"].uint8).cpu().numpy()
    return raw.view(dtype_of(tensor)).reshape(tuple(tensor.shape))


def wide(tensor: Tensor, beside: Tensor = None) -> Tensor:
    """`tensor` in float64, of the same kind and on the same device as `beside` (by default, itself)."""
    beside = tensor if beside is None else beside
    if not is_torch(beside):
        return to_host(tensor).astype(np.float64, copy=False)
    torch = sys.modules["torch"]
    if not is_torch(tensor):
        tensor = torch.from_numpy(np.array(tensor, np.float64))
    return tensor.detach().to(beside.device, torch.float64)


def bits(tensor: Tensor) -> Tensor:
    """The same memory as signed integers of the same width."""
    name = f"int{8 * dtype_of(tensor).itemsize}"
    if is_torch(tensor):
        return tensor.view(getattr(sys.modules["torch"], name))
    return tensor.view(np.dtype(name).newbyteorder(tensor.dtype.byteorder))


def chunks(tensor: Tensor) -> Iterator[slice]:
    """Slices of the first axis, small enough that temporaries stay in cache or in a few hundred MiB of a GPU."""
    budget = _DEVICE_CHUNK if is_torch(tensor) else _HOST_CHUNK
    step = max(1, budget // max(1, int(np.prod(tensor.shape[1:]))))
    for start in range(0, tensor.shape[0], step):
        yield slice(start, min(start + step, tensor.shape[0]))


def unwritten(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An array that looks like an output which nothing has written."""
    return np.full(int(np.prod(shape)) * dtype.itemsize, fill_byte(dtype.name), np.uint8).view(dtype).reshape(shape)


def count_unwritten(tensor: Tensor) -> int:
    """How many elements still hold what `unwritten` fills an output with."""
    pattern = int(bits(unwritten((1,), dtype_of(tensor)))[0])
    flat = bits(tensor).reshape(-1)
    return sum(int((flat[part] == pattern).sum()) for part in chunks(flat))


def checksum(tensor: Tensor) -> str:
    """A position-dependent sum of the bits, computed where the tensor lives. Any one changed element changes it."""
    xp = namespace(tensor)
    flat = bits(tensor).reshape(-1)
    total = 0
    for part in chunks(flat):
        weights = xp.arange(part.start, part.stop, dtype=xp.int64, device=flat.device)
        weights = (weights + 1) * 0x2545F4914F6CDD1D
        total += int((flat[part] * ((weights ^ (weights >> 29)) | 1)).sum())
    return f"{dtype_of(tensor).name}{list(tensor.shape)}:{total % 2**64:016x}"


def digest(tensors: Tensors) -> str:
    """SHA-256 of names, types, shapes and values, whatever the order, layout and byte order."""
    sha = hashlib.sha256()
    for name in sorted(tensors):
        array = to_host(tensors[name])
        sha.update(f"{name!r} {dtype_of(array).name} {array.shape}".encode())
        sha.update(np.ascontiguousarray(array, dtype_of(array)).reshape(-1).view(np.uint8).data)
    return sha.hexdigest()


def convert(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Round to another type. Values beyond its range become infinite, as they do on a GPU."""
    array = np.asarray(array)
    if array.size < 16 * resources.CHUNK or array.dtype == dtype or not array.flags.c_contiguous:
        with np.errstate(over="ignore", invalid="ignore"):
            return array.astype(dtype, copy=False)
    flat = array.reshape(-1)
    result = np.empty(flat.size, dtype)
    resources.in_chunks(lambda part: np.copyto(result[part], convert(flat[part], dtype)), flat.size)
    return result.reshape(array.shape)
