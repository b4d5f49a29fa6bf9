"""The time of each kernel by TensorRT's profiler, and its ONNX nodes by the inspector."""

from __future__ import annotations

import collections
import statistics
import time
from typing import Any

from . import cuda, inspector, plans
from .compat import trt
from .context import Context

_ROUNDS = 7
_LONGEST_HOLD = 0.05


class _Profiler(trt.IProfiler):  # type: ignore[misc]
    def __init__(self) -> None:
        trt.IProfiler.__init__(self)
        self.seconds: dict[str, float] = collections.defaultdict(float)

    def report_layer_time(self, name: str, milliseconds: float) -> None:
        self.seconds[name] += milliseconds / 1000  # a kernel in a loop is reported for each iteration


def kernel_times(step: Any, stream: cuda.Stream) -> list[dict[str, Any]]:
    """Run a context or a plugin whose inputs are in place. A context keeps the profiler, so do not time it after."""
    step.enqueue()  # the first run may compile kernels
    stream.synchronize()
    start = time.perf_counter()
    step.enqueue()
    hold = min(_LONGEST_HOLD, 4 * (time.perf_counter() - start) + 1e-3)  # or the gaps between launches would count
    if isinstance(step, Context):
        step.profiler = step.native.profiler = _Profiler()
        rounds = [_profiled(step, stream, hold) for _ in range(_ROUNDS)]
        layers = inspector.read_layers(plans.layers_of(step.engine, step.native))
        nodes = {layer.name: list(dict.fromkeys(layer.nodes)) for layer in layers}
    else:
        rounds = [{step.layer: _between_events(step, stream, hold)} for _ in range(_ROUNDS)]
        nodes = {step.layer: [step.layer]}
    medians = {name: statistics.median(times.get(name, 0.0) for times in rounds) for name in rounds[0]}
    return [
        {"name": name, "nodes": nodes.get(name, []), "seconds": float(f"{seconds:.4g}")}
        for name, seconds in medians.items()
    ]


def _between_events(plugin: Any, stream: cuda.Stream, hold: float) -> float:
    start = cuda.Event(stream.gpu)
    end = cuda.Event(stream.gpu)
    stream.hold_up(hold)
    stream.record(start)
    plugin.enqueue()
    stream.record(end)
    end.synchronize()
    return end.seconds_since(start)


def _profiled(context: Context, stream: cuda.Stream, hold: float) -> dict[str, float]:
    context.profiler.seconds.clear()
    stream.hold_up(hold)
    context.enqueue()
    stream.synchronize()
    return dict(context.profiler.seconds)
