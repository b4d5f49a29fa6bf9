"""Figures that assume nothing of how times are distributed."""

import math
from collections.abc import Sequence

import numpy as np


def median_interval(values: Sequence[float], confidence: float) -> tuple[float, float] | None:
    """Between two of the values. None if there are too few for that confidence."""
    count, ordered = len(values), sorted(values)
    tail, outside = 0.0, -1
    while True:  # the binomial chance that the median lies below the next value
        taken = outside + 1
        tail += math.exp(
            math.lgamma(count + 1) - math.lgamma(taken + 1) - math.lgamma(count - taken + 1) - count * math.log(2)
        )
        if 2 * tail > 1 - confidence:
            return None if outside < 0 else (ordered[outside], ordered[-1 - outside])
        outside = taken


def undisturbed(values: Sequence[float]) -> float:
    """The tenth percentile. Other work on a machine only adds time, so the fast rounds are the ones that repeat."""
    return float(np.quantile(values, 0.1))
