"""The tensors that an engine is known to have had, and what follows from them."""

import copy
import dataclasses
import functools
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import ml_dtypes
import numpy as np
import onnx_ir as ir

from trtconform import ops
from trtconform._util import tensors
from trtconform.graph import walk
from trtconform.graph.types import FLOAT, HALF_TYPES
from trtconform.model.kernel_verdict import LayersVerdict, StepVerdict
from trtconform.ops.arrays import as_array, is_representable, narrowed, wrap
from trtconform.ops.estimates import Estimate, is_continuous, rounding_of, storage_of, underflow_of
from trtconform.reference.kernels import blocks, probes
from trtconform.reference.kernels.fit import Fit, fit, percent
from trtconform.reference.kernels.graph import KernelGraph
from trtconform.reference.kernels.noise import estimate
from trtconform.reference.kernels.operators import Operator
from trtconform.reference.oracle.devices import HOST, Device

_BLOCKS_KEPT = 32
"""The estimates that are kept for later steps may take the memory of so many of the device's blocks."""
_LEAST_KEPT = 8
_MOST_KEPT = 1024
_WIDENED_KEPT = 16
_MOST_PRODUCTS = 8
_WIDEST = 0.25
"""A step with more products, or with a wider relative limit, is not sharp."""


@dataclass(frozen=True)
class Entry:
    """One of the engine's tensors."""

    array: np.ndarray
    noise: Any
    """None, or in a narrow type on the device that worked it out."""
    step: StepVerdict
    nodes: Sequence[ir.Node]


