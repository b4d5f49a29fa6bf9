"""How often the gate is right: ``python -m benchmarks.gate_score [BUSY PROCESSES] [TRIALS]``.

Runs of the usual work and of 25% more alternate, each in a process of its own, and each is held against the usual run
before it: one run on each side, the hardest case. pytest-benchmark's rule gets plain rounds of the same engine.
"""

import multiprocessing
import statistics
import sys
import time
from collections import Counter

from pytest_benchmark.utils import parse_compare_fail

from benchmarks.noise import busy
from benchmarks.workloads import chain
from trtconform import Precision
from trtconform.backends.cpu.backend import open_engine
from trtconform.processes.world import World
from trtconform.target.rounds import Effort
from trtconform.tools.gate import latency
from trtconform.tools.gate.verdict import Thresholds
from trtconform.tools.timing.latency import time_launch

SIZES = ((32, 128), (64, 192), (128, 256))
SECONDS = 0.25


def run(layers, size):
    case = chain(layers, *size)
    launch = open_engine(case.model, Precision.FP32).prepare(case.samples[0].inputs)
    timing = {"clock": "host clock", **time_launch(launch, World(), Effort(seconds=SECONDS))}
    return timing, {"median": statistics.median(launch.run() for _ in timing["seconds"])}


def in_new_process(*arguments):
    with multiprocessing.Pool(1) as pool:
        return pool.apply(run, arguments)


if __name__ == "__main__":
    processes, trials = map(int, [*sys.argv[1:], *("0", "300")[len(sys.argv) - 1 :]])
    peer, counts, start = parse_compare_fail("median:10%"), Counter(), time.monotonic()
    with busy(processes):
        for size in SIZES:
            baseline = in_new_process(20, size)
            for _ in range(trials // len(SIZES)):
                for label, layers in (("25% more work", 25), ("unchanged", 20)):
                    candidate = in_new_process(layers, size)
                    counts[label, latency.compare([baseline[0]], [candidate[0]], Thresholds().latency).verdict] += 1
                    counts[label, "--benchmark-compare-fail fails"] += bool(peer.fails(candidate[1], baseline[1]))
                baseline = candidate
    for (label, verdict), count in sorted(counts.items()):
        print(f"{label}: {verdict}: {count} of {trials}")
    print(f"{time.monotonic() - start:.0f} s")
