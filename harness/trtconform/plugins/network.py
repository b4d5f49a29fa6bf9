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
    """A graph written against TensorRT's network API. To all but TensorRT's builder it is one opaque node.

    Args:
        name: Its name in the reports.
        define: Takes the network and the input tensors, adds the layers, and returns an output or a tuple of them.
        reference: Computes the same from NumPy arrays.
        inputs: The shape of each input. A text names a dynamic axis.
        outputs: The shape of each output.
        types: The NumPy types of the inputs and outputs that do not follow the test's precision.

    Example:
        >>> def define(network, x):
        ...     return network.add_activation(x, network.trt.ActivationType.TANH).get_output(0)
        >>> Network("tanh", define=define, reference=np.tanh, inputs={"x": [8]}, outputs={"y": [8]})
    """

    namespace: str = field(default="network", init=False)
    define: Callable[..., Any]
    inputs: Mapping[str, Shape]
    outputs: Mapping[str, Shape]
    types: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.reference is None:
            raise InputError(f"network {self.name!r} has no reference, so nothing could judge it. Give it one.")

    @property
    def model(self) -> onnx.ModelProto:
        return self.alone(self.inputs, self.outputs, self.types)
