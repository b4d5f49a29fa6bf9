"""Moving an optional sample that a model cannot run to the nearest sizes that it can."""

import math
from collections.abc import Callable, Iterator, Mapping

from trtconform.graph.input_axes import Sizes
from trtconform.sources.tokens import Range


def moved(kind: str, wanted: Sizes, ranges: Mapping[str, Range], runs: Callable[[Sizes], bool]) -> Sizes | None:
    """Other sizes for the sample of this kind, or None if there are none that serve its purpose."""
    groups: dict[Range, list[str]] = {}
    for axis, span in ranges.items():
        groups.setdefault(span, []).append(axis)
    if kind == "batch1":  # an axis without a name may be the batch too
        rows = [axis for axes in groups.values() for axis in axes if any(wanted[other] == 1 for other in axes)]
        sizes = {**wanted, **dict.fromkeys(rows, 1)}
        return sizes if runs(sizes) else None
    if kind != "odd":
        return None
    sizes = {axis: best for axis, (_, best, _) in ranges.items()}
    for span, axes in groups.items():
        tried = (sizes | dict.fromkeys(axes, size) for size in _least_round(wanted[axes[0]], span))
        sizes = next(filter(runs, tried), sizes)
    return sizes


def _least_round(odd: int, span: Range) -> Iterator[int]:
    """Sizes near `odd`, on ever coarser grids through min, opt and max. Each is an odd number of steps, if it can."""
    low, best, high = span
    coarsest = math.gcd(best - low, high - best)
    for step in (step for step in range(1, min(coarsest, 1024) + 1) if coarsest % step == 0):
        below = odd - (odd - low) % step
        near = [size for size in range(below - step, below + 3 * step, step) if low < size < high and size != best]
        if near:
            yield min(near, key=lambda size: (size // step % 2 == 0, abs(size - odd)))
