"""How often the history finds a shift in latency: ``python -m benchmarks.history_score simulated|measured [COUNT]``.

``simulated`` draws COUNT series of 30 runs for each kind of noise. ``measured`` times one engine in COUNT new
processes, takes every 30 runs in a row as a series, and scales their times to plant each shift.
"""

import math
import sys
from collections import Counter

import numpy as np

from benchmarks.gate_score import SIZES, in_new_process, run
from trtconform.tools.gate.latency import compare
from trtconform.tools.gate.verdict import Thresholds
from trtconform.tools.history.entries import Timed
from trtconform.tools.history.series import of_latency
from trtconform.tools.history.shifts import find
from trtconform.tools.timing.statistics import undisturbed

RUNS = 30
POSITIONS = np.arange(RUNS)
PLANTED = {
    "nothing": np.zeros(RUNS),
    "2% a run, in the last 6": math.log(1.02) * np.maximum(POSITIONS - 23, 0),
    "2% a run, in the last 10": math.log(1.02) * np.maximum(POSITIONS - 19, 0),
    "a step of 8%": math.log(1.08) * (POSITIONS >= 20),
}


def wandering(random):
    steps = random.normal(0, 0.01, RUNS)
    return np.convolve(steps, 0.6**POSITIONS)[:RUNS]


NOISES = {
    "normal, 1%": lambda random: random.normal(0, 0.01, RUNS),
    "normal, 3%": lambda random: random.normal(0, 0.03, RUNS),
    "1%, and one run in 20 is 30% slower": lambda random: (
        random.normal(0, 0.01, RUNS) + 0.26 * (random.random(RUNS) < 0.05)
    ),
    "1%, and 0.6 of the last run's": wandering,
}


def is_marked(times, planted):
    scaled = [
        timed.model_copy(update={"seconds": timed.seconds * math.exp(by)})
        for timed, by in zip(times, planted, strict=True)
    ]
    kind, values = of_latency(scaled)
    shifts = find(np.log(values), kind.rule)
    return any(shift.after > shift.before and shift.end >= 19 for shift in shifts) if planted.any() else bool(shifts)


def score(title, all_series):
    marked = [f"{name}: {sum(is_marked(times, planted) for times in all_series)}" for name, planted in PLANTED.items()]
    print(f"{title}, of {len(all_series)}: {'; '.join(marked)}")


def simulated(count):
    random = np.random.default_rng(0)
    for title, noise in NOISES.items():
        drawn = [np.exp(noise(random)) for _ in range(count)]
        score(title, [[Timed(seconds=each, clock="CUDA events", control=1) for each in own] for own in drawn])


def measured(count):
    run(20, SIZES[1])  # the new processes inherit its imports
    timings = [in_new_process(20, SIZES[1])[0] for _ in range(count)]
    times = [
        Timed(seconds=undisturbed(each["seconds"]), clock=each["clock"], control=undisturbed(each["control"]))
        for each in timings
    ]
    score("measured", [times[start : start + RUNS] for start in range(count - RUNS + 1)])
    slower = [each | {"seconds": [1.02 * seconds for seconds in each["seconds"]]} for each in timings[1:]]
    verdicts = [
        compare([before], [after], Thresholds().latency).verdict for before, after in zip(timings, slower, strict=False)
    ]
    print(f"the gate, on 2% more than the run before: {dict(Counter(verdicts))}")


if __name__ == "__main__":
    {"simulated": simulated, "measured": measured}[sys.argv[1]](int(sys.argv[2]) if len(sys.argv) > 2 else 300)
