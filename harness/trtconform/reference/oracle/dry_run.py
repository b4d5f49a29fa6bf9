"""A run in which large tensors have shapes and no values. It finds what a model refuses, and the memory it needs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
import onnx_ir as ir

from trtconform import ops
from trtconform._util import tensors
from trtconform.graph import walk
from trtconform.graph.shapes import Known, infer
from trtconform.graph.signature import Shape, Signature
from trtconform.graph.widen import upcast
from trtconform.ops.blocks import Deferred
from trtconform.reference.oracle import blocks
from trtconform.reference.oracle.devices import Device
from trtconform.reference.oracle.interpreter import Program, Run
from trtconform.reference.oracle.kernels import Kernel

_MOST_FLOATS = 256
_MOST_INTEGERS = 1 << 18
"""Larger tensors have no values."""
_MOST_ZEROS = 1 << 26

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
        meta = MetaTensor(tuple(tensor.shape.numpy()), tensor.dtype.numpy())
        return tensor.numpy() if _is_small(meta.shape, meta.dtype) else meta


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
        self._deferred: WeakKeyDictionary[Deferred, MetaTensor] = WeakKeyDictionary()

    def shapes(self, inputs: Mapping[str, Any]) -> dict[str, Shape]:
        """The shapes of the outputs. An input may be a `MetaTensor`."""
        found = tensors.shapes(inputs)
        for name, result in self.stream(inputs):
            if name in self.signature.outputs:
                found[name] = tuple(result.shape)
        outputs = self.program.model.graph.outputs
        found |= {walk.name_of(value): tuple(value.const_value.shape.numpy()) for value in outputs if value.const_value}
        return {name: found[name] for name in self.signature.outputs}

    def compute(self, kernel: Kernel, inputs: Sequence[Any]) -> Sequence[Any]:
        if kernel.info.takes_any_array:
            return kernel.run(inputs)
        operands = [self._deferred[value] if isinstance(value, Deferred) else value for value in inputs]
        if any(isinstance(value, list) for value in operands) or kernel.info.containers:
            raise NeedsValues
        results = self._results_of(kernel, operands)
        touched = [value for value in (*operands, *results) if isinstance(value, MetaTensor)]
        self.largest_node = max(self.largest_node, sum(value.size for value in touched))
        deferred = blocks.in_blocks(kernel.operands(inputs), kernel.run, self.device.block) if touched else None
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
        if any(isinstance(value, Deferred) for value in values.values()):
            raise NeedsValues
        return super()._results(graph, values, wanted)

    def _results_of(self, kernel: Kernel, operands: Sequence[Any]) -> Sequence[Any]:
        present = [value for value in operands if value is not None]
        meta = [value for value in present if isinstance(value, MetaTensor)]
        if not meta and not kernel.info.grows and math.prod(value.size for value in present) <= _MOST_INTEGERS:
            return kernel.run(operands)
        results = _inferred(kernel, operands)
        if results and (meta or any(result.size > _MOST_INTEGERS for result in results)):
            return results
        # The node itself says what inference could not, or what is wrong with its inputs.
        if meta and kernel.info.selects:
            raise NeedsValues
        if any(not tensors.is_float(value.dtype) or value.size > _MOST_ZEROS for value in meta):
            raise NeedsValues
        zeros = [np.zeros(value.shape, value.dtype) if isinstance(value, MetaTensor) else value for value in operands]
        computed = kernel.run(zeros)
        return [MetaTensor(result.shape, result.dtype) for result in computed] if meta else computed


def _inferred(kernel: Kernel, operands: Sequence[Any]) -> list[MetaTensor]:
    """The node's results, or none if ONNX cannot tell their shapes or the inputs are not valid."""
    known = [None if value is None else Known.of(value) for value in operands]
    results = []
    for result in () if kernel.plugin else infer(kernel.form, known, check_types=True):
        if result is None or result.shape is None:
            return []
        results.append(MetaTensor(result.shape, result.dtype.numpy()))
    return results if results and _is_valid(kernel.node, operands, results[0].shape) else []


def _is_valid(node: ir.Node, operands: Sequence[Any], shape: Shape) -> bool:
    """What ONNX's inference does not check. `shape` is that of the result."""
    if node.op_type == "Reshape":
        return math.prod(shape) == operands[0].size
    if node.op_type == "Gather" and isinstance(operands[1], np.ndarray):
        length = operands[0].shape[walk.attributes(node).get("axis", 0)]
        return bool(((-length <= operands[1]) & (operands[1] < length)).all())
    if ops.of(node).recurrent:  # its first states have a row for each of its input's
        rows = 0 if walk.attributes(node).get("layout") else 1
        states = [state for state in operands[5:7] if state is not None]
        if any(state.shape[rows] != operands[0].shape[rows] for state in states):
            return False
    return min(shape, default=1) > 0 or any(value is not None and not value.size for value in operands)
