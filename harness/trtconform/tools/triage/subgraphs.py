"""Some of a graph's nodes as a case of their own."""

import glob
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from trtconform._util import resources, tensors
from trtconform.case import Case
from trtconform.graph import editing, fp32_regions, walk
from trtconform.graph.builder import spanning
from trtconform.graph.extract import extract, inputs_of
from trtconform.graph.partition import repeatable
from trtconform.graph.signature import Profile, ShapeRange, profile_for
from trtconform.graph.types import element_types, numpy_type, onnx_type
from trtconform.model.samples import Sample, Step
from trtconform.reference.oracle import devices
from trtconform.reference.oracle.evaluate import Oracle
from trtconform.reference.oracle.interpreter import on_host

_BYTES_FOR_A_KEPT_VALUE = 256
"""Of the host's memory."""
FARTHEST = 8
"""The most edges to go around a wrong kernel."""


class Subgraphs:
    """A subgraph is fed the values that the whole graph has there, and returns what none of its own nodes reads.

    No tensor inside it is an output unless the whole graph returns it too, so TensorRT fuses it as it did there.
    """

    def __init__(self, case: Case, steps: Sequence[Step], suspects: Collection[str] = ()) -> None:
        """Given the labels of `suspects`, only the values around those nodes are kept at hand."""
        graph = case.graph.graph
        self._case = case
        self._steps = steps
        self._samples = list(dict.fromkeys(step.sample for step in steps))
        self._all = list(graph)
        self._from_shapes = repeatable(graph)
        self._read = {value for node in graph for value in walk.reads(node)} | set(graph.outputs)
        self._types = element_types(case.graph)
        self._kept_fp32 = fp32_regions.marked_nodes(graph, case.keep_fp32)
        self._oracle = Oracle(case.graph)
        near = self._within(suspects, FARTHEST) or graph
        self._near = {value for node in near for value in (*walk.reads(node), *node.outputs)}
        self._values = [self._worth_keeping(sample) for sample in self._samples]
        self.nodes = [index for index, node in enumerate(graph) if not self._is_constant(node.outputs[0])]
        """The positions of the nodes that are worth removing."""

    def _worth_keeping(self, sample: Sample) -> dict[str, Any]:
        """The inputs, what comes from shapes alone, and other tensors while there is room. The rest is made again."""
        read = {walk.name_of(value): value for value in self._read}
        feeds = self._oracle.signature.conform(sample.inputs)
        most = resources.memory() // _BYTES_FOR_A_KEPT_VALUE

        def keep(device: devices.Device) -> dict[str, Any]:
            kept: dict[str, Any] = dict(sample.inputs)
            room = most // len(self._samples)
            for name, result in self._oracle.start(device).stream(feeds):
                size = math.prod(getattr(result, "shape", ()))
                value = read.get(name)
                if (value in self._near and size <= room) or (value in self._from_shapes and size <= most):
                    kept[name] = on_host(result)
                    room -= size
            return kept

        with np.errstate(all="ignore"):
            return devices.compute(devices.choose(self._case.graph, feeds), keep)

    def _values_of(self, border: Sequence[ir.Value]) -> list[dict[str, Any]]:
        """For each sample, values that include these."""
        found = []
        for sample, kept in zip(self._samples, self._values, strict=True):
            missing = [name for name in map(walk.name_of, border) if name not in kept]
            found.append(self._oracle.evaluate(sample.inputs, also=missing).values | kept if missing else kept)
        return found

    def around(self, labels: Collection[str], reach: int) -> list[int]:
        """Of `nodes`, those with these labels, and those within so many edges of them."""
        taken = self._within(labels, reach)
        return [position for position in self.nodes if self._all[position] in taken]

    def _within(self, labels: Collection[str], reach: int) -> set[ir.Node]:
        taken = {node for node in self._all if walk.label(node) in labels}
        for _ in range(reach):
            taken |= {other for node in taken for other in (*node.predecessors(), *node.successors())}
        return taken

    def joined_to(self, labels: Collection[str], positions: Sequence[int]) -> list[int]:
        """Of these nodes, those that hang together with one that has one of the labels."""
        allowed = {self._all[position] for position in positions}
        taken = [node for node in allowed if walk.label(node) in labels]
        allowed.difference_update(taken)
        for node in taken:
            near = allowed.intersection((*node.predecessors(), *node.successors()))
            allowed -= near
            taken += near
        return [position for position in positions if self._all[position] not in allowed]

    def _is_constant(self, value: ir.Value) -> bool:
        """A dequantized weight stays a node: TensorRT fuses that with its reader."""
        if value not in self._from_shapes or getattr(value.producer(), "op_type", "") == "DequantizeLinear":
            return False
        first, *others = (known.get(walk.name_of(value)) for known in self._values)
        return isinstance(first, np.ndarray) and all(np.array_equal(first, np.asarray(other)) for other in others)

    def _arrays(self, value: ir.Value, values: Sequence[Mapping[str, Any]]) -> list[np.ndarray]:
        """Its values in each sample, in the type that the graph gives it."""
        arrays = [known[walk.name_of(value)] for known in values]
        dtype = np.dtype(np.float32) if arrays[0].dtype == np.float64 else arrays[0].dtype
        if value in self._types:
            dtype = numpy_type(self._types[value])
        return [tensors.convert(array, dtype) for array in arrays]

    def _with_size_arithmetic(self, positions: Iterable[int]) -> list[ir.Node]:
        """A size that varies has to be computed, as TensorRT cannot be fed it."""
        taken = {self._all[position] for position in positions}
        pending = list(taken)
        while pending:
            for value in walk.reads(pending.pop()):
                producer = value.producer()
                if producer and producer not in taken and value in self._from_shapes and not self._is_constant(value):
                    taken.add(producer)
                    pending.append(producer)
        return [node for node in self._all if node in taken]

    def case(self, positions: Iterable[int]) -> Case | None:
        """None if the border runs through a sequence."""
        nodes = self._with_size_arithmetic(positions)
        own_reads = {value for node in nodes for value in walk.reads(node)}
        ends = set(self._case.graph.graph.outputs) | (self._read - own_reads)
        outputs = [value for node in nodes for value in node.outputs if value in ends]
        needed = [value for value in inputs_of(nodes) if not value.is_initializer()]
        border = [*needed, *outputs]
        values = self._values_of(border) if outputs else []
        if not outputs or not all(isinstance(values[0][walk.name_of(value)], np.ndarray) for value in border):
            return None

        model = extract(self._case.graph, nodes, outputs, self._types)
        graph = model.graph
        fed = {}
        for copy, original in zip([*graph.inputs, *graph.outputs], border, strict=True):
            arrays = self._arrays(original, values)
            editing.declare(copy, onnx_type(arrays[0].dtype))
            copy.shape = ir.Shape(spanning([array.shape for array in arrays]))
            if original in needed and original in self._from_shapes:
                copy.const_value = ir.Tensor(arrays[0], name=copy.name)
                graph.register_initializer(copy)
            elif original in needed:
                fed[walk.name_of(copy)] = arrays
        editing.drop_weight_inputs(graph)

        samples = {
            sample: Sample(sample.name, {name: arrays[index] for name, arrays in fed.items()})
            for index, sample in enumerate(self._samples)
        }
        kept = [glob.escape(label) for label in map(walk.label, walk.all_nodes(graph)) if label in self._kept_fp32]
        returned = {value.name for value in graph.outputs}
        profiles = self._profiles(samples)
        return self._case.replace(
            source=model,
            samples=list(samples.values()),
            steps=[
                step._replace(sample=samples[step.sample], profile=step.profile if profiles else 0)
                for step in self._steps
            ],
            profiles=profiles,
            keep_fp32=kept,
            tolerances={name: tolerance for name, tolerance in self._case.tolerances.items() if name in returned},
            reference=None,
        )

    def _profiles(self, samples: Mapping[Sample, Sample]) -> list[Profile]:
        """For each profile of the whole case, one that spans its steps and is optimal at the same step."""
        shapes = {old: tensors.shapes(new.inputs) for old, new in samples.items()}
        first = shapes[self._samples[0]]
        dynamic = [name for name in first if any(own[name] != first[name] for own in shapes.values())]
        profiles: list[Profile] = []
        for index, whole in enumerate(self._case.profiles if dynamic else ()):
            own = [
                step.sample
                for step in self._steps
                if profile_for(self._case.profiles, step.sample.inputs, step.profile) == index
            ] or self._samples
            optimal = [sample for sample in own if all(sample.inputs[name].shape == whole[name].opt for name in whole)]
            ranges = {}
            for name in dynamic:
                seen = np.array([shapes[sample][name] for sample in own])
                ranges[name] = ShapeRange(
                    seen.min(0), shapes[optimal[0]][name] if optimal else seen.max(0), seen.max(0)
                )
            profiles.append(ranges)
        return profiles
