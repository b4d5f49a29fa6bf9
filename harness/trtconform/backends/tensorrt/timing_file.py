"""The file in which builds share the times of TensorRT's tactics."""

import os
from pathlib import Path

from trtconform._util.cache import Cache
from trtconform._util.files import file_name, write_atomically
from trtconform.backends import machine, sessions
from trtconform.target import tf32
from trtconform.target.release import Release

_MOST_BYTES = 256 << 20
"""A larger file is begun anew."""


def shared_file(release: Release) -> Path | None:
    """The timing cache of this TensorRT on these GPUs. None where builds time nothing, or nothing is cached."""
    cache = Cache()
    if not (release.times_tactics and cache.limit):
        return None
    gpus = sorted({gpu.name for gpu in machine.gpus()})
    words = [release.version, *gpus, str(machine.driver_version()), "tf32" if tf32.enabled() else "fp32"]
    return cache.folder / "timing" / file_name("-".join(words))


def is_gpu_busy() -> bool:
    """Whether other workers of this run use the GPU too."""
    return sessions.BUSY_GPU in os.environ or "PYTEST_XDIST_WORKER" in os.environ


def read(path: Path) -> bytes:
    """Nothing for a file that is missing or too large."""
    return path.read_bytes() if path.is_file() and path.stat().st_size < _MOST_BYTES else b""


def extend(path: Path, timings: bytes) -> None:
    """Add a build's timings to those that other builds have written meanwhile."""
    with Cache().lock(str(path)):
        others = read(path)
        write_atomically(path, sessions.session().combine_timings(timings, others) if others else timings)
