"""The precisions that a graph can be tested in."""

from __future__ import annotations

from collections.abc import Iterator
from enum import EnumType, StrEnum
from typing import TYPE_CHECKING, Any

from trtconform.errors import InputError

if TYPE_CHECKING:
    import numpy as np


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
        return self in QUANTIZED_PRECISIONS

    @property
    def compute(self) -> Precision:
        """The precision of all that is not quantized."""
        return Precision.FP16 if self.quantized else self

    @property
    def dtype(self) -> np.dtype:
        """The type in which floating-point tensors are stored."""
        import ml_dtypes
        import numpy as np

        return np.dtype({"fp16": np.float16, "bf16": ml_dtypes.bfloat16}.get(self.compute, np.float32))

    @property
    def roundoff(self) -> float:
        """The largest relative error of one rounding."""
        return 2.0 ** -{"fp32": 24, "tf32": 11, "fp16": 11, "bf16": 8}[self.compute]


DEFAULT_PRECISIONS = (Precision.FP32, Precision.FP16, Precision.BF16)
QUANTIZED_PRECISIONS = (Precision.FP8, Precision.INT8, Precision.INT4)
ALL_PRECISIONS: tuple[Precision, ...] = (*Precision, *QUANTIZED_PRECISIONS)
