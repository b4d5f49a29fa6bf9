"""Resize, one axis after the other, and the other operators that work out positions.

onnx.reference can be a pixel off where a position is nearly whole.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from trtconform.ops.registry import EVERY, register

_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda position: np.ceil(position - 0.5),
    "round_prefer_ceil": lambda position: np.floor(position + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_FINEST = 256
"""Positions in whole such parts of a pixel come out exactly in float32."""


class Pass(NamedTuple):
    """What a Resize does along one axis: each result is a weighted sum of a few of the values there."""

    axis: int
    taps: np.ndarray
    """For each term of the sums, the index of its value for each result."""
    weights: np.ndarray | None
    """By term, shaped to broadcast. None where the one term is copied."""
    outside: np.ndarray | None
    """Where a crop has the extrapolation value instead."""
    is_exact: bool
    """Whether float32 gives the same positions."""


def passes(
    shape: Sequence[int],
    roi: np.ndarray | None = None,
    scales: np.ndarray | None = None,
    sizes: np.ndarray | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    **_: Any,
) -> Iterator[Pass]:
    """Those of ONNX's Resize from opset 11 on, for an input of this shape."""
    if mode not in ("nearest", "linear", "cubic") or nearest_mode not in _ROUNDINGS:
        raise ValueError(f"ONNX has no mode {mode!r} with the nearest_mode {nearest_mode!r}")
    axes = axes or range(len(shape))
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    regions = np.reshape(roi, (2, -1)).T.tolist() if crops and roi is not None else [(0, 1)] * len(axes)
    targets = _targets([shape[axis] for axis in axes], scales, sizes, keep_aspect_ratio_policy)
    for axis, region, (count, length) in zip(axes, regions, targets, strict=True):
        size = shape[axis]
        if length == size and not crops:
            continue
        positions = _positions(coordinate_transformation_mode, size, count, length, *region)
        along = (count, *[1] * (len(shape) - 1 - axis % len(shape)))
        weights = None
        if mode == "nearest" or not count:  # as float32, a scale of 0.7 meets the same ties as 7 / 10
            taps = _ROUNDINGS[nearest_mode](positions.astype(np.float32)).astype(int)[None]
        else:
            stretch = max(1, size / length) if antialias else 1
            reach = math.ceil(stretch * (2 if mode == "cubic" else 1))
            taps = np.floor(positions).astype(int) + np.arange(1 - reach, 1 + reach)[:, None]
            distances = np.abs(taps - positions) / stretch
            weights = _cubic(distances, cubic_coeff_a) if mode == "cubic" else np.maximum(0, 1 - distances)
            if exclude_outside:
                weights *= (taps >= 0) & (taps < size)
            weights = (weights / weights.sum(0)).reshape(len(taps), *along)
        outside = ((positions < 0) | (positions > size - 1)).reshape(along) if crops else None
        is_exact = bool((positions * _FINEST % 1 == 0).all())
        yield Pass(axis, taps.clip(0, size - 1), weights, outside, is_exact)


def resize(x: np.ndarray, *others: Any, extrapolation_value: float = 0.0, **attributes: Any) -> list[np.ndarray] | None:
    """ONNX's Resize from opset 11 on, of floats."""
    if x.dtype != np.float64:
        return None
    for axis, taps, weights, outside, _ in passes(x.shape, *others, **attributes):
        if weights is None:
            x = x.take(taps[0], axis)
        else:
            x = np.asarray(sum(x.take(tap, axis) * weight for tap, weight in zip(taps, weights, strict=True)))
        if outside is not None:
            x = np.where(outside, extrapolation_value, x)
    return [x]


def _targets(
    shape: Sequence[int], scales: np.ndarray | None, sizes: np.ndarray | None, policy: str
) -> list[tuple[int, float]]:
    """For each axis its new size, and that size before it was rounded."""
    wanted = sizes if sizes is not None and sizes.size else scales
    if wanted is None or wanted.shape != (len(shape),) or not (wanted >= 0).all():
        raise ValueError(f"the scales or sizes {wanted} do not fit axes of the sizes {shape}")
    pairs = list(zip(shape, wanted.tolist(), strict=True))
    if wanted is scales:  # TensorRT multiplies in float32, so 0.7 times 10 is 7
        return [(int(np.float32(size * scale)), size * scale) for size, scale in pairs]
    if any(count and not size for size, count in pairs):
        raise ValueError(f"axes of the sizes {shape} have nothing to resize to {wanted}")
    if policy == "stretch":
        return [(count, count) for _, count in pairs]
    scale = (min if policy == "not_larger" else max)(count / size for size, count in pairs)
    return [(int(size * scale + 0.5), size * scale) for size in shape]


def _positions(transformation: str, size: int, count: int, length: float, start: float, end: float) -> np.ndarray:
    """Where in the input each result lies. Dividing last keeps a whole position whole."""
    index = np.arange(count, dtype=np.float64)
    match transformation:
        case "pytorch_half_pixel" | "align_corners" if count <= 1:
            return index
        case "half_pixel" | "pytorch_half_pixel":
            return (index + 0.5) * size / length - 0.5
        case "half_pixel_symmetric":
            return (index + 0.5 + (length - count) / 2) * size / length - 0.5
        case "tf_half_pixel_for_nn":
            return (index + 0.5) * size / length
        case "asymmetric":
            return index * size / length
        case "tf_crop_and_resize" if count <= 1:
            return index + (start + end) * (size - 1) / 2
        case "align_corners" | "tf_crop_and_resize":
            return start * (size - 1) + index * (end - start) * (size - 1) / (count - 1)
    raise ValueError(f"ONNX has no coordinate_transformation_mode {transformation!r}")


def _cubic(distance: np.ndarray, a: float) -> np.ndarray:
    """Keys's cubic convolution kernel."""
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (distance - 1) * (distance - 2) ** 2
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


register(
    "Resize",
    interpolates=True,
    counts=True,
    grows=True,
    indices=(2, 3),
    size_input=3,
    kernel=resize,
    kernel_opsets=EVERY[11:],
)
register("RoiAlign", interpolates=True, positions=(1,), indices=(2,))
register("GridSample", interpolates=True, positions=(1,))
register("DFT STFT", interpolates=True)
