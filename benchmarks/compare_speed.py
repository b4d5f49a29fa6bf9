"""Comparing 56,320 × 4,096 fp16 values on the CPU, beside Polygraphy.

python -m benchmarks.compare_speed
"""

import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np

from benchmarks.peers import polygraphy_passes
from trtconform import Tolerance, seeded
from trtconform._util import npy
from trtconform.compare.tolerance import compare


def ours(actual, expected):
    return compare("output", actual, expected, Tolerance(rtol=1e-2, atol=1e-2)).passed


def polygraphy(actual, expected):
    return polygraphy_passes(actual, expected, rtol=1e-2, atol=1e-2)


def main():
    expected = seeded.normal("expected", (56_320, 4096)).astype(np.float16)
    with tempfile.TemporaryDirectory() as folder:
        npy.save(Path(folder, "expected.npy"), expected)
        for title, factor in (("passing", 1.002), ("failing", 1.1)):
            npy.save(Path(folder, "actual.npy"), expected * np.float16(factor))
            pair, seconds = [npy.load(Path(folder, name)) for name in ("actual.npy", "expected.npy")], []
            for rule in (ours, polygraphy):
                start = time.perf_counter()
                assert rule(*map(np.asarray, pair)) == (title == "passing")
                seconds.append(time.perf_counter() - start)
            tracemalloc.start()
            ours(*pair)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            print(
                f"{title}: trtconform {seconds[0]:.2f} s and {peak / 2**20:.0f} MiB; Polygraphy {seconds[1]:.1f} s; "
                f"{seconds[1] / seconds[0]:.1f} times faster"
            )


if __name__ == "__main__":
    main()
