"""Cutting a failing graph down."""

from collections.abc import Sequence
from dataclasses import dataclass

from trtconform import progress
from trtconform.case import Case
from trtconform.errors import TrtconformError
from trtconform.precision import Precision
from trtconform.triage.attempts import Outcome, attempt
from trtconform.triage.parts import Parts
from trtconform.triage.shrinking import shrink
from trtconform.verdicts.assess import Tolerances
from trtconform.workers import Workers


@dataclass(frozen=True)
class Reduced:
    case: Case
    outcome: Outcome
    smallest: bool
    """Whether it is known that no node can go."""


def reduce(
    pool: Workers,
    case: Case,
    precision: Precision,
    failure: Outcome,
    deadline: float,
    tolerances: Tolerances | None = None,
) -> Reduced:
    """First with the failing sample's shapes fixed. If the fault needs dynamic ones, with all the samples."""
    timeout = max(30.0, min(120.0, 3 * failure.seconds))
    found: dict[tuple[int, ...], tuple[Case, Outcome]] = {}
    for samples in ([case.samples[failure.sample]], *[case.samples] * (len(case.samples) > 1)):
        try:
            parts = Parts(case, samples)
        except TrtconformError:
            break

        def fails(nodes: Sequence[int], parts: Parts = parts) -> bool:
            progress.report(
                f"{case.name} in {precision}: cutting down, at {min(map(len, found), default=len(nodes))} nodes"
            )
            try:
                part = parts.case(nodes)
                outcome = part and attempt(pool, part, precision, timeout=timeout, tolerances=tolerances)
            except TrtconformError:  # a part that is no valid case
                return False
            if part and outcome and outcome.symptom == failure.symptom:
                found[tuple(nodes)] = part, outcome
            return tuple(nodes) in found

        if fails(parts.nodes):
            nodes, finished = shrink(parts.nodes, fails, deadline, pool.map, pool.count)
            return Reduced(*found[tuple(nodes)], finished)
    return Reduced(case, failure, False)
