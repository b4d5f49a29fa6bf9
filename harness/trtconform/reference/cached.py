"""Expectations in the cache, by the content of all that they are computed from. A verdict is never cached."""

import dataclasses
import enum
import functools
import hashlib
import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from trtconform._util import tensors
from trtconform._util.cache import Cache
from trtconform._util.memo import per_object
from trtconform.backends import machine
from trtconform.case import Case
from trtconform.compare import budget, elements, expected, scan, sketch
from trtconform.graph.fingerprint import fingerprint
from trtconform.model.precision import Precision
from trtconform.model.samples import Sample
from trtconform.model.summation import Summation
from trtconform.plugins import catalog
from trtconform.reference.oracle import cost, devices
from trtconform.reference.source_model import original_of
from trtconform.target import wire

_SHARE_OF_THE_CACHE = 32
"""An expectation that would take more than this part of it is not stored, so that plans keep their room."""
_LIBRARIES = ("numpy", "ml_dtypes", "onnx", "onnx-ir", "onnxruntime", "onnxruntime-gpu", "torch")
_PARTS = (
    *(expected.Expectation, expected.ExpectedOutput, expected.Ties, expected.Alternatives, expected.Records),
    *(expected.Pool, budget.Budget, budget.SmallValues, budget.Truncation, elements.ElementNoise, scan.Noise),
    *(sketch.Sketch, Summation, Precision),
)
_CLASSES: dict[str, Any] = {part.__name__: part for part in _PARTS}
"""Reading an entry makes objects of these classes, and of no others."""


def cached_expectation(
    case: Case, sample: Sample, precision: Precision, work_out: Callable[[], expected.Expectation], *, keep: bool = True
) -> expected.Expectation:
    """What `work_out` gives, bit for bit. If that takes long, it is kept for the next run, unless not `keep`."""
    cache = Cache()
    if not cache.limit or not _is_all_content(case) or not cost.is_long(case.graph, sample.inputs):
        return work_out()
    key = {"expectation of": _describe(case), "inputs": sample.digest, "precision": precision, **_environment()}
    if (data := cache.get(key)) is not None:
        return unpack(data)
    expectation = work_out()
    outputs = expectation.outputs.values()
    is_numbers = all(output.dtype.kind not in "OSU" for output in outputs)
    least_bytes = 8 * sum(np.prod(output.shape) for output in outputs)
    if keep and is_numbers and least_bytes * _SHARE_OF_THE_CACHE <= cache.limit:
        cache.put(key, pack(expectation))
    return expectation


@per_object
def _is_all_content(case: Case) -> bool:
    """A user's reference, and that of a plugin, are code that may do anything."""
    original = original_of(case)
    graphs = [case.graph, *([original.graph] if original else [])]
    return not (case.reference or case.plugins or any(map(catalog.candidates, graphs)))


@per_object
def _describe(case: Case) -> dict[str, Any]:
    original = original_of(case)
    return {
        "graph": fingerprint(case.graph, quick=True),
        "against": original and fingerprint(original.graph, quick=True),
        "keep_fp32": sorted(case.keep_fp32),
        "mixed": case.is_mixed,
    }


def _environment() -> dict[str, Any]:
    hardware = [machine.processor(), *(gpu.name for gpu in machine.gpus())]
    return {"code": _code(), "hardware": hardware, "device": os.environ.get(devices.CHOICE)}


@functools.cache
def _code() -> list[str | None]:
    """trtconform's own source, which an editable install changes without a new version, and its libraries."""
    package = Path(__file__).parents[1]
    source = b"".join(path.read_bytes() for path in sorted(package.rglob("*.py")))
    return [hashlib.sha256(source).hexdigest(), *map(machine.version, _LIBRARIES)]


def pack(expectation: expected.Expectation) -> memoryview:
    """As JSON and raw arrays. Unlike a golden, it loses nothing."""
    blobs: list[Any] = []

    def plain(value: Any) -> Any:
        if dataclasses.is_dataclass(value):
            fields = {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
            return {"class": type(value).__name__, "fields": fields}
        if isinstance(value, enum.Enum):
            return {"class": type(value).__name__, "fields": {"value": value.value}}
        if isinstance(value, np.dtype):
            return {"dtype": value.name}
        if isinstance(value, np.ndarray | np.generic) or tensors.is_torch(value):
            array = tensors.to_host(value)
            blobs.append(np.ascontiguousarray(array, tensors.dtype_of(array)).reshape(-1).view(np.uint8))
            is_scalar = isinstance(value, np.generic)
            return {"blob": len(blobs) - 1, "dtype": array.dtype.name, "shape": array.shape, "scalar": is_scalar}
        if isinstance(value, dict):
            return {"named": {name: plain(item) for name, item in value.items()}}
        return list(map(plain, value)) if isinstance(value, tuple) else value

    packed = io.BytesIO()
    wire.send(packed, plain(expectation), blobs)
    return packed.getbuffer()


def unpack(data: memoryview) -> expected.Expectation:
    """The reverse of `pack`."""
    content, blobs = wire.receive(io.BytesIO(data))

    def value(content: Any) -> Any:
        if not isinstance(content, dict):
            return tuple(map(value, content)) if isinstance(content, list) else content
        if "class" in content:
            return _CLASSES[content["class"]](**value({"named": content["fields"]}))
        if "named" in content:
            return {name: value(item) for name, item in content["named"].items()}
        dtype = tensors.dtype_named(content["dtype"])
        if "blob" not in content:
            return dtype
        array = np.frombuffer(blobs[content["blob"]], dtype).reshape(content["shape"])
        return array[()] if content["scalar"] else array

    return value(content)
