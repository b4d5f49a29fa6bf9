"""A model's dynamic axes: their ranges, and the sizes at which to try them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from trtconform._util.toml import suggestion
from trtconform.errors import InputError
from trtconform.graph.input_axes import Axis, InputAxes, Sizes
from trtconform.graph.unranked import unranked_inputs, with_axes
from trtconform.sources.spec import Ranges
from trtconform.sources.tokens import Range, TokenBudget

BATCH = (1, 2, 4)
_LENGTHS = ((1, 16, 64), (16, 32, 64), (64, 128, 256), (1, 2, 4))
_IMAGE_SIDES = ((32, 64, 224), (64, 128, 256), (224, 224, 224), (4, 8, 16))
_SIDE_NAMES = ("h|.*height", "w|.*width")


class Axes(InputAxes):
    """A range may be given for an axis that is a sum, such as a mask's. It then limits the samples."""

    def __init__(self, model: ir.Model, profiles: Sequence[Ranges], count_of_axes: int) -> None:
        """An input without a declared shape has as many axes as `profiles` give it, or else `count_of_axes`."""
        counts = {name: _count_of_axes(name, profiles) for name in unranked_inputs(model)}
        self.assumed = [name for name, count in counts.items() if not count]
        """The inputs whose number of axes is a guess."""
        super().__init__(with_axes(model, {name: count or count_of_axes for name, count in counts.items()}))
        leading = [axes[0] for axes in self.of.values() if len(axes) > 1 and axes[0] in self.names]
        self.batch = [name for name in self.names if "batch" in name.lower()] or [
            name for name in self.names if name in leading and not re.search("seq|token|len|time", name.lower())
        ]
        self.pictures = {name: sides for name, axes in self.of.items() if (sides := _sides(axes))}
        """By input, its height and its width."""

    def guesses(self, given: Mapping[str, Range]) -> Iterator[dict[str, Range]]:
        """Ranges for all axes, as the first release chose them. They are part of the golden format."""
        sides = {axis for axes in self.of.values() if len(axes) >= 4 and isinstance(axes[1], int) for axis in axes[2:]}
        sides = {name for name in self.names if name in sides and not re.search("seq|len", name.lower())}
        for length, side in zip(_LENGTHS, _IMAGE_SIDES, strict=True):
            guess = {name: BATCH if name in self.batch else side if name in sides else length for name in self.names}
            yield self._with_past(guess | dict(given), given)

    def _with_past(self, ranges: dict[str, Range], given: Mapping[str, Range]) -> dict[str, Range]:
        """A past whose range is not given starts empty, or is what the new tokens leave of a given total."""
        if not self.growth or self.growth.past in given:
            return ranges
        past, new = self.growth
        if total := given.get(self.growth.total):
            news = ranges[new] if isinstance(new, str) else (new, new, new)
            if new in self.names and new not in given:
                news = (1, max(1, min(news[1], total[1] // 2)), max(1, min(news[2], total[2] // 2)))
                ranges = ranges | {str(new): news}
            low, best, high = sorted(max(0, most - own) for most, own in zip(total, news, strict=True))
            return ranges | {past: (low, best, high)}
        return ranges | {past: (0, *ranges[past][1:])}

    def ranges(self, profile: Ranges) -> dict[str, Range]:
        """Those that a profile gives, by axis."""
        found: dict[str, Range] = {}
        for key, value in profile.items():
            for axis, span in self._spans(key, value):
                if not (all(type(size) is int for size in span) and 0 <= span[0] <= span[1] <= span[2] < 2**62):
                    raise InputError(f"the range of {key!r} is {value}. Give whole numbers with min <= opt <= max.")
                if isinstance(axis, int) and set(span) != {axis}:
                    raise InputError(f"the range of {key!r} is {value}, but its shape is {self.of[key]}. Correct it.")
                if axis in self._ranged and found.setdefault(str(axis), span) != span:
                    raise InputError(f"axis {axis!r} has the ranges {found[str(axis)]} and {span}. Make them equal.")
        return found

    @property
    def _ranged(self) -> list[str]:
        return [*self.names, self.growth.total] if self.growth else self.names

    def _spans(self, key: str, value: list[Any]) -> list[tuple[Axis, Any]]:
        shapes = bool(value) and isinstance(value[0], list)
        is_axis = (key in self._ranged or key in self.dependent) and not shapes
        if is_axis:
            corners = [[each] for each in value]
            axes = [self.dependent.get(key, key)]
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
            what = "size" if is_axis else f"shape of {len(axes)} axes"
            raise InputError(f"the range of {key!r} is {value}. Give one {what}, or three for min, opt and max.")
        return list(zip(axes, zip(*corners * (3 // len(corners)), strict=True), strict=True))

    def from_budget(self, budget: TokenBudget) -> list[dict[str, Range]]:
        batch, lengths = budget.ranges()
        rows = [name for name in self.batch if not budget.packed or "batch" in name.lower()]
        if len(rows) == len(self.names):
            raise InputError(f"[tokens] needs a dynamic axis for the tokens, and the inputs are {self.of}. Remove it.")
        profiles = [{name: batch if name in rows else length for name in self.names} for length in lengths]
        if not self.growth:
            return profiles
        past, new = self.growth
        longest = budget.max_sequence - self.size(new, dict.fromkeys(self.names, 1))
        steps = profiles[-1] | {past: (0, max(0, longest + 1) // 2, max(0, longest))}
        if isinstance(new, int):
            return [steps]
        return [*(profile | {past: (0, 0, 0)} for profile in profiles), steps | {new: (1, 1, 1)}]

    def sweep(self, ranges: Mapping[str, Range]) -> dict[str, Sizes]:
        """By the name of a sample. No two but ``equal-rows`` and ``padded`` are alike."""
        low, best, high = ({name: span[at] for name, span in ranges.items()} for at in range(3))
        odd = {name: _odd(*span) for name, span in ranges.items()}
        alone = high | {name: 1 for name in self.batch if low[name] <= 1 <= high[name]}
        wanted = {"smallest": low, "optimal": best, "largest": high, "odd": odd, "batch1": alone}
        order = ["largest", "optimal", "smallest", "odd", "batch1"]
        first = {tuple(wanted[name].values()): name for name in reversed(order)}
        sweep: dict[str, Sizes] = {name: sizes for name, sizes in wanted.items() if name in first.values()}
        several = best | {name: max(best[name], min(2, high[name])) for name in self.batch}
        sweep["equal-rows"] = several
        if not self.growth:
            return sweep | self._not_square(low, best, high)
        past, new = self.growth
        one = {new: low[new]} if isinstance(new, str) else {}
        for name, sizes in {"prefill": high | {past: low[past]}, "one-token": high | one}.items():
            if sizes not in sweep.values():
                sweep[name] = sizes
        if any(several[name] > 1 for name in self.batch):
            sweep["padded"] = several
        return {name: self._within(sizes, high.get(self.growth.total), low) for name, sizes in sweep.items()}

    def _not_square(self, low: Sizes, best: Sizes, high: Sizes) -> dict[str, Sizes]:
        """In the other samples a picture's sides grow together, which hides a height that is taken for the width."""
        varying = {name for name in low if low[name] < high[name]}
        middling = {name: size if size < high[name] else low[name] for name, size in best.items()}
        wide = dict(low)
        tall = dict(low)
        for height, width in self.pictures.values():
            if height != width and {height, width} <= varying:
                wide[str(width)] = high[str(width)]
                tall |= {str(height): high[str(height)], str(width): middling[str(width)]}
        return {} if wide == low else {"wide": wide, "tall": tall}

    def _within(self, sizes: Sizes, total: int | None, low: Sizes) -> Sizes:
        """With a shorter past, where a sample would be longer than the total allows."""
        assert self.growth is not None
        past, new = self.growth
        if total is None:
            return sizes
        if self.size(new, sizes) + low[past] > total:
            raise InputError(
                f"a past of {low[past]} and {self.size(new, sizes)} new tokens are more than the total of {total}. "
                f"Widen the range of {self.growth.total!r}."
            )
        return {**sizes, past: min(sizes[past], total - self.size(new, sizes))}

    def row_axes(self) -> dict[str, int]:
        """By input, the axis of its batch."""
        if self.batch:
            return {name: axes.index(axis) for name, axes in self.of.items() for axis in self.batch if axis in axes}
        leading = {axes[0] if len(axes) > 1 else None for axes in self.of.values()}
        return dict.fromkeys(self.of, 0) if len(leading) == 1 and None not in leading else {}


def _count_of_axes(name: str, profiles: Sequence[Ranges]) -> int:
    """By the input's shape in a profile, or by the last of its axes that has a range. 0 if there is neither."""
    counts = [0]
    for profile in profiles:
        for key, value in profile.items():
            if key == name and value:
                counts.append(
                    len(value[0]) if isinstance(value[0], list) else 1 if len(value) in (1, 3) else len(value)
                )
            elif position := re.fullmatch(rf"{re.escape(name)}:(\d)", key):
                counts.append(int(position[1]) + 1)
    return max(counts)


def _sides(axes: Sequence[Axis]) -> tuple[Axis, Axis] | None:
    """The height and the width, if these are the axes of pictures."""
    heights, widths = ([axis for axis in axes if re.fullmatch(words, str(axis).lower())] for words in _SIDE_NAMES)
    if heights and widths:
        return heights[0], widths[0]
    if len(axes) < 4:
        return None
    has_channels_last = axes[-1] in (1, 3, 4) and isinstance(axes[-3], str) and axes[1] not in (1, 3)
    height, width = axes[-3:-1] if has_channels_last else axes[-2:]
    return None if re.search("seq|len", f"{height} {width}".lower()) else (height, width)


def _odd(low: int, best: int, high: int) -> int:
    near = (best + high) // 2 | 1
    return next((size for size in (near, near - 2) if low <= size <= high), best)
