"""Plain data with tensors, as JSON and raw bytes. Reading it executes nothing."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any

import numpy as np

from .recipe import Recipe
from .rounds import Iteration
from .tensors import Tensor, byte_count


def encode(value: Any, blobs: list[Any], number_of: Callable[[Any], int] | None = None) -> Any:
    """`value` as JSON's types. Its bytes are added to `blobs`, and `number_of` stands in for any other object."""

    def plain(value: Any) -> Any:
        if value is None or isinstance(value, (str, int, float)):
            return value
        if isinstance(value, Tensor):
            blobs.append(value.data.data)
            return {"tensor": len(blobs) - 1, "kind": value.kind, "shape": [int(size) for size in value.shape]}
        if isinstance(value, (bytes, memoryview)):
            blobs.append(value)
            return {"bytes": len(blobs) - 1}
        if isinstance(value, Iteration):
            return {"iteration": list(value)}
        if isinstance(value, Recipe):
            return {"recipe": dataclasses.asdict(value)}
        if isinstance(value, Mapping):
            return {"named": {name: plain(item) for name, item in value.items()}}
        if isinstance(value, (list, tuple)):
            return [plain(item) for item in value]
        if number_of is None:
            raise TypeError(f"a {type(value).__name__} is no plain data")
        return {"object": number_of(value)}

    return plain(value)


def decode(content: Any, blob: Callable[[int], Any], object_of: Callable[[int], Any] | None = None) -> Any:
    """The reverse of `encode`. Tuples come back as lists."""

    def value(content: Any) -> Any:
        if isinstance(content, list):
            return [value(item) for item in content]
        if not isinstance(content, dict):
            return content
        if "tensor" in content:
            return _tensor(content["kind"], content["shape"], blob(content["tensor"]))
        if "bytes" in content:
            return bytes(blob(content["bytes"]))
        if "iteration" in content:
            return Iteration(*content["iteration"])
        if "recipe" in content:
            return Recipe(**content["recipe"])
        if "object" in content and object_of:
            return object_of(content["object"])
        return {name: value(item) for name, item in content["named"].items()}

    return value(content)


def _tensor(kind: str, shape: Sequence[int], data: bytearray) -> Tensor:
    if min(shape, default=0) < 0 or len(data) != byte_count(kind, shape):
        raise ValueError(f"a tensor of the shape {shape} has {len(data)} bytes")
    return Tensor(kind, tuple(shape), np.frombuffer(data, np.uint8))


def send(pipe: IO[bytes], content: Any, blobs: Sequence[Any] = ()) -> None:
    """Write one message: a line of JSON, and then the blobs."""
    views = [memoryview(blob) for blob in blobs]
    pipe.write(json.dumps([content, [view.nbytes for view in views]]).encode() + b"\n")
    for view in views:
        pipe.write(view)
    pipe.flush()


def receive(pipe: Any) -> tuple[Any, list[bytearray]]:
    """Read one message. Raises `EOFError` if the other side has gone."""
    line = pipe.readline()
    if not line.endswith(b"\n"):
        raise EOFError
    content, sizes = json.loads(line)
    blobs = [bytearray(size) for size in sizes]
    if any(pipe.readinto(blob) != len(blob) for blob in blobs):
        raise EOFError
    return content, blobs
