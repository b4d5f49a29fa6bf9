"""A hash of what a graph computes."""

import hashlib
from collections.abc import Iterator

import numpy as np
import onnx
from onnx import numpy_helper

from trtconform.graph import weights
from trtconform.graph.walk import subgraphs


def fingerprint(model: onnx.ModelProto) -> str:
    """SHA-256 of opsets, nodes, weights and I/O, and not of the exporter's version, comments or encoding."""
    sha = hashlib.sha256(repr(sorted((entry.domain, entry.version) for entry in model.opset_import)).encode())
    for part in _graph(model.graph):
        sha.update(len(part).to_bytes(8))
        sha.update(part)
    return sha.hexdigest()


def _graph(graph: onnx.GraphProto) -> Iterator[bytes]:
    for role, values in (("input", graph.input), ("output", graph.output)):
        for value in values:
            tensor = value.type.tensor_type
            dims = [dim.dim_param or dim.dim_value for dim in tensor.shape.dim]
            yield repr((role, value.name, tensor.elem_type, dims)).encode()
    for weight in sorted(graph.initializer, key=lambda each: each.name):
        yield weight.name.encode()
        yield from _tensor(weight)
    for sparse in graph.sparse_initializer:
        yield sparse.SerializeToString(deterministic=True)
    for node in graph.node:
        yield repr((node.name, node.domain, node.op_type, list(node.input), list(node.output))).encode()
        for attribute in sorted(node.attribute, key=lambda each: each.name):
            yield attribute.name.encode()
            if attribute.type == attribute.TENSOR:
                yield from _tensor(attribute.t)
            elif attribute.type not in (attribute.GRAPH, attribute.GRAPHS):
                yield repr(onnx.helper.get_attribute_value(attribute)).encode()
        for inner in subgraphs(node):
            yield b"{"
            yield from _graph(inner)
            yield b"}"


def _tensor(tensor: onnx.TensorProto) -> Iterator[bytes]:
    yield repr((tensor.data_type, list(tensor.dims))).encode()
    if tensor.data_type == tensor.STRING:
        yield from tensor.string_data
    else:
        yield tensor.raw_data or numpy_helper.from_array(np.asarray(weights.to_array(tensor))).raw_data
