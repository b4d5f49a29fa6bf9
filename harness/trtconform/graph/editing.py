"""What the passes share. A clone has the tensors and types of its original, so neither is ever altered."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from trtconform.graph import walk
from trtconform.graph.weights import Converted


class Names:
    """Hands out tensor names that no graph of a model uses."""

    def __init__(self, graph: ir.Graph) -> None:
        self._taken = {name for inner in walk.all_graphs(graph) for name in walk.defined(inner)}
        self._counts: dict[str, int] = {}

    def fresh(self, wanted: str) -> str:
        """`wanted`, with a number if it is taken."""
        name = wanted
        count = self._counts.get(wanted, 1)
        while name in self._taken:
            count += 1
            name = f"{wanted}{count}"
        self._taken.add(name)
        self._counts[wanted] = count
        return name


class NewNodes(list[ir.Node]):
    """Nodes for a pass to insert. Calling it adds one, and returns its result."""

    def __init__(self, next_name: Callable[[], str]) -> None:
        self._next_name = next_name

    def __call__(
        self, operator: str, *inputs: ir.Value, output: str = "", name: str = "", **attributes: Any
    ) -> ir.Value:
        result = ir.Value(name=output or self._next_name())
        self.append(ir.node(operator, inputs, attributes, outputs=[result], name=name))
        return result

    def constant(self, values: object, dtype: type = np.float32) -> ir.Value:
        """Add a Constant node."""
        return self("Constant", value=ir.tensor(np.array(values, dtype)))


def redirect(result: ir.Value, names: Names, operator: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
    """Give all that read a node's `result` the result of a new node instead, under the same name."""
    name = walk.name_of(result)
    result.name = names.fresh(f"{name}/before")
    replacement = ir.Value(name=name, type=result.type, shape=result.shape)
    result.replace_all_uses_with(replacement, replace_graph_outputs=True)
    producer = result.producer()
    assert producer is not None
    producer.append(ir.node(operator, inputs, attributes, outputs=[replacement]))
    return replacement


def unshared(tensor: ir.TensorProtocol) -> ir.LazyTensor:
    """The same values in a tensor that may be given another name."""
    return Converted(tensor, tensor.dtype)


def weight(name: str, tensor: ir.TensorProtocol) -> ir.Value:
    """A value that can be registered as an initializer."""
    return ir.val(name, tensor.dtype, tensor.shape.numpy(), const_value=unshared(tensor))


def declare(value: ir.Value, dtype: ir.DataType) -> None:
    """Set the element type, also inside a sequence or an optional."""

    def with_element(declared: ir.TypeProtocol | None) -> ir.TypeProtocol:
        if isinstance(declared, ir.SequenceType | ir.OptionalType):
            return type(declared)(with_element(declared.elem_type))
        return ir.TensorType(dtype)

    value.type = with_element(value.type)


def forget_inner_shapes(graph: ir.Graph) -> None:
    """Drop the declared shapes of all tensors but the graph's inputs, weights and outputs."""
    for node in graph:
        for value in node.outputs:
            if not value.is_graph_output():
                value.shape = None


def drop_weight_inputs(graph: ir.Graph) -> None:
    """Leave only the inputs that have to be fed."""
    graph.inputs[:] = walk.real_inputs(graph)
