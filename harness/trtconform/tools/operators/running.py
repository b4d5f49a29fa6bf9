"""Running one node test."""

from trtconform.backends.base import BuildOptions
from trtconform.case import Case
from trtconform.execution.workers import Workers
from trtconform.precision import Precision
from trtconform.status import Status
from trtconform.tools.operators import forms
from trtconform.tools.operators.judging import judge
from trtconform.tools.operators.node_tests import NodeTest
from trtconform.tools.triage.attempts import Outcome, compile_only, execute, in_worker, judged_apart

_REFUSALS = (Status.UNSUPPORTED, Status.BUILD_ERROR)


def run(pool: Workers, test: NodeTest, precision: Precision, timeout: float) -> tuple[Case | None, Outcome]:
    """The case as it was last tried, and how that ended."""
    if not test.data_bytes:
        outcome = in_worker(pool, compile_only, test.model(), BuildOptions(precision), timeout=timeout)
        if outcome.result == Status.BUILT:
            return None, Outcome(Status.NOT_JUDGED, "it builds, but its inputs or outputs are not numeric tensors")
        return None, Outcome(Status.UNSUPPORTED, outcome.reason) if outcome.result in _REFUSALS else outcome
    refusals: dict[str, str] = {}
    for constants in forms.constant_choices(test.data()[0]):
        ran = execute(pool, case := forms.as_case(test, precision, constants), precision, timeout)
        if not isinstance(ran, Outcome):
            return case, judged_apart(pool, judge, test, precision, constants, ran[0])
        if ran.result not in _REFUSALS:
            return case, ran
        condition = f"with {', '.join(constants)} constant: " * bool(constants)
        refusals.setdefault(ran.reason, f"{condition}{ran.reason}")
    return case, Outcome(Status.UNSUPPORTED, "; ".join(refusals.values()))
