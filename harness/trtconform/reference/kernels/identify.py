"""Judging the tensors between an engine's kernels, whose names say nothing.

Each is looked for, by value, among the results of its kernel's nodes. One that is within the budget of such a result is
entered as that. One that is not may be wrong, or may be something that the graph does not have: a product with a scale
folded in, or half of a normalization. So it is only a suspect, and the tensors after it decide:

- If one of them fits better without the suspect, or the suspect's deviation has no effect on it, the suspect is dropped
  and its kernel becomes part of a longer step.
- If they follow from the suspect by the graph's own nodes, the engine used it as that tensor, and it is wrong.

The outputs are known by name. So every node lies in some step, and a kernel that nothing recognises fails there.
"""

import copy
import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import onnx_ir as ir

from trtconform import ops
from trtconform._util import tensors
from trtconform.graph import walk
from trtconform.model.kernel_verdict import LayersVerdict, StepVerdict
from trtconform.model.recording import KernelTrace, Trace
from trtconform.ops.arrays import is_array
from trtconform.ops.estimates import Estimate, is_continuous
from trtconform.reference.kernels.arrangements import Layout, Shape, can_hold, layouts, samples_of
from trtconform.reference.kernels.fit import RMS_LIMIT
from trtconform.reference.kernels.graph import KernelGraph
from trtconform.reference.kernels.observed import Entry, ObservedTensors
from trtconform.reference.kernels.suspects import Suspect, are_harmless
from trtconform.reference.kernels.unscaled import Scaling, scaling_of
from trtconform.reference.oracle.devices import Device

_SAME = 0.15
_ALIKE = 0.4
"""The distances up to which a tensor may be entered as another, and suspected of being it."""
_AS_BEFORE = 0.02
_TRIED = 6
"""How many of the closest matches are held to their budget."""
_UNNAMED_NODES = 24
"""The inspector leaves some nodes out. So many before those that it names are searched too."""
_SMALLEST_SUSPECT = 8
_EXTREMES = 8
_OPEN_SUSPECTS = 3
_HORIZON = 6
"""After so many right steps that follow from it, a suspect is wrong for good."""


@dataclass(frozen=True)
class _Match:
    value: ir.Value
    layout: Layout
    array: np.ndarray
    """The engine's whole tensor."""
    shape: tuple[int, ...]
    scaling: Scaling | None

    def take(self) -> np.ndarray:
        part = self.layout.take(self.array, self.shape)
        return self.scaling.applied(part) if self.scaling else part


