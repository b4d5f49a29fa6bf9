"""From a failure to the cures that are worth trying, the cheapest first."""

import functools
import re
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from trtconform.case import Case
from trtconform.diagnose.known import findings_for, shapes_of
from trtconform.findings.matching import Match
from trtconform.graph import walk
from trtconform.graph.fp32_regions import AUTO
from trtconform.model.checklist import Subject
from trtconform.model.precision import Precision
from trtconform.model.result import CaseResult, Cause
from trtconform.runner.fp32_search import in_precision
from trtconform.tools.fix import barriers
from trtconform.tools.fix.cures import Barrier, Cure, InFp32, OlderOpset, OptimizationLevel, Rewriting
from trtconform.tools.fix.patterns import occurrences
from trtconform.tools.fix.rewrites import REWRITES

_REFUSED = re.compile(r"^  node .*? \((\w+)\): ", re.MULTILINE)
_LEVELS = (2, 0)
_BEFORE_AXES_AS_INPUTS = 17


def said_by_tensorrt(result: CaseResult) -> str:
    """A failure's text with TensorRT's log, which its message may leave out."""
    engines = (check.message for check in result.checks if check.subject == Subject.ENGINE and not check.passed)
    return next(filter(None, engines), result.message)


def refused_operators(result: CaseResult) -> list[str]:
    """Those that the parser has named."""
    return list(dict.fromkeys(_REFUSED.findall(said_by_tensorrt(result))))


def wrong_nodes(result: CaseResult) -> set[str]:
    """The labels of the nodes in wrong kernels."""
    return result.layers.wrong_nodes if result.layers and not result.layers.of_source else set()


@dataclass
class Failure:
    """A case, and how it failed.

    Attributes:
        source_tensors: The names that the model had before any cure. Only those can be held to it as outputs.
        cut_down: Gives the labels of few nodes that fail alike. It is slow, and so is asked last.
    """

    case: Case
    precision: Precision
    result: CaseResult
    release: str
    source_tensors: Container[str]
    cut_down: Callable[[], Sequence[str]]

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
            yield from _rewrites_at(nodes)
            yield from self._in_fp32(nodes)
            return
        for match in self.known:
            yield from self._in_fp32(match.nodes) if match.finding.fp32 else ()
        tried = []
        for suspects in self._suspects():
            if suspects and suspects not in tried:
                tried.append(suspects)
                yield from self._cures_at(suspects)
        yield from narrower()
        yield from map(OptimizationLevel, _LEVELS)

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
            yield [node for node in graph if walk.label(node) in wrong.nodes]
            return
        for match in self.known:
            yield [node for node in match.nodes if node.graph is graph][:1]
        labels = self.cut_down()
        yield [node for node in graph if walk.label(node) in labels]

    def _cures_at(self, suspects: Sequence[ir.Node]) -> Iterator[Cure]:
        yield from _rewrites_at(suspects)
        places = tuple(barriers.places(suspects, shapes_of(self.case)))
        yield Barrier(places, as_outputs=False)
        of_the_source = (tuple(name for name in group if name in self.source_tensors) for group in places)
        yield Barrier(tuple(filter(None, of_the_source)), as_outputs=True)
        yield from self._in_fp32(
            [node for each in occurrences(suspects, self.case.graph.graph) for node in each.values()]
        )

    def _in_fp32(self, nodes: Sequence[ir.Node]) -> Iterator[Cure]:
        if self.precision.compute.dtype.itemsize == 2:
            yield InFp32(tuple(dict.fromkeys(map(walk.label, nodes))))


def _rewrites_at(nodes: Sequence[ir.Node]) -> Iterator[Cure]:
    """The rules for these nodes' operators, and then those for any."""
    for how in sorted(REWRITES.values(), key=lambda how: not how.operators):
        for operator in dict.fromkeys(node.op_type for node in nodes if how.is_for(node)):
            yield Rewriting(how.name, () if how.operators else (operator,))
