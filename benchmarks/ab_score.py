"""How often ``trtconform ab`` is right: ``python -m benchmarks.ab_score cpu|tensorrt [BUSY PROCESSES] [TRIALS]``.

A trial is the command's own duel, with engines loaded anew; only the process and the plans are kept between trials.
On a GPU most of a trial is the loading of engines, so several processes share the trials. They load at the same time,
and each bout has the GPU to itself.
"""

import fcntl
import itertools
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial

from benchmarks.noise import busy
from benchmarks.workloads import chain
from trtconform import Precision
from trtconform.timing.contenders import Entry, Local
from trtconform.timing.duel import duel

SETUPS = {
    # precision, rows and width, layers of A, layers of a slower B, threshold, patience, processes
    "cpu": (Precision.FP32, (64, 192), 20, 22, 0.05, 10, 1),
    "tensorrt": (Precision.FP16, (256, 512), 33, 34, 0.01, 20, max(1, min(12, len(os.sched_getaffinity(0)) - 2))),
}


class InTurn:
    """A contender that shares a lock while it loads. Once both sides have loaded, it is theirs alone for the bout."""

    def __init__(self, contender, lock, loads):
        self.contender, self.lock, self.loads, self.turn = contender, lock, loads, contender.turn

    def reload(self):
        fcntl.flock(self.lock, fcntl.LOCK_SH)
        self.contender.reload()
        if next(self.loads) % 2:
            fcntl.flock(self.lock, fcntl.LOCK_EX)


@cache
def contender(backend, layers, side):
    precision, size, *_ = SETUPS[backend]
    case = chain(layers, *size)
    return Local(Entry(case, dict(case.samples[0].inputs), precision, backend))


def trial(backend, layers, lock_file, _):
    _, _, usual, _, threshold, patience, _ = SETUPS[backend]
    with open(lock_file) as lock:  # noqa: PTH123
        fcntl.flock(lock, fcntl.LOCK_SH)
        loads = itertools.count()
        a, b = (InTurn(contender(backend, *each), lock, loads) for each in ((usual, "a"), (layers, "b")))
        return duel(a, b, threshold, patience)


if __name__ == "__main__":
    backend, processes, trials = sys.argv[1], *map(int, [*sys.argv[2:], *("0", "300")[len(sys.argv) - 2 :]])
    _, _, usual, more, _, _, count = SETUPS[backend]
    spawn = multiprocessing.get_context("spawn")
    with busy(processes), tempfile.NamedTemporaryFile() as lock, ProcessPoolExecutor(count, spawn) as pool:
        for label, layers in (("unchanged", usual), (f"{more / usual - 1:.0%} more work", more)):
            start = time.monotonic()
            duels = list(pool.map(partial(trial, backend, layers, lock.name), range(trials)))
            ratios = sorted(each.ratio for each in duels)
            print(
                f"{label}: {dict(Counter(each.verdict for each in duels))}; median ratio {statistics.median(ratios):.4f} "
                f"({ratios[0]:.4f} to {ratios[-1]:.4f}); A takes {duels[0].seconds[0] * 1e3:.3f} ms; "
                f"{statistics.mean(each.bouts for each in duels):.1f} bouts a trial; {time.monotonic() - start:.0f} s",
                flush=True,
            )
