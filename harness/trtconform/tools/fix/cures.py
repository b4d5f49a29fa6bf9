"""The kinds of change that `fix` makes to a case, each with what it tells the user."""

import dataclasses
import glob
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import onnx_ir as ir

from trtconform._util.plurals import first_few, plural
from trtconform.case import Case
from trtconform.errors import InputError
from trtconform.graph import fp32_regions, walk
from trtconform.graph.runtime import in_opset
from trtconform.runner.fp32_search import keeping
from trtconform.tools.fix.barriers import Kind, with_barriers
from trtconform.tools.fix.rewrites import REWRITES, rewritten

_NAMES_SHOWN = 2


class DoesNotApply(InputError):
    """A cure has nothing to change in this case."""


class Cure(Protocol):
    """One change."""

    def applied(self, case: Case) -> tuple[Case, str]:
        """The changed case, and a line that says what has changed."""


@dataclass(frozen=True)
class Rewriting:
    """An equivalent rewrite of all nodes of these operators that the rule fits."""

    rule: str
    operators: tuple[str, ...] = ()

    def applied(self, case: Case) -> tuple[Case, str]:
        how = REWRITES[self.rule]
        graph, replaced = rewritten(case.graph, [sample.inputs for sample in case.samples], how, self.operators)
        if not replaced:
            raise DoesNotApply(self.rule)
        return _with_graph(case, graph, replaced), f"{_count_nodes(case.graph, replaced)}: {how.does}"


@dataclass(frozen=True)
class OlderOpset:
    """By ONNX's own converter."""

    opset: int

    def applied(self, case: Case) -> tuple[Case, str]:
        given = walk.opset(case.graph)
        if given <= self.opset:
            raise DoesNotApply("opset")
        return _with_graph(case, in_opset(case.graph, self.opset)), f"the opset is {self.opset} in place of {given}"


@dataclass(frozen=True)
class Barrier:
    """At each of some tensors, which come in groups: those that have one place in a pattern."""

    places: tuple[tuple[str, ...], ...]
    kind: Kind

    def applied(self, case: Case) -> tuple[Case, str]:
        known = walk.defined(case.graph.graph)
        listed = (known.get(name) for name in dict.fromkeys(name for group in self.places for name in group))
        names = [walk.name_of(value) for value in listed if value and value.producer() and value.uses()]
        if not names:
            raise DoesNotApply("barrier")
        what = f"a {self.kind} as a barrier against fusion, at {plural(len(names), 'tensor')}"
        if self.kind == Kind.OUTPUT:
            what = f"{plural(len(names), 'more output')} against fusion, to bind and to ignore"
        graph = with_barriers(case.graph, [step.sample.inputs for step in case.all_steps], names, self.kind)
        return _with_graph(case, graph), f"{what}: {_some(names)}"


@dataclass(frozen=True)
class InFp32:
    """Some nodes, by their labels. `patterns` are further ones for ``keep_fp32``."""

    labels: tuple[str, ...] = ()
    patterns: tuple[str, ...] = ()

    def applied(self, case: Case) -> tuple[Case, str]:
        present = set(map(walk.label, walk.all_nodes(case.graph.graph)))
        labels = [label for label in self.labels if label in present]
        changed = keeping(case.replace(keep_fp32=(*case.keep_fp32, *self.patterns)), labels)
        before, after = (fp32_regions.marked_nodes(case.graph.graph, own.keep_fp32) for own in (case, changed))
        ports = fp32_regions.marked_ports(case.graph.graph, self.patterns)
        if not after - before and not ports:
            raise DoesNotApply("fp32")
        kept = [_count_nodes(case.graph, after - before)] if after - before else []
        text = f"in fp32: {', '.join([*kept, *map(repr, sorted(ports))])}"
        if case.is_mixed:
            text += (
                f". The file cannot say so: constrain the precision of {_some(sorted(after - before))} when you build"
            )
        return changed, text


@dataclass(frozen=True, eq=False)
class NarrowerProfile:
    """The steps and profiles of another case of the same model."""

    other: Case
    ranges: Mapping[str, Sequence[int]]
    """The axes whose ranges differ."""

    def applied(self, case: Case) -> tuple[Case, str]:
        shapes = " ".join(f"--shape {name}={','.join(map(str, own))}" for name, own in self.ranges.items())
        changed = case.replace(samples=(), steps=self.other.steps, profiles=self.other.profiles)
        return changed, f"a narrower profile. The file cannot say so: build with {shapes}, and no smaller"


@dataclass(frozen=True)
class OptimizationLevel:
    """A lower one has fewer fusions and tactics."""

    level: int

    def applied(self, case: Case) -> tuple[Case, str]:
        builder = dataclasses.replace(case.builder, optimization_level=self.level)
        flag = f"--builderOptimizationLevel={self.level}"
        return case.replace(builder=builder), f"a lower optimization level. The file cannot say so: build with {flag}"


def parts_of(cure: Cure, model: ir.Model) -> tuple[list[tuple[str, ...]], Callable[[Sequence[tuple[str, ...]]], Cure]]:
    """What a cure may do without, and the cure with only some of that.

    The parts are the places of barriers in their pattern, or the nodes in fp32 by their operators.
    """
    if isinstance(cure, Barrier):
        return list(dict.fromkeys(cure.places)), lambda kept: dataclasses.replace(cure, places=tuple(kept))
    if isinstance(cure, InFp32) and cure.labels:
        operators = {walk.label(node): node.op_type for node in walk.all_nodes(model.graph)}
        kinds = dict.fromkeys(map(operators.get, cure.labels))
        parts = [tuple(label for label in cure.labels if operators.get(label) == kind) for kind in kinds]
        return parts, lambda kept: InFp32(sum(kept, ()))
    return [], lambda kept: cure


def _with_graph(case: Case, graph: ir.Model, replaced: Mapping[str, Sequence[str]] | None = None) -> Case:
    """What stayed in fp32 does so in the new graph too, whatever has taken its place."""
    marked = fp32_regions.marked_nodes(case.graph.graph, case.keep_fp32)
    wanted = {new for label in marked for new in (replaced or {}).get(label, [label])}
    labels = [label for label in map(walk.label, walk.all_nodes(graph.graph)) if label in wanted]
    ports = [own for own in case.keep_fp32 if own.startswith((fp32_regions.INPUT, fp32_regions.OUTPUT))]
    return case.replace(source=graph, keep_fp32=[*ports, *map(glob.escape, labels)])


def _count_nodes(model: ir.Model, labels: Iterable[str]) -> str:
    """As in ``3 nodes (2 Elu, 1 Add)``."""
    wanted = set(labels)
    counts = Counter(node.op_type for node in walk.all_nodes(model.graph) if walk.label(node) in wanted)
    if len(counts) == 1:
        return plural(counts.total(), f"{next(iter(counts))} node")
    return f"{plural(counts.total(), 'node')} ({', '.join(f'{count} {kind}' for kind, count in counts.most_common())})"


def _some(names: Sequence[str]) -> str:
    return first_few(map(repr, names), _NAMES_SHOWN)
