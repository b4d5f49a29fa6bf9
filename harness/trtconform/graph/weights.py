"""Weights that are read from their file, and converted, only while their values are in use."""

import functools
import math
import mmap
import os
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir

from trtconform._util import resources
from trtconform.errors import InputError

SHARED_FROM = 1 << 16
"""Bytes. A smaller weight is copied where a larger one is mapped or referred to."""


class WeightFile:
    """An open file of weights. It is mapped while some array of it is in use, and may be removed meanwhile."""

    def __init__(self, path: Path, *, keep_open: bool = False) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_RDONLY) if keep_open else None
        if self._descriptor is not None:
            weakref.finalize(self, os.close, self._descriptor)
        status = os.stat(self._descriptor or path)  # noqa: PTH116
        self.size = status.st_size
        self._modified = status.st_mtime_ns
        self.stamp = _stamp(status)
        """Another one after any change to the file."""
        self._mapped: Callable[[], mmap.mmap | None] = lambda: None

    def __reduce__(self) -> tuple[object, ...]:
        return WeightFile, (self.path,)

    def is_in_place(self) -> bool:
        """Whether another process would find it under its path."""
        return self.path.is_file() and _stamp(self.path.stat()) == self.stamp

    def read(self, offset: int, size: int) -> np.ndarray:
        """These bytes, which cannot be written to."""
        descriptor = os.open(self.path, os.O_RDONLY) if self._descriptor is None else os.dup(self._descriptor)
        try:
            status = os.fstat(descriptor)
            if (status.st_size, status.st_mtime_ns) != (self.size, self._modified):
                raise InputError(f"{self.path} has changed since it was opened. Run again, and leave it as it is.")
            if size < SHARED_FROM:
                return np.frombuffer(os.pread(descriptor, size, offset), np.uint8)
            mapping = self._mapped() or mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
        finally:
            os.close(descriptor)
        self._mapped = weakref.ref(mapping)
        return np.frombuffer(mapping, np.uint8, size, offset)


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Stored(ir.LazyTensor):
    """A weight at an offset in a file."""

    def __init__(self, file: WeightFile, offset: int, dtype: ir.DataType, sizes: Sequence[int]) -> None:
        shape = ir.Shape(sizes)
        size = -(-math.prod(sizes) * dtype.bitwidth // 8)
        super().__init__(lambda: decode(file.read(offset, size), dtype, shape), dtype, shape)
        self.file = file
        self.offset = offset

    def __reduce__(self) -> tuple[object, ...]:
        return Stored, (self.file, self.offset, self.dtype, self.shape.numpy())


def decode(raw: np.ndarray, dtype: ir.DataType, shape: ir.Shape) -> ir.TensorProtocol:
    """The tensor that has these bytes. They are copied only if several values share one."""
    if dtype.bitwidth < 8:
        return ir.serde.TensorProtoTensor(onnx.TensorProto(data_type=dtype, dims=shape.numpy(), raw_data=raw.tobytes()))
    return ir.Tensor(raw.view(dtype.numpy()).reshape(shape.numpy()), dtype)


class Converted(ir.LazyTensor):
    """Another weight's values in a float type, made each time they are needed. A narrower type clamps them."""

    def __init__(self, source: ir.TensorProtocol, dtype: ir.DataType) -> None:
        super().__init__(functools.partial(_convert, source, dtype), dtype, ir.Shape(source.shape.numpy()))
        self.source = source


def origin(tensor: ir.TensorProtocol) -> tuple[ir.TensorProtocol, list[ir.DataType]]:
    """The weight as it is stored, and the types that it goes through. Those that change no value are left out."""
    if not isinstance(tensor, Converted):
        return tensor, []
    stored, types = origin(tensor.source)
    if tensor.dtype == tensor.source.dtype:
        return stored, types
    before = [stored.dtype, *types]
    was_widened = len(before) > 1 and not narrows(before[-2], before[-1])
    if was_widened and not narrows(before[-2], tensor.dtype):
        before.pop()
    if before[-1] != tensor.dtype:
        before.append(tensor.dtype)
    return stored, before[1:]


def narrows(source: ir.DataType, target: ir.DataType) -> bool:
    """Whether going from one float type to another can lose anything."""
    return target.bitwidth <= source.bitwidth and target != source


def rows_of(tensor: ir.TensorProtocol, rows: np.ndarray) -> ir.TensorProtocol:
    """Part of a table. The rest is neither read nor converted."""
    if isinstance(tensor, Converted):
        return Converted(rows_of(tensor.source, rows), tensor.dtype)
    return ir.Tensor(tensor.numpy()[rows], tensor.dtype)


def clamp(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """`values` itself, unless some are finite and beyond the range of `dtype`."""
    limit = float(ml_dtypes.finfo(dtype).max)
    if -limit <= float(values.min(initial=0)) and float(values.max(initial=0)) <= limit:
        return values
    largest = values.dtype.type(limit)
    beyond = np.isfinite(values) & (np.abs(values) > largest)
    return np.where(beyond, np.copysign(largest, values), values) if beyond.any() else values


class Loss(NamedTuple):
    """How many of a weight's values do not survive in a half type."""

    clamped: int
    flushed: int


def loss(tensor: ir.TensorProtocol, dtype: ir.DataType) -> Loss:
    """What an fp32 weight loses in a half type."""
    _, types = origin(Converted(tensor, dtype))
    if not types:
        return Loss(0, 0)
    limits = ml_dtypes.finfo(dtype.numpy())
    values = tensor.numpy().reshape(-1)

    def count(part: slice) -> tuple[int, int]:
        sizes = np.abs(values[part])
        beyond = np.count_nonzero(sizes > np.float32(limits.max)) - np.count_nonzero(sizes == np.inf)
        vanishing = np.count_nonzero(sizes <= np.float32(limits.smallest_subnormal) / 2) - np.count_nonzero(sizes == 0)
        return int(beyond), int(vanishing)

    counts = resources.in_chunks(count, values.size)
    return Loss(sum(clamped for clamped, _ in counts), sum(flushed for _, flushed in counts))


def _convert(source: ir.TensorProtocol, dtype: ir.DataType) -> ir.TensorProtocol:
    stored, types = origin(Converted(source, dtype))
    if not types:
        return stored
    values = stored.numpy()
    flat = values.reshape(-1)
    result = np.empty(flat.size, dtype.numpy())

    def convert(part: slice) -> None:
        chunk = flat[part]
        for before, after in zip([stored.dtype, *types], types, strict=False):
            chunk = chunk.astype(before.numpy(), copy=False)
            if narrows(before, after):
                chunk = clamp(chunk, after.numpy())
        with np.errstate(invalid="ignore"):
            result[part] = chunk

    resources.in_chunks(convert, flat.size)
    return ir.Tensor(result.reshape(values.shape), dtype)
