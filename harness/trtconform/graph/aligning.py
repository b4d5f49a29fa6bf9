"""Giving a source model the inputs and outputs of a model that was made from it."""

from collections.abc import Collection, Iterator, Mapping, Sequence

import onnx_ir as ir

from trtconform.errors import InputError
from trtconform.graph import editing, walk
from trtconform.graph.types import element_types
from trtconform.graph.widen import upcast


def align(source: ir.Model, model: ir.Model, dropped: Collection[str] = ()) -> tuple[ir.Model, list[str], list[str]]:
    """`source` in fp32, with the names of `model`'s inputs and outputs; notes; and the outputs that `model` has lost.

    Tensors are paired by name, and those that are left over by their order. The `dropped` outputs are left out.
    """
    aligned = upcast(source)
    graph = aligned.graph
    editing.drop_weight_inputs(graph)
    _require_dropped(dropped, source, model)
    kept = [value for value in graph.outputs if value.name not in dropped]
    kept += _inner_outputs(aligned, model, len(model.graph.outputs) - len(kept))
    inputs = _pairs("input", list(graph.inputs), walk.real_inputs(model.graph))
    outputs = _pairs("output", kept, list(model.graph.outputs))
    if unfed := [value.name for value in graph.inputs if value not in inputs.values()]:
        raise InputError(f"the source has the input {unfed[0]!r}, and the model has none for it. Give its own source.")
    lost = [walk.name_of(value) for value in kept if value not in outputs.values()]
    notes = list(_fixed_axes(inputs, model))
    graph.outputs[:] = list(outputs.values())
    names = editing.Names(graph)
    tensors = walk.defined(graph)
    for name, value in (inputs | outputs).items():
        if value.name == name:
            continue
        notes.append(f"the model's {name!r} is taken to be the source's {value.name!r}, by their order")
        if name in tensors:
            tensors[name].name = names.fresh(name)
        value.name = name
    return aligned, notes, lost


def _inner_outputs(source: ir.Model, model: ir.Model, more: int) -> list[ir.Value]:
    """The source's inner tensors that the model returns too, if it has `more` outputs than the source."""
    names = {value.name for value in model.graph.outputs}
    made = (value for node in source.graph for value in node.outputs if not value.is_graph_output())
    inner = [value for value in made if value.name in names] if more > 0 else []
    types = element_types(source) if inner else {}
    for value in filter(types.get, inner):
        editing.declare(value, types[value])
    return inner


def _require_dropped(dropped: Collection[str], source: ir.Model, model: ir.Model) -> None:
    theirs = [value.name for value in source.graph.outputs]
    for name in dropped:
        if name not in theirs:
            raise InputError(f"{name!r} is named as a dropped output, and the source's are {theirs}. Correct it.")
        if any(value.name == name for value in model.graph.outputs):
            raise InputError(f"{name!r} is named as a dropped output, and the model has it. Remove that name.")


def _fixed_axes(inputs: Mapping[str, ir.Value], model: ir.Model) -> Iterator[str]:
    """A model that declares one size, where its source takes any, is tried at that size alone."""
    for value in walk.real_inputs(model.graph):
        theirs = inputs[walk.name_of(value)].shape
        for axis, (size, their_size) in enumerate(zip(value.shape or (), theirs or (), strict=False)):
            if isinstance(size, int) and size >= 0 and not isinstance(their_size, int):
                yield f"axis {axis} of {value.name!r} is dynamic in the source, and is fixed at {size} in the model"


def _pairs(role: str, of_source: Sequence[ir.Value], of_model: Sequence[ir.Value]) -> dict[str, ir.Value]:
    """For each name of the model, the source's tensor."""
    wanted = [walk.name_of(value) for value in of_model]
    found = {walk.name_of(value): value for value in of_source if value.name in wanted}
    renamed = [name for name in wanted if name not in found]
    spare = [value for value in of_source if value.name not in found]
    if renamed and len(renamed) != len(spare):
        theirs = [value.name for value in of_source]
        raise InputError(f"the model's {role}s are {wanted}, and the source's {theirs}. Give them the same names.")
    found.update(zip(renamed, spare, strict=False))
    return {name: found[name] for name in wanted}
