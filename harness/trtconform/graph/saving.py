"""From a graph back to protobuf, whose messages cannot be larger than 2 GiB."""

import atexit
import contextlib
from collections.abc import Iterator
from pathlib import Path

import onnx
import onnx_ir as ir

from trtconform._util.cache import Cache
from trtconform._util.files import as_text
from trtconform.graph import walk

IN_MEMORY_UP_TO = 1800 << 20
"""The bytes of weights that go into one message."""
_SMALL = 64
"""Values. Shape inference reads such weights, so they always stay in the message."""


def weights(model: ir.Model) -> Iterator[tuple[ir.Value, ir.TensorProtocol]]:
    """The initializers of all graphs, with their values."""
    for graph in walk.all_graphs(model.graph):
        yield from (
            (value, value.const_value) for value in graph.initializers.values() if value.const_value is not None
        )


def is_large(model: ir.Model) -> bool:
    """Whether the weights need a file of their own."""
    return sum(tensor.nbytes for _, tensor in weights(model)) > IN_MEMORY_UP_TO


def save(model: ir.Model, path: Path) -> None:
    """Write an ONNX file. The weights of a large model go into one beside it."""
    if is_large(model):
        ir.save(model.clone(), path, "protobuf", external_data=f"{path.name}.data", size_threshold_bytes=8 * _SMALL)
    else:
        path.write_bytes(ir.to_proto(model).SerializeToString())


@contextlib.contextmanager
def serialized(model: ir.Model) -> Iterator[bytes | str]:
    """The model's bytes or, for a large one, the path of a temporary copy."""
    if not is_large(model):
        yield ir.to_proto(model).SerializeToString()
        return
    with Cache().scratch() as folder:
        save(model, folder / "model.onnx")
        yield as_text(folder / "model.onnx")


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """The model as a message. A large one names its weights by absolute path, in a file that ends with the process."""
    if not is_large(model):
        return ir.to_proto(model)
    keeper = contextlib.ExitStack()
    atexit.register(keeper.close)
    folder = keeper.enter_context(Cache().scratch())
    save(model, folder / "model.onnx")
    proto = onnx.load(folder / "model.onnx", load_external_data=False)
    for graph in proto_graphs(proto.graph):
        for entry in (entry for tensor in graph.initializer for entry in tensor.external_data):
            if entry.key == "location":
                entry.value = as_text(folder / entry.value)
    return proto


def skeleton(model: ir.Model) -> onnx.ModelProto:
    """A message in which all but the smallest weights have a type and a shape, and no values."""
    light = model.clone()
    for value, tensor in weights(light):
        if tensor.size > _SMALL:
            shape = ir.Shape(tensor.shape.numpy())
            value.const_value = ir.ExternalTensor("absent", 0, 0, tensor.dtype, shape=shape, name=walk.name_of(value))
    return ir.to_proto(light)


def with_weights(light: onnx.ModelProto, whole: ir.Model) -> ir.Model:
    """A `skeleton` of `whole`, perhaps changed since, with its weights put back."""
    model = ir.from_proto(light)
    for graph, original in zip(walk.all_graphs(model.graph), walk.all_graphs(whole.graph), strict=True):
        for name, value in graph.initializers.items():
            if isinstance(value.const_value, ir.ExternalTensor):
                value.const_value = original.initializers[name].const_value
    return model


def proto_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """What `walk.all_graphs` gives, in the same order, for a message."""
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        for inner in [attribute.g] if attribute.HasField("g") else attribute.graphs:
            yield from proto_graphs(inner)
