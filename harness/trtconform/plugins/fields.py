"""Plugin fields of every type, as bytes that belong to Python."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from trtconform.errors import InputError

MOST_DIMS = 8
_DIMS = np.dtype([("rank", np.int32), ("sizes", np.int64, MOST_DIMS)], align=True)
TYPES: dict[str, np.dtype] = {
    "FLOAT16": np.dtype(np.float16),
    "FLOAT32": np.dtype(np.float32),
    "FLOAT64": np.dtype(np.float64),
    "INT8": np.dtype(np.int8),
    "INT16": np.dtype(np.int16),
    "INT32": np.dtype(np.int32),
    "CHAR": np.dtype("S1"),
    "DIMS": _DIMS,
    "UNKNOWN": np.dtype(np.uint8),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "INT64": np.dtype(np.int64),
    "FP8": np.dtype(ml_dtypes.float8_e4m3fn),
    "INT4": np.dtype(ml_dtypes.int4),
    "FP4": np.dtype(ml_dtypes.float4_e2m1fn),
}
"""By the name of the ``PluginFieldType``, in the order of its numbers."""
_TWO_PER_BYTE = ("INT4", "FP4")


def byte_count(kind: str, length: int) -> int:
    """The bytes that so many values of a field type take."""
    return (length + 1) // 2 if kind in _TWO_PER_BYTE else length * TYPES[kind].itemsize


@dataclass(frozen=True)
class Field:
    """A plugin field as TensorRT passes it. Make one with `of` where a Python value does not show its type.

    Args:
        name: The field's name.
        type: That of ``trt.PluginFieldType``, such as ``FLOAT32``.
        length: The number of values.
        data: Their bytes.

    Example:
        >>> check_plugin(plugin, samples, {"scale": Field.of("scale", 0.5, "FLOAT16")})
    """

    name: str
    type: str
    length: int
    data: bytes

    @classmethod
    def of(cls, name: str, value: Any, type: str | None = None) -> "Field":
        """Without `type`, as TensorRT's parser passes an attribute: Python numbers become INT32 and FLOAT32."""
        kind = (type or _type_for(name, value)).upper()
        if kind not in TYPES:
            raise InputError(f"field {name!r} has the unknown type {type!r}. Use one of {', '.join(TYPES)}.")
        if kind in ("CHAR", "UNKNOWN") and isinstance(value, str | bytes):
            data = value.encode() + b"\0" if isinstance(value, str) else value
            return cls(name, kind, len(data), data)
        array = _dims(name, value) if kind == "DIMS" else _exactly(name, value, kind)
        raw: np.ndarray = array.view(np.uint8)
        if kind in _TWO_PER_BYTE:
            raw = np.pad(raw & 0xF, (0, raw.size % 2))
            raw = raw[::2] | raw[1::2] << 4
        return cls(name, kind, array.size, raw.tobytes())

    @property
    def value(self) -> Any:
        """Text for CHAR, bytes for UNKNOWN, a list of shapes for DIMS, and otherwise a flat array."""
        if self.type == "CHAR":
            return self.data.removesuffix(b"\0").decode(errors="surrogateescape")
        if self.type == "UNKNOWN":
            return self.data
        raw = np.frombuffer(self.data, np.uint8).copy()
        if self.type in _TWO_PER_BYTE:
            raw = np.stack([raw & 0xF, raw >> 4], axis=1).reshape(-1)[: self.length]
        array = raw.view(TYPES[self.type])
        return [tuple(each["sizes"][: each["rank"]].tolist()) for each in array] if self.type == "DIMS" else array


def _type_for(name: str, value: Any) -> str:
    if isinstance(value, str | bytes):
        return "CHAR" if isinstance(value, str) else "UNKNOWN"
    dtype = np.asarray(value).dtype.newbyteorder("=")
    if dtype.kind == "b" or (not hasattr(value, "dtype") and dtype.kind in "if"):
        return "FLOAT32" if dtype.kind == "f" else "INT32"
    if kind := next((kind for kind, each in TYPES.items() if each == dtype), None):
        return kind
    raise InputError(f"field {name!r} holds {dtype} values, which no field type has. Use one of {', '.join(TYPES)}.")


def _exactly(name: str, value: Any, kind: str) -> np.ndarray:
    given = np.asarray(value).reshape(-1)
    if given.dtype.kind in "OSUc" or kind == "CHAR":
        raise InputError(f"field {name!r} is {value!r:.60}, which is not of type {kind}. Correct one of them.")
    with np.errstate(all="ignore"):
        array = np.ascontiguousarray(given.astype(TYPES[kind]))
    if kind.startswith("INT") and array.tolist() != given.tolist():
        raise InputError(f"field {name!r} is {value!r:.60}, which {kind} cannot hold. Use a wider type.")
    return array


def _dims(name: str, value: Any) -> np.ndarray:
    shapes = value if len(value) and not np.isscalar(value[0]) else [value]
    array = np.zeros(len(shapes), _DIMS)
    for entry, shape in zip(array, shapes, strict=True):
        if len(shape) > MOST_DIMS:
            raise InputError(f"field {name!r} has a shape of {len(shape)} axes. TensorRT takes at most {MOST_DIMS}.")
        entry["rank"] = len(shape)
        entry["sizes"][: len(shape)] = shape
    return array
