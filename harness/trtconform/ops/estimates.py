"""What is known of a tensor before the engine's is looked at."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import onnx_ir as ir

from trtconform._util import tensors
from trtconform.model.arithmetic import Arithmetic
from trtconform.model.precision import HALF_PRECISIONS
from trtconform.ops.arrays import is_array

REACH = 12.0
"""In units of its noise, how far off one element may be."""
UNKNOWN = 1e60
"""The noise of an element that may be anything. Unlike infinity, it can be multiplied by zero."""

_HALVES = {ir.DataType.from_numpy(precision.dtype): precision for precision in HALF_PRECISIONS}
_STORAGE = {dtype: precision.dtype for dtype, precision in _HALVES.items()}


class Unrounded(NamedTuple):
    """What a QuantizeLinear rounds, in units of its scale."""

    values: Any
    """With the zero point added, and saturated."""
    noise: Any
    spacing: Any
    """For each element, the distance between the two levels of the quantized type that it lies between."""

    @classmethod
    def of(cls, quotient: Any, noise: Any, dtype: np.dtype) -> "Unrounded":
        """`quotient` is not saturated yet."""
        limits = limits_of(dtype)
        values = np.minimum(np.maximum(quotient, float(limits.min)), float(limits.max))
        noise = np.where(np.abs(quotient - values) > REACH * noise, 0.0, noise)
        if not tensors.is_float(dtype):
            return cls(values, noise, 1.0)
        exponent = np.floor(np.log2(np.maximum(np.abs(values), float(limits.smallest_normal))))
        return cls(values, noise, np.exp2(exponent - limits.nmant))

    def excess(self, quantized: Any) -> Any:
        """How far each element would have to move, to be rounded to that of `quantized`."""
        distance = quantized - self.values
        return np.sign(distance) * np.maximum(np.abs(distance) - self.spacing / 2, 0.0)

    def margin(self) -> Any:
        """How far each element is from the nearest edge between two levels."""
        return np.abs(self.values / self.spacing % 1.0 - 0.5) * self.spacing


@dataclass(frozen=True, eq=False, slots=True)
class Estimate:
    """A tensor in float64, or in its own type if that is discrete."""

    values: Any
    noise: Any = None
    """None if an engine must have just these values. For a discrete tensor, how far a near tie may move it."""
    unrounded: Unrounded | None = None
    """For the result of a QuantizeLinear."""

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.values, "shape", ())

    def __getitem__(self, index: Any) -> "Estimate":
        return Estimate(self.values[index], None if self.noise is None else self.noise[index])

    def reshape(self, shape: tuple[int, ...]) -> "Estimate":
        return Estimate(self.values.reshape(shape), None if self.noise is None else self.noise.reshape(shape))


def is_continuous(array: Any) -> bool:
    """Whether the engine has this tensor in a float type of 16 bits or more."""
    return is_array(array) and array.dtype == np.float64


def limits_of(dtype: np.dtype) -> Any:
    """The ``finfo`` or the ``iinfo`` of a type."""
    return ml_dtypes.finfo(dtype) if tensors.is_float(dtype) else ml_dtypes.iinfo(dtype)


def rounding_of(dtype: ir.DataType | None) -> float:
    """The RMS of the relative error with which a result of this type may be stored."""
    return _HALVES[dtype].roundoff / 2 if dtype in _HALVES else Arithmetic.FP32_NOISE


def underflow_of(dtype: ir.DataType | None) -> float:
    """The absolute error with which a tiny result may be stored. Only fp16 has subnormal numbers that all keep."""
    return 2.0**-25 if dtype == ir.DataType.FLOAT16 else float(np.finfo(np.float32).smallest_normal)


def storage_of(dtype: ir.DataType | None) -> np.dtype:
    """NumPy's type for a float tensor."""
    return _STORAGE[dtype] if dtype in _STORAGE else np.dtype(np.float32)
