"""The multiples that turn a budget into limits. docs/verdicts.md says how they were calibrated."""

import math
from dataclasses import dataclass

import numpy as np

from trtconform.precision import Precision
from trtconform.verdicts.budget import Budget
from trtconform.verdicts.scan import Scan

CEILINGS = {Precision.FP32: 1e-3, Precision.TF32: 3e-2, Precision.FP16: 3e-2, Precision.BF16: 1e-1}
"""The RMS error, as a share of the oracle's RMS, above which nothing passes."""

_MULTIPLES = {Precision.FP32: 4.0, Precision.TF32: 3.0, Precision.FP16: 3.0, Precision.BF16: 2.0}


@dataclass(frozen=True)
class Limits:
    """In units of the noise, but `gain` and `ceiling`, which are relative."""

    rms: float
    row: float
    element: float
    gain: float
    mean: float
    ceiling: float

    @classmethod
    def of(cls, budget: Budget, precision: Precision, slack: float = 1.0) -> "Limits":
        multiple = _MULTIPLES[precision] * summation_allowance(precision, budget.reduction_length) * slack
        drift = slack * precision.roundoff * (4 * multiple if precision == Precision.FP32 else 1.5)
        return cls(
            rms=multiple * max(budget.rms, 0.5),
            row=multiple * 1.5,
            element=multiple * 1.5 * max(budget.worst, 3.0),
            gain=abs(budget.gain) * slack + drift,
            mean=abs(budget.mean) * slack + multiple / 2,
            ceiling=CEILINGS[precision] * slack,
        )

    def column(self, height: int) -> float:
        return min(self.element, self.row * few(height))

    def usage(self, found: Scan) -> dict[str, float]:
        """By check, the share of its limit that is used."""
        height, width = found.row_rms.size, found.column_rms.size
        # The errors of one row can share a cause, such as the rounding of a softmax's denominator.
        chance = 2 * self.rms * found.gain_uncertainty * math.sqrt(width) + 4 * self.rms * found.gain_uncertainty
        return {
            "overall RMS": found.rms / (self.rms * few(height * width)),
            "worst row": float(np.max(found.row_rms)) / self.row,
            "worst column": float(np.max(found.column_rms)) / self.column(height),
            "worst element": found.worst / self.element,
            "gain": abs(found.gain) / (self.gain + chance / 2),
            "offset": abs(found.mean) / (self.mean + self.rms / math.sqrt(height)),
            "ceiling": found.relative_rms / self.ceiling,
        }


def few(samples: int) -> float:
    """How much an RMS over so few samples may exceed the true one."""
    return 1 + 3 / math.sqrt(samples)


def summation_allowance(precision: Precision, length: int) -> float:
    """How much worse than the baseline's blocked sums an honest sum in sequence is."""
    return max(1.0, math.sqrt(length / 256)) if precision == Precision.FP32 else 1.0
