"""A model's dynamic axes: their ranges, and the sizes at which to try them."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import onnx_ir as ir

from trtconform._util.toml import suggestion
from trtconform.errors import InputError
from trtconform.graph import walk
from trtconform.graph.signature import Profile, Shape, ShapeRange
from trtconform.sources.spec import Ranges
from trtconform.sources.tokens import Range, TokenBudget

Sizes = Mapping[str, int]
_BATCH = (1, 2, 4)
_LENGTHS = ((1, 16, 64), (16, 32, 64), (64, 128, 256), (1, 2, 4))
_IMAGE_SIDES = ((32, 64, 224), (64, 128, 256), (224, 224, 224), (4, 8, 16))


class Axes:
    """An axis without a name is called ``INPUT:POSITION``. One called ``a + b`` is that sum."""

    def __init__(self, model: ir.Model) -> None:
        self.of: dict[str, list[int | str]] = {}
        for value in walk.real_inputs(model.graph):
            if value.shape is None:
                raise InputError(f"the model does not say how many axes input {value.name!r} has. Declare its shape.")
            name = walk.name_of(value)
            self.of[name] = [_axis(dim, f"{name}:{index}") for index, dim in enumerate(value.shape)]
        every = [axis for axes in self.of.values() for axis in axes if isinstance(axis, str)]
        self.names = list(dict.fromkeys(part for axis in every for part in _terms(axis) if not part.isdecimal()))
        leading = [axes[0] for axes in self.of.values() if len(axes) > 1 and axes[0] in self.names]
        self.batch = [name for name in self.names if "batch" in name.lower()] or [
            name for name in self.names if name in leading and not re.search("seq|token|len|time", name.lower())
        ]

    def shapes(self, sizes: Sizes) -> dict[str, Shape]:
        def size(axis: int | str) -> int:
            return sum(int(part) if part.isdecimal() else sizes[part] for part in _terms(str(axis)))

        return {name: tuple(map(size, axes)) for name, axes in self.of.items()}

    def profile(self, ranges: Mapping[str, Range]) -> Profile:
        corners = [self.shapes({name: span[at] for name, span in ranges.items()}) for at in range(3)]
        dynamic = [name for name, axes in self.of.items() if any(isinstance(axis, str) for axis in axes)]
        return {name: ShapeRange(*(corner[name] for corner in corners)) for name in dynamic}

    def guesses(self, given: Mapping[str, Range]) -> Iterator[dict[str, Range]]:
        """Ranges for all axes, the likeliest first."""
        sides = {axis for axes in self.of.values() if len(axes) >= 4 and isinstance(axes[1], int) for axis in axes[2:]}
        sides = {name for name in self.names if name in sides and not re.search("seq|len", name.lower())}
        for length, side in zip(_LENGTHS, _IMAGE_SIDES, strict=True):
            guess = {name: _BATCH if name in self.batch else side if name in sides else length for name in self.names}
            yield guess | dict(given)

    def ranges(self, profile: Ranges) -> dict[str, Range]:
        """Those that a profile gives, by axis."""
        found: dict[str, Range] = {}
        for key, value in profile.items():
            for axis, span in self._spans(key, value):
                if not (all(type(size) is int for size in span) and 0 <= span[0] <= span[1] <= span[2] < 2**62):
                    raise InputError(f"the range of {key!r} is {value}. Give whole numbers with min <= opt <= max.")
                if isinstance(axis, int) and set(span) != {axis}:
                    raise InputError(f"the range of {key!r} is {value}, but its shape is {self.of[key]}. Correct it.")
                if axis in self.names and found.setdefault(str(axis), span) != span:
                    raise InputError(f"axis {axis!r} has the ranges {found[str(axis)]} and {span}. Make them equal.")
        return found

    def _spans(self, key: str, value: list[Any]) -> list[tuple[int | str, Any]]:
        shapes = bool(value) and isinstance(value[0], list)
        if key in self.names and not shapes:
            corners = [[each] for each in value]
            axes = list[int | str]([key])
        elif key in self.of and len(self.of[key]) == 1 and not shapes:
            corners = [[each] for each in value]
            axes = self.of[key]
        elif key in self.of:
            corners = value if shapes else [value]
            axes = self.of[key]
        else:
            raise InputError(
                f"the model has no dynamic axis or input {key!r}. {suggestion(key, [*self.names, *self.of])}"
            )
        if len(corners) not in (1, 3) or not all(isinstance(each, list) and len(each) == len(axes) for each in corners):
            what = "size" if key in self.names and not shapes else f"shape of {len(axes)} axes"
            raise InputError(f"the range of {key!r} is {value}. Give one {what}, or three for min, opt and max.")
        return list(zip(axes, zip(*corners * (3 // len(corners)), strict=True), strict=True))

    def from_budget(self, budget: TokenBudget) -> list[dict[str, Range]]:
        batch, lengths = budget.ranges()
        rows = [name for name in self.batch if not budget.packed or "batch" in name.lower()]
        if len(rows) == len(self.names):
            raise InputError(f"[tokens] needs a dynamic axis for the tokens, and the inputs are {self.of}. Remove it.")
        return [{name: batch if name in rows else length for name in self.names} for length in lengths]

    def sweep(self, ranges: Mapping[str, Range]) -> dict[str, Sizes]:
        """By the name of a sample. No two but ``equal-rows`` are alike."""
        low, best, high = ({name: span[at] for name, span in ranges.items()} for at in range(3))
        odd = {name: _odd(*span) for name, span in ranges.items()}
        alone = high | {name: 1 for name in self.batch if low[name] <= 1 <= high[name]}
        wanted = {"smallest": low, "optimal": best, "largest": high, "odd": odd, "batch1": alone}
        order = ["largest", "optimal", "smallest", "odd", "batch1"]
        first = {tuple(wanted[name].values()): name for name in reversed(order)}
        sweep: dict[str, Sizes] = {name: sizes for name, sizes in wanted.items() if name in first.values()}
        return sweep | {"equal-rows": best | {name: max(best[name], min(2, high[name])) for name in self.batch}}

    def row_axes(self) -> dict[str, int]:
        """By input, the axis of its batch."""
        if self.batch:
            return {name: axes.index(axis) for name, axes in self.of.items() for axis in self.batch if axis in axes}
        leading = {axes[0] if len(axes) > 1 else None for axes in self.of.values()}
        return dict.fromkeys(self.of, 0) if len(leading) == 1 and None not in leading else {}


def _axis(dim: int | ir.SymbolicDim, unnamed: str) -> int | str:
    if isinstance(dim, int):
        return dim if dim >= 0 else unnamed
    return unnamed if dim.value in (None, "", "?", "-1", "None") else str(dim.value)


def _terms(axis: str) -> list[str]:
    return [part.strip() for part in axis.split("+")]


def _odd(low: int, best: int, high: int) -> int:
    near = (best + high) // 2 | 1
    return next((size for size in (near, near - 2) if low <= size <= high), best)
