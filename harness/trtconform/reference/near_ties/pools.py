"""What TopK, NonZero and NonMaxSuppression may select, and in which places, given bounds on their inputs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trtconform._util import tensors
from trtconform.compare.expected import Pool
from trtconform.model.precision import Precision
from trtconform.reference.near_ties.bounds import Bounds

MOST_CANDIDATES = 4096
"""In one selection. Matching them takes memory in proportion to the square."""
Selection = tuple[np.ndarray, Pool]
"""The candidates as the operator would give them, in the oracle's order, and the rules for them."""


def top_k(scores: Bounds, k: int, most: int, *, in_order: bool) -> Selection | None:
    """For scores as a matrix, of each row of which the `k` largest are taken. Of equals, the first wins.

    Where more than `most` of a row could be taken, the best are the candidates.
    """
    if k > MOST_CANDIDATES:
        return None
    order = np.argsort(-scores.exact, 1, kind="stable")
    low, high = _ranks(scores.low, scores.high)
    low, high = (np.take_along_axis(ranks, order, 1) for ranks in (low, high))
    possible = high >= np.sort(low, 1)[:, -k, None]
    size = int(possible.sum(1).max())
    kept = np.argsort(~possible, 1, kind="stable")[:, :size]
    order, low, high = (np.take_along_axis(array, kept, 1) for array in (order, low, high))
    possible = np.take_along_axis(possible, kept, 1)
    earliest = np.array([_count_above(lows[own], highs) for lows, highs, own in zip(low, high, possible, strict=True)])
    latest = (
        np.array([_count_above(highs[own], lows) for lows, highs, own in zip(low, high, possible, strict=True)]) - 1
    )
    required = possible & (latest < k)
    if not in_order:
        earliest = np.zeros_like(earliest)
        latest = np.full_like(latest, k)
    best = np.s_[:, : min(most, MOST_CANDIDATES)]
    latest = np.where(possible, latest, -1)
    return order[best], Pool(earliest[best], latest[best], required[best], fixed_length=True, in_order=False)


def non_zero(possible: np.ndarray, required: np.ndarray) -> Selection | None:
    """ONNX lists the positions in row-major order."""
    if possible.sum() > MOST_CANDIDATES:
        return None
    kept = required[possible]
    pool = Pool((np.cumsum(kept) - kept)[None], np.arange(kept.size)[None], kept[None], False, in_order=True)
    return np.array(np.nonzero(np.atleast_1d(possible)), np.int64), pool


def non_max_suppression(
    boxes: Bounds, scores: Bounds, settings: Sequence[Any], *, centered: bool, precision: Precision
) -> Selection | None:
    """`settings` are the operator's other inputs. ONNX lists the boxes by batch, by class and by falling score."""
    most, overlap, least = (
        default if index >= len(settings) or settings[index] is None else settings[index].item()
        for index, default in enumerate((0, 0.0, -np.inf))
    )
    rounded_overlap, rounded_least = tensors.wide(tensors.convert(np.array([overlap, least]), precision.dtype))
    found = [(np.zeros((0, 3), np.int64), *np.zeros((2, 0), np.int64), np.zeros(0, bool))]
    sure_so_far = possible_so_far = 0
    for batch, label in np.ndindex(scores.exact.shape[:2]):
        (members,) = np.nonzero(scores.high[batch, label] > min(least, rounded_least))
        if members.size > MOST_CANDIDATES:
            return None
        if not members.size:
            continue
        members = members[np.argsort(-scores.exact[batch, label, members], kind="stable")]
        lowest = scores.low[batch, label, members]
        highest = scores.high[batch, label, members]
        low, high = (ranks[0] for ranks in _ranks(lowest[None], highest[None], members[None]))
        margins = boxes.margin[batch, members].max(1)
        least_iou, most_iou = _overlaps(boxes.exact[batch, members], margins, centered)
        slack = 8 * precision.roundoff if margins.any() or rounded_overlap != overlap else 0.0
        may_suppress = (high[:, None] > low) & (most_iou + slack > overlap) & ~np.eye(members.size, dtype=bool)
        suppresses = (low[:, None] > high) & (least_iou - slack > overlap)
        sure, possible = _survivors(lowest > max(least, rounded_least), may_suppress, suppresses)
        earliest = _count_above(low[sure], high)
        latest = _count_above(high[possible], low) - 1
        possible &= earliest < most
        sure &= latest < most
        indices = np.stack([np.full_like(members, batch), np.full_like(members, label), members], 1)
        found.append(
            (indices[possible], earliest[possible] + sure_so_far, latest[possible] + possible_so_far, sure[possible])
        )
        sure_so_far += int(sure.sum())
        possible_so_far += int(possible.sum())
    indices, earliest, latest, required = (np.concatenate(column) for column in zip(*found, strict=True))
    if len(indices) > MOST_CANDIDATES:
        return None
    return indices, Pool(earliest[None], latest[None], required[None], fixed_length=False, in_order=False)


def _survivors(passes: np.ndarray, may_suppress: np.ndarray, suppresses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The boxes that are sure to stay, and those that may."""
    possible = np.ones_like(passes)
    while True:
        sure = passes & ~may_suppress[possible].any(0)
        left = ~suppresses[sure].any(0)
        if np.array_equal(left, possible):
            return sure, possible
        possible = left


def _overlaps(boxes: np.ndarray, margins: np.ndarray, centered: bool) -> tuple[np.ndarray, np.ndarray]:
    """For each pair of boxes, the least and the largest intersection over union."""
    first = boxes[:, :2]
    second = boxes[:, 2:]
    if centered:
        first, second = first - second / 2, first + second / 2
        margins = 1.5 * margins

    def grown_by(growth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        start = np.minimum(first, second) - growth[:, None]
        end = np.maximum(first, second) + growth[:, None]
        shared = np.maximum(np.minimum(end[:, None], end) - np.maximum(start[:, None], start), 0).prod(2)
        areas = np.maximum(end - start, 0).prod(1)
        return shared, areas[:, None] + areas - shared

    least_shared, least_union = grown_by(-margins)
    most_shared, most_union = grown_by(margins)
    return least_shared / np.maximum(most_union, 1e-300), most_shared / np.maximum(least_union, 1e-150)


def _ranks(low: np.ndarray, high: np.ndarray, indices: np.ndarray | None = None) -> list[np.ndarray]:
    """Each row's bounds as distinct integers in the same order. Of equal bounds, that of the lower index is higher."""
    indices = np.broadcast_to(np.arange(low.shape[1]), low.shape) if indices is None else indices
    order = np.lexsort((-np.tile(indices, 2), np.concatenate([low, high], 1)), 1)
    return np.split(np.argsort(order, 1), 2, 1)


def _count_above(values: np.ndarray, limits: np.ndarray) -> np.ndarray:
    return values.size - np.searchsorted(np.sort(values), limits, "right")
