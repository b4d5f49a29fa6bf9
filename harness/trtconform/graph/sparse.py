"""Weights that a file stores as sparse tensors. Neither onnx-ir nor TensorRT's parser reads those."""

import math

import numpy as np
import onnx
from onnx import numpy_helper

from trtconform._util import resources
from trtconform.errors import InputError
from trtconform.graph.saving import proto_graphs

_COPIES = 3
"""A dense weight as an array, as bytes and in the message."""


def has_sparse(model: onnx.ModelProto) -> bool:
    """Whether an initializer or a Constant is sparse."""
    return any(graph.sparse_initializer or _constants(graph) for graph in proto_graphs(model.graph))


def densified(model: onnx.ModelProto, subject: str) -> onnx.ModelProto:
    """A copy of `model` in which all weights are dense."""
    dense = onnx.ModelProto()
    dense.CopyFrom(model)
    for graph in proto_graphs(dense.graph):
        graph.initializer.extend(_dense(sparse, subject) for sparse in graph.sparse_initializer)
        del graph.sparse_initializer[:]
        for attribute in _constants(graph):
            attribute.CopyFrom(onnx.helper.make_attribute("value", _dense(attribute.sparse_tensor, subject)))
        for value in (*graph.input, *graph.output, *graph.value_info):
            if value.type.HasField("sparse_tensor_type") and value.name in _weight_names(graph):
                value.type.tensor_type.elem_type = value.type.sparse_tensor_type.elem_type
    return dense


def _constants(graph: onnx.GraphProto) -> list[onnx.AttributeProto]:
    nodes = [node for node in graph.node if node.op_type == "Constant"]
    return [attribute for node in nodes for attribute in node.attribute if attribute.name == "sparse_value"]


def _weight_names(graph: onnx.GraphProto) -> set[str]:
    constants = [node.output[0] for node in graph.node if node.op_type == "Constant"]
    return {*constants, *(tensor.name for tensor in graph.initializer)}


def _dense(sparse: onnx.SparseTensorProto, subject: str) -> onnx.TensorProto:
    """Its indices are either positions in the flat tensor, or rows of coordinates."""
    what = f"the sparse weight {sparse.values.name!r} of {subject}"
    if onnx.TensorProto.EXTERNAL in (sparse.values.data_location, sparse.indices.data_location):
        raise InputError(f"{what} is in an external file. Save it inside the model, or as a dense tensor.")
    shape = tuple(sparse.dims)
    try:
        values = numpy_helper.to_array(sparse.values)
        resources.require_memory(_COPIES * math.prod(shape) * values.itemsize, what, "Use a smaller model.")
        dense = np.zeros(math.prod(shape), values.dtype)
        if values.size:
            indices = numpy_helper.to_array(sparse.indices)
            flat = np.ravel_multi_index(tuple(indices.T), shape) if indices.ndim == 2 else indices
            if flat.shape != values.shape or flat.min() < 0:
                raise ValueError("its indices do not fit its values")
            dense[flat] = values
        return numpy_helper.from_array(dense.reshape(shape), sparse.values.name)
    except (ValueError, IndexError, TypeError, KeyError) as error:
        raise InputError(f"{what} is not valid ({error!s:.120}). Export it again.") from None
