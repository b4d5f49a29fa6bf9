"""How much memory there is to work with."""

import contextlib
import os
from pathlib import Path

from trtconform.errors import InputError

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def total() -> int:
    """The machine's, or its container's if that is less."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for name in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(name).read_text()))
    return min(limits)


def require(size: float, subject: str, remedy: str) -> None:
    if size > total():
        raise InputError(
            f"{subject} would need {size / 2**30:,.1f} GiB of memory, and there is {total() / 2**30:,.1f} GiB. {remedy}"
        )
