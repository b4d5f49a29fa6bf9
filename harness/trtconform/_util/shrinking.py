"""Delta debugging: a part of a list that still has some property, and of which no single item can go."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")
Map = Callable[[Callable[[list[T]], bool], Iterable[list[T]]], Iterable[bool]]


def shrink(
    items: Sequence[T], holds: Callable[[list[T]], bool], deadline: float, in_parallel: Map = map, width: int = 1
) -> tuple[list[T], bool]:
    """Also says whether it got to the end before `deadline`. It tries `width` removals at a time."""
    kept = list(range(len(items)))
    tried = dict[tuple[int, ...], bool]()

    def still(indices: list[int]) -> bool:
        if tuple(indices) not in tried:
            tried[tuple(indices)] = bool(indices) and holds([items[index] for index in indices])
        return tried[tuple(indices)]

    def without(chunks: Iterable[list[int]]) -> list[int]:
        gone = {index for chunk in chunks for index in chunk}
        return [index for index in kept if index not in gone]

    size = max(1, len(kept) // 2)
    while True:
        before = len(kept)
        # From the end, since what a fault feeds is more often idle than what feeds it.
        chunks = [kept[start : start + size] for start in range(0, len(kept), size)][::-1]
        for start in range(0, len(chunks), width):
            if time.monotonic() > deadline:
                return [items[index] for index in kept], False
            batch = chunks[start : start + width]
            answers = in_parallel(still, [without([chunk]) for chunk in batch])
            idle = [chunk for chunk, answer in zip(batch, answers, strict=True) if answer]
            kept = without(idle if len(idle) < 2 or still(without(idle)) else idle[:1])
        if size == 1 and len(kept) == before:
            return [items[index] for index in kept], True
        size = max(1, min(size, len(kept)) // 2)
