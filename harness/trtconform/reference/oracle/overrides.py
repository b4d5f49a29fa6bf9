"""Operators that ONNX Runtime and onnx.reference compute wrongly, only as exactly as float32, or far too slowly."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import scipy

from trtconform.reference.oracle.convolution import conv, conv_transpose
from trtconform.reference.oracle.pooling import average_pool, lp_pool, lrn
from trtconform.reference.oracle.quantization import dequantize, quantize
from trtconform.reference.oracle.recurrent import gru, lstm, rnn
from trtconform.reference.oracle.resize import resize

Override = Callable[..., Sequence[np.ndarray]]
EPSILON = float(np.float32(1e-5))  # attributes are float32, and so are their defaults


def _erf(x: np.ndarray) -> list[np.ndarray]:
    return [scipy.special.erf(x).astype(x.dtype)]


def _sigmoid(x: np.ndarray) -> list[np.ndarray]:
    return [scipy.special.expit(x)]


def _swish(x: np.ndarray, *, alpha: float = 1.0) -> list[np.ndarray]:
    return [x * scipy.special.expit(alpha * x)]


def _gelu(x: np.ndarray, *, approximate: str = "none") -> list[np.ndarray]:
    if approximate == "tanh":
        return [x * scipy.special.expit(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))]
    return [x * scipy.special.ndtr(x)]


def _trailing(x: np.ndarray, axis: int) -> tuple[int, ...]:
    return tuple(range(axis % x.ndim, x.ndim))


def _layer_norm(
    x: np.ndarray,
    scale: np.ndarray,
    bias: np.ndarray | None = None,
    *,
    axis: int = -1,
    epsilon: float = EPSILON,
    **_: Any,
) -> list[np.ndarray]:
    mean = x.mean(_trailing(x, axis), keepdims=True)
    inverse = 1 / np.sqrt(x.var(_trailing(x, axis), keepdims=True) + epsilon)
    return [(x - mean) * inverse * scale + (0 if bias is None else bias), mean, inverse]


def _rms_norm(
    x: np.ndarray, scale: np.ndarray, *, axis: int = -1, epsilon: float = EPSILON, **_: Any
) -> list[np.ndarray]:
    return [x / np.sqrt(np.square(x).mean(_trailing(x, axis), keepdims=True) + epsilon) * scale]


def _group_norm(
    x: np.ndarray, scale: np.ndarray, bias: np.ndarray, *, num_groups: int = 0, epsilon: float = EPSILON, **_: Any
) -> list[np.ndarray]:
    """With no `num_groups` it is instance normalization. Scale and bias are by channel or, in opset 18, by group."""
    groups = x.reshape(x.shape[0], num_groups or x.shape[1], -1)
    normal = (groups - groups.mean(-1, keepdims=True)) / np.sqrt(groups.var(-1, keepdims=True) + epsilon)
    return [(normal.reshape(x.shape[0], scale.size, -1) * scale[:, None] + bias[:, None]).reshape(x.shape)]


def _global_average(x: np.ndarray) -> list[np.ndarray]:
    return [x.mean(_trailing(x, 2), keepdims=True)]


def _global_max(x: np.ndarray) -> list[np.ndarray]:
    return [x.max(_trailing(x, 2), keepdims=True)]


def _one_hot(indices: np.ndarray, depth: np.ndarray, values: np.ndarray, *, axis: int = -1) -> list[np.ndarray]:
    classes, wanted = np.arange(int(depth.item())), indices.astype(np.int64)[..., None]
    hot = (wanted == classes) | (wanted == classes - len(classes))
    return [np.moveaxis(np.where(hot, values[1], values[0]), -1, axis)]


def _flat_hardmax(x: np.ndarray, *, axis: int = 1) -> list[np.ndarray]:
    """Before opset 13, Hardmax takes `axis` and all behind it as one."""
    rows = x.reshape(*x.shape[:axis], -1)
    return [(np.arange(rows.shape[-1]) == rows.argmax(-1, keepdims=True)).astype(x.dtype).reshape(x.shape)]


def _shrink(x: np.ndarray, *, bias: float = 0.0, lambd: float = 0.5) -> list[np.ndarray]:
    return [np.where(np.abs(x) > lambd, x - np.sign(x) * bias, 0).astype(x.dtype)]


def _hard_swish(x: np.ndarray) -> list[np.ndarray]:
    return [x * np.clip(x / 6 + 0.5, 0, 1)]


OVERRIDES: dict[str, Override] = {
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "QuantizeLinear": quantize,
    "DequantizeLinear": dequantize,
    "Erf": _erf,
    "Sigmoid": _sigmoid,
    "Swish": _swish,
    "HardSwish": _hard_swish,
    "Shrink": _shrink,
    "Gelu": _gelu,
    "LayerNormalization": _layer_norm,
    "RMSNormalization": _rms_norm,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _group_norm,
    "GlobalAveragePool": _global_average,
    "GlobalMaxPool": _global_max,
    "AveragePool": average_pool,
    "LpPool": lp_pool,
    "LRN": lrn,
    "OneHot": _one_hot,
    "RNN": rnn,
    "GRU": gru,
    "LSTM": lstm,
}


def override(operator: str, opset: int, inputs: Sequence[Any]) -> Override | None:
    """What computes a node in NumPy. None leaves it to the libraries."""
    if operator == "Resize" and opset >= 11 and inputs[0].dtype == np.float64:
        return resize
    if operator == "Hardmax" and opset < 13:
        return _flat_hardmax
    return OVERRIDES.get(operator)


def wrong_in_runtime(node: ir.Node) -> bool:
    """Whether the baseline needs the override too. ONNX Runtime clips no LSTM's cell; 1.23 miscounts uneven pads."""
    operator, given = "" if node.domain else node.op_type, node.attributes
    if operator == "AveragePool" and given.get_int("count_include_pad"):
        return len(set(given.get_ints("pads", ()))) > 1 or given.get_string("auto_pad", "").startswith("SAME")
    return operator == "LSTM" and "clip" in given


REFERENCE_ONLY = frozenset({"Attention"})
"""ONNX Runtime has a double kernel for these, but it is not exact."""

FLOAT32_INSIDE = frozenset({"CausalConvWithState", "DynamicQuantizeLinear", "LinearAttention"})
"""They have no override. The oracle's description says when a graph has one."""
