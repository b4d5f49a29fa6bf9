"""One node of a typed graph, computed in float64."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from trtconform.graph import walk
from trtconform.graph.extract import extract
from trtconform.graph.types import FLOAT, HALF_TYPES, Types, numpy_type
from trtconform.reference.oracle.evaluate import evaluate
from trtconform.reference.oracle.kernels import Kernel

CONTROL_FLOW = frozenset({"If", "Loop", "Scan"})

FP32_ROUNDING = 2.0**-23
"""The noise of one fp32 operation: four times that of a rounding, because GPUs approximate division and functions."""


def rounding_of(dtype: ir.DataType | None) -> float:
    """The RMS of the relative error with which a result of this type may be stored."""
    if dtype in HALF_TYPES:
        return float(ml_dtypes.finfo(numpy_type(dtype)).eps) / 4
    return FP32_ROUNDING


def underflow_of(dtype: ir.DataType | None) -> float:
    """The absolute error with which a tiny result may be stored. Only fp16 has subnormal numbers that all keep."""
    return 2.0**-25 if dtype == ir.DataType.FLOAT16 else float(np.finfo(np.float32).smallest_normal)


def storage_of(dtype: ir.DataType | None) -> np.dtype:
    """NumPy's type for a float tensor."""
    return numpy_type(dtype if dtype in HALF_TYPES else FLOAT)


class Operator:
    """A node of the widened `model`, with the types that its tensors had before."""

    def __init__(self, model: ir.Model, node: ir.Node, types: Types) -> None:
        self.node = node
        self.kind = "" if node.domain else node.op_type
        self.opset = walk.opset(model)
        self.attributes = walk.attributes(node)
        self.inputs: Sequence[ir.Value | None] = walk.reads(node) if self.kind in CONTROL_FLOW else node.inputs
        self.outputs = walk.results(node)
        self.dtypes = [types.get(value) for value in self.outputs]
        self.rounding = rounding_of(self.dtypes[0])
        self.input_rounding = rounding_of(next((types.get(value) for value in self.inputs if value), None))
        self._model = model
        self._kernels: dict[tuple[Any, ...], Kernel] = {}

    def __call__(self, *arrays: Any) -> Sequence[Any]:
        """The results for these inputs, which may have other types than the graph's."""
        if self.kind in CONTROL_FLOW:
            return self._control_flow(arrays)
        if self.kind == "MatMul" and arrays[0].dtype == np.float64:  # BLAS is the faster by far
            return [np.asarray(np.matmul(*arrays))]
        node = self.node
        if len(set(node.inputs)) < len(node.inputs):  # x * x: each operand is varied alone
            operands = [value and ir.Value(name=f"operand/{index}") for index, value in enumerate(node.inputs)]
            results = [ir.Value(name=value.name) for value in node.outputs]
            node = ir.Node(node.domain, node.op_type, operands, node.attributes.values(), outputs=results)
        arrays = tuple(np.asarray(array) if isinstance(array, np.generic) else array for array in arrays)
        key = tuple((getattr(array, "dtype", None), getattr(array, "ndim", None)) for array in arrays)
        if key not in self._kernels:
            self._kernels[key] = Kernel(node, self._model.opset_imports)
        return self._kernels[key].run(arrays)

    def release(self) -> None:
        """Give up the sessions, which keep the memory of their largest run."""
        self._kernels.clear()

    def _control_flow(self, arrays: Sequence[Any]) -> list[Any]:
        read = dict(zip(walk.reads(self.node), arrays, strict=True))
        fed = {value: array for value, array in read.items() if not value.is_initializer()}
        types = {value: ir.DataType.from_numpy(array.dtype) for value, array in fed.items()}
        alone = extract(self._model, [self.node], self.outputs, types)
        for value in alone.graph.outputs:
            value.type = value.type or ir.TensorType(ir.DataType.DOUBLE)
        results = evaluate(alone, {walk.name_of(value): array for value, array in fed.items()}).values
        return [results[walk.name_of(value)] for value in self.outputs]
