"""What is kept of a failed step, for cutting it down and for a bug report."""

import math
from collections.abc import Mapping

import numpy as np

from trtconform._util import tensors
from trtconform.compare.expected import ExpectedOutput
from trtconform.compare.heat import largest_error
from trtconform.compare.verdict import Verdict
from trtconform.model.result import Evidence


def evidence_of(verdict: Verdict, outputs: tensors.Tensors, expected: Mapping[str, ExpectedOutput]) -> Evidence:
    """For a verdict that has a wrong output."""
    actual = {name: tensors.to_host(values) for name, values in outputs.items()}
    wanted = {name: tensors.to_host(output.values) for name, output in expected.items() if output.values is not None}
    wrong = tuple(output.name for output in verdict.outputs if output.wrong)
    deviations = [_deviation(actual[name], wanted[name]) for name in wrong if name in actual and name in wanted]
    return Evidence(actual, wanted, wrong, verdict.headroom, max(deviations, default=math.inf))


def _deviation(actual: np.ndarray, expected: np.ndarray) -> float:
    wanted = tensors.wide(expected)
    size = float(np.sqrt(np.square(np.nan_to_num(wanted, posinf=0, neginf=0)).sum() / max(1, wanted.size)))
    return largest_error(actual, wanted) / size if size and tensors.is_float(actual.dtype) else math.inf
