"""The harness's time for an engine beside the profiler's kernel time: ``python -m benchmarks.timing_accuracy``.

The profiler (CUPTI, through torch) watches other rounds than those that are timed. The inputs are zeros: with random
ones the GPU reaches its power cap, and its clock then differs between the two by more than they do.
"""

import statistics

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.workloads import chain
from trtconform import Precision
from trtconform.backends import pipeline
from trtconform.backends.choice import open_backend
from trtconform.ranks.world import World
from trtconform.timing.latency import Effort, time_launch

SIZES = [
    (1, 2048, 1536),
    (1, 2048, 2048),
    (2, 2048, 2048),
    (1, 8192, 2048),
    (8, 4096, 2048),
    (8, 8192, 4096),
    (40, 8192, 8192),
    (120, 8192, 8192),
]
"""Layers, rows and width."""
HARNESS_KERNELS = ("spin_kernel", "reduce_kernel", "Memset")


def kernel_seconds(launch, flush_l2, rounds):
    """Of one run of the engine, in the median round; and its number of kernels."""
    watch = launch.stopwatch(flush_l2=flush_l2)
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(rounds):
            watch.lap()
    events = sorted(
        (each for each in profiler.events() if each.device_type.name == "CUDA"), key=lambda e: e.time_range.start
    )
    laps = []
    for event in events:
        if "spin_kernel" in event.name:
            laps.append([])
        elif laps and not any(name in event.name for name in HARNESS_KERNELS):
            laps[-1].append(event.device_time)
    repeats = watch.facts()["cuda_graph"] or 1
    return statistics.median(map(sum, laps)) / repeats / 1e6, len(laps[-1]) // repeats


if __name__ == "__main__":
    backend = open_backend("tensorrt")
    print(
        torch.cuda.get_device_name(),
        "\n| kernels | L2 | profiler, µs | trtconform, µs | one plain run, µs | difference | MHz |",
    )
    for size in SIZES:
        case = chain(*size)
        built = pipeline.build_plan(backend, case, Precision.FP16, World())
        with pipeline.load_engine(backend, built, Precision.FP16, World())[0] as engine:
            launch = engine.prepare({"x": 0 * case.samples[0].inputs["x"]})
            for flush_l2 in (False, True) if size[0] < 10 else (False,):
                timing = time_launch(launch, World(), Effort(seconds=0.5, flush_l2=flush_l2))
                ours, (theirs, kernels) = (
                    timing["median"],
                    kernel_seconds(launch, flush_l2, min(200, len(timing["seconds"]))),
                )
                plain = statistics.median(launch.run() for _ in range(3))
                clock = timing["clocks"].get("sm_mhz")
                times = (f"{each * 1e6:,.1f}" for each in (theirs, ours, plain))
                print(
                    "|", " | ".join([str(kernels), timing["l2"], *times, f"{ours / theirs - 1:+.1%}", str(clock)]), "|"
                )
