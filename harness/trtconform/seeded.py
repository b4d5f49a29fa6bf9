"""Random test data that is the same, bit for bit, on every machine and NumPy version."""

import hashlib
import math

import numpy as np

_STEP = 1 << 18


def _source(seed: str) -> np.random.PCG64:
    return np.random.PCG64(int.from_bytes(hashlib.sha256(seed.encode()).digest()[:16]))


def integers(seed: str, shape: tuple[int, ...], below: int) -> np.ndarray:
    """Evenly spread int64 values from 0 up to `below`."""
    return (_source(seed).random_raw(math.prod(shape)) % np.uint64(below)).astype(np.int64).reshape(shape)


def normal(seed: str, shape: tuple[int, ...], scale: float = 1.0) -> np.ndarray:
    """Zero-mean, bell-shaped float32 values with standard deviation `scale`.

    Each is the sum of four uniform integers. NumPy keeps its raw bit streams stable but not its distributions, and
    those call a maths library that differs between machines; either would make goldens stale.
    """
    source = _source(seed)
    values = np.empty(math.prod(shape), np.float32)
    unit = np.float32(scale * math.sqrt(3) / 65536)
    for start in range(0, values.size, _STEP):
        part = values[start : start + _STEP]
        draws = source.random_raw(part.size).astype("<u8", copy=False).view("<u2").reshape(-1, 4)
        part[:] = draws[:, 0]
        for column in range(1, 4):
            part += draws[:, column]
        part -= 2 * 65535
        part *= unit
    return values.reshape(shape)
