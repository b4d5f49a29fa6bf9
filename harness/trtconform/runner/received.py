"""Outputs that come from a service, a file or a plan that was built elsewhere."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from trtconform._util import tensors
from trtconform.case import Case
from trtconform.compare.assess import assess
from trtconform.compare.expected import Expectation, ExpectedOutput
from trtconform.errors import TrtconformError
from trtconform.model.precision import Precision
from trtconform.model.samples import Precomputed, Sample
from trtconform.reference.expectation import expect

_FROM_HIGH_TO_LOW = (Precision.FP32, Precision.TF32, Precision.FP16, Precision.BF16)


def as_received(expectation: Expectation, outputs: tensors.Tensors, relative_error: float = 0.0) -> Expectation:
    """Allow for the types that the outputs come in: a service may widen them, and a text file rounds them."""

    def adapt(name: str, expected: ExpectedOutput) -> ExpectedOutput:
        dtype = tensors.dtype_of(outputs[name]) if name in outputs else expected.dtype
        if tensors.is_float(dtype) and not tensors.is_float(expected.dtype):
            return expected
        if expected.budget:
            expected = dataclasses.replace(expected, budget=expected.budget.at_least(relative_error))
        return dataclasses.replace(expected, also_as=dtype)

    return dataclasses.replace(
        expectation, outputs={name: adapt(name, each) for name, each in expectation.outputs.items()}
    )


def precision_hint(case: Case, failed: Precision, runs: Sequence[tuple[Sample, Precomputed]]) -> str:
    """For results from elsewhere that fail: the lower precisions whose budgets they keep, as a line to append.

    trtexec computes in TF32 by default, and in fp16 with --fp16, and leaves the inputs and outputs in fp32.
    """
    lower = _FROM_HIGH_TO_LOW[_FROM_HIGH_TO_LOW.index(failed) + 1 :]
    fitting: list[Precision] = []
    for precision in lower:
        if fitting and precision.roundoff > fitting[0].roundoff:
            break
        if all(_fits(case, precision, sample, received) for sample, received in runs):
            fitting.append(precision)
    if not fitting:
        return _weights_hint(Path(case.engine)) if case.engine else ""
    # tf32 and fp16 round alike. Only results in fp16 have nothing but values of that type.
    if len(fitting) > 1 and all(_are_of_type(received.values, Precision.FP16.dtype) for _, received in runs):
        fitting = [Precision.FP16]
    options = " or ".join(f"--precision {precision}" for precision in fitting)
    return f"\nThese results fit the budget of {' and of '.join(fitting)}. If they were computed so, pass {options}."


def _weights_hint(plan: Path) -> str:
    """Not every TensorRT tells a plan without weights from one that has them."""
    from trtconform.backends.tensorrt.prebuilt import may_be_stripped

    if not may_be_stripped(plan):
        return ""
    return (
        "\nThis plan can be refitted. If it was built without its weights (STRIP_PLAN, or trtexec's --stripWeights), "
        "refit it, serialize it with its weights, and give that plan."
    )


def _fits(case: Case, precision: Precision, sample: Sample, received: Precomputed) -> bool:
    try:
        expectation = as_received(expect(case, sample.inputs, precision, explain=False), *received)
    except TrtconformError:  # the model cannot be computed in that precision
        return False
    return assess(received.values, expectation, tolerances=case.tolerances).passed


def _are_of_type(outputs: tensors.Tensors, dtype: np.dtype) -> bool:
    arrays = [tensors.to_host(value) for value in outputs.values()]
    floats = [array for array in arrays if tensors.is_float(array.dtype)]
    return all(np.array_equal(tensors.convert(array, dtype), array) for array in floats)
