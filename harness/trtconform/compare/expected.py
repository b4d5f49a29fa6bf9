"""What an output has to be: the contents of a golden, in memory."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from trtconform._util import tensors
from trtconform.compare.budget import Budget, SmallValues
from trtconform.compare.magnitudes import select
from trtconform.compare.scan import as_rows
from trtconform.compare.sketch import Sketch, group_size
from trtconform.model.precision import Precision

ADVICE = "\nnext: "
"""In `Expectation.unstable`, what follows this is the advice."""
OVERFLOWS = "the model overflows"
"""It begins with this unless the model only loses too much accuracy."""

WHOLE_UP_TO = 1 << 16
"""Floating-point outputs with more elements are stored as a sketch."""


@dataclass(frozen=True)
class Ties:
    """For an index output: the values that were ranked, so that a different choice among equals can pass."""

    scores: np.ndarray
    axis: int
    margins: np.ndarray
    """For each score, how far another may be from it and still tie. With 0, ONNX's rule for equals holds."""


@dataclass(frozen=True)
class Alternatives:
    """The values that an output has when near ties fall the other way. Each element may have any of its own."""

    values: np.ndarray
    """Whole outputs, along the first axis."""
    between: bool = False
    """Where they are too many to list, as for a count: whether all between the least and the largest pass too."""


@dataclass(frozen=True)
class Pool:
    """The candidates that TopK, NonZero or NonMaxSuppression may select. The arrays are by group and candidate."""

    earliest: np.ndarray
    """The first slot that it may have."""
    latest: np.ndarray
    required: np.ndarray
    fixed_length: bool
    in_order: bool
    """Whether those that are selected must come in the order of the pool."""


@dataclass(frozen=True)
class Records:
    """For an output with a slot for each selected index: what each candidate would put there."""

    values: np.ndarray
    """By the way in which other near ties fall, by group, by candidate and by field."""
    axis: int
    """Of the slots, in the output."""
    pool: Pool
    noise: np.ndarray | None = None
    """By field; None for integers."""

    def fits(self, shape: tuple[int, ...], expected: tuple[int, ...]) -> bool:
        """Whether an output may have this shape."""
        if self.pool.fixed_length or len(shape) != len(expected):
            return shape == expected
        return all(
            got == wanted for axis, (got, wanted) in enumerate(zip(shape, expected, strict=True)) if axis != self.axis
        )

    def split(self, output: np.ndarray) -> np.ndarray:
        """An output by group, slot and field."""
        groups, before, slots, after = self._layout(output.shape)
        return output.reshape(groups, before, slots, after).swapaxes(1, 2).reshape(groups, slots, before * after)

    def join(self, records: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """The reverse of `split`."""
        groups, before, slots, after = self._layout(shape)
        return records.reshape(groups, slots, before, after).swapaxes(1, 2).reshape(shape)

    def _layout(self, shape: tuple[int, ...]) -> tuple[int, int, int, int]:
        groups = len(self.pool.required)
        return groups, math.prod(shape[: self.axis]) // groups, shape[self.axis], math.prod(shape[self.axis + 1 :])


@dataclass(frozen=True, kw_only=True)
class ExpectedOutput:
    """One output's expected values, and how far it may be from them."""

    shape: tuple[int, ...]
    dtype: np.dtype
    """The type that the engine must return."""
    axes: tuple[str, ...] = ()
    """The graph's names for the axes; empty strings where it has none."""
    values: tensors.Tensor = None
    """The oracle's values, or None if there is only a sketch."""
    sketch: Sketch | None = None
    budget: Budget | None = None
    """None for an output that has to be exact."""
    ties: Ties | None = None
    alternatives: Alternatives | None = None
    records: Records | None = None
    open_selection: str | None = None
    """A node whose near ties can change the output in ways that are not listed here."""
    also_as: np.dtype | None = None
    """Another type that it may come in."""

    @property
    def vacuous(self) -> str | None:
        """``empty`` or ``all NaN``, if it is. No fault could show in such an output."""
        if not math.prod(self.shape):
            return "empty"
        return "all NaN" if self._everywhere(lambda values: values != values) else None

    @property
    def all_zero(self) -> bool:
        """In its own type, as a blank mask is in fp16."""
        least = float(ml_dtypes.finfo(self.dtype).smallest_subnormal) / 2 if self.budget else 0
        return math.prod(self.shape) > 0 and self._everywhere(lambda values: abs(tensors.wide(values)) <= least)

    def _everywhere(self, holds: Callable[[tensors.Tensor], tensors.Tensor]) -> bool:
        flat = (self.sketch.projections if self.sketch else self.values).reshape(-1)
        return all(bool(holds(flat[part]).all()) for part in tensors.chunks(flat))

    def compact(self) -> "ExpectedOutput":
        """The form in which it is stored."""
        if self.values is None:
            return self
        if self.budget is None or self.alternatives or self.records or math.prod(self.shape) <= WHOLE_UP_TO:
            return dataclasses.replace(self, values=tensors.to_host(self.values))
        sketch = Sketch.of(as_rows(self.values))
        if not np.isfinite(sketch.projections).all():
            return dataclasses.replace(self, values=tensors.to_host(self.values))
        budget = _by_groups(self.budget, as_rows(self.values))
        if budget.elements:
            budget = dataclasses.replace(budget, elements=budget.elements.for_a_sketch(self.values))
        return dataclasses.replace(self, values=None, sketch=sketch, budget=budget)


def _by_groups(budget: Budget, matrix: tensors.Tensor) -> Budget:
    """The budget that goes with a sketch of `matrix`."""
    rows = budget.noise.rows
    by_group = np.maximum.reduceat(rows, np.arange(0, rows.size, group_size(rows.size)))
    small = budget.small
    if small:
        values = select(matrix, small.mask)
        small = SmallValues(small.mask, _by_groups(small.budget, values), Sketch.of(values))
    return dataclasses.replace(budget, noise=dataclasses.replace(budget.noise, rows=by_group), small=small)


@dataclass(frozen=True)
class Expectation:
    """What is expected of all outputs, for one sample in one precision."""

    precision: Precision
    outputs: dict[str, ExpectedOutput]
    oracle: str
    """What computed the values."""
    unstable: str | None = None
    """Why the graph itself cannot be trusted in this precision."""
    mixed: "Expectation | None" = None
    """For such a graph, what to expect of an engine that may keep layers in fp32. It is not in a golden."""

    @classmethod
    def of_values(cls, precision: Precision, values: tensors.Tensors, oracle: str) -> "Expectation":
        """With no budget."""
        outputs = {
            name: ExpectedOutput(shape=array.shape, dtype=array.dtype, values=array) for name, array in values.items()
        }
        return cls(precision, outputs, oracle)

    def compact(self) -> "Expectation":
        return dataclasses.replace(self, outputs={name: output.compact() for name, output in self.outputs.items()})
