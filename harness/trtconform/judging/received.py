"""Outputs that come from a service, a file or a plan that was built elsewhere."""

import dataclasses

from trtconform._util import tensors
from trtconform.compare.expected import Expectation, ExpectedOutput


def as_received(expectation: Expectation, outputs: tensors.Tensors, relative_error: float = 0.0) -> Expectation:
    """Allow for the types that the outputs come in: a service may widen them, and a text file rounds them."""

    def adapt(name: str, expected: ExpectedOutput) -> ExpectedOutput:
        dtype = tensors.dtype_of(outputs[name]) if name in outputs else expected.dtype
        if tensors.is_float(dtype) and not tensors.is_float(expected.dtype):
            return expected
        if expected.budget:
            expected = dataclasses.replace(expected, budget=expected.budget.at_least(relative_error))
        return dataclasses.replace(expected, also_as=dtype)

    adapted = {name: adapt(name, expected) for name, expected in expectation.outputs.items()}
    return dataclasses.replace(expectation, outputs=adapted)
