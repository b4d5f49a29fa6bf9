"""A run in which large tensors have shapes and no values. It finds what a model refuses, and the memory it needs."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from trtconform._util import tensors
from trtconform.graph import walk
from trtconform.graph.signature import Shape, Signature
from trtconform.graph.types import numpy_type, onnx_type
from trtconform.graph.widen import upcast
from trtconform.reference.oracle import blocks
from trtconform.reference.oracle.devices import Device
from trtconform.reference.oracle.interpreter import Program, Run
from trtconform.reference.oracle.kernels import Kernel
from trtconform.reference.oracle.runners import Form

_MOST_FLOATS = 256
_MOST_INTEGERS = 1 << 18
"""Larger tensors have no values."""
_MOST_SIZES = 64
"""Inference is given the values of inputs up to this size."""
_MOST_ZEROS = 1 << 26
_SIZED_BY_VALUES = frozenset({"Expand", "ConstantOfShape", "Tile", "Range", "OneHot", "Pad", "Resize"})
_SELECTING = frozenset({"NonZero", "NonMaxSuppression", "Unique", "Compress"})

_programs: WeakKeyDictionary[ir.Model, Program] = WeakKeyDictionary()


class NeedsValues(Exception):
    """A shape, or the way through the graph, depends on values that a dry run does not have."""


@dataclass(frozen=True, eq=False)
class MetaTensor:
    """A tensor without its values."""

    shape: Shape
    dtype: np.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise NeedsValues

    item = tolist = __array__ = __lt__ = _refuse


def _is_small(shape: Shape, dtype: np.dtype) -> bool:
    return math.prod(shape) <= (_MOST_FLOATS if tensors.is_float(dtype) else _MOST_INTEGERS)


class _Nowhere(Device):
    def put(self, array: Any) -> Any:
        return array if _is_small(array.shape, array.dtype) else MetaTensor(array.shape, array.dtype)

    def weight(self, tensor: ir.TensorProtocol) -> Any:
        hollow = MetaTensor(tuple(tensor.shape.numpy()), tensor.dtype.numpy())
        return tensor.numpy() if _is_small(hollow.shape, hollow.dtype) else hollow


class DryRun(Run):
    """One run in fp32. It raises `BuildError` at a node that cannot take its inputs, and may raise `NeedsValues`."""

    def __init__(self, model: ir.Model) -> None:
        if model not in _programs:
            _programs[model] = Program(upcast(model), wide=False)
        super().__init__(_programs[model], _Nowhere())
        self.signature = Signature.of(self.program.model)
        self.takes_rows = False
        self.most_alive = 0
        """The most values that exist at once in the oracle, a node's weights included."""
        self.largest_node = 0
        """The most values that one node reads and writes, were attention's scores to exist."""
        self._alive: WeakSet[MetaTensor] = WeakSet()
        self._deferred: WeakKeyDictionary[blocks.Deferred, MetaTensor] = WeakKeyDictionary()

    def shapes(self, inputs: Mapping[str, Any]) -> dict[str, Shape]:
        """Those of the outputs. An input may be `MetaTensor`."""
        found = {name: tuple(array.shape) for name, array in inputs.items()}
        for name, result in self.stream(inputs):
            if name in self.signature.outputs:
                found[name] = tuple(result.shape)
        outputs = self.program.model.graph.outputs
        found |= {walk.name_of(value): tuple(value.const_value.shape.numpy()) for value in outputs if value.const_value}
        return {name: found[name] for name in self.signature.outputs}

    def compute(self, kernel: Kernel, inputs: Sequence[Any]) -> Sequence[Any]:
        if kernel.node.op_type in ("Shape", "Size", "Identity") and not kernel.node.domain:
            return kernel.run(inputs)
        operands = [self._deferred[value] if isinstance(value, blocks.Deferred) else value for value in inputs]
        if any(isinstance(value, list) for value in operands) or "Sequence" in kernel.node.op_type:
            raise NeedsValues
        results = self._results_of(kernel, operands)
        touched = [value for value in (*operands, *results) if isinstance(value, MetaTensor)]
        self.largest_node = max(self.largest_node, sum(value.size for value in touched))
        deferred = blocks.in_blocks(kernel.node, inputs, kernel.run, self.device.block) if touched else None
        if deferred and isinstance(results[0], MetaTensor) and blocks.is_worth_deferring(deferred):
            self._deferred[deferred] = results[0]
            return [deferred]
        self._alive.update(
            value for value in (*(inputs if deferred else operands), *results) if isinstance(value, MetaTensor)
        )
        if touched:
            self.most_alive = max(self.most_alive, sum(value.size for value in self._alive))
        return results

    def _results(self, graph: ir.Graph, values: dict[ir.Value, Any], wanted: Sequence[ir.Value]) -> list[Any]:
        """A body is run only if it is small: nothing that is deferred here can be computed."""
        if any(isinstance(value, blocks.Deferred) for value in values.values()):
            raise NeedsValues
        return super()._results(graph, values, wanted)

    def _results_of(self, kernel: Kernel, operands: Sequence[Any]) -> Sequence[Any]:
        operator = kernel.node.op_type
        present = [value for value in operands if value is not None]
        hollow = [value for value in present if isinstance(value, MetaTensor)]
        if (
            not hollow
            and operator not in _SIZED_BY_VALUES
            and math.prod(value.size for value in present) <= _MOST_INTEGERS
        ):
            return kernel.run(operands)
        inferred = None if kernel.plugin else _infer(kernel.form, tuple(map(_key, operands)))
        results = (
            [MetaTensor(*result) for result in inferred]
            if inferred and _is_sound(kernel.node, operands, inferred)
            else None
        )
        if results and (hollow or any(result.size > _MOST_INTEGERS for result in results)):
            return results
        # The node itself says what inference could not, or what is wrong with its inputs.
        if hollow and operator in _SELECTING:
            raise NeedsValues
        if any(not tensors.is_float(value.dtype) or value.size > _MOST_ZEROS for value in hollow):
            raise NeedsValues
        zeros = [np.zeros(value.shape, value.dtype) if isinstance(value, MetaTensor) else value for value in operands]
        computed = kernel.run(zeros)
        return [MetaTensor(result.shape, result.dtype) for result in computed] if hollow else computed


