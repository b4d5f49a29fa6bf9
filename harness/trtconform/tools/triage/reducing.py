"""Cutting a failing graph down."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from trtconform._util.shrinking import Map, shrink
from trtconform.case import Case
from trtconform.errors import TrtconformError
from trtconform.model.result import CaseResult
from trtconform.prepare.converted import ON_ONE_DEVICE, WITHOUT_SOURCE, trial_of
from trtconform.prepare.sharding import steps_on
from trtconform.tools.triage.subgraphs import Subgraphs
from trtconform.tools.triage.symptoms import symptom

_REACHES = (0, 1, 2, 4, 8)
"""How many neighbours deep to go around a wrong kernel's nodes. They may decide its fusion and its layout."""


@dataclass(frozen=True)
class Reduced:
    """A smaller case that fails in the same way."""

    case: Case
    result: CaseResult
    smallest: bool
    """Whether it is known that no node can go."""


def reduce(
    run: Callable[[Case], CaseResult],
    case: Case,
    failure: CaseResult,
    deadline: float,
    in_parallel: Map = map,
    width: int = 1,
    report: Callable[[str], object] = lambda step: None,
) -> Reduced:
    """First with the failing step's shapes fixed. If the fault needs dynamic ones or earlier steps, with all steps.

    The nodes of a wrong kernel are tried first. The smaller cases fail at their outputs, as a bug report must.
    """
    wrong = failure.layers and failure.layers.first_wrong
    named = wrong.nodes if wrong else ()
    found: dict[tuple[int, ...], tuple[Case, CaseResult]] = {}
    plain = trial_of(
        case, **WITHOUT_SOURCE, **ON_ONE_DEVICE, layers=False, decode=0, cache={}, lifecycle=case.lifecycle
    )
    steps = steps_on(case)
    choices = [[steps[failure.failed_step]]]
    if len(steps) > 1:
        choices.append(steps)
    for chosen in choices:
        try:
            subgraphs = Subgraphs(plain, chosen)
        except TrtconformError:
            break

        def fails(nodes: Sequence[int], subgraphs: Subgraphs = subgraphs) -> bool:
            report(f"cutting down, at {min(map(len, found), default=len(nodes))} nodes")
            try:
                if (smaller := subgraphs.case(nodes)) and symptom(result := run(smaller)) == symptom(failure):
                    found[tuple(nodes)] = smaller, result
            except TrtconformError:  # a subgraph that is no valid case
                return False
            return tuple(nodes) in found

        near = [list(own) for own in dict.fromkeys(tuple(subgraphs.around(named, reach)) for reach in _REACHES) if own]
        for starts in [*(near[first : first + width] for first in range(0, len(near), width)), [subgraphs.nodes]]:
            if failing := list(itertools.compress(starts, list(in_parallel(fails, starts)))):
                nodes, finished = shrink(failing[0], fails, deadline, in_parallel, width)
                return Reduced(*found[tuple(nodes)], finished)
    return Reduced(case, failure, False)
