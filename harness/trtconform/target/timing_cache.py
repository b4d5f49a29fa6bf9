"""TensorRT's timing cache, in which a build finds the times of the tactics that earlier ones have tried."""

from __future__ import annotations

import warnings
from typing import Any

from .compat import trt
from .log import LOG


def attach(config: Any, timings: bytes) -> Any:
    """Give a build these timings, or none if they are damaged. Returns the cache that it extends, if it has one."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # TensorRT-RTX ignores the cache
        for data in (timings, b""):
            cache = config.create_timing_cache(data)
            if cache is not None and config.set_timing_cache(cache, False):
                return cache
    return None


def combine(timings: bytes, others: bytes) -> bytes:
    """One cache with the entries of both. `others` may be damaged."""
    builder = trt.Builder(LOG)
    config = builder.create_builder_config()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        cache = config.create_timing_cache(timings)
        more = config.create_timing_cache(others)
        if more is not None:
            cache.combine(more, False)
        return bytes(cache.serialize())
