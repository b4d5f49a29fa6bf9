"""Nouns that agree with their counts."""


def noun(count: int, thing: str) -> str:
    """``test`` for one, and ``tests`` for any other count."""
    return thing if count == 1 else f"{thing}s"


def plural(count: int, thing: str) -> str:
    """``1 test`` or ``2,000 tests``."""
    return f"{count:,} {noun(count, thing)}"
