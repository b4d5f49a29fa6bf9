"""Pools, and LRN. onnx.reference misplaces the windows of `ceil_mode`, and walks them one by one."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from trtconform.ops.families.convolution import padding
from trtconform.ops.noise import of_average, of_selection
from trtconform.ops.operands import terms_per_result
from trtconform.ops.registry import register


def average_pool(x: np.ndarray, *, count_include_pad: int = 0, **attributes: Any) -> list[np.ndarray]:
    """ONNX's AveragePool. What `ceil_mode` lets hang over the padding never counts."""
    counts = _sums(np.ones_like(x[:1, :1]), fill=count_include_pad, **attributes)
    return [_sums(x, **attributes) / counts]


def lp_pool(x: np.ndarray, *, p: float = 2, **attributes: Any) -> list[np.ndarray]:
    """ONNX's LpPool."""
    return [_sums(np.abs(x) ** p, **attributes) ** (1 / p)]


def lrn(
    x: np.ndarray, *, size: int, alpha: float = float(np.float32(1e-4)), beta: float = 0.75, bias: float = 1.0
) -> list[np.ndarray]:
    """ONNX's LRN."""
    others = [0] * (x.ndim - 2)
    pads = [(size - 1) // 2, *others, size // 2, *others]
    squares = _sums(np.square(x)[:, None], kernel_shape=[size] + [1] * len(others), pads=pads)[:, 0]
    return [x / (bias + alpha / size * squares) ** beta]


def _sums(
    x: np.ndarray,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
    fill: int = 0,
) -> np.ndarray:
    """The sum of each window, one axis after the other. The padding holds `fill`."""
    rank, shape = len(kernel_shape), x.shape
    if x.ndim != rank + 2:
        raise ValueError(f"a kernel of shape {kernel_shape} does not fit an input of shape {shape}")
    margins = padding(shape[2:], kernel_shape, auto_pad, dilations, pads, strides)
    x = np.pad(x, [(0, 0), (0, 0), *zip(*margins, strict=True)], constant_values=fill)
    settings = zip(kernel_shape, strides or [1] * rank, dilations or [1] * rank, margins[0], strict=True)
    for axis, (taps, step, spacing, before) in enumerate(settings, 2):
        room = x.shape[axis] - (taps - 1) * spacing - 1
        last = room // step * step
        if ceil_mode and last < room and last + step < before + shape[axis]:  # no window starts in the padding behind
            last += step
        if last < 0:
            raise ValueError(f"a kernel of shape {kernel_shape} does not fit an input of shape {shape}")
        padded, x = x, np.zeros((*x.shape[:axis], last // step + 1, *x.shape[axis + 1 :]), x.dtype)
        for start in range(0, taps * spacing, spacing):
            tap = padded.swapaxes(0, axis)[start : start + last + 1 : step]
            x.swapaxes(0, axis)[: len(tap)] += tap
    return x


def _global_average(x: np.ndarray) -> list[np.ndarray]:
    return [x.mean(tuple(range(2, x.ndim)), keepdims=True)]


def _global_lp(x: np.ndarray, *, p: float = 2) -> list[np.ndarray]:
    return [(np.abs(x) ** p).sum(tuple(range(2, x.ndim)), keepdims=True) ** (1 / p)]


def _global_max(x: np.ndarray) -> list[np.ndarray]:
    return [x.max(tuple(range(2, x.ndim)), keepdims=True)]


def _counts_uneven_pads(pool: ir.Node) -> bool:
    """ONNX Runtime 1.23 miscounts them."""
    given = pool.attributes
    uneven = len(set(given.get_ints("pads", ()))) > 1 or given.get_string("auto_pad", "").startswith("SAME")
    return uneven and bool(given.get_int("count_include_pad"))


_pool = functools.partial(register, couples=True)
_pool(
    "AveragePool",
    kernel=average_pool,
    wrong_in_runtime=_counts_uneven_pads,
    terms=lambda operands: math.prod(operands.attribute("kernel_shape")),
    noise=of_average,
)
_pool("GlobalAveragePool", kernel=_global_average, terms=terms_per_result, noise=of_average)
_pool("MaxPool", noise=of_selection)
_pool("GlobalMaxPool", kernel=_global_max, noise=of_selection)
_pool("LpPool", kernel=lp_pool)
_pool("GlobalLpPool", kernel=_global_lp, wrong_in_runtime=lambda node: True, terms=terms_per_result)  # none in opset 22
_pool("MaxRoiPool")
register("LRN", kernel=lrn)
