"""Recognising a finding in a failure. A match is a diagnosis: the failure stands."""

import re
from collections.abc import Collection
from typing import NamedTuple

import onnx_ir as ir

from trtconform.findings.catalog import Finding, findings
from trtconform.findings.conditions import sites
from trtconform.graph import walk
from trtconform.graph.sampled_shapes import SampledShapes

KNOWN = "known"
"""The log is the finding's, or the wrong kernel has its node, in a release that has it."""
LIKE = "like"
"""The wrong kernel has its node, in a release in which it was not seen."""
MAYBE = "maybe"
"""The graph has its node and the release has it, but nothing says where the failure is."""


class Symptoms(NamedTuple):
    """What is known of a failure of TensorRT."""

    release: str | None
    precision: str
    status: str
    text: str
    """With TensorRT's log."""
    wrong_nodes: Collection[str] = ()
    """The labels of those in wrong kernels."""


class Match(NamedTuple):
    """A finding that fits a failure."""

    finding: Finding
    certainty: str
    nodes: list[ir.Node]
    """All those of the graph at which it can show."""

    def __str__(self) -> str:
        return f"{self.finding.name}, in {self.finding.seen_in}: {self.finding.summary}"


def matches(symptoms: Symptoms, shapes: SampledShapes) -> list[Match]:
    """The findings that fit a failure of `shapes.model`. Only the most certain kind is returned."""
    found = [match for finding in findings() if (match := _match(finding, symptoms, shapes))]
    for certainty in (KNOWN, LIKE, MAYBE):
        if own := [match for match in found if match.certainty == certainty]:
            return own
    return []


def _match(finding: Finding, symptoms: Symptoms, shapes: SampledShapes) -> Match | None:
    if symptoms.status not in finding.failure or symptoms.precision not in (finding.precisions or [symptoms.precision]):
        return None
    if not re.search(finding.log, symptoms.text):
        return None
    nodes = sites(finding, shapes)
    if not nodes and (finding.operators or not finding.log):
        return None
    is_of_the_release = finding.is_of(symptoms.release)
    if finding.log:
        return Match(finding, KNOWN, nodes)
    if symptoms.wrong_nodes:
        is_there = any(_label_in_the_main_graph(node, shapes.model) in symptoms.wrong_nodes for node in nodes)
        return Match(finding, KNOWN if is_of_the_release else LIKE, nodes) if is_there else None
    return Match(finding, MAYBE, nodes) if is_of_the_release else None


def _label_in_the_main_graph(node: ir.Node, model: ir.Model) -> str:
    """An If or a Loop is judged as a whole."""
    for outer in model.graph if node.graph is not model.graph else ():
        if any(node in walk.all_nodes(body) for body in walk.subgraphs(outer)):
            return walk.label(outer)
    return walk.label(node)


def nodes_that_need_fp32(release: str | None, precision: str, shapes: SampledShapes) -> list[ir.Node]:
    """Those on which this release is known to fail the build in this precision, and not in fp32."""
    own = (finding for finding in findings() if finding.fp32 and "build error" in finding.failure)
    fitting = (finding for finding in own if finding.is_of(release) and precision in finding.precisions)
    return [node for finding in fitting for node in sites(finding, shapes)]
