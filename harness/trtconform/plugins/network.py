"""A graph written against TensorRT's network API."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import helper

from trtconform.errors import InputError
from trtconform.graph.types import onnx_type
from trtconform.plugins.plugin import Plugin

Shape = Sequence[int | str | None]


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
        inputs, outputs = (
            [
                helper.make_tensor_value_info(name, onnx_type(np.dtype(self.types.get(name, np.float32))), shape)
                for name, shape in ports.items()
            ]
            for ports in (self.inputs, self.outputs)
        )
        node = self.node(list(self.inputs), list(self.outputs), self.name)
        node.domain = "trtconform"  # so that a network may have the name of an ONNX operator
        graph = helper.make_graph([node], self.name, inputs, outputs)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)