def _is_sound(node: ir.Node, operands: Sequence[Any], inferred: Sequence[tuple[Shape, np.dtype]]) -> bool:
    """What ONNX's inference does not check."""
    shape, _ = inferred[0]
    if node.op_type == "Reshape":
        return math.prod(shape) == operands[0].size
    if node.op_type == "Gather" and isinstance(operands[1], np.ndarray):
        length = operands[0].shape[walk.attributes(node).get("axis", 0)]
        return bool(((-length <= operands[1]) & (operands[1] < length)).all())
    return min(shape, default=1) > 0 or any(value is not None and not value.size for value in operands)


_Key = tuple[Shape, np.dtype, bytes | None] | None


def _key(operand: Any) -> _Key:
    if operand is None:
        return None
    known = isinstance(operand, np.ndarray) and operand.size <= _MOST_SIZES and operand.ndim < 2
    return operand.shape, operand.dtype, operand.tobytes() if known else None


@functools.lru_cache(maxsize=4096)
def _infer(form: Form, operands: tuple[_Key, ...]) -> list[tuple[Shape, np.dtype]] | None:
    """The shape and type of each result, or None if ONNX cannot tell."""
    node = onnx.NodeProto.FromString(form.node)
    types = {}
    values = {}
    for name, (shape, dtype, data) in ((name, key) for name, key in zip(node.input, operands, strict=True) if key):
        types[name] = helper.make_tensor_type_proto(onnx_type(dtype), shape)
        if data is not None:
            values[name] = numpy_helper.from_array(np.frombuffer(data, dtype).reshape(shape), name)
    try:
        schema = onnx.defs.get_schema(node.op_type, dict(form.opsets)[node.domain], node.domain)
        found = onnx.shape_inference.infer_node_outputs(schema, node, types, values)
        declared = [found[name].tensor_type for name in node.output if name]
    except Exception:  # ONNX's errors share no base class
        return None
    if not all(
        tensor.HasField("shape") and all(dim.HasField("dim_value") for dim in tensor.shape.dim) for tensor in declared
    ):
        return None
    return [(tuple(dim.dim_value for dim in tensor.shape.dim), numpy_type(tensor.elem_type)) for tensor in declared]
