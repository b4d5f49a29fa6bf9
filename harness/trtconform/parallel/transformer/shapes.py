"""The shape of every tensor for one sample. Only the arithmetic on shapes is computed, so no weight is read."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from trtconform.graph import walk
from trtconform.graph.types import is_standard, onnx_type

_MOST_FLOATS = 64
_MOST_INTEGERS = 1 << 16
_LONGEST_SHAPE = 64


class _Known(NamedTuple):
    dtype: ir.DataType
    shape: tuple[int, ...]
    values: np.ndarray | None = None

    @property
    def is_small(self) -> bool:
        return math.prod(self.shape) <= (_MOST_FLOATS if self.dtype.is_floating_point() else _MOST_INTEGERS)

    @property
    def key(self) -> tuple[object, ...]:
        return self.dtype, self.shape, None if self.values is None else self.values.tobytes()


class Shapes:
    """Tensors go by name, so it serves the model's clones too.

    ONNX's inference of a whole graph gives up at the first size that passes through a Where, as torch's do.
    """

    def __init__(self, model: ir.Model, sample: Mapping[str, np.ndarray]) -> None:
        self.opset = walk.opset(model)
        self._known: dict[str, _Known] = {}
        self._named_axes: dict[str, int] = {}
        self._inferred: dict[tuple[object, ...], list[_Known | None]] = {}
        for value in walk.real_inputs(model.graph):
            array = np.asarray(sample[walk.name_of(value)])
            self._named_axes |= dict(zip(walk.axis_names(value), array.shape, strict=False))
            known = _Known(value.dtype or onnx_type(array.dtype), array.shape)
            if known.is_small:
                known = known._replace(values=array.astype(known.dtype.numpy()))
            self._known[walk.name_of(value)] = known
        self._named_axes.pop("", None)
        self._visit(model.graph)

    def __getitem__(self, value: ir.Value | None) -> tuple[int, ...]:
        """An optional operand that is left out has no axes."""
        name = walk.name_of(value)
        return self._known[name].shape if name else ()

    def covers(self, node: ir.Node) -> bool:
        """Whether the shapes of all its operands and results are known."""
        return all(value.name in self._known for value in (*node.inputs, *node.outputs) if value and value.name)

    def dtype(self, value: ir.Value) -> ir.DataType:
        """The element type."""
        return self._known[walk.name_of(value)].dtype

    def integers(self, node: ir.Node, index: int, attribute: str = "") -> list[int] | None:
        """The values of a small operand, which older opsets have as an attribute. None if they are not known."""
        if attribute in node.attributes:
            return list(node.attributes[attribute].as_ints())
        known = self._known.get(walk.name_of(operand(node, index)))
        return None if known is None or known.values is None else [int(number) for number in known.values.flat]

    def _visit(self, graph: ir.Graph) -> None:
        for name, value in graph.initializers.items():
            assert value.const_value is not None
            self._known[name] = _of_weight(value.const_value)
        for node in graph:
            for value, inferred in zip(node.outputs, self._results(node), strict=True):
                if known := inferred or self._declared(value):
                    self._known[walk.name_of(value)] = known

    def _declared(self, value: ir.Value) -> _Known | None:
        if value.shape is None or value.dtype is None:
            return None
        sizes = [dim if isinstance(dim, int) else self._named_axes.get(dim.value or "", -1) for dim in value.shape]
        return None if -1 in sizes else _Known(value.dtype, tuple(sizes))

    def _results(self, node: ir.Node) -> list[_Known | None]:
        unknown: list[_Known | None] = [None] * len(node.outputs)
        if node.op_type == "Constant" and (tensor := ir.convenience.get_const_tensor(node.outputs[0])) is not None:
            return [_of_weight(tensor)]
        if node.op_type == "If" and (condition := self.integers(node, 0)):
            branch = node.attributes["then_branch" if condition[0] else "else_branch"].as_graph()
            self._visit(branch)
            return [self._known.get(walk.name_of(value)) for value in branch.outputs]
        names = [value.name for value in node.inputs if value is not None and value.name]
        if not is_standard(node) or any(walk.subgraphs(node)) or not all(name in self._known for name in names):
            return unknown
        operands = {f"x{index}": self._known[x.name] for index, x in enumerate(node.inputs) if x and x.name}
        if node.op_type == "GroupNormalization":  # ONNX infers nothing for it
            return [operands["x0"]._replace(values=None)]
        message = ir.serde.serialize_node(node)
        for field in ("name", "doc_string", "metadata_props"):
            message.ClearField(field)
        message.input[:] = [name and f"x{index}" for index, name in enumerate(message.input)]
        message.output[:] = [name and f"y{index}" for index, name in enumerate(message.output)]
        key = (message.SerializeToString(), *(known.key for known in operands.values()))
        if key not in self._inferred:  # a transformer's layers repeat
            try:
                self._inferred[key] = self._infer(message, operands)
            except Exception:  # ONNX's inference and its evaluator raise errors that share no base class
                self._inferred[key] = unknown
        return (self._inferred[key] + unknown)[: len(unknown)]

    def _infer(self, node: onnx.NodeProto, operands: Mapping[str, _Known]) -> list[_Known | None]:
        from onnx.reference import ReferenceEvaluator

        values = {name: known.values for name, known in operands.items() if known.values is not None}
        # Given a bare node, the inference passes over operators that are functions, and the evaluator takes the newest
        # opset.
        graph = onnx.GraphProto(node=[node])
        for name, known in operands.items():
            if name in values and values[name].size <= _LONGEST_SHAPE:
                graph.initializer.append(numpy_helper.from_array(values[name], name))
            else:
                graph.input.append(helper.make_tensor_value_info(name, known.dtype, known.shape))
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)])
        types = {value.name: value.type for value in onnx.shape_inference.infer_shapes(model).graph.value_info}
        results = [_of_type(types.get(name)) for name in node.output]
        if node.op_type in ("Shape", "Size"):
            values["x0"] = np.broadcast_to(np.False_, operands["x0"].shape)
        if len(values) < len(operands) or not all(known and known.is_small for known in results):
            return results
        with np.errstate(all="ignore"):
            arrays = ReferenceEvaluator(model).run(list(node.output), values)
        return [known and known._replace(values=np.asarray(y)) for known, y in zip(results, arrays, strict=True)]


def operand(node: ir.Node, index: int) -> ir.Value | None:
    """None if it is left out."""
    value = node.inputs[index] if index < len(node.inputs) else None
    return value if value is not None and value.name else None


def _of_weight(tensor: ir.TensorProtocol) -> _Known:
    known = _Known(tensor.dtype, tuple(tensor.shape.numpy()))
    is_quantized = tensor.dtype.bitwidth <= 8 and tensor.size > _LONGEST_SHAPE
    return known._replace(values=np.array(tensor.numpy())) if known.is_small and not is_quantized else known


def _of_type(inferred: onnx.TypeProto | None) -> _Known | None:
    if inferred is None or not inferred.tensor_type.HasField("shape"):
        return None
    dims = inferred.tensor_type.shape.dim
    if not all(dim.HasField("dim_value") for dim in dims):
        return None
    return _Known(ir.DataType(inferred.tensor_type.elem_type), tuple(dim.dim_value for dim in dims))
