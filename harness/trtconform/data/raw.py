"""Files of bare values, as trtexec reads with --loadInputs and writes with --dumpRawBindingsToFile."""

import math
import re
from collections.abc import Mapping
from pathlib import Path

import ml_dtypes
import numpy as np

from trtconform._util import resources, tensors
from trtconform._util.files import open_error
from trtconform.errors import InputError
from trtconform.graph.signature import TensorSpec

_SUFFIXES = (".bin", ".raw", ".dat")
_WITH_SHAPE = re.compile(r"(?P<file>.+)@(?P<shape>\d+(?:x\d+)*)")
_DUMPED = re.compile(r"(?P<name>.+)\.(?:in|out)put\.(?P<shape>[\d.]*)\.(?P<type>\w+)\.raw")
_TYPES = {"fp32": np.float32, "fp16": np.float16, "bf16": ml_dtypes.bfloat16}
_TYPES |= {name: np.dtype(name).type for name in ("int8", "uint8", "int32", "int64", "bool")}


def is_raw(path: Path) -> bool:
    """By its name: its first bytes may be anything. A .npy file that was only named so is none."""
    if _WITH_SHAPE.fullmatch(path.name) and not path.exists():
        return True
    if path.suffix.lower() not in _SUFFIXES or open_error(path):
        return False
    with path.open("rb") as file:
        return file.read(6) not in (b"\x93NUMPY", b"PK\x03\x04\x2d\x00", b"PK\x03\x04\x14\x00")


def read(path: Path, name: str, ports: Mapping[str, TensorSpec], role: str) -> tuple[str, np.ndarray]:
    """The tensor's name, and its values. The file's name or else the model gives their type and shape."""
    shape: tuple[int | None, ...] | None = None
    types = None
    if not path.exists() and (given := _WITH_SHAPE.fullmatch(path.name)):
        path = path.with_name(given["file"])
        shape = tuple(map(int, given["shape"].split("x")))
    if (dumped := _DUMPED.fullmatch(path.name)) and dumped["type"] in _TYPES:
        name = name or next((own for own in ports if re.sub(r"[^\w.-]", "_", own) == dumped["name"]), "")
        shape = tuple(map(int, filter(None, dumped["shape"].split("."))))
        types = [np.dtype(_TYPES[dumped["type"]])]
    name = name or (next(iter(ports)) if len(ports) == 1 else path.stem)
    if name not in ports:
        raise InputError(f"{path} has bare values, and the model's {role}s are {list(ports)}. Write NAME={path.name}.")
    if problem := open_error(path):
        raise InputError(problem)
    size = path.stat().st_size
    resources.require_memory(4 * size, str(path), "Use smaller arrays.")
    shape = ports[name].shape if shape is None else shape
    if shape is None or shape.count(None) > 1:
        raise InputError(f"{path} does not say its shape, nor does the model. Write {name}={path.name}@1x3x224x224.")
    types = types or [ports[name].dtype, *([] if None in shape else _other_types(ports[name].dtype))]
    known = math.prod(length for length in shape if length is not None)
    for dtype in types:
        count, rest = divmod(size, known * dtype.itemsize) if known else (0, 1)
        if not rest and (count == 1 or None in shape):
            return name, np.fromfile(path, dtype).reshape([count if length is None else length for length in shape])
    sizes = " × ".join("N" if length is None else str(length) for length in shape)
    raise InputError(
        f"{path} has {size:,} bytes, which are no {sizes} values of {types[0]}, as {name!r} is. Give the right file, "
        f"or its shape as in {name}={path.name}@1x3x224x224."
    )


def _other_types(dtype: np.dtype) -> list[np.dtype]:
    """Those that an engine may have in its place: trtexec's fp16 formats, and TensorRT 8's int32."""
    if tensors.is_float(dtype):
        return [np.dtype(np.float32), np.dtype(np.float16)]
    return [np.dtype(np.int32)] if dtype == np.int64 else []
