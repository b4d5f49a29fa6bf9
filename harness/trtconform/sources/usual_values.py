"""Values for the integer inputs that mean something: lengths, sample rates, and others that choose a branch."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from trtconform.graph import walk
from trtconform.graph.uses import compared_with, is_sequence_lengths
from trtconform.sources.axes import Axes
from trtconform.sources.metadata import Metadata
from trtconform.sources.spec import Recipe

_LENGTH = re.compile(r"(^|[^a-z])(seq_?)?(len|lens|length|lengths)($|[^a-z])")
_NO_LENGTH = re.compile("max|min|past|out")
_SAMPLE_RATE = re.compile(r"^(sr|fs)$|sampl(e|ing)_?rate")
COMMONEST_RATE = 16_000


class UsualValue(NamedTuple):
    """How to generate one input."""

    name: str
    recipe: Recipe
    note: str = ""


def is_sample_rate(value: ir.Value) -> bool:
    """Whether an input is one number, and is named like a sample rate."""
    return _is_one_number(value) and bool(_SAMPLE_RATE.search(walk.name_of(value).lower()))


def usual_values(model: ir.Model, axes: Axes) -> Iterator[UsualValue]:
    """For the inputs that small random integers would not do justice to. A decoder's have rules of their own."""
    for value in () if axes.growth else walk.real_inputs(model.graph):
        name = walk.name_of(value)
        is_integer = bool(value.dtype and value.dtype.is_integer())
        if is_integer and (axis := _axis_measured_by(value, axes)):
            yield UsualValue(name, Recipe(length_of=axis))
        elif is_sample_rate(value):
            yield _sample_rate(value, Metadata.of(model.metadata_props).sample_rate)
        elif is_integer and _is_one_number(value) and (choices := compared_with(value, only=True)):
            yield _one_of(name, choices[0], choices)


def _is_one_number(value: ir.Value) -> bool:
    return value.shape is not None and all(size == 1 for size in value.shape)


def _axis_measured_by(value: ir.Value, axes: Axes) -> str | None:
    """The axis of another input whose lengths this one holds, as ``INPUT:POSITION``."""
    name = walk.name_of(value)
    is_named_so = _LENGTH.search(name.lower()) and not _NO_LENGTH.search(name.lower())
    if axes.of[name][1:] not in ([], [1]) or not (is_named_so or is_sequence_lengths(value)):
        return None
    others = [other for other in axes.of if other != name]
    for other in sorted(others, key=lambda other: -len(other) * name.startswith(other)):
        own = axes.of[other]
        rows = {*axes.batch, *axes.of[name]}
        dynamic = [at for at, axis in enumerate(own) if isinstance(axis, str) and axis not in rows]
        if dynamic:
            return f"{other}:{dynamic[-1]}"
        if len(own) == 2 and name.startswith(other):
            return f"{other}:1"
    return None


def _sample_rate(value: ir.Value, declared: int | None) -> UsualValue:
    name = walk.name_of(value)
    if declared:
        return UsualValue(name, Recipe(value=declared))
    if choices := compared_with(value, only=False):
        return _one_of(name, COMMONEST_RATE if COMMONEST_RATE in choices else choices[0], choices)
    note = f"input {name!r} is taken to be a sample rate of {COMMONEST_RATE}. If yours is another, give --inputs."
    return UsualValue(name, Recipe(value=COMMONEST_RATE), note)


def _one_of(name: str, chosen: int, choices: list[int]) -> UsualValue:
    note = (
        f"input {name!r} is {chosen} in every sample; the graph compares it with {', '.join(map(str, choices))}. "
        "Check other values with --inputs."
    )
    return UsualValue(name, Recipe(value=chosen), note)
