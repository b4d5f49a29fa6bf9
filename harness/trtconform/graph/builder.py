"""Writing ONNX graphs as expressions."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

Shape = Sequence[int | str | None] | None


class GraphBuilder:
    """Writes an ONNX graph. Tensors go by their names, and each node is named after its output.

    Args:
        name: The graph's name.
        opset: The version of ONNX's operators.

    Example:
        >>> op = GraphBuilder("scaled")
        >>> op("Relu", op("Mul", op.input("x", ["batch", 8]), 0.5), name="y")
        'y'
        >>> model = op.model({"y": ["batch", 8]})
    """

    def __init__(self, name: str, opset: int = 20) -> None:
        self.name = name
        self.opset = opset
        self.nodes: list[onnx.NodeProto] = []
        """Append to it for a node that is made elsewhere, such as a plugin's or a collective."""
        self.weights: dict[str, onnx.TensorProto] = {}
        self._inputs: list[onnx.ValueInfoProto] = []

    def input(self, name: str, shape: Shape, dtype: Any = np.float32) -> str:
        """Add an input. A text in `shape` names a dynamic axis."""
        self._inputs.append(declaration(name, shape, dtype))
        return name

    def constant(self, values: Any, name: str = "") -> str:
        """Add a weight. Python floats become float32, and Python integers int64."""
        array = np.asarray(values)
        if array.dtype == np.float64:
            array = array.astype(np.float32)
        name = name or f"constant{len(self.weights)}"
        self.weights[name] = numpy_helper.from_array(array, name)
        return name

    def __call__(self, operator: str, *inputs: Any, name: str = "", **attributes: Any) -> str:
        """Add a node. An input that is not a tensor's name becomes a weight."""
        name = name or f"{operator.lower()}{len(self.nodes)}"
        names = [operand if isinstance(operand, str) else self.constant(operand) for operand in inputs]
        self.nodes.append(helper.make_node(operator, names, [name], name, **attributes))
        return name

    def model(self, outputs: Mapping[str, Shape], types: Mapping[str, Any] | None = None) -> onnx.ModelProto:
        """The model with these outputs. They are float32, unless `types` gives them another NumPy type."""
        declared = [declaration(name, shape, (types or {}).get(name, np.float32)) for name, shape in outputs.items()]
        graph = helper.make_graph(self.nodes, self.name, self._inputs, declared, list(self.weights.values()))
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10)


def declaration(name: str, shape: Shape, dtype: Any) -> onnx.ValueInfoProto:
    """An input or output of a graph."""
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def spanning(shapes: Sequence[Sequence[int]]) -> list[int | str]:
    """The declared shape of a tensor that has these shapes in turn. Axes that vary alike get the same name."""
    axes = zip(*shapes, strict=False)
    return [sizes[0] if len(set(sizes)) == 1 else "n" + "_".join(map(str, sizes)) for sizes in axes]
