"""Which kernels a slowdown comes from."""

import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from trtconform._util.plurals import first_few
from trtconform.reporting import digest
from trtconform.reporting.results import Json

_MOST_LINES = 6
_MOST_NAMES = 4
_LONGEST_NAME = 70
_LEAST_SHARE = 0.05
"""A change is shown if it is this share of its kernels' time, and of all the growth."""


class Kernel(NamedTuple):
    """One entry of a timing's ``kernels``."""

    name: str
    nodes: tuple[str, ...]
    seconds: float

    @property
    def stem(self) -> str:
        """Its name without the numbers, which change with its place in the engine."""
        return re.sub(r"0x[0-9a-f]+|\d+", "", self.name)


@dataclass(frozen=True)
class Change:
    """The kernels that do the same work before and after."""

    before: Sequence[Kernel]
    after: Sequence[Kernel]

    @property
    def growth(self) -> float:
        return _seconds(self.after) - _seconds(self.before)

    @property
    def kind(self) -> str:
        if not self.before:
            return "appeared"
        old_nodes = set(_nodes(self.before))
        still_at_work = [kernel for kernel in self.after if old_nodes.intersection(kernel.nodes)]
        return "lost its fusion" if len(still_at_work) > len(self.before) else "grew"


def slowdown(before: Sequence[Json], after: Sequence[Json]) -> list[str]:
    """Lines on the kernels that grew, appeared or lost their fusion, the largest growth first."""
    if not (before and after):
        return ["kernels: they were not profiled on both sides"]
    sides = [[Kernel(row["name"], tuple(row["nodes"]), row["seconds"]) for row in side] for side in (before, after)]
    alike: dict[Hashable, list[Change]] = {}
    for change in pair_up(*sides):  # the same change in every layer of a model takes one line
        stems = tuple(tuple(kernel.stem for kernel in side) for side in (change.before, change.after))
        if change.growth > _LEAST_SHARE * _seconds(change.before):
            alike.setdefault(stems, []).append(change)
    groups = sorted(alike.values(), key=_growth, reverse=True)
    whole = sum(map(_growth, groups))
    lines = [_describe(group) for group in groups[:_MOST_LINES] if _growth(group) >= _LEAST_SHARE * whole]
    totals = [f"{len(side)} in {digest.duration(_seconds(side))}" for side in sides]
    heading = f"kernels, by TensorRT's profiler: {totals[0]} before, {totals[1]} now"
    if not all(map(_nodes, sides)):
        heading += ". For their ONNX nodes, build with --profilingVerbosity=detailed."
    return [heading, *lines]


def pair_up(before: Sequence[Kernel], after: Sequence[Kernel]) -> list[Change]:
    """Every kernel is in one change. They pair by their nodes and, where those do not tell, by name and in order."""
    old = list(before)
    new = list(after)
    changes = _take_equal(old, new, lambda kernel: (frozenset(kernel.nodes), kernel.stem) if kernel.nodes else None)
    changes += _take_overlapping(old, new)
    changes += _take_equal(old, new, lambda kernel: kernel.stem)
    return [*changes, *(Change([kernel], []) for kernel in old), *(Change([], [kernel]) for kernel in new)]


def _take_equal(old: list[Kernel], new: list[Kernel], key: Callable[[Kernel], Hashable]) -> list[Change]:
    waiting: dict[Hashable, list[Kernel]] = {}
    for kernel in old:
        waiting.setdefault(key(kernel), []).append(kernel)
    waiting.pop(None, None)
    changes = [Change([waiting[key(kernel)].pop(0)], [kernel]) for kernel in new if waiting.get(key(kernel))]
    _remove(changes, old, new)
    return changes


def _take_overlapping(old: list[Kernel], new: list[Kernel]) -> list[Change]:
    """Kernels belong together if one of each side has a part in the same node."""
    changes = []
    for seed in list(old):
        if seed not in old:
            continue
        change = Change([seed], _touching(new, [seed]))
        while change.after and len(wider := _touching(old, change.after)) > len(change.before):
            change = Change(wider, _touching(new, wider))
        if change.after:
            changes.append(change)
            _remove([change], old, new)
    return changes


def _touching(candidates: Sequence[Kernel], kernels: Sequence[Kernel]) -> list[Kernel]:
    nodes = set(_nodes(kernels))
    return [kernel for kernel in candidates if not nodes.isdisjoint(kernel.nodes)]


def _remove(changes: Sequence[Change], old: list[Kernel], new: list[Kernel]) -> None:
    for change in changes:
        for kernel in change.before:
            old.remove(kernel)
        for kernel in change.after:
            new.remove(kernel)


def _describe(group: Sequence[Change]) -> str:
    worst = max(group, key=lambda change: change.growth)
    text = f"+{digest.duration(_growth(group))}: "
    now = _listed([kernel.name for kernel in worst.after])
    if not worst.before:
        text += f"{now} appeared"
    else:
        was = _listed([kernel.name for kernel in worst.before])
        times = [digest.duration(_seconds(side)) for side in (worst.before, worst.after)]
        text += f"{was} {worst.kind}, from {times[0]} to {times[1]}"
        if [kernel.stem for kernel in worst.before] != [kernel.stem for kernel in worst.after]:
            text += f", and is now {now}"
    if nodes := _nodes(worst.after):
        text += f"; nodes {_listed(nodes)}"
    return text if len(group) == 1 else f"{text}; alike in {len(group)} places"


def _listed(names: Sequence[str]) -> str:
    cut = (name if len(name) <= _LONGEST_NAME else f"...{name[-_LONGEST_NAME:]}" for name in names)
    return first_few(cut, _MOST_NAMES)


def _nodes(kernels: Sequence[Kernel]) -> list[str]:
    return list(dict.fromkeys(node for kernel in kernels for node in kernel.nodes))


def _seconds(kernels: Sequence[Kernel]) -> float:
    return sum(kernel.seconds for kernel in kernels)


def _growth(changes: Sequence[Change]) -> float:
    return sum(change.growth for change in changes)
