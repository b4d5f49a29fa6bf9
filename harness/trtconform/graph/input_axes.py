"""The axes of a graph's inputs, with those that depend on others: a decoder's mask is as long as past + new."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from trtconform.graph import walk
from trtconform.graph.kv_cache import is_of_encoder, token_input, updates
from trtconform.graph.signature import Profile, Shape, ShapeRange

Axis = int | str
"""A fixed size, a name, or a sum such as ``past + new``. An axis without a name is called ``INPUT:POSITION``."""
Sizes = Mapping[str, int]


class Growth(NamedTuple):
    """The axes of a cache that grows."""

    past: str
    new: Axis

    @property
    def total(self) -> str:
        return f"{self.past} + {self.new}"


class InputAxes:
    """Each input's axes, in terms of those that can be chosen freely."""

    def __init__(self, model: ir.Model) -> None:
        self.of: dict[str, list[Axis]] = {}
        for value in walk.real_inputs(model.graph):
            name = walk.name_of(value)
            self.of[name] = [_axis(dim, f"{name}:{index}") for index, dim in enumerate(value.shape or ())]
        self.dependent: dict[str, Axis] = {}
        """By its name in the graph, what an axis has to be equal to."""
        self.growth = self._find_growth(model)
        self.of = {name: [self.dependent.get(str(axis), axis) for axis in axes] for name, axes in self.of.items()}
        dynamic = [axis for axes in self.of.values() for axis in axes if isinstance(axis, str)]
        self.names = list(dict.fromkeys(term for axis in dynamic for term in _terms(axis) if not term.isdecimal()))

    def _find_growth(self, model: ir.Model) -> Growth | None:
        appended = {name: update.axis for name, update in updates(model).items() if not update.in_place}
        pasts = [axis for name, index in appended.items() if isinstance(axis := self.of[name][index], str)]
        tokens = token_input(model, appended) if pasts else None
        if tokens is None:
            return None
        token_axes = self.of[walk.name_of(tokens)]
        of_cache = {axis for name in appended for axis in self.of[name]}
        lengths = [axis for axis in token_axes[1:] or token_axes if isinstance(axis, str) and axis not in of_cache]
        if pasts[0] in token_axes:
            return None
        if (
            not lengths
            and isinstance(token_axes[0], str)
            and token_axes[0] not in of_cache
            and ":" not in token_axes[0]
        ):
            lengths = [token_axes[0]]
        growth = Growth(pasts[0], lengths[0] if lengths else token_axes[:2][-1])
        self.dependent = {axis: growth.past for axis in pasts if axis != growth.past}
        for name, axes in self.of.items():
            if name not in appended and name != tokens.name:
                self._relate(
                    name, axes, growth, {1, *token_axes, *(axis for axis in of_cache if isinstance(axis, str))}
                )
        return growth

    def _relate(self, name: str, axes: Sequence[Axis], growth: Growth, known: set[Axis]) -> None:
        """An input beside the tokens with one axis of its own is a mask, unless an encoder's input has that axis."""
        own = [axis for axis in (axes[1:] or axes) if axis not in known]
        if not own or not isinstance(own[-1], str) or is_of_encoder(name):
            return
        axis = own[-1]
        unnamed = axis.startswith(f"{name}:")
        shared = any(axis in theirs for other, theirs in self.of.items() if other != name and "mask" not in other)
        if unnamed and any(word in name.lower() for word in ("pos", "type")):
            self.dependent[axis] = growth.new
        elif "mask" in name.lower() and unnamed:
            self.dependent |= {str(rows): growth.new for rows in own[-2:-1] if len(axes) > 2 and rows == axes[-2]}
            self.dependent[axis] = growth.total
        elif len(own) == 1 and not shared and (len(axes) > 1 or not unnamed):
            self.dependent[axis] = growth.total

    def size(self, axis: Axis, sizes: Sizes) -> int:
        return sum(int(term) if term.isdecimal() else sizes[term] for term in _terms(str(axis)))

    def shapes(self, sizes: Sizes) -> dict[str, Shape]:
        return {name: tuple(self.size(axis, sizes) for axis in axes) for name, axes in self.of.items()}

    def profile(self, ranges: Mapping[str, Sequence[int]]) -> Profile:
        """From the min, opt and max of each free axis."""
        corners = [self.shapes({name: span[at] for name, span in ranges.items()}) for at in range(3)]
        dynamic = [name for name, axes in self.of.items() if any(isinstance(axis, str) for axis in axes)]
        return {name: ShapeRange(*(corner[name] for corner in corners)) for name in dynamic}

    def sizes(self, shapes: Mapping[str, Sequence[int]]) -> Sizes | None:
        """The sizes that give these shapes; None if the shapes do not keep to the axes."""
        pairs = (pair for name, axes in self.of.items() for pair in zip(axes, shapes[name], strict=False))
        sizes = {str(axis): size for axis, size in pairs if axis in self.names}
        fits = len(sizes) == len(self.names) and self.shapes(sizes) == {name: tuple(shapes[name]) for name in self.of}
        return sizes if fits else None

    def spanning(self, samples: Sequence[Mapping[str, Sequence[int]]]) -> list[Profile]:
        """For a cache that grows: a profile for the shapes with an empty past, and one for the others. Else none.

        One profile for both would reach from no tokens at all to the longest prompt on the longest past.
        """
        found = [sizes for shapes in samples if (sizes := self.sizes(shapes))] if self.growth else []
        if not self.growth or len(found) < len(samples):
            return []
        prefills = [sizes for sizes in found if not sizes[self.growth.past]]
        steps = [sizes for sizes in found if sizes[self.growth.past]]
        return [self.profile({name: _span(group, name) for name in self.names}) for group in (prefills, steps) if group]


def _span(group: Sequence[Sizes], name: str) -> tuple[int, int, int]:
    seen = [sizes[name] for sizes in group]
    return min(seen), max(seen), max(seen)


def _axis(dim: int | ir.SymbolicDim, unnamed: str) -> Axis:
    if isinstance(dim, int):
        return dim if dim >= 0 else unnamed
    return unnamed if dim.value in (None, "", "?", "-1", "None") else str(dim.value)


def _terms(axis: str) -> list[str]:
    return [term.strip() for term in axis.split("+")]
