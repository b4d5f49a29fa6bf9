"""The shapes inside a graph, node by node. Only the arithmetic on shapes is computed, so no weight is read.

ONNX's inference of a whole graph gives up at the first size that passes through a Where, as torch's do.
"""

import contextlib
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from trtconform import ops
from trtconform.graph import walk
from trtconform.graph.runners import Form, in_reference, in_runtime
from trtconform.graph.signature import Shape
from trtconform.graph.types import is_standard, onnx_type
from trtconform.ops.axes import operand
from trtconform.ops.operands import Operands

_MOST_FLOATS = 64
_MOST_INTEGERS = 1 << 16
_LONGEST_SHAPE = 64

_Key = tuple[str, bytes, bytes | None]
"""The name of an operand, its type and, if inference may need them, its values."""


class Known(NamedTuple):
    """What is known of a tensor or a sequence."""

    type: bytes
    """ONNX's message, which may have a part of the shape."""
    dtype: ir.DataType
    shape: Shape | None
    """None unless all of it is known."""
    values: np.ndarray | None = None

    @classmethod
    def of(cls, array: Any) -> "Known":
        """For an array, or for anything else that has a shape and a type."""
        known = _tensor(onnx_type(array.dtype), tuple(array.shape))
        return known._replace(values=array) if isinstance(array, np.ndarray) else known

    @property
    def is_small(self) -> bool:
        """Whether its values are worth computing."""
        if self.shape is None or self.dtype == ir.DataType.STRING:
            return False
        return math.prod(self.shape) <= (_MOST_FLOATS if self.dtype.is_floating_point() else _MOST_INTEGERS)


@functools.lru_cache(maxsize=4096)
def _tensor(dtype: ir.DataType, shape: Shape | None) -> Known:
    return Known(helper.make_tensor_type_proto(dtype, shape).SerializeToString(), dtype, shape)


def infer(
    form: Form, operands: Sequence[Known | None], outer: Mapping[str, Known] | None = None, *, check_types: bool = False
) -> Sequence[Known | None]:
    """What ONNX can tell of each named result of a node, without its values. Nothing, if it refuses the operands.

    `outer` has the tensors that the node's body takes from outside.
    """
    given = {f"input {index}": known for index, known in enumerate(operands) if known} | dict(outer or {})
    return _infer(form, tuple(_key(name, known) for name, known in given.items()), check_types)


def _key(name: str, known: Known) -> _Key:
    if known.values is not None and known.is_small and known.values.size <= _LONGEST_SHAPE:
        return name, known.type, known.values.tobytes()
    return name, known.type, None


@functools.lru_cache(maxsize=4096)  # a model's layers repeat
def _infer(form: Form, operands: tuple[_Key, ...], check_types: bool) -> Sequence[Known | None]:
    """In a model, because the inference of a bare node passes over operators that are functions."""
    node = onnx.NodeProto.FromString(form.node)
    graph = onnx.GraphProto(node=[node])
    for name, message, data in operands:
        declared = onnx.TypeProto.FromString(message)
        if data is None:
            graph.input.add(name=name, type=declared)
        else:
            known = _of_type(declared)
            values = np.frombuffer(data, known.dtype.numpy()).reshape(known.shape)
            graph.initializer.append(numpy_helper.from_array(values, name))
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid(*opset) for opset in form.opsets])
    try:
        inferred = onnx.shape_inference.infer_shapes(model, check_types, strict_mode=True)
    except Exception:  # ONNX's errors share no base class
        return ()
    found = {value.name: _of_type(value.type) for value in inferred.graph.value_info}
    return [found.get(name) for name in node.output if name]


def _of_type(message: onnx.TypeProto) -> Known:
    tensor = message.tensor_type
    is_whole = tensor.HasField("shape") and all(dim.HasField("dim_value") for dim in tensor.shape.dim)
    shape = tuple(dim.dim_value for dim in tensor.shape.dim) if is_whole else None
    return Known(message.SerializeToString(), ir.DataType(tensor.elem_type), shape)


