"""Weights that stay in their file until they are needed. A protobuf message cannot be larger than 2 GiB.

Such a tensor names a place in a file, the type stored there, and the types that it has been converted to since.
"""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from trtconform._util.cache import Cache
from trtconform.graph import walk
from trtconform.graph.types import numpy_type

_TYPES = "trtconform/types"
_ALIGNMENT = 1 << 16


def leave_in(tensor: TensorProto, path: Path, offset: int, length: int) -> None:
    tensor.ClearField("raw_data")
    _point(tensor, location=str(path), offset=offset, length=length, **{_TYPES: tensor.data_type})


def _point(tensor: TensorProto, **entries: object) -> None:
    tensor.data_location = TensorProto.EXTERNAL
    walk.replace(tensor.external_data, [onnx.StringStringEntryProto(key=k, value=str(v)) for k, v in entries.items()])


def _place(tensor: TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def in_file(tensor: TensorProto) -> bool:
    return _TYPES in _place(tensor)


def any_in_file(model: onnx.ModelProto) -> bool:
    return any(map(in_file, model.graph.initializer))


def to_array(tensor: TensorProto) -> np.ndarray:
    if not in_file(tensor):
        return numpy_helper.to_array(tensor)
    place = _place(tensor)
    stored, *conversions = map(int, place[_TYPES].split())
    raw = np.memmap(place["location"], np.uint8, "r", int(place["offset"]), int(place["length"]))
    if raw.size == math.prod(tensor.dims) * numpy_type(stored).itemsize:
        values = np.asarray(raw).view(numpy_type(stored)).reshape(tuple(tensor.dims))
    else:  # several to a byte
        values = numpy_helper.to_array(TensorProto(dims=tensor.dims, data_type=stored, raw_data=raw.tobytes()))
    for dtype in map(numpy_type, conversions):
        values = (clamped(values, dtype) if dtype.itemsize < values.itemsize else values).astype(dtype)
    return values


def clamped(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """`values` itself, unless some are finite and beyond the range of `dtype`."""
    largest = values.dtype.type(ml_dtypes.finfo(dtype).max)
    beyond = np.isfinite(values) & (np.abs(values) > largest)
    return np.where(beyond, np.copysign(largest, values), values) if beyond.any() else values


def converted(tensor: TensorProto, element: int, name: str) -> TensorProto:
    """A tensor that is in its file, as another type."""
    place, result = _place(tensor), TensorProto(name=name, dims=tensor.dims, data_type=element)
    _point(result, **place | {_TYPES: f"{place[_TYPES]} {element}"})
    return result


def save(model: onnx.ModelProto, path: Path) -> None:
    """Write an ordinary ONNX file. The weights that were in a file go into one beside it."""
    if any_in_file(model):
        model, data = walk.copy_of(model), path.with_name(f"{path.name}.data")
        with data.open("wb") as file:
            for tensor in filter(in_file, model.graph.initializer):
                raw = numpy_helper.from_array(to_array(tensor)).raw_data
                file.write(bytes(-file.tell() % _ALIGNMENT))
                _point(tensor, location=data.name, offset=file.tell(), length=len(raw))
                file.write(raw)
    path.write_bytes(model.SerializeToString())


@contextlib.contextmanager
def saved(model: onnx.ModelProto) -> Iterator[str]:
    """The path of a temporary copy."""
    with Cache().scratch() as folder:
        save(model, folder / "model.onnx")
        yield str(folder / "model.onnx")
