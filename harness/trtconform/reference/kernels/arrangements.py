"""The ways in which a tensor of the graph can lie in one of an engine's: reshaped, transposed, or beside others."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from trtconform.ops.arrays import fetched

Shape = tuple[int, ...]
Order = tuple[Shape, Shape]
"""A shape to give the engine's values, and how to transpose them then."""

_SAMPLES = 192
_FIRST_SAMPLES = 24
_MAY_BE_ALIKE = 0.55
"""Besides the plain order, only those are held to all samples whose first ones are within this distance."""
_TINY = 1 / 16
"""A share of the size that a tenth of the values reach."""
_FLUSHED = 1e-3
"""Not 0, which is the distance of a copy."""
_TIE = 0.01
"""The most by which an order's distance may exceed the least, and count as equal to it."""
_MOST_AXES = 6
_MOST_PARTS = 32


@dataclass(frozen=True)
class Layout:
    """The graph's tensor is the part from `start` to `stop` along `axis`, in some `order`."""

    axis: int
    start: int
    stop: int
    order: Order
    distance: float
    """0 if the values are equal, and about 0.7 if they have nothing to do with each other."""

    def take(self, array: np.ndarray, shape: Shape) -> np.ndarray:
        """The graph's tensor."""
        part = np.atleast_1d(array)[(slice(None),) * self.axis + (slice(self.start, self.stop),)]
        return part.reshape(self.order[0]).transpose(self.order[1]).reshape(shape)

    def overlaps(self, other: "Layout") -> bool:
        """Whether two parts of one array share elements."""
        return self.axis != other.axis or (self.start < other.stop and other.start < self.stop)


def can_hold(array: np.ndarray, size: int) -> bool:
    """Whether some part of `array` has so many elements."""
    return any(_parts(np.atleast_1d(array).shape, size))


def samples_of(wanted: Sequence[np.ndarray]) -> list[np.ndarray]:
    """For each tensor, the few values by which it is looked for."""
    taken = fetched([tensor.flat[_sample_places(tensor.size)] for tensor in wanted])
    return [samples.astype(np.float64) for samples in taken]


def layouts(array: np.ndarray, wanted: Shape, expected: np.ndarray) -> Iterator[tuple[Layout, Layout]]:
    """For each part of `array` that has the size of `wanted`: the order that fits best, and the plainest one.

    `expected` has the samples of the wanted tensor.
    """
    array = np.atleast_1d(array)
    flat = array.reshape(-1)
    for axis, length, starts in _parts(array.shape, math.prod(wanted)):
        orders, places = _orders_in(array.shape, axis, length, wanted)
        offsets = np.array(starts) * math.prod(array.shape[axis + 1 :])
        first = flat[offsets[:, None, None] + places[:, :_FIRST_SAMPLES]].astype(np.float64)
        distances = distance(first, expected[:_FIRST_SAMPLES])
        distances[:, 0] = 0
        parts, tried = np.nonzero(distances <= _MAY_BE_ALIKE)
        distances[:] = np.inf
        distances[parts, tried] = distance(flat[offsets[parts, None] + places[tried]].astype(np.float64), expected)
        for start, own, best in zip(starts, distances, _first_of_the_best(distances), strict=True):
            closest, plain = (Layout(axis, start, start + length, orders[at], float(own[at])) for at in (best, 0))
            yield closest, plain


def distance(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Along the last axis, the mean relative difference. Large values count no more than small ones, and zeros not.

    A zero in place of a tiny value hardly counts either: the tail of a Gelu cancels, and that of a softmax underflows.
    """
    magnitudes = np.abs(expected)
    with np.errstate(all="ignore"):
        sizes = np.abs(actual) + magnitudes
        differences = np.fmin(np.abs(actual - expected) / sizes, 1)
    flushed = (actual == 0) & (magnitudes < _TINY * np.sort(magnitudes)[magnitudes.size * 9 // 10])
    differences[flushed] = _FLUSHED
    differences[(actual == expected) | (np.isnan(actual) & np.isnan(expected))] = 0
    return differences.sum(-1) / np.maximum(((sizes != 0) & ~flushed).sum(-1), 1)


def _first_of_the_best(distances: np.ndarray) -> np.ndarray:
    """Rows that are nearly equal fit in any order, and rounding would choose. The plainer order is the likelier."""
    least = distances.min(1, keepdims=True)
    return (distances <= least + np.minimum(least / 2, _TIE)).argmax(1)


def _parts(shape: Shape, size: int) -> Iterator[tuple[int, int, range]]:
    """The axes along which a part of this size can be cut out, its length there, and where it may start."""
    total = math.prod(shape)
    if size == total:
        yield 0, shape[0], range(1)
    elif total > size >= total / _MOST_PARTS:
        for axis, whole in enumerate(shape):
            length, left = divmod(size * whole, total)
            if not left:
                step = math.gcd(length, whole)
                if (whole - length) // step > _MOST_PARTS:
                    step = whole - length
                yield axis, length, range(0, whole - length + 1, step)


@functools.lru_cache(maxsize=1024)
def _sample_places(size: int) -> np.ndarray:
    draw = np.random.default_rng(0)
    return draw.permutation(size) if size <= _SAMPLES else draw.integers(size, size=_SAMPLES)


@functools.lru_cache(maxsize=1024)
def _orders_in(whole: Shape, axis: int, length: int, wanted: Shape) -> tuple[list[Order], np.ndarray]:
    """`_orders` for the first part of this length, with the places in the whole array."""
    orders, places = _orders((*whole[:axis], length, *whole[axis + 1 :]), wanted)
    inner = math.prod(whole[axis + 1 :])
    outer, rest = np.divmod(places, length * inner)
    return orders, outer * whole[axis] * inner + rest


def _orders(given: Shape, wanted: Shape) -> tuple[list[Order], np.ndarray]:
    """The orders, the plain one first, and where each of them takes the wanted tensor's samples from."""
    size = math.prod(wanted)
    samples = _sample_places(size)
    orders: list[Order] = [((size,), (0,))]
    given, wanted = (tuple(length for length in shape if length > 1) for shape in (given, wanted))
    if 1 < len(given) <= _MOST_AXES:
        orders += [(given, axes) for axes in itertools.permutations(range(len(given)))]
    if 1 < len(wanted) <= _MOST_AXES:
        for axes in itertools.permutations(range(len(wanted))):
            orders.append((tuple(wanted[axis] for axis in axes), tuple(map(int, np.argsort(axes)))))
    for axis, length in enumerate(wanted):  # two axes that the graph has merged, such as batch and sequence, swapped
        for factor in (factor for factor in range(2, math.isqrt(length) + 1) if length % factor == 0):
            for inner in {factor, length // factor}:
                split = (math.prod(wanted[:axis]), length // inner, inner, math.prod(wanted[axis + 1 :]))
                orders.append((split, (0, 2, 1, 3)))
    distinct: dict[bytes, tuple[Order, np.ndarray]] = {}
    for shape, axes in orders:
        indices = np.unravel_index(samples, [shape[axis] for axis in axes])
        places = np.ravel_multi_index([indices[axes.index(axis)] for axis in range(len(axes))], shape)
        distinct.setdefault(places.tobytes(), ((shape, axes), places))
    return [order for order, _ in distinct.values()], np.array([places for _, places in distinct.values()])
