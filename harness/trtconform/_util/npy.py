"""Reading and writing .npy files that NumPy alone can open."""

import io
from pathlib import Path
from typing import IO

import ml_dtypes
import numpy as np

from trtconform._util import tensors
from trtconform._util.files import open_error, replacing
from trtconform.errors import InputError


def portable(array: tensors.Tensor) -> np.ndarray:
    """The same values in a type that NumPy has: bf16 and the 8-bit floats are widened to float32."""
    host = tensors.to_host(array)
    return host if host.dtype.isbuiltin != 2 else host.astype(np.float32)


def encode(array: np.ndarray) -> bytes:
    """The content of a .npy file."""
    buffer = io.BytesIO()
    np.save(buffer, np.asarray(portable(array), order="C"), allow_pickle=False)
    return buffer.getvalue()


def save(path: Path, array: tensors.Tensor) -> None:
    """Write a .npy file atomically."""
    with replacing(path) as file:
        np.save(file, portable(array), allow_pickle=False)


def load(path: Path) -> np.ndarray:
    """Map a file into memory. Raw two-byte values, which is how ``np.save`` writes bf16, are read as bf16."""
    if problem := open_error(path):
        raise InputError(problem)
    with path.open("rb") as file:
        if file.read(6) != b"\x93NUMPY":
            raise InputError(f"{path} is not a .npy file. Save one array with numpy.save.")
        return read(file, path, mapped=True)


def read(file: IO[bytes], path: Path, *, mapped: bool = False) -> np.ndarray:
    """The array in an open .npy `file`, which is `path` or lies inside it."""
    try:
        file.seek(0)
        if np.lib.format.read_magic(file) == (1, 0):
            *_, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            *_, dtype = np.lib.format.read_array_header_2_0(file)
        if dtype.hasobject:
            raise InputError(f"{path} holds pickled objects, which are never loaded. Save numeric arrays.")
        file.seek(0)
        array = np.load(path, mmap_mode="r") if mapped else np.lib.format.read_array(file)
    except InputError:
        raise
    except Exception as error:  # NumPy's header parser raises tokenizer and syntax errors too
        raise InputError(f"{path} is truncated or damaged ({error!s:.120}). Save or copy it again.") from None
    return numeric(array, path)


def numeric(array: np.ndarray, path: object) -> np.ndarray:
    """An array from the file `path`, in this machine's byte order. Anything but real numbers is refused."""
    if array.dtype == np.dtype("V2"):
        return array.view(ml_dtypes.bfloat16)
    if array.dtype.kind not in "biuf":
        raise InputError(f"{path} holds {array.dtype} values. Save real numbers, integers or booleans.")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