class Shapes:
    """The shapes in a model, for one sample or its shapes. Tensors go by name, so it serves the model's clones too."""

    def __init__(self, model: ir.Model, sample: Mapping[str, np.ndarray | Sequence[int]]) -> None:
        self.opset = walk.opset(model)
        self._opsets = model.opset_imports
        self._known: dict[str, Known] = {}
        self._named_axes: dict[str, int] = {}
        for value in walk.real_inputs(model.graph):
            known = _of_input(value, sample.get(walk.name_of(value)))
            self._known[walk.name_of(value)] = known
            self._named_axes |= dict(zip(walk.axis_names(value), known.shape or (), strict=False))
        self._named_axes.pop("", None)
        self._visit(model.graph)
        self.by_name = {name: known.shape for name, known in self._known.items() if known.shape is not None}
        """All the shapes that could be found."""

    def __getitem__(self, value: ir.Value | None) -> Shape:
        """An optional operand that is left out has no axes."""
        name = walk.name_of(value)
        return self.by_name[name] if name else ()

    def covers(self, node: ir.Node) -> bool:
        """Whether the shapes of all its operands and results are known."""
        return all(value.name in self.by_name for value in (*node.inputs, *node.outputs) if value and value.name)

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
            inferred = dict(zip(walk.results(node), self._results(node), strict=False))
            for value in walk.results(node):
                known = inferred.get(value)
                if known is None or known.shape is None:
                    known = self._declared(value) or known
                if known:
                    self._known[walk.name_of(value)] = known

    def _declared(self, value: ir.Value) -> Known | None:
        if value.shape is None or not isinstance(value.type, ir.TensorType):
            return None
        sizes = [dim if isinstance(dim, int) else self._named_axes.get(dim.value or "", -1) for dim in value.shape]
        return None if -1 in sizes else _tensor(value.type.dtype, tuple(sizes))

    def _results(self, node: ir.Node) -> Sequence[Known | None]:
        if node.op_type == "Constant" and (tensor := ir.convenience.get_const_tensor(node.outputs[0])) is not None:
            return [_of_weight(tensor)]
        if node.op_type == "If":
            return self._of_branches(node)
        bodies = list(walk.subgraphs(node))
        for body in bodies:  # for its weights
            self._visit(body)
        if any(map(_has_large_weights, bodies)):  # inference would have to read them
            return ()
        read = [value.name for value in walk.reads(node) if value.name]
        if not is_standard(node) or not all(name in self._known for name in read):
            return ()
        operands = [self._known.get(walk.name_of(value)) for value in node.inputs]
        info = ops.of(node)
        first = operands[0] if operands else None
        if first and info.shape_of_input:
            return [first._replace(values=None)]
        if first and first.shape is not None and info.measures and info.shortcut:
            return [Known.of(array) for array in info.shortcut(Operands(node, self.opset, operands)) or ()]
        form = Form.of(node, self._opsets, wide=False)
        if bodies:
            return infer(form, operands, {name: self._known[name] for name in read})
        return _with_values(form, operands, infer(form, operands))

    def _of_branches(self, node: ir.Node) -> list[Known | None]:
        """The results of an If. Without its condition, those whose shapes are the same in both branches."""
        names = ["then_branch", "else_branch"]
        if condition := self.integers(node, 0):
            names = names[:1] if condition[0] else names[1:]
        branches = []
        for name in names:
            branch = node.attributes[name].as_graph()
            self._visit(branch)
            branches.append([self._known.get(walk.name_of(value)) for value in branch.outputs])
        if len(branches) == 1:
            return branches[0]
        pairs = zip(*branches, strict=False)
        return [
            one._replace(values=None) if one and other and one.shape == other.shape else None for one, other in pairs
        ]


def _with_values(
    form: Form, operands: Sequence[Known | None], results: Sequence[Known | None]
) -> Sequence[Known | None]:
    """The results of a node with their values, if they are small and those of all its operands are known."""
    small = [known for known in results if known and known.is_small]
    if not results or len(small) < len(results) or any(known and known.values is None for known in operands):
        return results
    for run in (in_runtime, in_reference):
        with contextlib.suppress(Exception), np.errstate(all="ignore"):  # either may raise anything
            arrays = list(map(np.asarray, run(form, [known and known.values for known in operands])))
            if [array.dtype for array in arrays] == [known.dtype.numpy() for known in small]:
                return list(map(Known.of, arrays))
    return results


def _has_large_weights(body: ir.Graph) -> bool:
    weights = [value.const_value for graph in walk.all_graphs(body) for value in graph.initializers.values()]
    return any(tensor is not None and tensor.size > _MOST_INTEGERS for tensor in weights)


def _of_input(value: ir.Value, given: np.ndarray | Sequence[int] | None) -> Known:
    if not isinstance(given, np.ndarray):
        return _tensor(value.dtype or ir.DataType.FLOAT, None if given is None else tuple(given))
    known = _tensor(value.dtype or onnx_type(given.dtype), given.shape)
    return known._replace(values=given.astype(known.dtype.numpy())) if known.is_small else known


def _of_weight(tensor: ir.TensorProtocol) -> Known:
    known = _tensor(tensor.dtype, tuple(tensor.shape.numpy()))
    if not known.is_small or (
        tensor.dtype.bitwidth <= 8 and tensor.size > _LONGEST_SHAPE
    ):  # a quantized one is no shape
        return known
    return known._replace(values=np.array(tensor.numpy()))
