"""Arithmetic and elementary functions, element by element."""

import functools
import math
from typing import Any

import numpy as np

from trtconform.ops.axes import alike
from trtconform.ops.estimates import is_continuous
from trtconform.ops.noise import (
    Call,
    of_discrete,
    of_function,
    of_saturating,
    of_selection,
    passed_on,
    stored,
    stored_unless_exact,
)
from trtconform.ops.operands import broadcast_rows
from trtconform.ops.registry import register

pointwise = functools.partial(register, pointwise=True, axes=alike, rows=broadcast_rows)


def _sum(call: Call) -> Any:
    """Adding an exact zero, as most of a mask is, rounds nothing."""
    exact = [values for values, noise in zip(call.values, call.noises, strict=True) if noise is None]
    roundings = exact[0] != 0 if len(exact) == 1 else 1.0
    return stored_unless_exact(call, sum(np.square(call.noises[index]) for index in call.noisy), roundings)


def _sum_of_many(call: Call) -> Any:
    terms = [np.square(call.noise(index)) + np.square(call.rounding * term) for index, term in enumerate(call.values)]
    return stored(call, sum(terms)) if is_continuous(call.result) else NotImplemented


def _multiplication(call: Call) -> Any:
    variance = sum(np.square(call.noises[index] * call.values[1 - index]) for index in call.noisy)
    if len(call.noisy) == 2:
        variance = variance + np.square(call.noises[0] * call.noises[1])
    return stored_unless_exact(call, variance, 0.0 if _is_power_of_two(call, 1) else 1.0)


def _is_power_of_two(call: Call, index: int) -> bool:
    """Whether an operand is one exact number, by which scaling rounds nothing."""
    operand = call.values[index]
    return call.noises[index] is None and operand.size == 1 and abs(math.frexp(float(operand.ravel()[0]))[0]) == 0.5


def _division(call: Call) -> Any:
    if not is_continuous(call.result):
        return of_discrete(call)
    divisor = np.abs(call.values[1])
    least = np.maximum(divisor - call.noise(1), 0)
    variance = (np.square(call.noise(0)) + np.square(call.noise(1) * call.result)) / np.square(least)
    return stored(call, variance, 0 if _is_power_of_two(call, 1) else 2)


def _wave(call: Call) -> Any:
    reduction = call.arithmetic.FP32_NOISE * (4 + np.abs(call.values[0]))
    return stored(call, np.square(np.minimum(call.noise(0), 1)) + np.square(reduction))


def _exponential(call: Call, rounding: float) -> Any:
    """The natural logarithm of the result is rounded too, by `rounding`."""
    if not is_continuous(call.result):
        return of_discrete(call)
    exponent = np.nan_to_num(np.log(np.abs(call.result)), posinf=0, neginf=0)
    return stored(call, passed_on(call) + np.square(rounding * exponent * call.result), 2)


pointwise("Add Sub", plain_arithmetic=True, noise=_sum)
pointwise("Sum Mean", noise=_sum_of_many)
pointwise("Mul", plain_arithmetic=True, proportional=True, noise=_multiplication)
pointwise("Div", plain_arithmetic=True, proportional=True, noise=_division)
pointwise("Mod", plain_arithmetic=True)
pointwise("Neg", exact=True, proportional=True, noise=of_selection)
pointwise("Abs Max Min", exact=True, noise=of_selection)
pointwise("Clip", exact=True, monotone=True, noise=of_selection)
pointwise("Sqrt", plain_arithmetic=True, needs_positive=True, noise=of_function)
pointwise("Reciprocal", plain_arithmetic=True, needs_positive=True, proportional=True, noise=of_function)
pointwise("Log", plain_arithmetic=True, needs_positive=True, noise=of_saturating)
pointwise("Exp", plain_arithmetic=True, noise=lambda call: _exponential(call, call.rounding))
pointwise(
    "Pow", plain_arithmetic=True, needs_positive=True, noise=lambda call: _exponential(call, call.arithmetic.FP32_NOISE)
)
pointwise("Sin Cos", periodic=True, noise=_wave)
pointwise("Tan Atan Sinh Cosh Asinh Acosh", noise=of_function)
pointwise("Asin Acos Atanh", needs_fraction=True, noise=of_function)
pointwise("BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor")
