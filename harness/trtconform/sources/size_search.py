"""Searching for ranges that a model runs, as near as can be to the usual ones.

First it finds one set of sizes that runs, by changing whichever axis takes the run further through the graph. From
there it widens each axis, alone or with those that have to equal it.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from trtconform.graph.input_axes import Sizes
from trtconform.sources.axes import BATCH
from trtconform.sources.tokens import Range

_MOST_TRIALS = 300
"""For each of the two phases. A count and no time, so that every machine finds the same sizes."""
_MOST_BLIND_MOVES = 12
_COMMON_SIZES = (
    *(2**power for power in range(14)),
    *(3, 6, 12, 24, 48, 80, 96, 112, 160, 192, 224, 320, 384, 640, 768),
    *(3000, 16_000, 48_000, 160_000),
)
_FRACTIONS = (0.25, 0.5, 0.75)
_MULTIPLES = (4, 2, 1.5, 1.25)

Group = tuple[str, ...]


class Outcome(NamedTuple):
    """How a model fared with one set of sizes."""

    problem: str | None = None
    progress: int = 0
    """The position of the node that failed."""
    numbers: Sequence[int] = ()
    """The sizes that met at that node. None are known if the run came to its end with useless outputs."""


class SizeSearch:
    """One search, for one profile. The axes that are not `free` keep their `usual` range."""

    def __init__(self, usual: Mapping[str, Range], free: Collection[str], trial: Callable[[Sizes], Outcome]) -> None:
        self._usual = usual
        self._free = [axis for axis in usual if axis in free]
        self._trial = trial
        self._outcomes: dict[tuple[int, ...], Outcome] = {}
        self._trials_left = _MOST_TRIALS
        self._sizes = {axis: best for axis, (_, best, _) in usual.items()}

    @property
    def problem(self) -> str | None:
        """What is wrong with the sizes that came furthest, if none run."""
        return self._outcome(self._sizes).problem

    def ranges(self) -> dict[str, Range] | None:
        """None if no sizes were found."""
        while self.problem:
            further = next(filter(self._comes_further, self._moves()), None)
            if further is None:
                return None
            self._sizes = further
        self._trials_left = _MOST_TRIALS
        ranges = dict(self._usual) | {axis: (self._sizes[axis],) * 3 for axis in self._free}
        left = list(self._free)
        while left:
            widened = self._widened(left[0], left[1:], ranges)
            ranges |= widened
            left = [axis for axis in left[1:] if axis not in widened]
        return ranges

    def _outcome(self, sizes: Sizes) -> Outcome:
        key = tuple(sizes[axis] for axis in self._usual)
        if key not in self._outcomes:
            if not self._trials_left:
                return Outcome("not tried", -1)
            self._trials_left -= 1
            self._outcomes[key] = self._trial(sizes)
        return self._outcomes[key]

    def _comes_further(self, sizes: Sizes) -> bool:
        outcome = self._outcome(sizes)
        return not outcome.problem or outcome.progress > self._outcome(self._sizes).progress

    def _moves(self) -> Iterator[dict[str, int]]:
        """The likeliest first. The axes take turns, those of one size also move together, and a batch grows last."""
        numbers = self._outcome(self._sizes).numbers
        alike = {tuple(self._alike(axis, self._free)) for axis in self._free}
        groups = dict.fromkeys([*sorted(alike), *((axis,) for axis in self._free)])
        moves = []
        for group in groups:
            for rank, size in enumerate(_other_sizes(self._sizes[group[0]], numbers)):
                is_large_batch = self._usual[group[0]] == BATCH and size > BATCH[-1]
                moves.append(((is_large_batch, rank), self._sizes | dict.fromkeys(group, size)))
        ordered = (sizes for _, sizes in sorted(moves, key=lambda move: move[0]))
        return itertools.islice(ordered, None if numbers else _MOST_BLIND_MOVES)

    def _alike(self, axis: str, among: Sequence[str]) -> list[str]:
        return [other for other in among if self._sizes[other] == self._sizes[axis]]

    def _widened(self, axis: str, others: Sequence[str], ranges: Mapping[str, Range]) -> dict[str, Range]:
        """A range for `axis`, and for those of the `others` that are tied to it. Empty if it has one size."""
        alike = self._alike(axis, others)
        kin = [other for other in alike if self._usual[other] == self._usual[axis]]
        groups = [(axis,), (axis, *kin), (axis, *alike), *((axis, other) for other in alike)]
        widest: dict[str, Range] = {}
        for group in dict.fromkeys(groups):
            span = self._span(group)
            if span and (not widest or _ratio(span) > _ratio(widest[axis])):
                wider = dict.fromkeys(group, span)
                widest = wider if self._corners_run({**ranges, **wider}) else widest
            if widest and _ratio(widest[axis]) >= _ratio(self._usual[axis]):
                break
        return widest

    def _corners_run(self, ranges: Mapping[str, Range]) -> bool:
        corners = ({axis: span[at] for axis, span in ranges.items()} for at in range(3))
        return not any(self._outcome(corner).problem for corner in corners)

    def _span(self, group: Group) -> Range | None:
        def runs(size: int) -> bool:
            return not self._outcome(self._sizes | dict.fromkeys(group, size)).problem

        def first_that_runs(factors: Sequence[float], least: float, most: float) -> list[int]:
            sizes = (int(known * factor) for factor in factors if least < known * factor <= most)
            return list(itertools.islice(filter(runs, sizes), 1))

        known = self._sizes[group[0]]
        low, best, high = self._usual[group[0]]
        if low == high:
            return None
        found = {known, *filter(runs, (low, best, high))}
        if min(found) == known and not {low, high} <= found:
            found.update(first_that_runs(_FRACTIONS, 1, known))
        if max(found) == known != high:
            found.update(first_that_runs(_MULTIPLES, known, math.inf if known > high else 1.25 * high))
        sizes = sorted(found)
        if len(sizes) == 1 or (sizes == [1, known] and known > 2):  # 1 fits any size, by broadcasting
            return None
        if len(sizes) == 2 and 2 * sizes[0] < sizes[1] and runs(2 * sizes[0]):
            sizes.insert(1, 2 * sizes[0])
        between = sizes[1:-1] or sizes[1:]
        return sizes[0], min(between, key=lambda size: abs(size - best)), sizes[-1]


def _ratio(span: Range) -> float:
    return span[-1] / max(1, span[0])


def _other_sizes(size: int, numbers: Sequence[int]) -> list[int]:
    """Those that would make two `numbers` equal, and then the common ones, the nearest first."""

    def distance(other: int) -> float:
        return abs(math.log(other / size) - 0.01)  # of two that are as far, the larger

    fitting = [other for other in numbers if other > 1] if size in numbers else []
    for ours, theirs in itertools.permutations(sorted(set(numbers) - {0, 1}), 2):
        if max(ours, size) % min(ours, size) == 0 and size * theirs % ours == 0:
            fitting.append(size * theirs // ours)
    nearest = sorted(set(fitting) - {1}, key=lambda other: (other not in numbers, distance(other)))[:6]
    common = sorted(_COMMON_SIZES, key=distance)
    return [other for other in dict.fromkeys([*nearest, *common]) if other != size]
