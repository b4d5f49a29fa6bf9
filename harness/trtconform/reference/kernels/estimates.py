"""What is known of a tensor before the engine's is looked at."""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from trtconform._util import tensors
from trtconform.reference.kernels.arrays import is_array

REACH = 12.0
"""In units of its noise, how far off one element may be."""
UNKNOWN = 1e60
"""The noise of an element that may be anything. Unlike infinity, it can be multiplied by zero."""


class Unrounded(NamedTuple):
    """What a QuantizeLinear rounds, in units of its scale."""

    values: Any
    """With the zero point added, and saturated."""
    noise: Any
    step: Any
    """For each element, the distance between the two values of the quantized type that it lies between."""

    @classmethod
    def of(cls, quotient: Any, noise: Any, dtype: np.dtype) -> "Unrounded":
        """`quotient` is not saturated yet."""
        limits: Any = ml_dtypes.finfo(dtype) if tensors.is_float(dtype) else ml_dtypes.iinfo(dtype)
        values = np.minimum(np.maximum(quotient, float(limits.min)), float(limits.max))
        noise = np.where(np.abs(quotient - values) > REACH * noise, 0.0, noise)
        if not tensors.is_float(dtype):
            return cls(values, noise, 1.0)
        exponent = np.floor(np.log2(np.maximum(np.abs(values), float(limits.smallest_normal))))
        return cls(values, noise, np.exp2(exponent - limits.nmant))

    def excess(self, quantized: Any) -> Any:
        """How far each element would have to move, to be rounded to that of `quantized`."""
        distance = quantized - self.values
        return np.sign(distance) * np.maximum(np.abs(distance) - self.step / 2, 0.0)

    def margin(self) -> Any:
        """How far each element is from the nearest edge between two steps."""
        return np.abs(self.values / self.step % 1.0 - 0.5) * self.step


class Estimate(NamedTuple):
    """A tensor in float64, or in its own type if that is discrete."""

    values: Any
    noise: Any = None
    """None if an engine must have just these values. For a discrete tensor, by how much an element may tip."""
    unrounded: Unrounded | None = None
    """For the result of a QuantizeLinear."""


def is_continuous(array: Any) -> bool:
    """Whether the engine has this tensor in a float type of 16 bits or more."""
    return is_array(array) and array.dtype == np.float64
