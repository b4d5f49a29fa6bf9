"""Sizes as people type them."""

import re

from trtconform.errors import InputError


def parse_bytes(text: str) -> int:
    """A size such as ``4096``, ``512M`` or ``1.5GiB``. Units are powers of 1024."""
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])i?)?b?\s*", text, re.IGNORECASE)
    if not match:
        raise InputError(f"{text!r} is not a size. Write it like 512M or 8G.")
    return int(float(match[1]) * 1024 ** " kmgt".index((match[2] or " ").lower()))


def parse_share(text: str) -> float:
    """``5%`` or ``0.05``. A bare number from 1 up is a percentage."""
    match = re.fullmatch(r"\s*(\d*\.?\d+)\s*(%?)\s*", text)
    if not match or not float(match[1]):
        raise InputError(f"{text!r} is not a share above 0. Write it like 5%.")
    return float(match[1]) / (100 if match[2] or float(match[1]) >= 1 else 1)
