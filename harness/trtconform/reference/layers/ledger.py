"""The tensors that an engine is known to have had, and what follows from them."""

import copy
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import ml_dtypes
import numpy as np
import onnx_ir as ir

from trtconform import tensors
from trtconform.graph import walk
from trtconform.graph.types import FLOAT, HALF_TYPES
from trtconform.layers import LayersVerdict, StepVerdict
from trtconform.reference.layers.fit import Fit, fit
from trtconform.reference.layers.graph import StepGraph
from trtconform.reference.layers.noise import Estimate, estimate, is_continuous
from trtconform.reference.layers.operators import rounding_of, storage_of, underflow_of
from trtconform.reference.oracle.reductions import PRODUCTS

_MEMORY = 512 << 20
"""The bytes of estimates that are kept for later steps."""
_LEAST_KEPT = 8
_MOST_KEPT = 1024
_MOST_PRODUCTS = 8
_WIDEST = 0.25
"""A step with more products, or with a wider relative limit, is not sharp."""


@dataclass(frozen=True)
class Entry:
    """One of the engine's tensors."""

    array: np.ndarray
    noise: np.ndarray | None
    step: StepVerdict
    nodes: Sequence[ir.Node]

    def estimate(self, continuous: bool) -> Estimate:
        noise = None if self.noise is None else self.noise.astype(np.float64)
        return Estimate(self.array.astype(np.float64) if continuous else self.array, noise)


