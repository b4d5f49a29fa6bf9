"""Outputs and engines that were made elsewhere."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from trtconform import tensors
from trtconform.compare.expected import Expectation, ExpectedOutput
from trtconform.errors import InputError
from trtconform.precision import Precision
from trtconform.sources import arrays
from trtconform.sources.loaded_model import LoadedModel


def given_outputs(subject: LoadedModel) -> list[arrays.Arrays]:
    """One set for each of the subject's steps."""
    spec, names = subject.spec, list(subject.signature.outputs)
    if not spec.samples or subject.ranges or spec.engine or subject.ranks != (1,):
        raise InputError("outputs made elsewhere need the inputs that made them, and no shapes, ranks or engine.")
    sets = arrays.read(spec, spec.outputs, names, "output")
    if len(sets) != len(subject.steps):
        raise InputError(f"there are {len(subject.steps)} sets of inputs and {len(sets)} of outputs. Give as many.")
    for each in sets:
        if each.values.keys() != set(names):
            raise InputError(
                f"{each.name}: the outputs given are {sorted(each.values)}, and the model's {sorted(names)}."
            )
    return sets


def precision_of(types: Mapping[str, np.dtype]) -> Precision | None:
    """The half precision that such tensors show, if any."""
    return next((each for each in (Precision.FP16, Precision.BF16) if each.dtype in types.values()), None)


def as_received(expectation: Expectation, outputs: tensors.Tensors, relative_error: float = 0.0) -> Expectation:
    """Allow for the types that the outputs come in: a service may widen them, and a text file rounds them."""

    def adapt(name: str, expected: ExpectedOutput) -> ExpectedOutput:
        dtype = tensors.dtype_of(outputs[name]) if name in outputs else expected.dtype
        if tensors.is_float(dtype) and not tensors.is_float(expected.dtype):
            return expected
        if budget := expected.budget:
            noise = dataclasses.replace(budget.noise, relative=max(budget.noise.relative, relative_error))
            proportional = budget.proportional and max(budget.proportional, relative_error)
            expected = dataclasses.replace(
                expected, budget=dataclasses.replace(budget, noise=noise, proportional=proportional)
            )
        return dataclasses.replace(expected, also_as=dtype)

    return dataclasses.replace(
        expectation, outputs={name: adapt(name, each) for name, each in expectation.outputs.items()}
    )
