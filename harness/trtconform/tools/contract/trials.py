"""Working out what a plugin has to give for each sample."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trtconform._util import tensors
from trtconform.case import Case
from trtconform.compare.assess import assess
from trtconform.compare.expected import Expectation
from trtconform.errors import InputError
from trtconform.graph.retype import TYPE_IDS
from trtconform.graph.types import onnx_type
from trtconform.model.precision import Precision
from trtconform.model.samples import Sample
from trtconform.plugins import reference
from trtconform.plugins.fields import Field
from trtconform.plugins.plugin import Plugin
from trtconform.reference.expectation import expect
from trtconform.tools.contract.job import Trial


def typed_fields(fields: Mapping[str, Any], precision: Precision) -> dict[str, Any]:
    """A ``type_id`` of 0 follows the precision, as it does in a graph."""
    follows = isinstance(fields.get("type_id"), int) and fields["type_id"] == 0
    if not follows:
        return dict(fields)
    return {**fields, "type_id": TYPE_IDS.get(onnx_type(precision.dtype), 0)}


@dataclass(frozen=True)
class TrialMaker:
    """Makes samples into trials: in the precision's types, each with its expected outputs."""

    plugin: Plugin
    fields: Mapping[str, Any]
    precision: Precision
    keep_types: Sequence[int]
    shape_inputs: Sequence[int]
    by_budget: bool

    def trials(self, samples: Sequence[Sample | Sequence[Any]]) -> tuple[list[Trial], tuple[Trial, Trial] | None]:
        """The `trials` and the `twins` of a `Job`."""
        if not isinstance(self.plugin, Plugin) or self.plugin.reference is None:
            raise InputError(
                f"{self.plugin!r} is no Plugin with a reference. Write Plugin(name, creator=..., reference=...)."
            )
        made = []
        for index, sample in enumerate(samples):
            arrays = [tensors.to_host(tensor) for tensor in _inputs_of(sample)]
            made.append((self._trial(f"sample {sample.name if isinstance(sample, Sample) else index}", arrays), arrays))
        made.sort(key=lambda entry: sum(array.size for array in entry[0].inputs))
        trials = [trial for trial, _ in made]
        if len({tuple((array.dtype, array.ndim) for array in trial.inputs) for trial in trials}) != 1:
            raise InputError("give at least one sample, and all with the same number of inputs, types and ranks.")
        candidates = itertools.chain(itertools.combinations(trials, 2), self._made_up(made[len(made) // 2 :]))
        return trials, next((pair for pair in candidates if _are_twins(*pair)), None)

    def _made_up(self, made: Sequence[tuple[Trial, list[np.ndarray]]]) -> Iterator[tuple[Trial, Trial]]:
        for trial, arrays in made:
            others = [array if at in self.shape_inputs else _other_data(array) for at, array in enumerate(arrays)]
            with contextlib.suppress(InputError):  # the reference does not take them
                yield trial, self._trial(f"other data than {trial.name}", others)

    def _trial(self, name: str, arrays: list[np.ndarray]) -> Trial:
        for at in self.shape_inputs:
            if at not in range(len(arrays)) or arrays[at].dtype.kind != "i" or arrays[at].ndim > 1:
                raise InputError(f"shape_inputs names input {at}, but in {name} that is no integer or list of them.")
        values = {key: field.value if isinstance(field, Field) else field for key, field in self.fields.items()}
        expectation = _expect(reference.with_fields(self.plugin, values), arrays, self.precision)
        if expectation.unstable and self.by_budget:
            raise InputError(f"{name} cannot be judged: {expectation.unstable}")
        inputs = [self._typed(at, array) for at, array in enumerate(arrays) if at not in self.shape_inputs]
        shape_inputs = tuple(tuple(arrays[at].reshape(-1).tolist()) for at in sorted(self.shape_inputs))
        return Trial(name, inputs, expectation, shape_inputs)

    def _typed(self, at: int, array: np.ndarray) -> np.ndarray:
        follows = tensors.is_float(array.dtype) and at not in self.keep_types
        dtype = self.precision.dtype if follows else tensors.dtype_of(array)
        return np.asarray(tensors.convert(array, dtype), order="C")


def _other_data(array: np.ndarray) -> np.ndarray:
    """Likely as valid: its rows move on by one, unless they are sorted, as offsets are. Floats also shrink."""
    axis = next((axis for axis, size in enumerate(array.shape) if size > 1), None)
    if axis is not None and (np.diff(array.astype(np.float64), axis=axis) < 0).any():
        array = np.roll(array, 1, axis)
    return np.asarray(array * 0.75, array.dtype) if tensors.is_float(array.dtype) else array


def _are_twins(first: Trial, second: Trial) -> bool:
    """Whether they have the same shapes, and the results of one would be wrong for the other."""
    if first.sizes != second.sizes:
        return False
    results = {name: tensors.convert(own.values, own.dtype) for name, own in first.expectation.outputs.items()}
    return assess(results, second.expectation).wrong


def _inputs_of(sample: Any) -> Sequence[Any]:
    inputs = sample.inputs if isinstance(sample, Sample) else sample
    if isinstance(inputs, Mapping):
        return list(inputs.values())
    return inputs if isinstance(inputs, tuple | list) else [inputs]


def _expect(plugin: Plugin, arrays: list[np.ndarray], precision: Precision) -> Expectation:
    inputs = {f"input {at}": array for at, array in enumerate(arrays)}
    wide = [tensors.wide(array) if tensors.is_float(array.dtype) else array for array in arrays]
    outputs = {str(at): array for at, array in enumerate(reference.compute(plugin, wide, {}))}
    types = {name: tensors.dtype_of(array) for name, array in (inputs | outputs).items()}
    model = plugin.alone(
        tensors.shapes(inputs),
        tensors.shapes(outputs),
        {name: dtype for name, dtype in types.items() if not tensors.is_float(dtype)},
    )
    return expect(Case(plugin.name, model, plugins=[plugin]), inputs, precision)
