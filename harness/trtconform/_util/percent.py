"""Shares as people read them."""

import math


def percent(share: float) -> str:
    """With two digits and no exponent, as in ``8.6%``, ``0.0015%`` or ``1,200%``."""
    if not math.isfinite(share):
        return "infinitely"
    value = float(f"{100 * share:.2g}")
    decimals = max(0, 1 - math.floor(math.log10(abs(value)))) if value else 0
    text = f"{value:,.{decimals}f}"
    return f"{text.rstrip('0').rstrip('.') if decimals else text}%"
