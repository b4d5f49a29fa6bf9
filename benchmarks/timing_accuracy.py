"""The harness's time for an engine beside the profiler's kernel time: ``python -m benchmarks.timing_accuracy``.

The profiler is CUPTI, through torch. It changes what it measures, so each engine is timed twice: in the very rounds
that the profiler watches, and as usual. The inputs are zeros, which keeps the GPU's clock from its power cap longer.
"""

import statistics

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.workloads import chain
from trtconform import Precision
from trtconform.backends.choice import open_backend
from trtconform.execute import building
from trtconform.processes.world import World
from trtconform.runner.builders import plan_for
from trtconform.target.rounds import Effort
from trtconform.tools.timing.latency import time_launch

SIZES = [
    (8, 256, 512),
    (1, 2048, 1792),
    (2, 2048, 2048),
    (1, 8192, 2048),
    (8, 4096, 2048),
    (8, 8192, 4096),
    (10, 8192, 8192),
    (120, 8192, 8192),
]
"""Layers, rows and width."""
HARNESS_KERNELS = ("spin_kernel", "reduce_kernel", "Memset")


def profiled(launch, flush_l2, rounds):
    """In the median round: the kernels' time, that from the first one's start to the last one's end, and ours."""
    watch = launch.stopwatch(flush_l2=flush_l2)
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        ours = [watch.iterate().seconds * 1e6 for _ in range(rounds)]
    laps = []
    on_gpu = [each for each in profiler.events() if each.device_type.name == "CUDA"]
    for event in sorted(on_gpu, key=lambda each: each.time_range.start):
        if "spin_kernel" in event.name:
            laps.append([])
        elif laps and not any(name in event.name for name in HARNESS_KERNELS):
            laps[-1].append(event.time_range)
    laps = list(filter(None, laps))
    kernels = [sum(each.end - each.start for each in lap) for lap in laps]
    spans = [lap[-1].end - lap[0].start for lap in laps]
    return len(laps[-1]), *map(statistics.median, (kernels, spans, ours))


if __name__ == "__main__":
    backend = open_backend("tensorrt")
    print(torch.cuda.get_device_name())
    print("| kernels | L2 | their time, µs | first to last | ours, watched | ours, as usual | one plain run |")
    for size in SIZES:
        case = chain(*size)
        built = plan_for(backend, case, Precision.FP16)
        with building.load_engine(backend, built, World())[0] as engine:
            launch = engine.prepare({"x": 0 * case.samples[0].inputs["x"]})
            for flush_l2 in (False, True) if size[0] < 3 else (False,):
                timing = time_launch(launch, World(), Effort(seconds=0.4, flush_l2=flush_l2))
                count, kernels, span, watched = profiled(launch, flush_l2, min(200, len(timing["seconds"])))
                plain = statistics.median(launch.run() for _ in range(3))
                times = (span, watched, timing["median"] * 1e6, plain * 1e6)
                cells = " | ".join(f"{each / kernels - 1:+.1%}" for each in times)
                print(f"| {count} | {timing['l2']} | {kernels:,.1f} | {cells} |", flush=True)
