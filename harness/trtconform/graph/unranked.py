"""Inputs whose number of axes a graph does not declare. TensorRT's parser takes such an input for a scalar."""

from collections.abc import Mapping

import onnx_ir as ir

from trtconform.graph import walk


def unranked_inputs(model: ir.Model) -> list[str]:
    """The names of the inputs that have no declared shape."""
    return [walk.name_of(value) for value in walk.real_inputs(model.graph) if value.shape is None]


def with_axes(model: ir.Model, counts: Mapping[str, int]) -> ir.Model:
    """`model`, or a copy in which each input without a declared shape has so many dynamic axes."""
    names = counts.keys() & unranked_inputs(model)
    if not names:
        return model
    declared = model.clone()
    for value in declared.graph.inputs:
        if value.name in names:
            value.shape = ir.Shape([None] * counts[value.name])
    return declared
