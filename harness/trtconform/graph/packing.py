"""Handing a graph to a backend or to another process without a copy of its large weights in a message."""

import io
import mmap
import tempfile
from typing import IO, Any

import numpy as np
import onnx
import onnx_ir as ir

from trtconform._util.cache import Cache
from trtconform.graph import editing, saving
from trtconform.graph.loading import load_graph
from trtconform.graph.weights import SHARED_FROM, Converted, Stored, decode, origin

APART_FROM = 32 << 20
"""Bytes. With so many in all, the large weights go apart from the message."""
_ALIGNMENT = 64
_LENGTH = 8

Weights = dict[str, ir.TensorProtocol]


def large_weights(model: ir.Model) -> Weights:
    """The weights of the main graph that go apart, by name."""
    found = {name: value.const_value for name, value in model.graph.initializers.items() if value.const_value}
    large = {
        name: tensor
        for name, tensor in found.items()
        if tensor.dtype != ir.DataType.STRING and tensor.nbytes >= SHARED_FROM
    }
    return large if sum(tensor.nbytes for tensor in large.values()) >= APART_FROM else {}


def without(model: ir.Model, weights: Weights) -> onnx.ModelProto:
    """The model as a message in which these weights have a type and a shape, and no values."""
    if not weights:
        return saving.to_proto(model)
    light = model.clone()
    for name, tensor in weights.items():
        empty = onnx.TensorProto(name=name, data_type=tensor.dtype, dims=tensor.shape.numpy())
        light.graph.initializers[name].const_value = ir.serde.TensorProtoTensor(empty)
    return ir.to_proto(light)


def raw(tensor: ir.TensorProtocol) -> np.ndarray:
    """A weight's bytes. Those in a file are mapped, unless they start at an odd place."""
    stored, types = origin(tensor)
    if isinstance(stored, Stored) and not types and stored.offset % max(1, stored.dtype.bitwidth // 8) == 0:
        return stored.file.read(stored.offset, stored.nbytes)
    if tensor.dtype.bitwidth < 8:
        return np.frombuffer(tensor.tobytes(), np.uint8)
    return np.require(tensor.numpy(), requirements=["C", "A"]).reshape(-1).view(np.uint8)


def as_inputs(model: ir.Model) -> tuple[ir.Model, dict[str, np.ndarray]]:
    """A model that takes its large float weights as inputs, and their values. ONNX Runtime copies no input."""
    weights = {name: tensor for name, tensor in large_weights(model).items() if tensor.dtype == ir.DataType.FLOAT}
    if not weights:
        return model, {}
    fed = model.clone()
    editing.drop_weight_inputs(fed.graph)
    for name, tensor in weights.items():
        value = fed.graph.initializers.pop(name)
        value.const_value = None
        value.type = ir.TensorType(tensor.dtype)
        value.shape = ir.Shape(tensor.shape.numpy())
        fed.graph.inputs.append(value)
    return fed, {name: raw(tensor).view(np.float32).reshape(tensor.shape.numpy()) for name, tensor in weights.items()}


def pack(model: ir.Model) -> memoryview:
    """The model in one buffer, for `unpack`. A large one is in a file without a name, and takes no memory."""
    weights = large_weights(model)
    if not weights:
        with io.BytesIO() as buffer:
            _write(model, weights, buffer)
            return memoryview(buffer.getvalue())
    with Cache().scratch() as folder, tempfile.TemporaryFile(dir=folder) as file:
        _write(model, weights, file)
        file.flush()
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def _write(model: ir.Model, weights: Weights, file: IO[bytes]) -> None:
    """The weights, the message with their offsets, and the message's length."""
    message = without(model, weights)
    for tensor in (tensor for tensor in message.graph.initializer if tensor.name in weights):
        tensor.external_data.add(key="packed", value=str(file.tell()))
        file.write(raw(weights[tensor.name]).data)
        file.write(bytes(-file.tell() % _ALIGNMENT))
    file.write(file.write(message.SerializeToString()).to_bytes(_LENGTH))


def unpack(data: memoryview) -> ir.Model:
    """The model that `pack` was given. Its large weights stay in `data`."""
    length = int.from_bytes(data[-_LENGTH:])
    message = onnx.ModelProto.FromString(bytes(data[-_LENGTH - length : -_LENGTH]))
    model = load_graph(message)
    for tensor in message.graph.initializer:
        for offset in (int(entry.value) for entry in tensor.external_data if entry.key == "packed"):
            value = model.graph.initializers[tensor.name]
            empty = value.const_value
            assert empty is not None
            values = np.frombuffer(data, np.uint8, empty.nbytes, offset)
            value.const_value = decode(values, empty.dtype, ir.Shape(empty.shape.numpy()))
    return model


class Portable:
    """It is pickled as the graph that it holds. A large weight goes as its place in its file, if it has one."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model

    def __reduce__(self) -> tuple[Any, ...]:
        large = large_weights(self._model)
        in_files = {}
        for name, tensor in large.items():
            stored, types = origin(tensor)
            if isinstance(stored, Stored) and stored.file.is_in_place():
                in_files[name] = (stored, types)
        if sum(large[name].nbytes for name in large.keys() - in_files.keys()) > saving.IN_MEMORY_UP_TO:
            in_files = {}  # the rest needs a file, and all go into that
        return _arrive, (without(self._model, {name: large[name] for name in in_files}), in_files)


def _arrive(message: onnx.ModelProto, in_files: dict[str, tuple[Stored, list[ir.DataType]]]) -> ir.Model:
    model = load_graph(message)
    for name, (stored, types) in in_files.items():
        tensor: ir.TensorProtocol = editing.unshared(stored)
        for dtype in types:
            tensor = Converted(tensor, dtype)
        model.graph.initializers[name].const_value = tensor
    return model