class ObservedTensors:
    """Estimates any tensor of the graph from the nearest ones that were entered."""

    def __init__(self, graph: KernelGraph, inputs: tensors.Tensors, device: Device = HOST) -> None:
        self.graph = graph
        self._device = device
        self.entries: dict[ir.Value, Entry] = {}
        self._inputs = {graph.values[name]: array for name, array in graph.signature.conform(inputs).items()}
        self._recent: dict[ir.Value, Estimate] = {}
        self._bytes = 0
        self._last_fit: tuple[np.ndarray, Estimate, Fit] | None = None
        self._last_widened: deque[tuple[np.ndarray, Any]] = deque(maxlen=_WIDENED_KEPT)
        self._saturates = False

    def __contains__(self, value: object) -> bool:
        return value in self.entries

    def estimate(self, value: ir.Value) -> Estimate:
        """The engine's own tensor if that was entered, and else what follows from those that were."""
        return blocks.whole(self._lookup(value))

    def size(self, value: ir.Value) -> int:
        """How many elements a tensor has. It may be too many to ask for them."""
        if value in self.entries:
            return self.entries[value].array.size
        return int(getattr(self._lookup(value).values, "size", 0))

    def expect(self, value: ir.Value) -> Estimate:
        """What follows from the tensors before this one."""
        return blocks.whole(self._expect(value))

    def fit(self, value: ir.Value, array: np.ndarray) -> Fit:
        """How well `array` would do as this tensor."""
        expected = self.expect(value)
        if not (self._last_fit and self._last_fit[0] is array and self._last_fit[1] is expected):
            self._last_fit = (array, expected, fit(self._widened(array), expected, self.graph.types.get(value)))
        return self._last_fit[2]

    def enter(self, value: ir.Value, array: np.ndarray, kernels: Sequence[str] = ()) -> StepVerdict:
        """Judge the step that ends in this tensor. Later steps start from `array`, whether it is right or not."""
        expected = self.expect(value)
        nodes = self.graph.nodes_before([value], self)
        blank = StepVerdict(walk.name_of(value), (), (), "passed", 0.0, 0.0, 0.0, kernels=tuple(kernels))
        step = self.naming(blank, nodes)
        if array.shape != expected.values.shape:
            if self.graph.selects:
                return dataclasses.replace(step, sharp=False)
            problem = f"has shape {array.shape}, expected {expected.values.shape}"
            return dataclasses.replace(step, status="wrong", usage=np.inf, problem=problem)
        if not array.size:
            return step
        found = self.fit(value, array)
        products = sum(ops.of(node).tensor_cores for node in nodes)
        step = dataclasses.replace(
            step,
            usage=found.usage,
            error=found.error,
            limit=found.error / found.usage if 0 < found.usage < np.inf and found.error else min(found.width, 1.0),
            sharp=products <= _MOST_PRODUCTS and found.width <= _WIDEST,
        )
        if not found.passed:
            overflow = self._overflow(value, nodes, expected)
            step = dataclasses.replace(step, status="overflow" if overflow else "wrong")
            step = dataclasses.replace(step, problem=overflow or found.detail)
        elif is_continuous(expected.values) and step.sharp:
            step = self._probed(step, value, nodes, found)
        if not is_continuous(expected.values):
            array = tensors.convert(array, expected.values.dtype)
        self.assume(value, Entry(array, self._noise_of(value, array, expected, found), step, nodes))
        return step

    def assume(self, value: ir.Value, entry: Entry) -> None:
        """Have later steps start from this entry."""
        self.entries[value] = entry
        self._last_fit = None
        self._forget([value])

    def without(self, values: Sequence[ir.Value]) -> Self:
        """A copy in which these tensors were never entered, nor those that follow from them."""
        fork = copy.copy(self)
        fork._recent = dict(self._recent)
        fork._forget(values)
        gone = set(self.graph.following(values, self.entries))
        fork.entries = {value: entry for value, entry in self.entries.items() if value not in gone}
        return fork

    def on(self, graph: KernelGraph) -> Self:
        """The same entries, with a graph that has other operators for the same nodes."""
        fork = self.without([])
        fork.graph = graph
        fork._recent = {}
        fork._bytes = 0
        return fork

    def verdict(self, steps: Iterable[StepVerdict]) -> LayersVerdict:
        """`steps`, with the share of the graph that the entries cover."""
        covered = {node for entry in self.entries.values() if entry.step.sharp for node in entry.nodes}
        wanted = self.graph.arithmetic_nodes
        outputs = [self.entries[value].array for value in self.graph.model.graph.outputs if value in self]
        finite = all(np.isfinite(array).all() for array in outputs)
        return LayersVerdict(tuple(steps), len(wanted & covered) / len(wanted) if wanted else 1.0, finite=finite)

    def naming(self, step: StepVerdict, nodes: Sequence[ir.Node]) -> StepVerdict:
        """`step` with these as its nodes, less those that only compute constants."""
        shown = [node for node in nodes if node in self.graph.varying] or nodes
        operators = tuple(node.op_type for node in shown)
        return dataclasses.replace(step, nodes=tuple(map(walk.label, shown)), operators=operators)

    def _lookup(self, value: ir.Value | None) -> Estimate:
        if value is None or not value.name:
            return Estimate(None)
        return self._at_hand(value) or self._expect(value)

    def _expect(self, value: ir.Value) -> Estimate:
        if value.producer() is None or (value in self._recent and value not in self.entries):
            return self._at_hand(value) or Estimate(None)
        nodes = self._pending(value)
        last_use = {source: node for node in nodes for source in self.graph.reads[node]}
        local = {source: self._recent[source] for source in last_use if source in self._recent}
        for node in nodes:
            operator = self.graph.operators[node]
            operands = [local[source] if source in local else self._lookup(source) for source in operator.inputs]
            if operator.kind == "DequantizeLinear":
                operands[0] = dataclasses.replace(operands[0], values=self._widened(operands[0].values))
            compute = functools.partial(_compute, self.graph, operator, self._saturates)
            results = blocks.in_blocks(operator, operands, compute)
            for result, made in zip(operator.outputs, results, strict=False):
                if result is value or result not in self.entries:
                    local[result] = made
                if result not in self.entries:
                    self._remember(result, made)
            for source in self.graph.reads[node]:
                if last_use[source] is node:
                    local.pop(source, None)
        return local[value]

    def _probed(self, step: StepVerdict, value: ir.Value, nodes: Sequence[ir.Node], found: Fit) -> StepVerdict:
        """A step that is within its noise is still wrong if its errors are those of one node's fault."""
        usage, fault = probes.worst(self.graph, nodes, value, found, self._lookup)
        if usage > step.usage:
            step = dataclasses.replace(step, usage=usage, limit=step.error / usage)
        if usage <= 1:
            return step
        problem = f"is off as if {fault}. That makes it {percent(found.error)} off"
        return dataclasses.replace(step, status="wrong", problem=problem)

    def _noise_of(self, value: ir.Value, array: np.ndarray, expected: Estimate, found: Fit) -> Any:
        """A later kernel may use this tensor before it was rounded, or compute it again.

        So it stays as uncertain as it was found to be off, and that does not grow from step to step.
        """
        if expected.noise is None and found.passed and not found.deviation.any():
            return None
        noise = np.abs(found.deviation) if found.passed else np.zeros(array.shape)
        if expected.unrounded and found.passed:
            noise = np.abs(self._widened(array) - self._widened(expected.values))
        if is_continuous(expected.values):
            dtype = self.graph.types.get(value)
            size = np.nan_to_num(np.abs(self._widened(array)), posinf=0)
            is_exact = True if expected.noise is None else expected.noise == 0
            noise = np.maximum(noise, np.where(is_exact, 0.0, rounding_of(dtype) * size + underflow_of(dtype)))
        kept = np.dtype(ml_dtypes.bfloat16 if is_continuous(expected.values) else np.float32)
        return narrowed(noise, kept) if noise.any() else None

    def _overflow(self, value: ir.Value, nodes: Sequence[ir.Node], expected: Estimate) -> str:
        """The first value of a step that does not fit its type, if the step's result depends on that."""
        for result in (result for node in nodes for result in walk.results(node)):
            if largest := max(_excess(self.graph, result, part) for part in blocks.parts(self._expect(result))):
                break
        else:
            return ""
        saturating = self.without([])
        saturating._forget([result for node in nodes for result in walk.results(node)])
        saturating._saturates = True
        if fit(saturating.expect(value).values, expected, self.graph.types.get(value)).passed:
            return ""
        node = result.producer()
        assert node is not None
        storage = storage_of(self.graph.types.get(result))
        return (
            f"is wrong because of {walk.describe(node)}, whose result reaches {largest:,.6g}, and {storage.name} "
            f"ends at {float(ml_dtypes.finfo(storage).max):,.6g}. Keep that node in fp32, or use a wider precision"
        )

    def _at_hand(self, value: ir.Value) -> Estimate | None:
        if entry := self.entries.get(value):
            array = self._widened(entry.array) if self._is_float(value, entry.array) else entry.array
            return Estimate(array, None if entry.noise is None else self._widened(entry.noise))
        if value in self._inputs:
            array = self._inputs[value]
            return self._as_stored(value, self._widened(array) if self._is_float(value, array) else array)
        if value.producer() is None and value.const_value is not None:
            return self._as_stored(value, wrap(self._device.weight(value.const_value)))
        if value in self._recent:
            self._recent[value] = self._recent.pop(value)
        return self._recent.get(value)

    def _as_stored(self, value: ir.Value, values: Any) -> Estimate:
        """An input or a weight that the engine may have rounded. A product's own noise has that of its weights."""
        is_weight_of_products = all(index == 1 and ops.of(user).product for user, index in value.uses())
        if value not in self.graph.may_be_half or (value.is_initializer() and is_weight_of_products):
            return Estimate(values)
        dtype = self.graph.types[value]
        noise = rounding_of(dtype) * np.abs(values) + underflow_of(dtype)
        noise = np.where(is_representable(values, storage_of(dtype)) | ~np.isfinite(values), 0.0, noise)
        return Estimate(values, as_array(noise) if noise.any() else None)

    def _widened(self, array: np.ndarray) -> Any:
        """In float64, where the work is done. A step reads the same few arrays again and again."""
        for kept, wide in self._last_widened:
            if kept is array:
                return wide
        floats = array.astype(np.float32) if array.dtype.itemsize == 1 else array
        wide = wrap(self._device.put(floats)).astype(np.float64, copy=False)
        if array.size * _WIDENED_KEPT <= self._device.block:
            self._last_widened.append((array, wide))
        return wide

    def _is_float(self, value: ir.Value, array: np.ndarray) -> bool:
        if value in self.graph.types:
            return self.graph.types[value] in (*HALF_TYPES, FLOAT, ir.DataType.DOUBLE)
        return tensors.is_float(array.dtype)

    def _pending(self, value: ir.Value) -> list[ir.Node]:
        """In order, the nodes that have to be computed for a tensor."""
        nodes: set[ir.Node] = set()
        missing = [value]
        while missing:
            node = missing.pop().producer()
            if node is not None and node not in nodes:
                nodes.add(node)
                missing += [read for read in self.graph.reads[node] if read not in self and read not in self._recent]
        return sorted(nodes, key=self.graph.order.__getitem__)

    def _forget(self, changed: Sequence[ir.Value]) -> None:
        for stale in self.graph.following(changed, self._recent):
            self._bytes -= _bytes(self._recent.pop(stale))

    def _remember(self, value: ir.Value, made: Estimate) -> None:
        """Keep the estimates that were used last."""
        self._bytes += _bytes(made) - _bytes(self._recent.pop(value, Estimate(None)))
        self._recent[value] = made
        most_bytes = _BLOCKS_KEPT * 8 * min(self._device.block, 1 << 24)
        while len(self._recent) > _MOST_KEPT or (self._bytes > most_bytes and len(self._recent) > _LEAST_KEPT):
            self._bytes -= _bytes(self._recent.pop(next(iter(self._recent))))


