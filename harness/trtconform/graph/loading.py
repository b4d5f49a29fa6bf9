"""Opening a user's ONNX model. Large weights stay in their file until they are needed."""

import functools
import itertools
import logging
import os
from collections.abc import Callable, Container
from pathlib import Path
from typing import NamedTuple

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from trtconform._util.files import as_path, open_error
from trtconform.errors import InputError
from trtconform.graph import functions, modelopt, sparse, walk, wire
from trtconform.graph.saving import proto_graphs
from trtconform.graph.weights import Stored, WeightFile

ModelSource = onnx.ModelProto | ir.Model | str | os.PathLike[str]

MAPPED_FROM = 16 << 20
"""Bytes. The weights inside a file of this size stay there, as external ones do."""
SPELLED_DOMAIN = "trtconform.domain"
"""In a node's ``meta``: its domain as the file spells it, where onnx-ir has another name for that."""
SPELLED_NAME = "trtconform.name"
"""In a node's ``meta``: its name in the file, where it had to be given another."""
WAS_SPARSE = "trtconform.sparse"
"""In a model's ``meta``: true if its file has sparse weights."""
_VALUE_FIELDS = ("raw_data", "float_data", "int32_data", "int64_data", "double_data", "uint64_data", "string_data")

logging.getLogger("onnx_ir").addHandler(logging.NullHandler())  # what it warns of is refused here, with a remedy


def load_graph(source: ModelSource) -> ir.Model:
    """The model with functions inlined, weights dense, and nodes in an order that runs, each with its own label."""
    if isinstance(source, ir.Model):
        return source
    path = None if isinstance(source, onnx.ModelProto) else Path(source)
    proto, inline = (source, None) if isinstance(source, onnx.ModelProto) else _read(Path(source))
    subject = str(path or f"the model {proto.graph.name!r}")
    if proto.functions:
        proto = functions.inlined(proto, subject)
    if was_sparse := sparse.has_sparse(proto):
        proto = sparse.densified(proto, subject)
    try:
        model = ir.from_proto(proto)
    except ir.serde.SerdeError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise InputError(f"{subject} is not a valid ONNX model ({cause!s:.300}). Export it again.") from None
    if inline:
        inline.attach(model.graph)
    files = functools.cache(WeightFile)
    for graph, message in zip(walk.all_graphs(model.graph), proto_graphs(proto.graph), strict=True):
        for node, original in zip(graph, message.node, strict=True):
            if original.domain != node.domain:
                node.meta[SPELLED_DOMAIN] = original.domain
        _replace_external(graph, functools.partial(_located, model=path, files=files))
        _label_apart(graph)
    _sort(model.graph, subject)
    model = modelopt.standardized(model, subject)
    if was_sparse:
        model.meta[WAS_SPARSE] = True
    return model


class _Inline(NamedTuple):
    """The large weights inside a model's own file."""

    file: WeightFile
    spans: dict[str, wire.Span]

    def attach(self, graph: ir.Graph) -> None:
        for name in self.spans.keys() & graph.initializers.keys():
            value = graph.initializers[name]
            start, stop = self.spans[name]
            if value.const_value is None or value.const_value.nbytes != stop - start:
                raise InputError(
                    f"{self.file.path}: weight {name!r} has more or fewer values than its shape. Export it again."
                )
            value.const_value = Stored(self.file, start, value.const_value.dtype, value.const_value.shape.numpy())


def _read(path: Path) -> tuple[onnx.ModelProto, _Inline | None]:
    if problem := open_error(path):
        raise InputError(problem)
    inline = None
    try:
        if path.stat().st_size >= 2**31:
            raise DecodeError
        if path.stat().st_size < MAPPED_FROM:
            model = onnx.load(path, format="protobuf", load_external_data=False)
        else:
            file = WeightFile(path.absolute(), keep_open=True)
            model, spans = wire.parse(file.read(0, file.size).data)
            inline = _Inline(file, spans)
    except DecodeError:
        raise InputError(f"{path} is truncated or is not an ONNX model. Export or copy it again.") from None
    if not model.graph.output or not model.opset_import:
        raise InputError(f"{path} has no outputs or no opset, so it is not a whole ONNX model. Export it again.")
    _require_weights(model, path, inline.spans if inline else ())
    return model, inline


