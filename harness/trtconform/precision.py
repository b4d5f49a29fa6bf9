"""The precisions that a graph can be tested in."""

from __future__ import annotations

from enum import StrEnum
from typing import TYPE_CHECKING

from trtconform.errors import InputError

if TYPE_CHECKING:
    import numpy as np


class Precision(StrEnum):
    """A precision that a graph can be tested in: ``fp32``, ``tf32``, ``fp16`` or ``bf16``. It equals its name.

    Example:
        >>> Precision.parse("FP16") == "fp16", Precision.FP16.dtype
        (True, dtype('float16'))
    """

    FP32 = "fp32"
    TF32 = "tf32"
    FP16 = "fp16"
    BF16 = "bf16"

    @classmethod
    def parse(cls, name: str) -> Precision:
        """From its name, in any letter case."""
        try:
            return cls(str(name).strip().lower())
        except ValueError:
            raise InputError(f"unknown precision {name!r}. Use one of {', '.join(cls)}.") from None

    @property
    def dtype(self) -> np.dtype:
        """The type in which tensors are stored."""
        import ml_dtypes
        import numpy as np

        return np.dtype({"fp16": np.float16, "bf16": ml_dtypes.bfloat16}.get(self, np.float32))

    @property
    def roundoff(self) -> float:
        """The largest relative error of one rounding."""
        return 2.0 ** -{"fp32": 24, "tf32": 11, "fp16": 11, "bf16": 8}[self]


DEFAULT_PRECISIONS = (Precision.FP32, Precision.FP16, Precision.BF16)
