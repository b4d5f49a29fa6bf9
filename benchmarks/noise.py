"""A busy machine: processes that compute, stream through memory or rest, each for a random while."""

import contextlib
import multiprocessing
import random
import time

import numpy as np


def _disturb(seed):
    chance, large, small = random.Random(seed), np.ones(1 << 22), np.ones((64, 64), np.float32)
    kinds = [lambda: small @ small, lambda: np.add(large, 1, out=large), lambda: time.sleep(0.02)]
    while True:
        end, (work,) = time.monotonic() + chance.uniform(0.2, 3), chance.choices(kinds, (0.4, 0.35, 0.25))
        while time.monotonic() < end:
            work()


@contextlib.contextmanager
def busy(processes):
    started = [multiprocessing.Process(target=_disturb, args=(seed,), daemon=True) for seed in range(processes)]
    for each in started:
        each.start()
    try:
        yield
    finally:
        for each in started:
            each.kill()
