"""Recognising the shape of a fault from where the errors are."""

import math
from collections.abc import Iterator

import numpy as np

from trtconform.compare.expected import ExpectedOutput
from trtconform.model.precision import Precision

_TF32_ERRORS = (3e-5, 3e-3)
_LEAST_FOR_A_LINE = 8


def locate(expected: ExpectedOutput, bad_rows: np.ndarray, bad_columns: np.ndarray | None, ranks: int) -> list[str]:
    """The axes along which the errors are confined to one stretch."""
    shape = expected.shape
    split = next(axis for axis in range(len(shape) + 1) if math.prod(shape[:axis]) == bad_rows.size)
    masks = [(0, bad_rows.reshape(shape[:split]))]
    if bad_columns is not None:
        masks.append((split, bad_columns.reshape(shape[split:])))
    found = []
    for first_axis, mask in masks:
        for axis in range(mask.ndim):
            (hit,) = np.nonzero(mask.any(tuple(other for other in range(mask.ndim) if other != axis)))
            if hit.size and (line := _stretch(expected, first_axis + axis, hit, ranks)):
                found.append(line)
    return found


def _stretch(expected: ExpectedOutput, axis: int, hit: np.ndarray, ranks: int) -> str | None:
    length = expected.shape[axis]
    first = int(hit[0])
    last = int(hit[-1])
    span = last - first + 1
    if span == length or 2 * hit.size < span:
        return None
    name = expected.axes[axis] if axis < len(expected.axes) else ""
    where = f"axis {axis} ({name})" if name else f"axis {axis}"
    place = f"index {first} of {where}" if span == 1 else f"indices {first} to {last} of {where}"
    is_batch = "batch" in name.lower()
    is_last = axis == len(expected.shape) - 1
    if span == 1 and (is_batch or "head" in name.lower()):
        return f"one {'batch row' if is_batch else 'head'}: only {place}"
    if ranks > 1 and not is_last and not is_batch and length % ranks == 0:
        shard = length // ranks
        if first // shard == last // shard and 4 * span > 3 * shard:
            return f"rank {first // shard}'s shard: only {place}"
    if is_last and span >= 8 and length % span == 0 and first % span == 0:
        return f"one head or column block, number {first // span} of {length // span}: only {place}"
    if last == length - 1 and span > 1 and 2 * span <= length:
        return f"the last block: only {place}"
    return f"only {place}" if 2 * span <= length else None


def corrections(actual: np.ndarray, expected: np.ndarray) -> Iterator[tuple[str, float, float]]:
    """The scale, the offset and the two together that best explain some rows: in words, as a gain and as an offset."""
    finite = np.isfinite(actual) & np.isfinite(expected)
    got = actual[finite].astype(np.float64)
    wanted = expected[finite].astype(np.float64)
    if not wanted.any():
        return
    gain = float(got @ wanted / (wanted @ wanted))
    yield f"{gain:.6g} times what they should be", gain, 0.0
    offset = float(np.mean(got - wanted))
    yield f"too {'large' if offset > 0 else 'small'} by {abs(offset):.4g}", 1.0, offset
    if wanted.size >= _LEAST_FOR_A_LINE and wanted.std() > 0:
        gain = float(np.mean(got * (wanted - wanted.mean())) / wanted.var())
        offset = float(got.mean() - gain * wanted.mean())
        yield (
            f"{gain:.6g} times what they should be, {'plus' if offset > 0 else 'minus'} {abs(offset):.4g}",
            gain,
            offset,
        )


def misordered(actual: np.ndarray, expected: np.ndarray, ranks: int) -> list[str]:
    """Whether the rows are right but their shards are not in order. Takes the rows' projections."""
    for count in [ranks] if ranks > 1 else [2, 4, 8]:
        if len(expected) % count or not np.isfinite(actual).all():
            continue
        got = actual.reshape(count, -1)
        wanted = expected.reshape(count, -1)
        distances = np.array([np.linalg.norm(wanted - shard, axis=1) for shard in got])
        order = distances.argmin(1)
        close = distances.min(1) < 0.1 * np.linalg.norm(wanted, axis=1)[order]
        closer = distances.min(1).sum() < 0.25 * distances.trace()  # shards may all be much alike
        if closer and close.all() and sorted(order) == list(range(count)) != list(order):
            return [f"shards in the wrong order: the {count} shards of axis 0 came as {order.tolist()}"]
    return []


def tf32_inside(precision: Precision, relative_rms: float, bad_rows: np.ndarray, gain: float) -> list[str]:
    """A hint, for errors that are spread evenly and of the size of TF32's."""
    diffuse = bad_rows.mean() > 0.9 and abs(gain) < 0.95 * relative_rms
    if precision == Precision.FP32 and diffuse and _TF32_ERRORS[0] < relative_rms < _TF32_ERRORS[1]:
        return ["errors of the size that TF32 or fp16 inside an fp32 engine gives (NVIDIA_TF32_OVERRIDE=0 ends TF32)"]
    return []
