"""Tensors as bytes, so that the types which NumPy lacks need no other package."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..errors import InputError

KINDS = {
    "FLOAT": "float32",
    "HALF": "float16",
    "BF16": "bfloat16",
    "FP8": "float8_e4m3fn",
    "FP4": "float4_e2m1fn",
    "E8M0": "float8_e8m0fnu",
    "INT4": "int4",
    "INT8": "int8",
    "UINT8": "uint8",
    "INT32": "int32",
    "INT64": "int64",
    "BOOL": "bool",
}
"""By the name of a ``trt.DataType``, the name of that type in NumPy or ml_dtypes."""
_BITS = {"bfloat16": 16, "float8_e4m3fn": 8, "float8_e8m0fnu": 8, "float4_e2m1fn": 4, "int4": 4}
_FLOATS = ("float32", "float16", "bfloat16")


def bits_of(kind: str) -> int:
    """The bits of one value."""
    return _BITS.get(kind) or 8 * np.dtype(kind).itemsize


def byte_count(kind: str, shape: Sequence[int]) -> int:
    """Values of four bits are packed, two to a byte."""
    return (math.prod(shape) * bits_of(kind) + 7) // 8


def fill_byte(kind: str) -> int:
    """What outputs are filled with before a run: for floats a NaN that arithmetic does not produce."""
    return 0xFF if "float" in kind else 0xA5


class Tensor(NamedTuple):
    """A tensor on the host, in row-major order."""

    kind: str
    shape: tuple[int, ...]
    data: np.ndarray
    """Its bytes, along one axis."""

    @classmethod
    def of(cls, array: np.ndarray) -> Tensor:
        """Of an array in the machine's byte order."""
        return cls(array.dtype.name, array.shape, np.ascontiguousarray(array).reshape(-1).view(np.uint8))

    def numpy(self) -> np.ndarray:
        """For bf16 and the types that NumPy has. bf16 is widened to float32."""
        if self.kind == "bfloat16":
            return (self.data.view(np.uint16).astype(np.uint32) << 16).view(np.float32).reshape(self.shape)
        return self.data.view(self.kind).reshape(self.shape)

    def can_become(self, kind: str) -> bool:
        """A plan may take its floats in another precision than the model, and TensorRT 8 has no int64."""
        return self.kind == kind or {self.kind, kind} <= set(_FLOATS) or (self.kind, kind) == ("int64", "int32")

    def converted(self, kind: str, name: str) -> Tensor:
        """In a type that it `can_become`. Floats are rounded to the nearest, and integers have to fit."""
        if kind == self.kind:
            return self
        values = self.numpy()
        if kind == "bfloat16":
            return Tensor(kind, self.shape, Tensor.of(_bfloat16_bits(values)).data)
        with np.errstate(over="ignore"):
            narrow = values.astype(kind)
        if kind == "int32" and not np.array_equal(narrow, values):
            raise InputError(
                f"input {name!r} has values beyond int32, and the engine takes no int64. Use smaller ones."
            )
        return Tensor.of(narrow)


def _bfloat16_bits(values: np.ndarray) -> np.ndarray:
    wide = values.astype(np.float32).reshape(-1)
    bits = wide.view(np.uint32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return np.where(np.isnan(wide), 0x7FC0, rounded).astype(np.uint16)
