"""The time of each kernel by TensorRT's profiler, and its ONNX nodes by the inspector."""

import collections
import statistics
import time
from typing import Any

import torch

from trtconform.backends.inspector import read_kernels
from trtconform.backends.tensorrt import streams
from trtconform.backends.tensorrt.compat import trt
from trtconform.backends.tensorrt.context import Context
from trtconform.backends.tensorrt.hosted import HostedPlugin

_ROUNDS = 7
_LONGEST_HOLD = 0.05


class _Profiler(trt.IProfiler):  # type: ignore[misc]
    def __init__(self) -> None:
        trt.IProfiler.__init__(self)
        self.seconds: dict[str, float] = collections.defaultdict(float)

    def report_layer_time(self, name: str, milliseconds: float) -> None:
        self.seconds[name] += milliseconds / 1000  # a kernel in a loop is reported for each iteration


def kernel_times(step: Context | HostedPlugin, stream: torch.cuda.Stream) -> list[dict[str, Any]]:
    """Run a step whose inputs are in place. A context keeps the profiler, so it must not be timed afterwards."""
    step.enqueue()  # the first run may compile kernels
    stream.synchronize()
    start = time.perf_counter()
    step.enqueue()
    hold = min(_LONGEST_HOLD, 4 * (time.perf_counter() - start) + 1e-3)  # or the gaps between launches would count
    if isinstance(step, HostedPlugin):
        rounds = [{step.layer: _between_events(step, stream, hold)} for _ in range(_ROUNDS)]
        nodes = {step.layer: [step.layer]}
    else:
        step.profiler = step.native.profiler = _Profiler()
        rounds = [_profiled(step, stream, hold) for _ in range(_ROUNDS)]
        nodes = _nodes(step)
    medians = {name: statistics.median(times.get(name, 0.0) for times in rounds) for name in rounds[0]}
    return [
        {"name": name, "nodes": nodes.get(name, []), "seconds": float(f"{seconds:.4g}")}
        for name, seconds in medians.items()
    ]


def _between_events(plugin: HostedPlugin, stream: torch.cuda.Stream, hold: float) -> float:
    streams.hold_up(stream, hold)
    start = stream.record_event(torch.cuda.Event(enable_timing=True))
    plugin.enqueue()
    end = stream.record_event(torch.cuda.Event(enable_timing=True))
    end.synchronize()
    return start.elapsed_time(end) / 1000


def _profiled(context: Context, stream: torch.cuda.Stream, hold: float) -> dict[str, float]:
    context.profiler.seconds.clear()
    streams.hold_up(stream, hold)
    context.enqueue()
    stream.synchronize()
    return dict(context.profiler.seconds)


def _nodes(context: Context) -> dict[str, list[str]]:
    """A plan names them only if it was built with the detailed profiling verbosity."""
    if context.engine.profiling_verbosity != trt.ProfilingVerbosity.DETAILED:
        return {}
    inspector = context.engine.create_engine_inspector()
    inspector.execution_context = context.native
    kernels = read_kernels(inspector.get_engine_information(trt.LayerInformationFormat.JSON), {})
    return {kernel.name: list(dict.fromkeys(kernel.nodes)) for kernel in kernels}