def _bytes(made: Estimate) -> int:
    return int(getattr(made.values, "nbytes", 0) + getattr(made.noise, "nbytes", 0) * (4 if made.unrounded else 1))


def _compute(graph: KernelGraph, operator: Operator, saturating: bool, inputs: Sequence[Estimate]) -> list[Estimate]:
    results = estimate(operator, inputs, graph.arithmetic, tf32=graph.tf32)
    if not saturating:
        return results
    return [_saturated(graph, value, made) for value, made in zip(operator.outputs, results, strict=False)]


def _beyond(graph: KernelGraph, value: ir.Value, values: np.ndarray) -> np.ndarray:
    largest = float(ml_dtypes.finfo(storage_of(graph.types.get(value))).max)
    return np.isfinite(values) & (np.abs(values) > largest)


def _excess(graph: KernelGraph, value: ir.Value, made: Estimate) -> float:
    """The largest element, if that does not fit the tensor's type, and else 0."""
    if not is_continuous(made.values) or not made.values.size:
        return 0.0
    return float(np.where(_beyond(graph, value, made.values), np.abs(made.values), 0.0).max())


def _saturated(graph: KernelGraph, value: ir.Value, made: Estimate) -> Estimate:
    if not is_continuous(made.values):
        return made
    return Estimate(np.where(_beyond(graph, value, made.values), np.copysign(np.inf, made.values), made.values))
