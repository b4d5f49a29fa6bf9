"""What the rules for the noise share: how far a correct kernel may be from each exact value.

Every tensor has a noise beside its values: for each element, the RMS of its error. A node passes on the noise of its
inputs, and adds that of its own rounding. So a mask of -65,504 widens no budget but its own, and a comparison may fall
either way just where its operands are within their noise of each other.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from trtconform.model.arithmetic import Arithmetic
from trtconform.ops.arrays import DeviceArray, is_representable
from trtconform.ops.estimates import REACH, UNKNOWN, Unrounded, is_continuous, storage_of, underflow_of
from trtconform.ops.operands import Operands
from trtconform.ops.registry import of


@dataclass(frozen=True, kw_only=True)
class Call:
    """One node with its exact inputs and results, and the noise of its inputs."""

    node: ir.Node
    opset: int
    attributes: Mapping[str, Any]
    compute: Callable[..., Sequence[Any]]
    dtype: ir.DataType | None
    """The type in which the engine has the first result."""
    rounding: float
    """The noise of one rounding to that type, as a share of the value."""
    input_rounding: float
    values: list[Any]
    noises: list[Any]
    """None for an input that is exact."""
    unrounded: Unrounded | None
    """What the first input was quantized from."""
    results: Sequence[Any]
    arithmetic: Arithmetic
    tf32: bool

    @property
    def result(self) -> np.ndarray:
        return self.results[0]

    @property
    def noisy(self) -> list[int]:
        """The positions of the inputs that are not exact."""
        return [index for index, noise in enumerate(self.noises) if noise is not None]

    def noise(self, index: int) -> Any:
        """The noise of an input, as zeros if it is exact."""
        return zeros_like(self.values[index]) if self.noises[index] is None else self.noises[index]

    def has_input(self, index: int) -> bool:
        return index < len(self.values) and self.values[index] is not None

    def replacing(self, changed: dict[int, Any]) -> Sequence[Any]:
        """The results with other values for some inputs."""
        return self.compute(*(changed.get(index, value) for index, value in enumerate(self.values)))

    def terms(self) -> int:
        return Operands(self.node, self.opset, self.values, self.result).padded_terms()


class Approximation(NamedTuple):
    """The error of a function's common kernels, as the repeats of the rounded run add it to the result."""

    amplitude: float
    tanh: float = 0.0
    """The amplitude that a relative error of 1 in its fp32 tanh makes, if it has one."""
    envelope: Callable[[Any, ir.Value], ir.Value] | None = None
    """Given a maker of nodes and the input, it makes what the error is in proportion to."""


def zeros_like(array: Any) -> Any:
    """Zeros in float64, for a sequence too."""
    if isinstance(array, list):
        return [zeros_like(item) for item in array]
    return np.zeros_like(array, np.float64)


def in_float64(array: np.ndarray) -> np.ndarray:
    """The array where it is, on the host or on a device."""
    return array.astype(np.float64, copy=False)


def stored(call: Call, variance: Any, roundings: Any = 1.0) -> np.ndarray:
    """The noise of a result that has this variance before it is rounded."""
    own = roundings * np.square(call.rounding * call.result) + underflow_of(call.dtype) ** 2
    return np.sqrt(variance + own)


def stored_unless_exact(call: Call, variance: Any, roundings: Any = 1.0) -> Any:
    """Masks and positions are whole numbers in a float type, and arithmetic on them is exact."""
    if not is_continuous(call.result):
        return np.sqrt(variance)
    noise = stored(call, variance, roundings)
    if not isinstance(variance, DeviceArray) and np.all(variance):
        return noise
    fits = is_representable(call.result, storage_of(call.dtype))
    return np.where(fits & (variance == 0), 0.0, noise)


def _swings(call: Call) -> list[np.ndarray]:
    """For each noisy input, how far the result moves when that input is off by as much as it may be."""
    exact = in_float64(call.result)
    swings = []
    for index in call.noisy:
        if not is_continuous(call.values[index]):
            in_doubt = call.noises[index] > 0
            if not of(call.node).pointwise:
                in_doubt = in_doubt.any()
            swings.append(in_doubt * (1.0 if call.result.dtype == bool else UNKNOWN))
            continue
        reach = REACH * call.noises[index]
        low, high = (in_float64(call.replacing({index: call.values[index] + sign * reach})[0]) for sign in (-1, 1))
        swings.append(np.fmax(np.abs(low - exact), np.abs(high - exact)))
    return swings


def passed_on(call: Call) -> Any:
    """The variance that the noise of the inputs gives the result of a monotone function."""
    return sum(np.square(swing / REACH) for swing in _swings(call))


def of_discrete(call: Call) -> Any:
    """The rule for a result that jumps."""
    return sum(_swings(call))


def of_selection(call: Call) -> Any:
    """The rule for a result that is one of the operands, and so is not rounded."""
    return np.sqrt(passed_on(call)) if is_continuous(call.result) else of_discrete(call)


def of_function(call: Call) -> Any:
    """The rule for a smooth function whose error is in proportion to its value."""
    return stored(call, passed_on(call), 2) if is_continuous(call.result) else of_discrete(call)


def of_saturating(call: Call) -> Any:
    """The rule for a function that is computed as a difference from 1, or from a fast tanh: its error is absolute."""
    return stored(call, passed_on(call) + max(call.rounding, call.arithmetic.tanh_noise) ** 2)


def of_average(call: Call, *, divides: bool = True) -> Any:
    """The rule for a mean of some of the values or, unless it `divides`, for their sum."""
    if not is_continuous(call.result):
        return NotImplemented
    terms = call.terms()
    accumulation = running_sum(call, terms) + call.rounding**2
    variance = call.replacing({0: np.square(call.noise(0)) + accumulation * np.square(call.values[0])})[0]
    if divides:
        variance = variance / terms
    return stored(call, variance + (accumulation + shared_error(call) ** 2) * np.square(call.result))


def running_sum(call: Call, terms: int) -> float:
    """The variance that the roundings of a running sum add, as a share of the sum of its terms' squares."""
    variance = call.arithmetic.FP32_NOISE**2 * terms / 2
    if call.dtype == ir.DataType.FLOAT16:
        variance += call.rounding**2 * call.arithmetic.fp16_roundings(terms)
    return variance


def shared_error(call: Call) -> Any:
    """The relative error that all terms of a sum may have in common, which does not average out."""
    if call.noises[0] is None:
        return 0.0
    noise, size = (np.square(values).reshape(1, -1).sum(1).reshape(()) for values in (call.noises[0], call.values[0]))
    return np.fmin(np.sqrt(noise / size), 8 * call.rounding) / 2
