"""One node of a typed graph, computed in float64."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from trtconform import ops
from trtconform.graph import walk
from trtconform.graph.extract import extract
from trtconform.graph.types import Types
from trtconform.ops.arrays import DeviceArray, unwrap, wrap
from trtconform.ops.estimates import rounding_of
from trtconform.reference.oracle.evaluate import evaluate
from trtconform.reference.oracle.kernels import Kernel


class Operator:
    """A node of the widened `model`, with the types that its tensors had before."""

    def __init__(self, model: ir.Model, node: ir.Node, types: Types) -> None:
        self.node = node
        self.kind = "" if node.domain else node.op_type
        self.info = ops.of(node)
        self.opset = walk.opset(model)
        self.attributes = walk.attributes(node)
        self.inputs: Sequence[ir.Value | None] = walk.reads(node) if self.info.control_flow else node.inputs
        self.outputs = walk.results(node)
        self.dtypes = [types.get(value) for value in self.outputs]
        self.rounding = rounding_of(self.dtypes[0])
        self.input_rounding = rounding_of(next((types.get(value) for value in self.inputs if value), None))
        self.inner_terms = 1
        """The terms of the longest sum in the last run of an If, Loop or Scan."""
        self._model = model
        self._kernel = Kernel(node, model.opset_imports)

    def __call__(self, *arrays: Any) -> Sequence[Any]:
        """The results for these inputs, which may have other types than the graph's."""
        if self.info.control_flow:
            return self._control_flow([np.asarray(item) if isinstance(item, DeviceArray) else item for item in arrays])
        if self.info.scales and self.info.kernel and isinstance(arrays[0], DeviceArray):
            parameters = [None if item is None else np.asarray(item) for item in arrays[1:]]
            return self.info.kernel(arrays[0], *parameters, **self.attributes) or ()
        operands = [np.asarray(item) if isinstance(item, np.generic) else unwrap(item) for item in arrays]
        return [wrap(result) for result in self._kernel.run(operands)]

    def _control_flow(self, arrays: Sequence[Any]) -> list[Any]:
        read = dict(zip(walk.reads(self.node), arrays, strict=True))
        fed = {value: array for value, array in read.items() if not value.is_initializer()}
        types = {value: ir.DataType.from_numpy(array.dtype) for value, array in fed.items()}
        alone = extract(self._model, [self.node], self.outputs, types)
        for value in alone.graph.outputs:
            value.type = value.type or ir.TensorType(ir.DataType.DOUBLE)
        evaluation = evaluate(alone, {walk.name_of(value): array for value, array in fed.items()})
        self.inner_terms = evaluation.summation.longest
        return [evaluation.values[walk.name_of(value)] for value in self.outputs]
