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
    return dict(fields) | ({"type_id": TYPE_IDS.get(onnx_type(precision.dtype), 0)} if follows else {})


def make_trials(
    plugin: Plugin,
    samples: Sequence[Sample | Sequence[Any]],
    fields: Mapping[str, Any],
    precision: Precision,
    keep_types: Sequence[int],
    *,
    by_budget: bool,
) -> list[Trial]:
    if not isinstance(plugin, Plugin) or plugin.reference is None:
        raise InputError(f"{plugin!r} is no Plugin with a reference. Write Plugin(name, creator=..., reference=...).")
    bound = reference.with_fields(
        plugin, {n: each.value if isinstance(each, Field) else each for n, each in fields.items()}
    )
    trials = []
    for index, sample in enumerate(samples):
        name = f"sample {sample.name if isinstance(sample, Sample) else index}"
        given: Any = sample.inputs if isinstance(sample, Sample) else sample
        given = given.values() if isinstance(given, Mapping) else given if isinstance(given, tuple | list) else [given]
        arrays = [tensors.to_host(each) for each in given]
        expectation = _expect(bound, arrays, precision)
        if expectation.unstable and by_budget:
            raise InputError(f"{name} cannot be judged: {expectation.unstable}")
        follows = [tensors.is_float(each.dtype) and at not in keep_types for at, each in enumerate(arrays)]
        dtypes = [
            precision.dtype if each else tensors.dtype_of(array) for each, array in zip(follows, arrays, strict=True)
        ]
        trials.append(
            Trial(name, [np.asarray(each, order="C") for each in map(tensors.convert, arrays, dtypes)], expectation)
        )
    if len({tuple((each.dtype, each.ndim) for each in trial.inputs) for trial in trials}) != 1:
        raise InputError("give at least one sample, and all with the same number of inputs, types and ranks.")
    return sorted(trials, key=lambda trial: sum(each.size for each in trial.inputs))


def _expect(plugin: Plugin, arrays: list[np.ndarray], precision: Precision) -> Expectation:
    inputs = {f"input {at}": each for at, each in enumerate(arrays)}
    wide = [tensors.wide(each) if tensors.is_float(each.dtype) else each for each in arrays]
    outputs = {str(at): each for at, each in enumerate(reference.compute(plugin, wide, {}))}
    types = {name: tensors.dtype_of(array) for name, array in (inputs | outputs).items()}
    model = plugin.alone(
        {name: array.shape for name, array in inputs.items()},
        {name: array.shape for name, array in outputs.items()},
        {name: dtype for name, dtype in types.items() if not tensors.is_float(dtype)},
    )
    return expect(Case(plugin.name, model, plugins=[plugin]), inputs, precision)
