"""Working out what a plugin has to give for each sample."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trtconform import tensors
from trtconform.case import Case, Sample
from trtconform.compare.expected import Expectation
from trtconform.errors import InputError
from trtconform.graph.retype import TYPE_IDS
from trtconform.graph.types import onnx_type
from trtconform.plugins import reference
from trtconform.plugins.fields import Field
from trtconform.plugins.plugin import Plugin
from trtconform.precision import Precision
from trtconform.reference.expectation import expect
from trtconform.tools.contract.job import Trial


def typed_fields(fields: Mapping[str, Any], precision: Precision) -> dict[str, Any]:
    """A ``type_id`` of 0 follows the precision, as it does in a graph."""
    follows = isinstance(fields.get("type_id"), int) and fields["type_id"] == 0
    if not follows:
        return dict(fields)
    return {**fields, "type_id": TYPE_IDS.get(onnx_type(precision.dtype), 0)}


def make_trials(
    plugin: Plugin,
    samples: Sequence[Sample | Sequence[Any]],
    fields: Mapping[str, Any],
    precision: Precision,
    keep_types: Sequence[int],
    *,
    by_budget: bool,
) -> list[Trial]:
    """The samples in the precision's types, each with its expected outputs."""
    if not isinstance(plugin, Plugin) or plugin.reference is None:
        raise InputError(f"{plugin!r} is no Plugin with a reference. Write Plugin(name, creator=..., reference=...).")
    bound = reference.with_fields(
        plugin, {name: field.value if isinstance(field, Field) else field for name, field in fields.items()}
    )
    trials = []
    for index, sample in enumerate(samples):
        name = f"sample {sample.name if isinstance(sample, Sample) else index}"
        arrays = [tensors.to_host(tensor) for tensor in _inputs_of(sample)]
        expectation = _expect(bound, arrays, precision)
        if expectation.unstable and by_budget:
            raise InputError(f"{name} cannot be judged: {expectation.unstable}")
        follows = [tensors.is_float(array.dtype) and at not in keep_types for at, array in enumerate(arrays)]
        dtypes = [
            precision.dtype if rounded else tensors.dtype_of(array)
            for rounded, array in zip(follows, arrays, strict=True)
        ]
        trials.append(
            Trial(name, [np.asarray(array, order="C") for array in map(tensors.convert, arrays, dtypes)], expectation)
        )
    if len({tuple((array.dtype, array.ndim) for array in trial.inputs) for trial in trials}) != 1:
        raise InputError("give at least one sample, and all with the same number of inputs, types and ranks.")
    return sorted(trials, key=lambda trial: sum(array.size for array in trial.inputs))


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
        {name: array.shape for name, array in inputs.items()},
        {name: array.shape for name, array in outputs.items()},
        {name: dtype for name, dtype in types.items() if not tensors.is_float(dtype)},
    )
    return expect(Case(plugin.name, model, plugins=[plugin]), inputs, precision)
