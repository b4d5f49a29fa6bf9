"""How far from the oracle's the values may be on which decisions turn."""

import dataclasses
from collections.abc import Iterator, Mapping

import numpy as np
import onnx_ir as ir

from trtconform import ops
from trtconform._util import tensors
from trtconform.compare.budget import Budget
from trtconform.compare.limits import Limits
from trtconform.compare.scan import as_rows
from trtconform.graph import walk
from trtconform.graph.quantized import after_quantizers
from trtconform.graph.retype import clamp
from trtconform.model.precision import Precision
from trtconform.model.summation import Summation
from trtconform.reference.oracle.kernels import Kernel
from trtconform.reference.rounding import Runs

_MASK_FROM = 1e8


@dataclasses.dataclass(frozen=True)
class Bounds:
    """The oracle's values of a tensor, and the lowest and highest that a correct engine may have."""

    low: np.ndarray
    exact: np.ndarray
    high: np.ndarray

    @classmethod
    def around(cls, exact: np.ndarray, margin: np.ndarray | float = 0.0) -> "Bounds":
        return cls(exact - margin, exact, exact + margin)

    @property
    def margin(self) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return np.nan_to_num(np.maximum(self.high - self.exact, self.exact - self.low), posinf=0.0)

    def negated(self) -> "Bounds":
        return Bounds(-self.high, -self.exact, -self.low)

    def moved_to(self, values: np.ndarray, *, in_place: bool) -> "Bounds":
        """The bounds after an earlier decision fell otherwise. If that reordered the values, all get the widest."""
        if not in_place or values.shape != self.exact.shape:
            return Bounds.around(values, float(self.margin.max(initial=0)))
        same = values == self.exact
        margin = self.margin
        return Bounds(np.where(same, self.low, values - margin), values, np.where(same, self.high, values + margin))

    def at(self, share: np.ndarray | float) -> np.ndarray:
        """The values this share of the way to the upper bound or, for a negative one, to the lower."""
        with np.errstate(invalid="ignore"):
            step = np.where(np.greater(share, 0), self.high - self.exact, self.exact - self.low)
        return np.asarray(self.exact + share * np.nan_to_num(step, posinf=0.0))


def lineage(value: ir.Value) -> Iterator[ir.Value]:
    """`value` and the tensors whose bounds it inherits. The last is the one that was rounded.

    So a ReLU's zero is exact unless it is nearly not.
    """
    yield value
    node = value.producer()
    if node is not None and ops.of(node).monotone:
        yield from lineage(walk.reads(node)[0])


def is_computed(value: ir.Value) -> bool:
    """False for an input and for a constant."""
    return getattr(value.producer(), "op_type", "Constant") != "Constant"


class Margins:
    """Works out bounds for one sample, from the oracle's tensors and the rounded run's."""

    def __init__(
        self,
        model: ir.Model,
        exact: Mapping[str, np.ndarray],
        runs: Runs,
        precision: Precision,
        summation: Summation,
        ceiling: float | None,
    ) -> None:
        self._opsets = model.opset_imports
        self._exact = exact
        self._runs = runs
        self._precision = precision
        self._summation = summation
        self._ceilings = dict.fromkeys(after_quantizers(model), ceiling)
        self._known: dict[ir.Value, Bounds] = {}
        self.budgets: dict[ir.Value, Budget] = {}
        """The budgets of the tensors that were measured."""

    def of(self, value: ir.Value) -> Bounds:
        if value not in self._known:
            self._known[value] = self._work_out(value)
        return self._known[value]

    def _work_out(self, value: ir.Value) -> Bounds:
        exact = self._exact[walk.name_of(value)]
        node = value.producer()
        if exact.dtype != np.float64 or not exact.size:
            return Bounds.around(tensors.wide(exact))
        if node is None or not is_computed(value):
            return self._of_given(exact)
        if not ops.of(node).monotone:
            return Bounds.around(exact, self._measure(value, exact))
        source = self.of(walk.reads(node)[0])
        others = [self._exact[walk.name_of(other)] if other else None for other in node.inputs[1:]]
        kernel = Kernel(node, self._opsets)
        low, high = (kernel.run([np.asarray(bound), *others])[0] for bound in (source.low, source.high))
        return Bounds(low, exact, high)

    def _of_given(self, exact: np.ndarray) -> Bounds:
        """An input or a constant is rounded once, in a known way. A tie that this causes counts as within bounds."""
        dtype = self._precision.dtype
        rounded = tensors.wide(tensors.convert(clamp(exact, dtype), dtype))
        low = np.where(rounded < exact, np.nextafter(rounded, -np.inf), exact)
        return Bounds(low, exact, np.where(rounded > exact, np.nextafter(rounded, np.inf), exact))

    def _measure(self, value: ir.Value, exact: np.ndarray) -> np.ndarray:
        name = walk.name_of(value)
        if self._runs.rounded[name].shape != exact.shape:
            return np.zeros(exact.shape)
        masked = np.abs(exact) >= _MASK_FROM  # a mask's fill is clamped, and stays far from every other value
        runs = self._runs.only(name, lambda values: np.where(masked, np.zeros((), values.dtype), values))
        values = np.where(masked, 0.0, exact)
        budget = self.budgets[value] = runs.budget(
            name, values, runs.rounded[name].dtype, self._summation, self._ceilings.get(name)
        )
        margin = _element_limits(as_rows(values), budget, self._precision).reshape(exact.shape)
        certain = np.all([run[name] == values for run in (runs.rounded, *runs.repeats)], 0)
        return np.where(certain, 0.0, margin)


def _element_limits(rows: np.ndarray, budget: Budget, precision: Precision) -> np.ndarray:
    noise = budget.noise
    sizes = np.abs(np.nan_to_num(rows, posinf=0, neginf=0))
    limits = np.maximum(np.outer(noise.rows, noise.columns), noise.relative * sizes)
    limits *= Limits.of(budget, precision).element
    if budget.small:
        closer = _element_limits(rows, budget.small.budget, precision)
        limits = np.where(budget.small.mask, np.minimum(limits, closer), limits)
    if proportional := budget.for_probabilities(rows.shape, precision.dtype):
        limits = np.minimum(
            limits, _element_limits(rows, dataclasses.replace(proportional, proportional=None), precision)
        )
    return limits
