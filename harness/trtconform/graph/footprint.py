"""The shapes inside a graph, and the memory that judging it takes, without running it."""

import math
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from trtconform.graph import walk
from trtconform.graph.shapes import Shapes
from trtconform.graph.signature import Shape

_BYTES_PER_VALUE = 24
"""A value in float64, a temporary as large, and the rounded run's."""
_BYTES_PER_WEIGHT = 8
"""In the rounded run's session and in the engine's."""


def inner_shapes(model: ir.Model, inputs: Mapping[str, Sequence[int]]) -> dict[str, Shape]:
    """The shapes that follow from those of the inputs."""
    return Shapes(model, inputs).by_name


def least_bytes(model: ir.Model, inputs: Mapping[str, Sequence[int]]) -> int:
    """A lower estimate: the weights, and the largest node with its inputs and outputs."""
    largest = sum(map(math.prod, inputs.values()))
    if largest >= 2**40:
        return _BYTES_PER_VALUE * largest
    sizes = {name: math.prod(shape) for name, shape in inner_shapes(model, inputs).items()}
    weights = sum(sizes.pop(name) for name in model.graph.initializers)
    for node in model.graph:
        largest = max(largest, sum(sizes.get(walk.name_of(value), 0) for value in {*node.inputs, *node.outputs}))
    return _BYTES_PER_VALUE * largest + _BYTES_PER_WEIGHT * weights
