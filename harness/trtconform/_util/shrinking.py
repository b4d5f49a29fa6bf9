"""Delta debugging: a part of a list that still has some property, and of which no single item can go."""

import itertools
import math
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
Map = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]


def shrink(
    items: Sequence[T],
    holds: Callable[[list[T]], bool],
    deadline: float,
    in_parallel: Map = map,
    width: int = 1,
    useful: Callable[[list[T]], Iterable[T]] = iter,
) -> tuple[list[T], bool]:
    """Also says whether it got to the end before `deadline`. It tries `width` removals at a time.

    Of the items that a removal leaves, only those stay that are still `useful`. Items are hashable and distinct.
    """
    kept = list(items)
    tried = dict[tuple[T, ...], bool]()

    def still(some: list[T]) -> bool:
        if tuple(some) not in tried:
            tried[tuple(some)] = bool(some) and holds(some)
        return tried[tuple(some)]

    def among(some: list[T], wanted: Iterable[T]) -> list[T]:
        staying = set(wanted).intersection(some)
        return list(useful([item for item in some if item in staying]))

    def holding(parts: Iterable[list[T]]) -> list[list[T]]:
        """The smallest comes first."""
        distinct = [list(part) for part in dict.fromkeys(map(tuple, parts))]
        return sorted(itertools.compress(distinct, list(in_parallel(still, distinct))), key=len)

    size = max(1, len(kept) // max(2, width))
    while True:
        before = len(kept)
        # From the end, since what a fault feeds is more often idle than what feeds it.
        chunks = [kept[start : start + size] for start in range(0, len(kept), size)][::-1]
        while chunks := [chunk for chunk in chunks if not set(chunk).isdisjoint(kept)]:
            if time.monotonic() > deadline:
                return kept, False
            batch, chunks = chunks[:width], chunks[width:]
            if smaller := holding(among(kept, set(kept) - set(chunk)) for chunk in batch):
                kept = holding(itertools.accumulate(smaller, among))[0]
        if size == 1 and len(kept) == before:
            return kept, True
        size = max(1, min(size // 2, math.ceil(len(kept) / max(2, width))))
