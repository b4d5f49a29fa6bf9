"""The precisions that a graph can be tested in."""

from __future__ import annotations

from collections.abc import Iterator
from enum import EnumType, StrEnum
from typing import TYPE_CHECKING, Any, NamedTuple

from trtconform.errors import InputError

if TYPE_CHECKING:
    import numpy as np


class _Float(NamedTuple):
    storage: str
    """The name of its type in NumPy or ml_dtypes."""
    bits: int
    """The significant ones, of a product's operands."""
    ceiling: float


class _Quantized(NamedTuple):
    storage: str
    compute: str
    """The precision of the rest of the graph."""


_FLOATS = {
    "fp32": _Float("float32", bits=24, ceiling=1e-3),
    "tf32": _Float("float32", bits=11, ceiling=3e-2),
    "fp16": _Float("float16", bits=11, ceiling=3e-2),
    "bf16": _Float("bfloat16", bits=8, ceiling=1e-1),
}
_QUANTIZED = {
    "fp8": _Quantized("float8_e4m3fn", compute="fp16"),
    "int8": _Quantized("int8", compute="fp16"),
    "int4": _Quantized("int4", compute="fp16"),
}


class _ListsUnquantized(EnumType):
    """A test that is parametrized with ``list(Precision)`` has not asked for its model to be quantized."""

    def __iter__(cls) -> Iterator[Any]:
        precisions: Iterator[Any] = super().__iter__()
        return (precision for precision in precisions if not precision.quantized)

    def __len__(cls) -> int:
        return sum(1 for _ in cls)


class Precision(StrEnum, metaclass=_ListsUnquantized):
    """A precision that a graph can be tested in. It equals its name.

    ``fp32``, ``tf32``, ``fp16`` and ``bf16`` are the graph's floating-point type. With ``fp8``, ``int8`` and ``int4``
    its products are quantized, and the rest computes in fp16. Iterating over the class gives the first four.

    Example:
        >>> Precision.parse("FP16") == "fp16", Precision.FP16.dtype
        (True, dtype('float16'))
    """

    FP32 = "fp32"
    TF32 = "tf32"
    FP16 = "fp16"
    BF16 = "bf16"
    FP8 = "fp8"
    INT8 = "int8"
    INT4 = "int4"

    @classmethod
    def parse(cls, name: str) -> Precision:
        """From its name, in any letter case."""
        try:
            return cls(str(name).strip().lower())
        except ValueError:
            raise InputError(f"unknown precision {name!r}. Use one of {', '.join(ALL_PRECISIONS)}.") from None

    @property
    def quantized(self) -> bool:
        """Whether it is fp8, int8 or int4."""
        return self in _QUANTIZED

    @property
    def compute(self) -> Precision:
        """The precision of all that is not quantized."""
        return Precision(_QUANTIZED[self].compute) if self.quantized else self

    @property
    def dtype(self) -> np.dtype:
        """The type in which floating-point tensors are stored."""
        return _numpy_type(_FLOATS[self.compute].storage)

    @property
    def operand_dtype(self) -> np.dtype:
        """The type in which the operands of products are stored: the quantized one, if there is one."""
        return _numpy_type(_QUANTIZED[self].storage) if self.quantized else self.dtype

    @property
    def roundoff(self) -> float:
        """The largest relative error of one rounding."""
        return 2.0 ** -_FLOATS[self.compute].bits

    @property
    def ceiling(self) -> float:
        """The RMS error, as a share of the exact values' RMS, above which no output passes."""
        return _FLOATS[self.compute].ceiling


def _numpy_type(name: str) -> np.dtype:
    from trtconform._util.tensors import dtype_named  # pytest imports this module at its start, and needs no NumPy

    return dtype_named(name)


DEFAULT_PRECISIONS = (Precision.FP32, Precision.FP16, Precision.BF16)
HALF_PRECISIONS = tuple(precision for precision in Precision if _FLOATS[precision].storage != "float32")
QUANTIZED_PRECISIONS = tuple(map(Precision, _QUANTIZED))
ALL_PRECISIONS: tuple[Precision, ...] = (*Precision, *QUANTIZED_PRECISIONS)
