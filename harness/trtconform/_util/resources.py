"""How much memory and how many cores there are to work with."""

import contextlib
import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from trtconform.errors import InputError

CGROUP = Path("/sys/fs/cgroup")
CHUNK = 1 << 18
T = TypeVar("T")
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def _cgroup(*names: str) -> list[int]:
    """The numbers in these files; none if one is missing or says that there is no limit."""
    with contextlib.suppress(OSError, ValueError):
        numbers = [int(word) for name in names for word in (CGROUP / name).read_text().split()]
        if min(numbers) > 0:
            return numbers
    return []


def memory() -> int:
    """The bytes of the machine, or of its container if that has fewer."""
    machine = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([machine, *_cgroup("memory.max"), *_cgroup("memory/memory.limit_in_bytes")])


def require_memory(size: float, subject: str, remedy: str) -> None:
    """Refuse work that needs more bytes than there are."""
    if size > memory():
        need = f"{size / 2**30:,.1f} GiB of memory, and there is {memory() / 2**30:,.1f} GiB"
        raise InputError(f"{subject} would need {need}. {remedy}")


def cores() -> int:
    """Those that this process may run on, or its container's CPU quota if that is less."""
    count = len(os.sched_getaffinity(0))
    if quota := _cgroup("cpu.max") or _cgroup("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"):
        count = min(count, math.ceil(quota[0] / quota[1]))
    return count


def threads() -> int:
    """How many threads this process computes with: one a core, or OMP_NUM_THREADS if that is less."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return max(1, min(cores(), int(asked))) if asked.isdecimal() else cores()


def in_chunks(function: Callable[[slice], T], size: int) -> list[T]:
    """`function` on parts of an array that stay in the processor's cache. A large one's are shared among threads."""
    return in_threads(function, [slice(start, start + CHUNK) for start in range(0, size, CHUNK)])


def in_threads(function: Callable[[Any], T], parts: Sequence[Any]) -> list[T]:
    """`function` of each part. A few are not worth starting threads for."""
    if len(parts) < 4 or threads() == 1:
        return [function(part) for part in parts]
    with ThreadPoolExecutor(min(8, threads())) as pool:
        return list(pool.map(function, parts))


def thread_limits(processes: int) -> dict[str, str]:
    """The environment in which so many processes share the cores. None gets more threads than this one has."""
    share = max(1, min(threads(), cores() // processes))
    return dict.fromkeys(_THREAD_VARIABLES, str(share))
