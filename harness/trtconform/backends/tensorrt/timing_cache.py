"""TensorRT's timing cache, kept in a file that concurrent builds extend."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trtconform._util.cache import Cache
from trtconform._util.files import file_name, replacing
from trtconform.backends import machine, tf32
from trtconform.backends.tensorrt import compat
from trtconform.backends.tensorrt.log import LOG

_MOST_BYTES = 256 << 20
"""A larger file is begun anew."""


def shared_file() -> Path | None:
    """The timing cache of this TensorRT on these GPUs. None where builds time nothing, or nothing is cached."""
    cache = Cache()
    if not (compat.TIMES_TACTICS and cache.limit):
        return None
    gpus = sorted({gpu.name for gpu in machine.gpus()})
    words = [compat.VERSION, *gpus, str(machine.driver_version()), "tf32" if tf32.enabled() else "fp32"]
    return cache.folder / "timing" / file_name("-".join(words))


@contextlib.contextmanager
def attached(config: Any, path: Path | None) -> Iterator[None]:
    """Let the build within use the file's timings, and add its own to the file."""
    if path is None:
        yield
        return
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # TensorRT-RTX ignores the cache
        timings = _attach(config, _read(path)) or _attach(config, b"")  # the file may be damaged
        LOG.clear()
        yield
        if timings is None:
            return
        with Cache().lock(str(path)):
            if (data := _read(path)) and (newer := config.create_timing_cache(data)) is not None:
                timings.combine(newer, False)
            with replacing(path) as file:
                file.write(timings.serialize())


def _attach(config: Any, data: bytes) -> Any:
    timings = config.create_timing_cache(data)
    return timings if timings is not None and config.set_timing_cache(timings, False) else None


def _read(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() and path.stat().st_size < _MOST_BYTES else b""
