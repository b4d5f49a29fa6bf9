"""A hash of what a graph computes. It is part of the golden format."""

import hashlib
from collections.abc import Iterator

import onnx
import onnx_ir as ir

from trtconform.graph import walk
from trtconform.graph.loading import SPELLED_DOMAIN, SPELLED_NAME
from trtconform.graph.weights import Stored, origin

_STAMPED_FROM = 256 << 20
"""Bytes of a file."""


def fingerprint(model: ir.Model, *, quick: bool = False) -> str:
    """SHA-256 of opsets, nodes, weights and I/O, and not of the exporter's version, comments or encoding.

    A `quick` one converts no weight, and knows a large file by its inode, size and times in place of reading it. So it
    changes whenever the other does, and also when such a file is copied.
    """
    sha = hashlib.sha256(repr(sorted(model.opset_imports.items())).encode())
    for part in _graph(model.graph, quick):
        sha.update(len(part).to_bytes(8))
        sha.update(part)
    return sha.hexdigest()


def _graph(graph: ir.Graph, quick: bool) -> Iterator[bytes]:
    for role, values in (("input", graph.inputs), ("output", graph.outputs)):
        for value in values:
            tensor = ir.serde.serialize_value(value).type.tensor_type
            dims = [dim.dim_param or dim.dim_value for dim in tensor.shape.dim]
            yield repr((role, value.name, tensor.elem_type, dims)).encode()
    for name, weight in sorted(graph.initializers.items()):
        assert weight.const_value is not None
        yield name.encode()
        yield from _recipe(weight.const_value) if quick else _tensor(weight.const_value)
    for node in graph:
        inputs = [walk.name_of(value) for value in node.inputs]
        outputs = [walk.name_of(value) for value in node.outputs]
        spelled = (node.meta.get(SPELLED_NAME, node.name) or "", node.meta.get(SPELLED_DOMAIN, node.domain))
        yield repr((*spelled, node.op_type, inputs, outputs)).encode()
        for name, attribute in sorted(node.attributes.items()):
            yield name.encode()
            if attribute.type == ir.AttributeType.TENSOR:
                yield from _tensor(attribute.as_tensor())
            elif attribute.type not in (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS):
                yield repr(onnx.helper.get_attribute_value(ir.serde.serialize_attribute(attribute))).encode()
        for inner in walk.subgraphs(node):
            yield b"{"
            yield from _graph(inner, quick)
            yield b"}"


def _recipe(tensor: ir.TensorProtocol) -> Iterator[bytes]:
    stored, types = origin(tensor)
    yield repr(types).encode()
    if isinstance(stored, Stored) and stored.file.size >= _STAMPED_FROM:
        yield repr((stored.file.path, stored.file.stamp, stored.offset, stored.dtype, stored.shape)).encode()
    else:
        yield from _tensor(stored)


def _tensor(tensor: ir.TensorProtocol) -> Iterator[bytes]:
    yield repr((int(tensor.dtype), list(tensor.shape.dims))).encode()
    if tensor.dtype == ir.DataType.STRING:
        yield from tensor.numpy().flat
    else:
        yield tensor.tobytes()
