"""Operators that sum over a window. onnx.reference misplaces the windows of `ceil_mode`, and walks them one by one."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trtconform.reference.oracle.convolution import padding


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
