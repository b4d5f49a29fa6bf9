"""Opening a user's ONNX file."""

import atexit
import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from trtconform._util.cache import Cache
from trtconform._util.files import open_error
from trtconform.errors import InputError
from trtconform.graph import walk, weights
from trtconform.graph.types import numpy_type

ModelSource = onnx.ModelProto | str | os.PathLike[str]
IN_MEMORY_UP_TO = 900 << 20
"""The bytes of weights that a model holds itself. Widened from a half type, they must still fit in 2 GiB."""
_SMALL = 1 << 16


def load_model(source: ModelSource) -> onnx.ModelProto:
    """The model with its weights found and its local functions inlined."""
    model = source if isinstance(source, onnx.ModelProto) else _read(Path(source))
    return onnx.inliner.inline_local_functions(model) if model.functions else model


def _read(path: Path) -> onnx.ModelProto:
    if problem := open_error(path):
        raise InputError(problem)
    try:
        if (size := path.stat().st_size) >= 2**31:
            raise DecodeError
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        raise InputError(f"{path} is truncated or is not an ONNX model. Export or copy it again.") from None
    if not model.graph.output or not model.opset_import:
        raise InputError(f"{path} has no outputs or no opset, so it is not a whole ONNX model. Export it again.")
    outside = [(each, *_find(each, path)) for each in _tensors(model) if each.data_location == each.EXTERNAL]
    large = size + sum(length for *_, length in outside) > IN_MEMORY_UP_TO
    may_stay = {tensor.name for tensor in model.graph.initializer} if large else set()
    for tensor, file, offset, length in outside:
        if tensor.name in may_stay and length > _SMALL:
            weights.leave_in(tensor, file, offset, length)
            continue
        with file.open("rb") as data:
            data.seek(offset)
            tensor.raw_data, tensor.data_location = data.read(length), tensor.DEFAULT
        del tensor.external_data[:]
    return _moved_out(model) if large and size > _SMALL else model


def _tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    graphs = [*walk.all_graphs(model.graph)]
    functions = [node for function in model.functions for node in function.node]
    graphs += [each for node in functions for inner in walk.subgraphs(node) for each in walk.all_graphs(inner)]
    for graph in graphs:
        yield from graph.initializer
        yield from (part for sparse in graph.sparse_initializer for part in (sparse.values, sparse.indices))
    for node in (*functions, *(node for graph in graphs for node in graph.node)):
        for attribute in node.attribute:
            yield from [attribute.t] if attribute.HasField("t") else attribute.tensors


def _find(tensor: onnx.TensorProto, model: Path) -> tuple[Path, int, int]:
    """The file, offset and length of an external weight."""
    place, subject = {entry.key: entry.value for entry in tensor.external_data}, f"the weights of {model}"
    location = place.get("location", "").replace("\\", "/").replace("\0", "")
    file = (model.parent / location).resolve()
    # A download cache keeps links in the model's folder, and all their targets in one other.
    inside = file.is_relative_to(model.parent.resolve()) or file.parent == model.resolve().parent
    if Path(location).is_absolute() or not inside:
        raise InputError(f"{subject} point outside its folder, to {location!r}. Keep them beside the model.")
    if problem := open_error(file) if file.is_file() else f"there is no {file}. Keep it beside the model.":
        raise InputError(f"cannot load {subject}: {problem}")
    try:
        offset, whole = int(place.get("offset", 0)), math.prod(tensor.dims) * numpy_type(tensor.data_type).itemsize
        length = int(place.get("length", min(whole, file.stat().st_size - offset)))
    except (ValueError, KeyError):
        raise InputError(f"{subject}: {tensor.name!r} has a damaged description. Export the model again.") from None
    packed = numpy_type(tensor.data_type).name.lstrip("u").startswith(("int4", "int2", "float4", "float6"))
    if min(offset, length) < 0 or offset + length > file.stat().st_size or (length != whole and not packed):
        raise InputError(f"cannot load {subject}: {file} is truncated, or is another model's. Copy it again.")
    return file, offset, length


def _moved_out(model: onnx.ModelProto) -> onnx.ModelProto:
    """Put the weights that the model holds itself in a file, which lasts as long as this process."""
    keeper = contextlib.ExitStack()
    atexit.register(keeper.close)
    path = keeper.enter_context(Cache().scratch()) / "weights"
    with path.open("wb") as file:
        for tensor in model.graph.initializer:
            if len(raw := tensor.raw_data) > _SMALL:
                weights.leave_in(tensor, path, file.tell(), len(raw))
                file.write(raw + bytes(-len(raw) % 64))
    return onnx.ModelProto.FromString(model.SerializeToString())  # the old message never gives back its memory
