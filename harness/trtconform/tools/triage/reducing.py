"""Cutting a failing graph down."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from trtconform._util.shrinking import Map, shrink
from trtconform.case import Case
from trtconform.errors import TrtconformError
from trtconform.model.precision import Precision
from trtconform.model.result import CaseResult
from trtconform.prepare.converted import ON_ONE_DEVICE, WITHOUT_SOURCE, trial_of
from trtconform.prepare.sharding import steps_on
from trtconform.runner.run import Runner
from trtconform.tools.triage.subgraphs import FARTHEST, Subgraphs
from trtconform.tools.triage.symptoms import symptom

_REACHES = (0, 1, 2, 4, 6, FARTHEST)
"""How many neighbours deep to go around a wrong kernel's nodes. They may decide its fusion and its layout."""


@dataclass(frozen=True)
class Trials:
    """How a search runs its cases: `width` of them at a time, through `in_parallel`."""

    run: Callable[[Case], CaseResult]
    in_parallel: Map = map
    width: int = 1

    @classmethod
    def on(cls, runner: Runner, precision: Precision, timeout: float) -> "Trials":
        """In all of a runner's workers."""
        run = functools.partial(runner.run, precision=precision, timeout=timeout)
        return cls(run, runner.executor(precision).map, runner.workers)


@dataclass(frozen=True)
class Reduced:
    """A smaller case that fails in the same way."""

    case: Case
    result: CaseResult
    smallest: bool
    """Whether it is known that no node can go."""


def reduce(
    trials: Trials,
    case: Case,
    failure: CaseResult,
    deadline: float,
    report: Callable[[str], object] = lambda step: None,
) -> Reduced:
    """First with the failing step's shapes fixed. If the fault needs dynamic ones or earlier steps, with all steps.

    The nodes of a wrong kernel are tried first, and whatever a removal cuts off from them goes too. The smaller cases
    fail at their outputs, as a bug report must.
    """
    wrong = failure.layers and failure.layers.first_wrong
    named = wrong.nodes if wrong else ()
    found: dict[tuple[int, ...], tuple[Case, CaseResult]] = {}
    plain = trial_of(
        case, **WITHOUT_SOURCE, **ON_ONE_DEVICE, layers=False, decode=0, cache={}, lifecycle=case.lifecycle
    )
    width = trials.width
    steps = steps_on(case)
    choices = [[steps[failure.failed_step]]]
    if len(steps) > 1:
        choices.append(steps)
    for chosen in choices:
        try:
            subgraphs = Subgraphs(plain, chosen, named)
        except TrtconformError:
            break

        def fails(nodes: Sequence[int], subgraphs: Subgraphs = subgraphs) -> bool:
            report(f"cutting down, at {min(map(len, found), default=len(nodes))} nodes")
            try:
                if (smaller := subgraphs.case(nodes)) and symptom(result := trials.run(smaller)) == symptom(failure):
                    found[tuple(nodes)] = smaller, result
            except TrtconformError:  # a subgraph that is no valid case
                return False
            return tuple(nodes) in found

        near = [list(own) for own in dict.fromkeys(tuple(subgraphs.around(named, reach)) for reach in _REACHES) if own]
        for starts in [*(near[first : first + width] for first in range(0, len(near), width)), [subgraphs.nodes]]:
            if failing := list(itertools.compress(starts, list(trials.in_parallel(fails, starts)))):
                useful = functools.partial(subgraphs.joined_to, named) if failing[0] in near else list
                nodes, finished = shrink(failing[0], fails, deadline, trials.in_parallel, width, useful)
                return Reduced(*found[tuple(nodes)], finished)
    return Reduced(case, failure, False)
