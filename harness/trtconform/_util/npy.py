"""Reading and writing .npy files that NumPy alone can open."""

import io
from pathlib import Path

import ml_dtypes
import numpy as np

from trtconform import tensors
from trtconform._util.files import open_error, replacing
from trtconform.errors import InputError


def portable(array: tensors.Tensor) -> np.ndarray:
    """The same values in a type that NumPy has: bf16 and the 8-bit floats are widened to float32."""
    host = tensors.to_host(array)
    return host if host.dtype.isbuiltin != 2 else host.astype(np.float32)


def encode(array: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, np.asarray(portable(array), order="C"), allow_pickle=False)
    return buffer.getvalue()


def save(path: Path, array: tensors.Tensor) -> None:
    with replacing(path) as file:
        np.save(file, portable(array), allow_pickle=False)


def load(path: Path) -> np.ndarray:
    """Map a file into memory. Raw two-byte values, which is how ``np.save`` writes bf16, are read as bf16."""
    if problem := open_error(path):
        raise InputError(problem)
    with path.open("rb") as file:
        if file.read(6) != b"\x93NUMPY":
            raise InputError(f"{path} is not a .npy file. Save one array with numpy.save.")
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except Exception as error:  # NumPy's header parser raises tokenizer and syntax errors too
        if "Python objects" in str(error):
            raise InputError(f"{path} holds pickled objects, which are never loaded. Save a numeric array.") from None
        raise InputError(f"{path} is truncated or damaged ({error}). Save or copy it again.") from None
    return numeric(array, path)


def numeric(array: np.ndarray, path: object) -> np.ndarray:
    if array.dtype == np.dtype("V2"):
        return array.view(ml_dtypes.bfloat16)
    if array.dtype.kind not in "biuf":
        raise InputError(f"{path} holds {array.dtype} values. Save real numbers, integers or booleans.")
    return array
