"""Activation functions."""

import functools
import math
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir
import scipy

from trtconform.model.precision import Precision
from trtconform.ops.families.arithmetic import pointwise
from trtconform.ops.noise import (
    Approximation,
    Call,
    of_discrete,
    of_function,
    of_saturating,
    of_selection,
    passed_on,
    stored,
)
from trtconform.ops.registry import RUNTIME_DOMAIN, register

_GELU_IS_ZERO = 5.0


def _erf(x: np.ndarray) -> list[np.ndarray]:
    return [scipy.special.erf(x).astype(x.dtype)]


def _sigmoid(x: np.ndarray) -> list[np.ndarray]:
    """scipy's is slower, and takes a third of a second to import."""
    with np.errstate(over="ignore"):
        return [1 / (1 + np.exp(-x))]


def _swish(x: np.ndarray, *, alpha: float = 1.0) -> list[np.ndarray]:
    return [x * _sigmoid(alpha * x)[0]]


def _gelu(x: np.ndarray, *, approximate: str = "none") -> list[np.ndarray]:
    if approximate == "tanh":
        return [x * _sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))[0]]
    return [x * scipy.special.ndtr(x)]


def _shrink(x: np.ndarray, *, bias: float = 0.0, lambd: float = 0.5) -> list[np.ndarray]:
    return [np.where(np.abs(x) > lambd, x - np.sign(x) * bias, 0).astype(x.dtype)]


def _hard_swish(x: np.ndarray) -> list[np.ndarray]:
    return [x * np.clip(x / 6 + 0.5, 0, 1)]


def _odd(call: Call) -> Any:
    """These saturate too, but are small only near 0, where no kernel is coarser than fp16's own instruction."""
    near_zero = min(call.rounding, Precision.FP16.roundoff / 2)
    return stored(call, passed_on(call) + max(near_zero, call.arithmetic.tanh_noise) ** 2, 2)


def _gated(call: Call) -> Any:
    """The input times a saturating function of it, which may be half of one plus a rounded erf or tanh."""
    of_the_gate = max(call.rounding / 2, call.arithmetic.tanh_noise)
    return stored(call, passed_on(call) + np.square(of_the_gate * call.values[0]), 2)


def _approximate_sigmoid(node: ir.Node, dtype: ir.DataType) -> Approximation:
    """ONNX Runtime's is that far off, however small its value is. TensorRT 8 computes it from the GPU's tanh."""
    return Approximation(Precision.FP32.roundoff, tanh=0.5 if dtype == ir.DataType.FLOAT else 0.0)


def _approximate_tanh(node: ir.Node, dtype: ir.DataType) -> Approximation | None:
    """The GPU's error is in proportion to the value, and shows only in fp32."""
    if dtype != ir.DataType.FLOAT:
        return None
    return Approximation(0.0, tanh=1.0, envelope=lambda op, x: op("Tanh", x))


def _approximate_gelu(node: ir.Node, dtype: ir.DataType) -> Approximation:
    """ONNX defines it by 1 + erf, and each part of that may be rounded."""
    roundoff = float(ml_dtypes.finfo(dtype.numpy()).eps) / 2
    has_tanh = dtype == ir.DataType.FLOAT and node.attributes.get_string("approximate") == "tanh"
    return Approximation(
        roundoff / 4,
        tanh=0.5 if has_tanh else 0.0,
        envelope=lambda op, x: op("Min", op("Abs", x), op.constant(_GELU_IS_ZERO)),
    )


_activation = functools.partial(pointwise, activation=True)
_activation("Relu", monotone=True, proportional=True, noise=of_selection)
_activation("LeakyRelu PRelu Softsign", noise=of_function)
_activation("Softplus Elu Selu Celu", noise=of_saturating)
_activation("HardSigmoid", probabilities=True, noise=of_saturating)
_activation("Sigmoid", probabilities=True, kernel=_sigmoid, noise=of_saturating, approximation=_approximate_sigmoid)
_activation("Tanh", noise=_odd, approximation=_approximate_tanh)
_activation("Erf", kernel=_erf, noise=_odd)
_activation("Gelu", kernel=_gelu, noise=_gated, approximation=_approximate_gelu)
_activation("Swish", kernel=_swish, noise=_gated)
_activation("HardSwish", kernel=_hard_swish, noise=_gated)
_activation("Mish", noise=_gated)
_activation("ThresholdedRelu", noise=of_discrete)
_activation("Shrink", kernel=_shrink)
register("Gelu", domain=RUNTIME_DOMAIN, activation=True)
