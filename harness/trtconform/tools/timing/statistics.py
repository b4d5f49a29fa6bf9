"""Figures that assume nothing of how times are distributed."""

import math
from collections.abc import Sequence

import numpy as np
import scipy


def median_interval(values: Sequence[float], confidence: float) -> tuple[float, float] | None:
    """Between two of the values. None if there are too few for that confidence."""

    low, high = scipy.stats.quantile_test(values).confidence_interval(confidence)
    return None if math.isnan(low) or math.isnan(high) else (float(low), float(high))


def undisturbed(values: Sequence[float]) -> float:
    """The tenth percentile. Other work on a machine only adds time, so the fast rounds are the ones that repeat."""
    return float(np.quantile(values, 0.1))