def _require_weights(model: onnx.ModelProto, path: Path, elsewhere: Container[str]) -> None:
    for graph in proto_graphs(model.graph):
        for tensor in graph.initializer:
            if tensor.name in elsewhere or tensor.data_location == tensor.EXTERNAL or 0 in tensor.dims:
                continue
            if not any(getattr(tensor, field) for field in _VALUE_FIELDS):
                raise InputError(
                    f"{path} has had its weights stripped: {tensor.name!r} has a shape and no values, so there is "
                    "nothing to compute. Give the model with its weights."
                )


def _label_apart(graph: ir.Graph) -> None:
    """Names of nodes are optional and need not be unique, but ONNX Runtime and the reports go by them."""
    taken = set(map(walk.label, graph))
    seen = set()
    for node in sorted(graph, key=lambda node: not node.name):
        label = walk.label(node)
        if label in seen:
            node.meta[SPELLED_NAME] = node.name
            node.name = next(name for count in itertools.count(2) if (name := f"{label}_{count}") not in taken)
            taken.add(node.name)
        seen.add(label)


def _sort(graph: ir.Graph, subject: str) -> None:
    """Nodes that are in order keep their order, which is part of the fingerprint."""
    in_order = True
    for inner in walk.all_graphs(graph):
        later = set(inner)
        for node in inner:
            in_order &= later.isdisjoint(value.producer() for value in walk.reads(node))
            later.remove(node)
        for value in (*inner.outputs, *(value for node in inner for value in walk.reads(node))):
            if value.producer() is None and not value.is_graph_input() and not value.is_initializer():
                raise InputError(f"{subject} uses {value.name!r}, which no node makes. Export it again.")
    try:
        if not in_order:
            graph.sort()
    except ValueError:
        raise InputError(f"{subject} has nodes that depend on their own results. Export it again.") from None


def _replace_external(graph: ir.Graph, replace: Callable[[ir.ExternalTensor], ir.TensorProtocol]) -> None:
    for value in graph.initializers.values():
        if isinstance(value.const_value, ir.ExternalTensor):
            value.const_value = replace(value.const_value)
    for node in graph:
        for name, attribute in list(node.attributes.items()):
            if isinstance(attribute.value, ir.ExternalTensor):
                node.attributes[name] = ir.AttrTensor(name, replace(attribute.value))


def _located(tensor: ir.ExternalTensor, model: Path | None, files: Callable[[Path], WeightFile]) -> Stored:
    """The weight in its file, which is checked now and mapped only while the values are in use."""
    subject = f"the weights of {model or 'the model'}"
    location = os.fspath(tensor.location).replace("\\", "/").replace("\0", "")
    if model is None and not Path(location).is_absolute():
        raise InputError(f"{subject} are in {location!r}, and it does not say in which folder. Give the model's path.")
    file = as_path(location) if model is None else _beside(model, location, subject)
    if problem := open_error(file) if file.is_file() else f"there is no {file}. Keep it beside the model.":
        raise InputError(f"cannot load {subject}: {problem}")
    offset = tensor.offset or 0
    if offset < 0 or offset + tensor.nbytes > file.stat().st_size or tensor.length not in (None, tensor.nbytes):
        raise InputError(f"cannot load {subject}: {file} is truncated, or is another model's. Copy it again.")
    stored = Stored(files(file), offset, tensor.dtype, tensor.shape.numpy())
    stored.name = tensor.name
    return stored


def _beside(model: Path, location: str, subject: str) -> Path:
    file = (model.parent / as_path(location)).resolve()
    # A download cache keeps links in the model's folder, and all their targets in one other.
    inside = file.is_relative_to(model.parent.resolve()) or file.parent == model.resolve().parent
    if Path(location).is_absolute() or not inside:
        raise InputError(f"{subject} point outside its folder, to {location!r}. Keep them beside the model.")
    return file
