"""The shapes inside a graph, and the memory that judging it takes, without running it."""

import contextlib
import math
from collections.abc import Mapping, Sequence

import onnx
from onnx import helper

from trtconform.graph import walk
from trtconform.graph.signature import Shape
from trtconform.graph.types import without_weights

_BYTES_PER_VALUE = 24
"""A value in float64, a temporary as large, and the baseline's."""
_BYTES_PER_WEIGHT = 8
"""In the baseline's session and in the engine's."""


def inner_shapes(model: onnx.ModelProto, inputs: Mapping[str, Sequence[int]]) -> dict[str, Shape]:
    """Those that ONNX can infer from the shapes of the inputs."""
    graph = without_weights(model.graph)
    del graph.value_info[:]
    for value in (*graph.input, *graph.output):
        if value.type.HasField("tensor_type"):
            value.type.CopyFrom(helper.make_tensor_type_proto(value.type.tensor_type.elem_type, inputs.get(value.name)))
    walk.replace(graph.input, walk.real_inputs(graph))
    light = helper.make_model(graph, opset_imports=model.opset_import, ir_version=10)
    with contextlib.suppress(onnx.shape_inference.InferenceError):
        graph = onnx.shape_inference.infer_shapes(light, data_prop=True).graph
    shapes = {tensor.name: tuple(tensor.dims) for each in walk.all_graphs(graph) for tensor in each.initializer}
    for value in (*graph.input, *graph.output, *graph.value_info):
        tensor = value.type.tensor_type
        if tensor.HasField("shape") and all(dim.HasField("dim_value") for dim in tensor.shape.dim):
            shapes[value.name] = tuple(dim.dim_value for dim in tensor.shape.dim)
    for node in walk.all_nodes(graph):
        if node.op_type == "Constant" and node.attribute[0].HasField("t"):
            shapes[node.output[0]] = tuple(node.attribute[0].t.dims)
    return shapes


def least_bytes(model: onnx.ModelProto, inputs: Mapping[str, Sequence[int]]) -> int:
    """A lower estimate: the weights, and the largest node with its inputs and outputs."""
    given = sum(map(math.prod, inputs.values()))
    if given >= 2**40:
        return _BYTES_PER_VALUE * given
    weights = {tensor.name: math.prod(tensor.dims) for tensor in model.graph.initializer}
    sizes = {name: math.prod(shape) for name, shape in inner_shapes(model, inputs).items() if name not in weights}
    largest = max(
        (sum(sizes.get(name, 0) for name in {*node.input, *node.output}) for node in model.graph.node), default=0
    )
    return _BYTES_PER_VALUE * max(given, largest) + _BYTES_PER_WEIGHT * sum(weights.values())
