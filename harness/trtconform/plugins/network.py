"""A graph written against TensorRT's network API."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import onnx

from trtconform.errors import InputError
from trtconform.graph.builder import Shape
from trtconform.plugins.plugin import Plugin


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Network(Plugin):
    """To everything but TensorRT's builder it is one opaque node with a reference function, as a plugin is."""

    namespace: str = field(default="network", init=False)
    define: Callable[..., Any]
    """Takes a `Definition` and the input tensors. Returns an output tensor or a tuple of them."""
    inputs: Mapping[str, Shape]
    outputs: Mapping[str, Shape]
    types: Mapping[str, Any] = field(default_factory=dict)
    """The NumPy types of the inputs and outputs that do not follow the test's precision."""

    def __post_init__(self) -> None:
        if self.reference is None:
            raise InputError(f"network {self.name!r} has no reference, so nothing could judge it. Give it one.")

    @property
    def model(self) -> onnx.ModelProto:
        return self.alone(self.inputs, self.outputs, self.types)
