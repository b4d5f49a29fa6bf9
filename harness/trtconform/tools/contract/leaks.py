"""Whether memory grows over many shape changes."""

import ctypes
import gc
import itertools
import time
from collections.abc import Callable, Sequence

import numpy as np
import torch

from trtconform.backends.tensorrt.plugins.instance import Instance
from trtconform.tools.contract.guarded import GuardedBuffers

_WINDOWS = 4
_WINDOW_SECONDS = 0.15
_CHANGES = (6, 400)
"""The fewest and the most in a window."""
_LEAK_FROM = 512
"""Bytes a change."""
_PLACES = ("GPU memory held by torch", "GPU memory", "host memory")
_ATTEMPTS = 3
_UNSEEN = ". The leak may be on the GPU, whose memory another process changed"
"""The driver keeps a record of each block of GPU memory on the host."""


class Disturbed(Exception):
    """Another process changed the GPU's memory."""


class _Heap(ctypes.Structure):
    _fields_ = tuple((f"field{index}", ctypes.c_size_t) for index in range(10))


def _in_use(on_gpu: bool) -> np.ndarray:
    gc.collect(1)
    host = 0
    if mallinfo := getattr(ctypes.CDLL(None), "mallinfo2", None):
        mallinfo.restype = _Heap
        heap = mallinfo()
        host = heap.field4 + heap.field7  # mapped, and allocated from arenas
    if not on_gpu:
        return np.array([0, 0, host])
    free, total = torch.cuda.mem_get_info()
    return np.array([torch.cuda.memory_allocated(), total - free, host])


def find_leak(plugin: Instance, buffers: Sequence[GuardedBuffers]) -> str | None:
    """A cache fills and stops; a leak grows in every window. Idle windows between them show other processes' doing."""
    turns = itertools.cycle(buffers)
    on_gpu = buffers[0].device == "cuda"

    def change(count: int) -> float:
        start = time.perf_counter()
        for turn in itertools.islice(turns, count):
            turn.run(plugin)
        return time.perf_counter() - start

    def growth(work: Callable[[], object]) -> np.ndarray:
        before = _in_use(on_gpu)
        work()
        return _in_use(on_gpu) - before

    a_round = change(len(buffers))
    changes = int(np.clip(_WINDOW_SECONDS / a_round * len(buffers), *_CHANGES))
    changes += -changes % len(buffers)
    window_seconds = change(changes)
    pause = min(_WINDOW_SECONDS, window_seconds) if on_gpu else 0
    for _ in range(_ATTEMPTS):
        windows = [(growth(lambda: change(changes)), growth(lambda: time.sleep(pause))) for _ in range(_WINDOWS)]
        busy, idle = np.array(windows).swapaxes(0, 1)
        gc.collect()
        disturbed = bool(idle[:, 1].any())
        for place, least, mean in zip(_PLACES, busy.min(0), busy.mean(0), strict=True):
            if least >= _LEAK_FROM * changes and not (disturbed and place == _PLACES[1]):
                leak = f"{place} grew by {mean / changes:,.0f} bytes a change"
                doubt = _UNSEEN if disturbed and place == _PLACES[2] else ""
                return f"{leak}, steadily over {changes * _WINDOWS} changes{doubt}"
        if not disturbed:
            return None
    raise Disturbed
