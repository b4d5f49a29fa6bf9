"""Casts, comparisons, logic, rankings and selections: the operators whose results jump."""

import functools
from typing import Any

import numpy as np
import onnx_ir as ir

from trtconform._util import tensors
from trtconform.model.precision import Precision
from trtconform.ops.axes import alike
from trtconform.ops.estimates import REACH, is_continuous
from trtconform.ops.families.arithmetic import pointwise
from trtconform.ops.noise import Call, in_float64, of_discrete, stored_unless_exact
from trtconform.ops.operands import Operands
from trtconform.ops.registry import register


def _cast_bf16(operands: Operands) -> list[np.ndarray] | None:
    """ONNX Runtime neither takes nor returns NumPy's bf16."""
    (x,) = operands.values
    target = ir.DataType(operands.attribute("to")).numpy()
    return [tensors.convert(x, target)] if Precision.BF16.dtype in (x.dtype, target) else None


def _flat_hardmax(x: np.ndarray, *, axis: int = 1) -> list[np.ndarray]:
    """Before opset 13, Hardmax takes `axis` and all behind it as one."""
    rows = x.reshape(*x.shape[:axis], -1)
    return [(np.arange(rows.shape[-1]) == rows.argmax(-1, keepdims=True)).astype(x.dtype).reshape(x.shape)]


def _cast(call: Call) -> Any:
    if is_continuous(call.result):
        is_same = is_continuous(call.values[0]) and call.input_rounding == call.rounding
        return stored_unless_exact(call, np.square(call.noise(0)), 0.0 if is_same and call.noisy else 1.0)
    if call.noises[0] is None or not is_continuous(call.values[0]):
        return call.noises[0]
    if call.result.dtype == bool:
        return ((call.noises[0] > 0) & (np.abs(call.values[0]) <= REACH * call.noises[0])) * 1.0
    return of_discrete(call)


def _comparison(call: Call) -> Any:
    if not call.noisy:
        return None
    reach = sum(call.noises[index] * (REACH if is_continuous(call.values[index]) else 1) for index in call.noisy)
    return ((reach > 0) & (np.abs(in_float64(call.values[0]) - in_float64(call.values[1])) <= reach)) * 1.0


def _where(call: Call) -> Any:
    if not call.noisy:
        return None
    noise = np.where(call.values[0], call.noise(1), call.noise(2))
    if call.noises[0] is None:
        return noise
    other = np.abs(in_float64(call.values[1]) - in_float64(call.values[2])) + call.noise(1) + call.noise(2)
    return np.where(call.noises[0] > 0, other, noise)


pointwise(
    "Cast", casts=True, exact=True, proportional=True, jumps=True, to_whole=True, shortcut=_cast_bf16, noise=_cast
)
register("CastLike", casts=True, exact=True, noise=_cast, axes=functools.partial(alike, operands=1))
pointwise("Floor Ceil Round", exact=True, jumps=True, to_whole=True, noise=of_discrete)
pointwise("Sign", exact=True, jumps=True, noise=of_discrete)
pointwise("Equal Less LessOrEqual Greater GreaterOrEqual", compares=True, noise=_comparison)
pointwise("Not And Or Xor IsNaN IsInf", noise=of_discrete)
pointwise("Where", exact=True, makes_data=True, noise=_where)
register("ArgMax ArgMin", ranks=True)
register("TopK", ranks=True, indices=(1,))
register("Hardmax", kernel=_flat_hardmax, kernel_opsets=range(13))
register("NonZero NonMaxSuppression", selects=True, lists=True)
register("Unique", selects=True)
