"""From a failure to the cures that are worth trying, the cheapest first."""

import functools
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from trtconform.case import Case
from trtconform.diagnose.known import findings_for, shapes_of
from trtconform.findings.matching import Match
from trtconform.graph import walk
from trtconform.graph.fp32_regions import AUTO
from trtconform.graph.sampled_shapes import SampledShapes
from trtconform.model.precision import Precision
from trtconform.model.result import CaseResult, Cause
from trtconform.runner.fp32_search import in_precision
from trtconform.tools.fix import barriers
from trtconform.tools.fix.cures import Barrier, Cure, InFp32, OlderOpset, OptimizationLevel, Rewriting
from trtconform.tools.fix.patterns import in_context, occurrences
from trtconform.tools.fix.rewrites import REWRITES
from trtconform.tools.fix.screening import SmallGraph
from trtconform.tools.triage.symptoms import refused_operators, said_by_tensorrt

_LARGE_FROM = 50
"""Nodes. The cures for such a model are first tried on a part of it."""
_LEVELS = (2, 0)
_BEFORE_AXES_AS_INPUTS = 17


def wrong_nodes(result: CaseResult) -> set[str]:
    """The labels of the nodes in wrong kernels."""
    return result.layers.wrong_nodes if result.layers and not result.layers.of_source else set()


@dataclass
class Failure:
    """A case, and how it failed.

    Attributes:
        source_tensors: The names that the model had before any cure. Only those can be held to it as outputs.
        cut_down: Gives few nodes that fail alike. It is slow, and so is asked once a finding's own cure has failed.
    """

    case: Case
    precision: Precision
    result: CaseResult
    release: str
    source_tensors: Container[str]
    cut_down: Callable[[], SmallGraph]

    @functools.cached_property
    def known(self) -> list[Match]:
        """The findings that it matches."""
        result = self.result
        if result.cause != Cause.TENSORRT:
            return []
        text = said_by_tensorrt(result)
        return findings_for(self.case, self.precision, self.release, result.status, text, result.layers)

    def cures(self, narrower: Callable[[], Iterator[Cure]]) -> Iterator[Cure]:
        """`narrower` gives the profiles to try."""
        if self.result.cause == Cause.PRECISION:
            found = in_precision(self.case.replace(keep_fp32=(*self.case.keep_fp32, AUTO)), self.precision)
            yield InFp32(patterns=tuple(found.keep_fp32[len(self.case.keep_fp32) :]))
        if self.result.cause != Cause.TENSORRT:
            return
        refused = refused_operators(self.result)
        for match in self.known:
            yield from self._rewrites_for(match, refused)
        if refused:
            nodes = [node for node in walk.all_nodes(self.case.graph.graph) if node.op_type in refused]
            yield from _rewrites_at(nodes, general=False)
            yield from _rewrites_at(nodes, general=True)
            yield from self._in_fp32(nodes)
            return
        for match in self.known:
            yield from self._in_fp32(match.nodes) if match.finding.fp32 else ()
        levels = list(map(OptimizationLevel, _LEVELS))
        if len(self.case.graph.graph) >= _LARGE_FROM:
            for suspects in self._suspects():
                yield from self._small.promising(list(self._cures_at(suspects)))
            yield from narrower()
            yield from self._small.promising(levels)
        for suspects in self._suspects():
            yield from self._cures_at(suspects)
        yield from narrower()
        yield from levels

    @functools.cached_property
    def _small(self) -> SmallGraph:
        return self.cut_down()

    @functools.cached_property
    def _shapes(self) -> SampledShapes:
        return shapes_of(self.case)

    def _rewrites_for(self, match: Match, refused: Sequence[str]) -> Iterator[Cure]:
        name = match.finding.rewrite
        if name == f"opset_{_BEFORE_AXES_AS_INPUTS}":
            yield OlderOpset(_BEFORE_AXES_AS_INPUTS)
        elif name:
            operators = dict.fromkeys(node.op_type for node in match.nodes) or refused
            yield Rewriting(name, () if REWRITES[name].operators else tuple(operators))

    def _suspects(self) -> Iterator[list[ir.Node]]:
        """Nodes of the main graph: those of the first wrong kernel, then those around a finding's, then triage's."""
        graph = self.case.graph.graph
        if wrong := self.result.layers and self.result.layers.first_wrong:
            kernel = [node for node in graph if walk.label(node) in wrong.nodes]
            if len(graph) < _LARGE_FROM:
                yield kernel
                return
            labels = wrong_nodes(self.result)
            yield in_context(kernel, self._small.nodes, {node for node in graph if walk.label(node) in labels}, graph)
        else:
            yield from filter(None, ([node for node in match.nodes if node.graph is graph][:1] for match in self.known))
        if len(self._small.nodes) < _LARGE_FROM:
            yield self._small.nodes

    def _cures_at(self, suspects: Sequence[ir.Node]) -> Iterator[Cure]:
        """A general rewrite changes all nodes of an operator, and a CumSum is slow, so those come late."""
        yield from _rewrites_at(suspects, general=False)
        places = tuple(barriers.places(suspects, self._shapes))
        yield Barrier(places, barriers.Kind.PAD)
        of_the_source = (tuple(name for name in group if name in self.source_tensors) for group in places)
        yield Barrier(tuple(filter(None, of_the_source)), barriers.Kind.OUTPUT)
        yield from _rewrites_at(suspects, general=True)
        yield from self._in_fp32(
            [node for each in occurrences(suspects, self.case.graph.graph) for node in each.values()]
        )
        yield Barrier(places, barriers.Kind.CUMSUM)

    def _in_fp32(self, nodes: Sequence[ir.Node]) -> Iterator[Cure]:
        if self.precision.compute.dtype.itemsize == 2:
            yield InFp32(tuple(dict.fromkeys(map(walk.label, nodes))))


def _rewrites_at(nodes: Sequence[ir.Node], *, general: bool) -> Iterator[Cure]:
    """The rules for these nodes' operators or, if `general`, those for any."""
    for how in (how for how in REWRITES.values() if general != bool(how.operators)):
        for operator in dict.fromkeys(node.op_type for node in nodes if how.is_for(node)):
            yield Rewriting(how.name, () if how.operators else (operator,))
