"""Listing nodes for a reader."""

import os
from collections.abc import Sequence

_MOST_NODES = 12
_LONG_PREFIX = 12


def listed(labels: Sequence[str], operators: Sequence[str]) -> str:
    """Nodes with their operators. A long path that they share is said once, and of many only the first and last."""
    prefix = os.path.commonprefix(list(labels)).rpartition("/")[0] if len(labels) > 1 else ""  # noqa: RUF071
    start = len(prefix) + 1 if len(prefix) >= _LONG_PREFIX else 0
    names = [f"{label[start:]!r} ({operator})" for label, operator in zip(labels, operators, strict=True)]
    if len(names) > _MOST_NODES:
        half = _MOST_NODES // 2
        names[half:-half] = [f"{len(names) - 2 * half:,} more"]
    return (f"in {prefix + '/'!r}: " if start else "") + ", ".join(names)
