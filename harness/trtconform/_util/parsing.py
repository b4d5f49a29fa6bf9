"""Sizes, counts and lists as people type them."""

import argparse
import math
import re
from collections.abc import Callable
from typing import TypeVar

from trtconform.errors import InputError

T = TypeVar("T")
MOST_RANKS = 1024


def for_argparse(parse: Callable[[str], T]) -> Callable[[str], T]:
    """`parse` as the ``type`` of an option."""

    def convert(text: str) -> T:
        try:
            return parse(text)
        except InputError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def list_of(parse: Callable[[str], T]) -> Callable[[str], tuple[T, ...]]:
    """A parser for values with commas between them. It drops repeats."""
    return lambda text: tuple(dict.fromkeys(parse(part) for part in text.strip(", ").split(",")))


def parse_count(text: str, most: float = math.inf, *, least: int = 1) -> int:
    """A whole number from `least` to `most`."""
    if not (text.strip().isdecimal() and len(text) < 100 and least <= int(text) <= most):
        end = f"to {most}" if most < math.inf else "up"
        raise InputError(f"{text!r} is not a whole number from {least} {end}.")
    return int(text)


parse_ranks = list_of(lambda text: parse_count(text, MOST_RANKS))


def parse_time(text: str, unit: str = "seconds") -> float:
    """A number that is 0 or more."""
    try:
        if float(text) >= 0:
            return float(text)
    except ValueError:
        pass
    raise InputError(f"{text!r} is not a number of {unit}.")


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
