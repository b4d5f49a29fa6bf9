"""Shares as people read them."""

import math
from collections.abc import Mapping


def percent(share: float) -> str:
    """With two digits and no exponent, as in ``8.6%``, ``0.0015%`` or ``1,200%``."""
    if not math.isfinite(share):
        return "infinitely"
    value = float(f"{100 * share:.2g}")
    decimals = max(0, 1 - math.floor(math.log10(abs(value)))) if value else 0
    text = f"{value:,.{decimals}f}"
    return f"{text.rstrip('0').rstrip('.') if decimals else text}%"


def by_part(errors: Mapping[str, float]) -> str:
    """The relative errors of an output's parts, as in ``0.056% off in [:, 0:4], 50% off in [:, 4:22]``."""
    return ", ".join(f"{percent(error)} off in {part}" for part, error in errors.items())
