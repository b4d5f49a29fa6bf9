"""Cutting a failing graph down."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from trtconform.case import Case
from trtconform.errors import TrtconformError
from trtconform.tools.triage.attempts import Outcome
from trtconform.tools.triage.shrinking import Map, shrink
from trtconform.tools.triage.subgraphs import Subgraphs


@dataclass(frozen=True)
class Reduced:
    case: Case
    outcome: Outcome
    smallest: bool
    """Whether it is known that no node can go."""


def reduce(
    run: Callable[[Case], Outcome],
    case: Case,
    failure: Outcome,
    deadline: float,
    in_parallel: Map = map,
    width: int = 1,
    report: Callable[[str], object] = lambda step: None,
) -> Reduced:
    """First with the failing sample's shapes fixed. If the fault needs dynamic ones, with all the samples."""
    found: dict[tuple[int, ...], tuple[Case, Outcome]] = {}
    for samples in ([case.samples[failure.sample]], *[case.samples] * (len(case.samples) > 1)):
        try:
            parts = Subgraphs(case, samples)
        except TrtconformError:
            break

        def fails(nodes: Sequence[int], parts: Subgraphs = parts) -> bool:
            report(f"cutting down, at {min(map(len, found), default=len(nodes))} nodes")
            try:
                part = parts.case(nodes)
                outcome = part and run(part)
            except TrtconformError:  # a part that is no valid case
                return False
            if part and outcome and outcome.symptom == failure.symptom:
                found[tuple(nodes)] = part, outcome
            return tuple(nodes) in found

        if fails(parts.nodes):
            nodes, finished = shrink(parts.nodes, fails, deadline, in_parallel, width)
            return Reduced(*found[tuple(nodes)], finished)
    return Reduced(case, failure, False)