class Ledger:
    """Estimates any tensor of the graph from the nearest ones that were entered."""

    def __init__(self, graph: StepGraph, inputs: tensors.Tensors) -> None:
        self.graph = graph
        self.entries: dict[ir.Value, Entry] = {}
        self._inputs = {graph.values[name]: array for name, array in graph.signature.conform(inputs).items()}
        self._recent: dict[ir.Value, Estimate] = {}
        self._saturates = False

    def __contains__(self, value: object) -> bool:
        return value in self.entries

    def estimate(self, value: ir.Value) -> Estimate:
        """The engine's own tensor if that was entered, and else what follows from those that were."""
        return self._at_hand(value) or self.expect(value)

    def expect(self, value: ir.Value) -> Estimate:
        """What follows from the tensors before this one."""
        if value.producer() is None or (value in self._recent and value not in self.entries):
            return self._at_hand(value) or Estimate(None)
        nodes = self._pending(value)
        last_use = {source: node for node in nodes for source in self.graph.reads[node]}
        local = {source: self._recent[source] for source in last_use if source in self._recent}
        for node in nodes:
            operator = self.graph.operators[node]
            operands = [self._operand(source, local) for source in operator.inputs]
            results = estimate(operator, operands, self.graph.arithmetic, tf32=self.graph.tf32)
            for result, made in zip(operator.outputs, results, strict=False):
                if result is value or result not in self.entries:
                    local[result] = self._saturated(result, made) if self._saturates else made
                if result not in self.entries:
                    self._recent[result] = local[result]
            for source in self.graph.reads[node]:
                if last_use[source] is node:
                    local.pop(source, None)
            if self.graph.order[node] % _LEAST_KEPT == 0 or node is nodes[-1]:
                self._evict()
        return local[value]

    def fit(self, value: ir.Value, array: np.ndarray) -> Fit:
        """How well `array` would do as this tensor."""
        return fit(array, self.expect(value), self.graph.types.get(value))

    def enter(self, value: ir.Value, array: np.ndarray, kernels: Sequence[str] = ()) -> StepVerdict:
        """Judge the step that ends in this tensor. Later steps start from `array`, whether it is right or not."""
        expected = self.expect(value)
        nodes = self.graph.nodes_before([value], self)
        step = self._blank_step(value, nodes, kernels)
        if array.shape != expected.values.shape:
            if self.graph.selects:
                return dataclasses.replace(step, sharp=False)
            problem = f"has shape {array.shape}, expected {expected.values.shape}"
            return dataclasses.replace(step, status="wrong", usage=np.inf, problem=problem)
        if not array.size:
            return step
        found = fit(array, expected, self.graph.types.get(value))
        products = sum(node.op_type in PRODUCTS for node in nodes)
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
        if not is_continuous(expected.values):
            array = tensors.convert(array, expected.values.dtype)
        self.assume(value, Entry(array, self._noise_of(value, array, expected, found), step, nodes))
        return step

    def assume(self, value: ir.Value, entry: Entry) -> None:
        """Have later steps start from this entry."""
        self.entries[value] = entry
        self._forget([value])

    def without(self, values: Sequence[ir.Value]) -> Self:
        """A ledger in which these tensors were never entered, nor those that follow from them."""
        fork = copy.copy(self)
        fork._forget(values)
        fork.entries = {
            value: entry
            for value, entry in self.entries.items()
            if value not in values and not any(self.graph.depends(value, gone) for gone in values)
        }
        return fork

    def verdict(self, steps: Iterable[StepVerdict]) -> LayersVerdict:
        """`steps`, with the share of the graph that the entries cover."""
        covered = {node for entry in self.entries.values() if entry.step.sharp for node in entry.nodes}
        wanted = self.graph.arithmetic_nodes
        outputs = [self.entries[value].array for value in self.graph.model.graph.outputs if value in self]
        finite = all(np.isfinite(array).all() for array in outputs)
        return LayersVerdict(tuple(steps), len(wanted & covered) / len(wanted) if wanted else 1.0, finite=finite)

    def _blank_step(self, value: ir.Value, nodes: Sequence[ir.Node], kernels: Sequence[str]) -> StepVerdict:
        shown = [node for node in nodes if node in self.graph.varying] or nodes
        labels = tuple(map(walk.label, shown))
        operators = tuple(node.op_type for node in shown)
        return StepVerdict(walk.name_of(value), labels, operators, "passed", 0.0, 0.0, 0.0, kernels=tuple(kernels))

    def _noise_of(self, value: ir.Value, array: np.ndarray, expected: Estimate, found: Fit) -> np.ndarray | None:
        """A later kernel may use this tensor before it was rounded, or compute it again.

        So it stays as uncertain as it was found to be off, and that does not grow from step to step.
        """
        if expected.noise is None and found.passed and not found.deviation.any():
            return None
        noise = np.abs(found.deviation) if found.passed else np.zeros(array.shape)
        if is_continuous(expected.values):
            dtype = self.graph.types.get(value)
            size = np.nan_to_num(np.abs(array.astype(np.float64)), posinf=0)
            is_exact = True if expected.noise is None else expected.noise == 0
            noise = np.maximum(noise, np.where(is_exact, 0.0, rounding_of(dtype) * size + underflow_of(dtype)))
        return np.asarray(tensors.convert(noise, np.dtype(np.float32))) if noise.any() else None

    def _overflow(self, value: ir.Value, nodes: Sequence[ir.Node], expected: Estimate) -> str:
        """The first value of a step that does not fit its type, if the step's result depends on that."""
        for result in (result for node in nodes for result in walk.results(node)):
            values = self.expect(result).values
            if is_continuous(values) and (beyond := self._beyond(result, values)).any():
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
        return (
            f"is spoilt by {walk.describe(node)}, whose result reaches {np.abs(values[beyond]).max():.3g} and does not "
            f"fit in {storage_of(self.graph.types.get(result)).name}. Keep it in fp32, or use a wider precision"
        )

    def _beyond(self, value: ir.Value, values: np.ndarray) -> np.ndarray:
        largest = float(ml_dtypes.finfo(storage_of(self.graph.types.get(value))).max)
        return np.isfinite(values) & (np.abs(values) > largest)

    def _saturated(self, value: ir.Value, made: Estimate) -> Estimate:
        if not is_continuous(made.values):
            return made
        return Estimate(np.where(self._beyond(value, made.values), np.copysign(np.inf, made.values), made.values))

    def _at_hand(self, value: ir.Value) -> Estimate | None:
        if value in self.entries:
            return self.entries[value].estimate(self._is_float(value, self.entries[value].array))
        if value in self._inputs:
            array = self._inputs[value]
            return Estimate(array.astype(np.float64) if self._is_float(value, array) else array)
        if value.producer() is None and value.const_value is not None:
            return Estimate(value.const_value.numpy())
        if value in self._recent:
            self._recent[value] = self._recent.pop(value)
        return self._recent.get(value)

    def _is_float(self, value: ir.Value, array: np.ndarray) -> bool:
        if value in self.graph.types:
            return self.graph.types[value] in (*HALF_TYPES, FLOAT, ir.DataType.DOUBLE)
        return tensors.is_float(array.dtype)

    def _operand(self, value: ir.Value | None, local: Mapping[ir.Value, Estimate]) -> Estimate:
        if value is None or not value.name:
            return Estimate(None)
        return local.get(value) or self.estimate(value)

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
        self._recent = {
            value: kept
            for value, kept in self._recent.items()
            if value not in changed and not any(self.graph.depends(value, source) for source in changed)
        }

    def _evict(self) -> None:
        """Keep the estimates that were used last."""
        total = 0
        for count, value in enumerate(reversed(list(self._recent))):
            total += 2 * getattr(self._recent[value].values, "nbytes", 0)
            if count > _MOST_KEPT or (total > _MEMORY and count > _LEAST_KEPT):
                del self._recent[value]
