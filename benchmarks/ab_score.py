"""How often ``trtconform ab`` is right: ``python -m benchmarks.ab_score cpu|tensorrt [BUSY PROCESSES] [TRIALS]``.

A trial is the command's own time_in_turns, with engines loaded anew; only the process and the plans are kept between
trials.
"""

import statistics
import sys
import time
from collections import Counter

from benchmarks.noise import busy
from benchmarks.workloads import chain
from trtconform import Precision
from trtconform.tools.timing.ab import time_in_turns
from trtconform.tools.timing.candidates import Entry, Local

SETUPS = {
    # precision, rows and width, layers of A, layers of a slower B, threshold
    "cpu": (Precision.FP32, (64, 192), 20, 22, 0.05),
    "tensorrt": (Precision.FP16, (256, 512), 33, 34, 0.01),
}


def contender(backend, layers):
    precision, size, *_ = SETUPS[backend]
    case = chain(layers, *size)
    return Local(Entry(case, dict(case.samples[0].inputs), precision, backend))


if __name__ == "__main__":
    backend, processes, trials = sys.argv[1], *map(int, [*sys.argv[2:], *("0", "300")[len(sys.argv) - 2 :]])
    *_, usual, more, threshold = SETUPS[backend]
    with busy(processes):
        a = contender(backend, usual)
        for label, layers in (("unchanged", usual), (f"{more / usual - 1:.0%} more work", more)):
            b, start = contender(backend, layers), time.monotonic()
            duels = []
            while len(duels) < trials:
                duels += [time_in_turns(a, b, threshold, 10) for _ in range(min(50, trials - len(duels)))]
                print(f"{len(duels)} trials: {dict(Counter(each.verdict for each in duels))}", file=sys.stderr)
            print(
                f"{label}: {dict(Counter(each.verdict for each in duels))}; median ratio "
                f"{statistics.median(each.ratio for each in duels):.4f}; A takes {duels[0].seconds[0] * 1e3:.3f} ms; "
                f"{(time.monotonic() - start) / trials:.2f} s a trial",
                flush=True,
            )
