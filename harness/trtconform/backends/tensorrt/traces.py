"""From what `target` has seen of a debug engine to a `Trace`. This needs no TensorRT."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from trtconform._util.tensors import digest
from trtconform.backends.tensorrt.types import all_from_target
from trtconform.model.recording import Arrays, DebugRun, KernelTrace, Trace
from trtconform.target import inspector


def trace_of(seen: Mapping[str, Any]) -> Trace:
    """`seen` is what `target.engine.Launch.trace` returns."""
    outputs = all_from_target(seen["outputs"])
    tensors = all_from_target(seen["tensors"])
    layers = inspector.read_layers(seen["layers"])
    if not tensors or (not seen["by_name"] and any(layer.nodes for layer in layers)):
        return Trace(outputs, read_kernels(seen["layers"], tensors), layers=seen["layers"])
    writers = inspector.writers(layers)
    named = tensors | outputs
    kernels = [KernelTrace(writers[name], (), {name: array}) for name, array in named.items() if name in writers]
    return Trace(outputs, kernels, named, seen["layers"])


def debug_run_of(trace: Trace, outputs: Arrays, layers: str, own_outputs: Arrays) -> DebugRun:
    """A trace, with how it differs from the engine that gave `outputs` and has these `layers`.

    `own_outputs` are the debug engine's, joined from all ranks.
    """
    is_same = digest(own_outputs) == digest(outputs)
    ours = inspector.read_layers(trace.layers)
    theirs = inspector.read_layers(layers)
    return DebugRun(trace, "", is_same, inspector.only_in(ours, theirs), inspector.only_in(theirs, ours))


def read_kernels(description: str, tensors: Mapping[str, np.ndarray]) -> list[KernelTrace]:
    """From the inspector's detailed JSON, and the debug tensors by name. Kernels that wrote none are left in."""
    kernels = []
    for layer in inspector.read_layers(description):
        written = {port.name: tensors[port.name] for port in layer.outputs if port.name in tensors}
        kernels.append(KernelTrace(layer.name, layer.nodes, written))
    return kernels
