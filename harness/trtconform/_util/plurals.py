"""Counts in words."""

from collections.abc import Iterable


def noun(count: int, thing: str) -> str:
    """``test`` for one, and ``tests`` for any other count."""
    return thing if count == 1 else f"{thing}s"


def plural(count: int, thing: str) -> str:
    """``1 test`` or ``2,000 tests``."""
    return f"{count:,} {noun(count, thing)}"


def first_few(words: Iterable[str], most: int, separator: str = ", ") -> str:
    """``a, b and 3 more``."""
    words = list(words)
    return separator.join(words[:most]) + (f" and {len(words) - most:,} more" if len(words) > most else "")
