"""The shapes inside a graph, and the memory and the work that judging it takes, without running it."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from trtconform import ops
from trtconform._util.memo import per_object
from trtconform.graph import walk
from trtconform.graph.shapes import Shapes
from trtconform.graph.signature import Shape
from trtconform.ops.operands import Operands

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


class Work(NamedTuple):
    """What one run of a graph computes. Bodies, and tensors whose shapes depend on values, are left out."""

    nodes: int
    values: int
    """Of all results."""
    multiply_adds: int


def work_of(model: ir.Model, inputs: Mapping[str, Sequence[int]]) -> Work:
    """For inputs of these shapes."""
    return _work_of(model, tuple((name, tuple(shape)) for name, shape in inputs.items()))


@per_object
def _work_of(model: ir.Model, inputs: tuple[tuple[str, Shape], ...]) -> Work:
    shapes = {**inner_shapes(model, dict(inputs)), **dict(inputs)}
    values = multiply_adds = 0
    for node in model.graph:
        results = [shapes[value.name] for value in node.outputs if value.name in shapes]
        values += sum(map(math.prod, results))
        is_known = results and all(value.name in shapes for value in node.inputs if value)
        if is_known and ops.of(node).tensor_cores:
            operands = [_blank(shapes[walk.name_of(value)]) if value else None for value in node.inputs]
            terms = Operands(node, walk.opset(model), operands, _blank(results[0])).terms()
            multiply_adds += terms * math.prod(results[0])
    return Work(len(model.graph), values, multiply_adds)


def _blank(shape: Shape) -> np.ndarray:
    return np.broadcast_to(0.0, shape)