class KernelSearch:
    """Judges the kernels of one run of a debug engine that was built from `graph`. Visit each, and then finish."""

    def __init__(self, graph: KernelGraph, inputs: tensors.Tensors, trace: Trace, device: Device) -> None:
        self._graph = graph
        self._trace = trace
        self.observed = ObservedTensors(graph, inputs, device)
        writers = {name: index for index, kernel in enumerate(trace.kernels) for name in kernel.tensors}
        self._last_writers = {name: writers[name] for name in trace.outputs if name in writers}
        self._misshapen: list[StepVerdict] = []
        self._suspects: dict[ir.Value, Suspect] = {}
        """The oldest comes first."""
        self._writers: dict[ir.Value, int] = {}
        self._unscaled: frozenset[ir.Value] = frozenset()
        self._kernel = 0
        self._layouts: dict[tuple[int, Shape, bytes], list[tuple[Layout, Layout]]] = {}
        """What was found in the arrays of this kernel. Each is searched several times."""
        self._named: dict[str, list[ir.Node]] = defaultdict(list)
        for node in graph.order:
            self._named[node.name or f"node_of_{node.outputs[0].name}"].append(node)
        self._last_kernels: dict[ir.Node | None, int] = {
            node: index for index, kernel in enumerate(trace.kernels) for node in self._nodes_of(kernel)
        }

    def visit(self, index: int) -> None:
        """Enter what can be recognised of a kernel's results."""
        kernel = self._trace.kernels[index]
        self._kernel = index
        self._layouts = {}
        own = self._nodes_of(kernel)
        names = [name for name, array in kernel.tensors.items() if array.size and name not in self._trace.outputs]
        if len(names) > 1:  # one of them may be computed from another
            names.sort(key=lambda name: self._depth(name, own))
        for name in names:
            self._place(name, own)
        self._enter_outputs([name for name, writer in self._last_writers.items() if writer == index])

    def finish(self) -> LayersVerdict:
        """Judge the outputs that no kernel named, and drop the suspects that nothing bore out."""
        self._kernel = len(self._trace.kernels) - 1
        self._enter_outputs(self._trace.outputs.keys() - self._last_writers.keys())
        observed = self.observed
        unproven = [value for value, suspect in self._suspects.items() if not suspect.support]
        entries = observed.entries
        self.observed = observed.without(unproven)
        for value, entry in entries.items():
            if value not in unproven and value not in self.observed:
                self.observed.enter(value, entry.array)
        return self.verdict()

    def resumed(self, graph: KernelGraph) -> Self:
        """A search that goes on from here by itself, with a graph that has other operators for the same nodes."""
        fork = copy.copy(self)
        fork._graph = graph
        fork.observed = self.observed.on(graph)
        fork._misshapen = list(self._misshapen)
        fork._suspects = {value: copy.copy(suspect) for value, suspect in self._suspects.items()}
        fork._writers = dict(self._writers)
        return fork

    def is_decided(self) -> bool:
        """Whether the first wrong step is known, whatever the later kernels have done."""
        return any(suspect.support >= _HORIZON for suspect in list(self._suspects.values())[:1])

    def verdict(self) -> LayersVerdict:
        """The steps so far."""
        kernels = self._trace.kernels
        runs: dict[ir.Node, list[int]] = defaultdict(list)
        for index, kernel in enumerate(kernels):
            for node in self._nodes_of(kernel):
                runs[node].append(index)
        steps = []
        for value in sorted(
            self.observed.entries, key=lambda value: (self._writers[value], self._graph.position(value))
        ):
            entry = self.observed.entries[value]
            writer = self._writers[value]
            computing = [node for node in entry.nodes if node in self._graph.arithmetic_nodes]
            involved = {index for node in computing for index in runs[node] if index < writer} | {writer}
            names = tuple(kernels[index].name for index in sorted(involved) if index >= 0)
            step = dataclasses.replace(entry.step, kernels=names)
            if step.status == "wrong":
                nodes = [*self._unscaled_before(entry), *entry.nodes, *self._rest_of_kernel(value)]
                step = self.observed.naming(step, nodes)
            steps.append(step)
        return self.observed.verdict([*steps, *self._misshapen])

    def _unscaled_before(self, entry: Entry) -> list[ir.Node]:
        """A step that starts from plain sums finishes their product, so its fault may be one of those nodes."""
        entries = self.observed.entries
        sources = dict.fromkeys(source for node in entry.nodes for source in self._graph.sources[node])
        unscaled = [source for source in sources if source in self._unscaled and source in entries]
        return [node for source in unscaled for node in entries[source].nodes]

    def _rest_of_kernel(self, value: ir.Value) -> list[ir.Node]:
        """A suspect may as well be the result of a later node of its kernel, which then has the fault."""
        if value not in self._suspects:
            return []
        writer = self._writers[value]
        judged = {
            node for key, entry in self.observed.entries.items() if self._writers[key] == writer for node in entry.nodes
        }
        own = sorted(self._nodes_of(self._trace.kernels[writer]), key=self._graph.order.__getitem__)
        return [node for node in own if node not in judged and self._graph.depends(node.outputs[0], value)]

    def _nodes_of(self, kernel: KernelTrace) -> list[ir.Node]:
        return list(dict.fromkeys(node for name in kernel.nodes for node in self._named.get(name, ())))

    def _candidates(self, observed: ObservedTensors, own: Sequence[ir.Node]) -> list[ir.Value]:
        """The results of a kernel's nodes, of those just before, and of the nodes that move or quantize these."""
        graph = self._graph
        results = [value for node in own for value in walk.results(node)]
        before = graph.nodes_before([value for value in results if value not in observed], observed)
        named = set(own)
        unnamed = [node for node in before if node not in named and node in graph.varying]
        results += [value for node in unnamed[-_UNNAMED_NODES:] for value in walk.results(node)]
        found = dict.fromkeys(results)
        for value in results:
            for user, index in value.uses():
                moves = index == 0 and (ops.of(user).rearranges or user.op_type == "QuantizeLinear")
                if moves and user in graph.order and user.outputs[0] not in found:
                    found[user.outputs[0]] = None
                    results.append(user.outputs[0])
        return sorted(found, key=graph.position)

    def _matches(
        self, observed: ObservedTensors, array: np.ndarray, own: Sequence[ir.Node], only: ir.Value | None = None
    ) -> Iterator[tuple[_Match, _Match]]:
        forms: list[tuple[ir.Value, np.ndarray, Scaling | None]] = []
        for value in [only] if only else self._candidates(observed, own):
            if not 0 < observed.size(value) <= array.size:
                continue
            wanted = observed.entries[value].array if value in observed else observed.estimate(value).values
            if _kind(wanted.dtype) == _kind(array.dtype):
                forms.append((value, wanted, None))
            is_unfinished = self._last_kernels.get(value.producer(), -1) > self._kernel
            if is_unfinished and array.itemsize > 1 and (scaling := scaling_of(observed, value, wanted.shape)):
                forms.append((value, scaling.undone(wanted.astype(np.float64, copy=False)), scaling))
        forms = [form for form in forms if can_hold(array, form[1].size)]
        for (value, wanted, scaling), samples in zip(forms, samples_of([form[1] for form in forms]), strict=True):
            key = (id(array), wanted.shape, samples.tobytes())
            if key not in self._layouts:
                self._layouts[key] = list(layouts(array, wanted.shape, samples))
            for pair in self._layouts[key]:
                closest, plain = (_Match(value, layout, array, wanted.shape, scaling) for layout in pair)
                yield closest, plain

    def _closest(
        self,
        observed: ObservedTensors,
        array: np.ndarray,
        own: Sequence[ir.Node],
        taken: list[Layout],
        only: ir.Value | None = None,
    ) -> list[_Match]:
        """The matches, best first. Of equally good ones the largest, and then the earliest in the graph."""
        matches = [match for match, _ in self._matches(observed, array, own, only) if match.layout.distance <= _ALIKE]
        matches = [match for match in matches if not any(map(match.layout.overlaps, taken))]
        return sorted(matches, key=lambda match: (round(match.layout.distance, 12), -np.prod(match.shape)))

    def _depth(self, name: str, own: Sequence[ir.Node]) -> int:
        array = self._trace.kernels[self._kernel].tensors[name]
        closest = self._as_before(name, array, own, []) or self._closest(self.observed, array, own, [])
        return self._graph.position(closest[0].value) if closest else len(self._graph.order)

    def _place(self, name: str, own: Sequence[ir.Node]) -> None:
        """An array may hold several tensors side by side."""
        array = self._trace.kernels[self._kernel].tensors[name]
        taken: list[Layout] = []
        while not _is_filled(array, taken):
            key = (self._kernel, name, len(taken))
            layout = (
                self._take(self.observed, self._as_before(name, array, own, taken), key)
                or self._recognise(array, own, taken, key)
                or self._suspect(array, own, taken)
            )
            if layout is None:
                return
            taken.append(layout)

    def _as_before(self, name: str, array: np.ndarray, own: Sequence[ir.Node], taken: list[Layout]) -> list[_Match]:
        """The tensor that it held in the last sample, if it is very like that again. That saves looking at others."""
        value = self._graph.recognised.get((self._kernel, name, len(taken)))
        if value is None or self._suspects:
            return []
        closest = self._closest(self.observed, array, own, taken, value)
        return [match for match in closest[:1] if match.layout.distance <= _AS_BEFORE]

    def _take(self, observed: ObservedTensors, matches: Sequence[_Match], key: tuple[int, str, int]) -> Layout | None:
        """Enter the first match that is within its budget. A copy of a known tensor needs no entry."""
        for match in matches:
            value, part = self._unmoved(observed, match.value, match.take())
            if value in observed or value.producer() is None:
                if match.layout.distance == 0:
                    return match.layout
            elif observed.fit(value, part).passed:
                self._adopt(observed)
                self._accept(value, part)
                self._amend(match)
                self._graph.recognised[key] = match.value
                return match.layout
        return None

    def _hypotheses(self, values: Sequence[ir.Value]) -> Iterator[ObservedTensors]:
        """The observed tensors as they are, and then without ever more of the latest suspects before `values`."""
        yield self.observed
        suspects = self._suspects_before(values)
        for count in range(1, len(suspects) + 1):
            if count < _OPEN_SUSPECTS or count == len(suspects):
                yield self.observed.without(suspects[-count:])

    def _suspects_before(self, values: Sequence[ir.Value]) -> list[ir.Value]:
        """The suspects that may still be dropped. One that is wrong for good would go with any before it."""
        depends = self._graph.depends
        settled = [value for value, suspect in self._suspects.items() if suspect.support >= _HORIZON]
        return [
            suspect
            for suspect in self._suspects
            if any(depends(value, suspect) for value in values)
            and not any(wrong is suspect or depends(wrong, suspect) for wrong in settled)
        ]

    def _recognise(
        self, array: np.ndarray, own: Sequence[ir.Node], taken: list[Layout], key: tuple[int, str, int]
    ) -> Layout | None:
        nearest = _SAME
        for observed in self._hypotheses([value for node in own for value in walk.results(node)]):
            closest = self._closest(observed, array, own, taken)
            if layout := self._take(observed, [own for own in closest[:_TRIED] if own.layout.distance <= nearest], key):
                return layout
            if observed is self.observed and (copied := self._copied(array, own, taken)):
                return copied
            # A suspect goes only for a better fit, and not because a longer step has a wider budget.
            nearest = min([nearest, *(match.layout.distance for match in closest[:1])])
        return None

    def _copied(self, array: np.ndarray, own: Sequence[ir.Node], taken: list[Layout]) -> Layout | None:
        """Where it has the very values of a tensor that its kernel starts from, whose scale is left to a later one."""
        observed = self.observed
        nodes = self._graph.nodes_before([value for node in own for value in walk.results(node)], observed)
        for source in dict.fromkeys(source for node in nodes for source in self._graph.sources[node]):
            if source in observed and (entered := observed.entries[source].array).dtype == array.dtype:
                for layout, _ in layouts(array, entered.shape, *samples_of([entered])):
                    is_free = layout.distance == 0 and not any(map(layout.overlaps, taken))
                    if is_free and np.array_equal(layout.take(array, entered.shape), entered):
                        return layout
        return None

    def _suspect(self, array: np.ndarray, own: Sequence[ir.Node], taken: list[Layout]) -> Layout | None:
        """The closest tensor or, if none is close, the last one of the right size that the kernel makes."""
        observed = self.observed
        matches = self._closest(observed, array, own, taken)
        for _, plain in reversed(list(self._matches(observed, array, own))):
            fills = not any(map(plain.layout.overlaps, taken)) and _is_filled(array, [*taken, plain.layout])
            if fills and plain.value.producer() in own:
                matches.append(plain)
        if not matches:
            return None
        match = matches[0]
        value, part = self._unmoved(observed, match.value, match.take())
        if value in observed or value.producer() is None or part.size < _SMALLEST_SUSPECT:
            return None
        expected = observed.expect(value)
        alike = match.layout.distance <= _SAME
        is_quantized = alike and expected.unrounded is not None
        if not (is_continuous(expected.values) or is_quantized) or observed.fit(value, part).passed:
            return None
        if not alike and _is_reordered(part, expected):
            return None
        observed.enter(value, part)
        self._amend(match)
        self._suspects[value] = Suspect(
            alike,
            begins=any(self._graph.depends(node.outputs[0], value) for node in own),
            support=_HORIZON if is_quantized else 0,  # nothing can be folded into it
        )
        self._writers[value] = self._kernel
        return match.layout

    def _amend(self, match: _Match) -> None:
        if match.scaling:
            self._unscaled |= {match.value}
            entry = self.observed.entries[match.value]
            self.observed.assume(match.value, match.scaling.amended(entry, self._graph.types.get(match.value)))

    def _enter_outputs(self, names: Iterable[str]) -> None:
        for value in sorted((self._graph.values[name] for name in sorted(names)), key=self._graph.position):
            array = self._trace.outputs[walk.name_of(value)]
            if value.producer() is None or not is_array(expected := self.observed.expect(value).values):
                continue
            if array.shape != expected.shape:
                self._misshapen.append(self.observed.enter(value, array))
            elif array.size:
                self._enter_output(value, array)

    def _enter_output(self, value: ir.Value, array: np.ndarray) -> None:
        """It takes the place of any inner tensor that was entered as the same."""
        entry = self.observed.entries.get(value)
        if entry and value not in self._suspects and np.array_equal(entry.array, array):
            return
        self._suspects.pop(value, None)
        nearest = np.inf
        for observed in self._hypotheses([value]):
            found = observed.fit(value, array)
            if found.passed and found.error <= nearest:
                self._adopt(observed)
                self._accept(value, array)
                return
            nearest = min(nearest, found.error) if np.isfinite(found.usage) else nearest
        self.observed.enter(value, array)
        self._writers[value] = self._kernel

    def _adopt(self, observed: ObservedTensors) -> None:
        self.observed = observed
        self._suspects = {value: suspect for value, suspect in self._suspects.items() if value in observed}

    def _accept(self, value: ir.Value, array: np.ndarray) -> None:
        """Enter a tensor that is within its budget. It clears the suspects that it follows from, or bears them out."""
        suspects = self._suspects_before([value])
        groups = [suspects] if suspects else []
        if len(suspects) > 1:
            groups += [[suspect] for suspect in suspects[-_OPEN_SUSPECTS:]]
        for group in groups:
            if nearest := self._nearest(value, group):
                # One that was borne out does not go along with a later one that is harmless.
                unproven = [key for key, suspect in self._suspects.items() if key in group and not suspect.support]
                observed = self.observed.without([*nearest, *unproven])
                judged = {suspect: (self._suspects[suspect], self.observed.entries[suspect]) for suspect in nearest}
                if (found := observed.fit(value, array)).passed and are_harmless(judged, value, found, observed):
                    self._adopt(observed)
        for suspect in self._nearest(value, self._suspects_before([value])):
            self._suspects[suspect].support += 1
        self.observed.enter(value, array)
        self._writers[value] = self._kernel

    def _nearest(self, value: ir.Value, suspects: Sequence[ir.Value]) -> list[ir.Value]:
        """The `suspects` from which there is a way to `value` that passes no other suspect."""
        suspects = [suspect for suspect in suspects if suspect in self._suspects]
        if not suspects:
            return []
        first = min(map(self._graph.position, suspects))
        earlier = {entered for entered in self.observed.entries if self._graph.position(entered) < first}
        nodes = self._graph.nodes_before([value], earlier | self._suspects.keys())
        read = {source for node in nodes for source in self._graph.sources[node]}
        return [suspect for suspect in suspects if suspect in read]

    def _unmoved(self, observed: ObservedTensors, value: ir.Value, array: np.ndarray) -> tuple[ir.Value, np.ndarray]:
        """Back through reshapes and transposes, so that the other users of those values start from them too."""
        while value not in observed and (node := value.producer()) and node.inputs and (source := node.inputs[0]):
            if ops.of(node).reshapes:
                array = array.reshape(observed.estimate(source).values.shape)
            elif node.op_type == "Transpose":
                array = array.transpose(np.argsort(walk.attributes(node).get("perm", range(array.ndim)[::-1])))
            else:
                break
            value = source
        return value, array


def _is_reordered(array: np.ndarray, expected: Estimate) -> bool:
    """Whether it has the right values in an order that is not known. Its extremes tell: others' would differ.

    Any number of kernels that treat each row alike would bear out such a suspect, so it must not become one.
    """
    extremes = np.r_[:_EXTREMES, -_EXTREMES:0]
    values = np.asarray(expected.values).ravel()
    places = np.argsort(values)[extremes]
    noise = 0.0 if expected.noise is None else np.asarray(expected.noise).flat[places].max()
    differences = np.sort(array.astype(np.float64), None)[extremes] - values[places]
    return bool((np.abs(differences) <= RMS_LIMIT * noise).all())


def _kind(dtype: np.dtype) -> tuple[bool, bool]:
    """Whether it is a float type, and whether one of 8 bits. Only tensors of one kind can be the same."""
    return tensors.is_float(dtype), tensors.is_float(dtype) and dtype.itemsize == 1


def _is_filled(array: np.ndarray, parts: Sequence[Layout]) -> bool:
    return bool(parts) and sum(part.stop - part.start for part in parts) == np.atleast_1d(array).shape[parts[0].axis]
