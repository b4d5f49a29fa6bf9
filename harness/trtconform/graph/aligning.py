"""Giving a source model the inputs and outputs of a model that was made from it."""

from collections.abc import Sequence

import onnx_ir as ir

from trtconform.errors import InputError
from trtconform.graph import editing, walk
from trtconform.graph.widen import upcast


def align(source: ir.Model, model: ir.Model) -> tuple[ir.Model, list[str]]:
    """`source` in fp32, with the names of `model`'s inputs and outputs; and a note for each guess and each omission.

    Tensors are paired by name, and those that are left over by their order.
    """
    aligned = upcast(source)
    graph = aligned.graph
    editing.drop_weight_inputs(graph)
    inputs = _pairs("input", list(graph.inputs), walk.real_inputs(model.graph))
    outputs = _pairs("output", list(graph.outputs), list(model.graph.outputs))
    if unfed := [value.name for value in graph.inputs if value not in inputs.values()]:
        raise InputError(f"the source has the input {unfed[0]!r}, and the model has none for it. Give its own source.")
    notes = [
        f"the source's output {value.name!r} is not among the model's"
        for value in graph.outputs
        if value not in outputs.values()
    ]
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
    return aligned, notes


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
