"""Judging an engine's inner tensors, whether their names in the graph are known or not."""

import dataclasses

from trtconform._util import resources, tensors
from trtconform.errors import InputError
from trtconform.model.kernel_verdict import LayersVerdict
from trtconform.model.recording import Trace
from trtconform.ops.arrays import is_array
from trtconform.reference.kernels.graph import KernelGraph
from trtconform.reference.kernels.identify import KernelSearch
from trtconform.reference.kernels.observed import ObservedTensors
from trtconform.reference.oracle import devices

_BYTES_PER_VALUE = 128
"""What judging a step takes for each value of its result, with the noise and the temporaries."""


def judge_trace(graph: KernelGraph, inputs: tensors.Tensors, trace: Trace) -> LayersVerdict:
    """Judge one run of a debug engine that was built from `graph`."""
    if trace.named is not None:
        verdict = judge_named(graph, inputs, trace.named)
        writers = {name: (kernel.name,) for kernel in trace.kernels for name in kernel.tensors}
        steps = (dataclasses.replace(step, kernels=writers.get(step.tensor, ())) for step in verdict.steps)
        return dataclasses.replace(verdict, steps=tuple(steps))
    if not any(kernel.tensors for kernel in trace.kernels):
        return LayersVerdict(note="the engine handed over none of its tensors")

    largest = max(array.size for kernel in trace.kernels for array in kernel.tensors.values())

    def judge(device: devices.Device) -> LayersVerdict:
        if device is devices.HOST and largest * _BYTES_PER_VALUE > resources.memory():
            raise MemoryError
        search = KernelSearch(graph, inputs, trace, device)
        for index in range(len(trace.kernels)):
            search.visit(index)
        return search.finish()

    return devices.compute(devices.choose(graph.model, inputs), judge)


def judge_named(graph: KernelGraph, inputs: tensors.Tensors, layers: tensors.Tensors) -> LayersVerdict:
    """Judge each of `layers`, by its name in the graph, from the nearest ones before it.

    Give the outputs among them, or the nodes after the last are left out. Inputs and weights are passed over.
    """
    if unknown := [name for name in layers if name not in graph.values]:
        raise InputError(f"the graph has no tensor {unknown[0]!r}. Give each layer the name of a node's output.")
    return devices.compute(
        devices.choose(graph.model, inputs), lambda device: _enter(ObservedTensors(graph, inputs, device), layers)
    )


def _enter(observed: ObservedTensors, layers: tensors.Tensors) -> LayersVerdict:
    graph = observed.graph
    computed = [graph.values[name] for name in layers if graph.values[name].producer()]
    steps = []
    for value in sorted(computed, key=graph.position):
        array = tensors.to_host(layers[value.name or ""])
        if array.dtype.kind in "OSUMmc" or array.dtype.name.startswith("void"):
            raise InputError(f"layer {value.name!r} holds {array.dtype} values. Give numbers.")
        if not is_array(observed.expect(value).values):
            raise InputError(f"layer {value.name!r} is not a tensor in the graph. Leave it out.")
        steps.append(observed.enter(value, array))
    return observed.verdict(steps)
