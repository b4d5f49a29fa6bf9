"""The multiples that turn a budget into limits. docs/evidence/verdicts.md says how they were calibrated."""

import math
from dataclasses import dataclass, replace

import numpy as np

from trtconform.compare.budget import Budget, Truncation, few
from trtconform.compare.scan import Scan
from trtconform.model.arithmetic import TENSOR_CORES, Arithmetic
from trtconform.model.precision import ALL_PRECISIONS, HALF_PRECISIONS, Precision

CEILINGS = {precision: precision.ceiling for precision in ALL_PRECISIONS}
QUANTIZED_CEILING = 0.2
_QUANTIZED_MULTIPLE = 2.5

OWN_NOISE_MULTIPLE = 3.0
"""An element may be so many times as far off, for its own noise, as the worst one of a rounded run."""

ONE_ROUNDING = 0.42
"""The RMS error of one rounding, in roundoffs."""


@dataclass(frozen=True)
class Limits:
    """In units of the noise, but `gain` and `ceiling`, which are relative."""

    rms: float
    row: float
    element: float
    gain: float
    mean: float
    ceiling: float
    least_column: float = 0.0

    @classmethod
    def of(
        cls, budget: Budget, precision: Precision, slack: float = 1.0, *, arithmetic: Arithmetic = TENSOR_CORES
    ) -> "Limits":
        """The limits for an engine with this arithmetic, each times `slack`."""
        precision = precision.compute
        ceiling = (budget.ceiling or precision.ceiling) * (budget.faintness or 1.0)
        if precision == Precision.TF32 and not budget.summation.product_chain:
            precision = Precision.FP32
        # A rounding error above 4 roundoffs means that the graph amplifies errors, and so systematic ones too.
        amplification = max(1.0, budget.noise.relative / (4 * precision.roundoff))
        multiple = _rounding_multiple(budget, precision, arithmetic)
        drift = amplification * precision.roundoff * (4 * multiple if precision == Precision.FP32 else 1.5)
        if arithmetic.truncating_accumulator and (precision in HALF_PRECISIONS or not budget.truncation):
            shrinkage = arithmetic.shrinkage(budget.summation.product_chain) * amplification
            multiple = math.hypot(multiple, shrinkage / budget.noise.relative)
            drift += shrinkage
        if (
            budget.ceiling and precision == Precision.FP32
        ):  # the noise is that of the levels, not of amplified roundings
            multiple = _QUANTIZED_MULTIPLE
            drift = budget.noise.relative / 2
        limits = cls(
            rms=multiple * max(budget.rms, 0.5),
            row=multiple * 1.25,
            element=multiple * 1.75 * max(budget.worst, 3.0),
            gain=abs(budget.gain) + drift,
            mean=abs(budget.mean) + multiple / 2,
            ceiling=ceiling,
            least_column=multiple * (budget.column or 0.0),
        )
        if arithmetic.truncating_accumulator and budget.truncation:
            limits = limits._with(budget.truncation)
        return cls(**{name: slack * limit for name, limit in vars(limits).items()})

    def _with(self, truncation: Truncation) -> "Limits":
        return replace(
            self,
            rms=math.hypot(self.rms, truncation.rms),
            row=math.hypot(self.row, 1.25 * truncation.row),
            element=math.hypot(self.element, 1.5 * truncation.worst),
            gain=self.gain + truncation.gain,
            mean=self.mean + truncation.mean,
            least_column=max(self.least_column, 1.5 * truncation.column),
        )

    def column(self, height: int) -> float:
        """The limit for the RMS of a column of so many elements."""
        return max(self.least_column, min(self.element, self.row * few(height) * 1.25))

    def usage(self, found: Scan) -> dict[str, float]:
        """By check, the share of its limit that is used."""
        height = found.row_rms.size
        width = found.column_rms.size
        # The errors of one row can share a cause, such as the rounding of a softmax's denominator.
        chance = self.rms * found.gain_uncertainty * (math.sqrt(width) + 2)
        return {
            "overall RMS": found.rms / (self.rms * few(height * width)),
            "worst row": float(np.max(found.row_rms)) / self.row,
            "worst column": float(np.max(found.column_rms)) / self.column(height),
            "worst element": found.worst / self.element,
            "gain": abs(found.gain) / (self.gain + chance),
            "offset": abs(found.mean) / (self.mean + self.rms / math.sqrt(height)),
            "ceiling": found.relative_rms / self.ceiling,
        }


def _rounding_multiple(budget: Budget, precision: Precision, arithmetic: Arithmetic) -> float:
    """How many times the expected rounding error a correct engine may have, through rounding to nearest."""
    if precision == Precision.FP32:  # a sum in sequence, where the rounded run sums in blocks
        return 4 * max(1.0, math.sqrt(budget.summation.longest / 256))
    if precision != Precision.FP16:
        return 2.0
    # For one product the rounded run rounds its result and up to two operands.
    roundings = min(3.0, max(1.0, (budget.noise.relative / (ONE_ROUNDING * precision.roundoff)) ** 2))
    in_the_sum = arithmetic.fp16_roundings(budget.summation.longest_product)
    return math.hypot(2.0, 1.6 * math.sqrt(in_the_sum / roundings))
