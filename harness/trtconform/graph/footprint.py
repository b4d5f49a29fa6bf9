"""The shapes inside a graph, and the memory that judging it takes, without running it."""

import contextlib
import math
from collections.abc import Mapping, Sequence

import onnx
import onnx_ir as ir

from trtconform.graph import editing, walk
from trtconform.graph.saving import proto_graphs, skeleton
from trtconform.graph.signature import Shape

_BYTES_PER_VALUE = 24
"""A value in float64, a temporary as large, and the baseline's."""
_BYTES_PER_WEIGHT = 8
"""In the baseline's session and in the engine's."""


def inner_shapes(model: ir.Model, inputs: Mapping[str, Sequence[int]]) -> dict[str, Shape]:
    """Those that ONNX can infer from the shapes of the inputs."""
    fixed = model.clone()
    editing.drop_weight_inputs(fixed.graph)
    editing.forget_inner_shapes(fixed.graph)
    for value in (*fixed.graph.inputs, *fixed.graph.outputs):
        value.shape = ir.Shape(inputs[walk.name_of(value)]) if value.name in inputs else None
    fixed.ir_version = 10
    light = skeleton(fixed)
    with contextlib.suppress(onnx.shape_inference.InferenceError):
        light = onnx.shape_inference.infer_shapes(light, data_prop=True)
    graph = light.graph
    shapes = {tensor.name: tuple(tensor.dims) for inner in proto_graphs(graph) for tensor in inner.initializer}
    for declared in (*graph.input, *graph.output, *graph.value_info):
        tensor = declared.type.tensor_type
        if tensor.HasField("shape") and all(dim.HasField("dim_value") for dim in tensor.shape.dim):
            shapes[declared.name] = tuple(dim.dim_value for dim in tensor.shape.dim)
    for node in walk.all_nodes(model.graph):
        if node.op_type == "Constant" and "value" in node.attributes:
            shapes[walk.name_of(node.outputs[0])] = tuple(node.attributes["value"].as_tensor().shape.numpy())
    return shapes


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
