"""What a test's entry really shows. The views and the gate count nothing else."""

from collections.abc import Sequence

from trtconform.model.checklist import OF_VALUES
from trtconform.model.result import BY_REFERENCE
from trtconform.reporting.results import Json


def judged(test: Json) -> list[Json]:
    """Its checks of outputs, without those that were empty or all NaN."""
    return [check for check in of_values(test) if check.get("judged", True)]


def of_values(test: Json) -> list[Json]:
    """Its checks of outputs."""
    return [check for check in test["checks"] if check["subject"] in OF_VALUES]


def uses_trtconform(test: Json) -> bool:
    """False for a project's other tests, which are in the results too."""
    return any(test.get(key) for key in ("backend", "precision", "workload", "checks")) or test["ranks"] > 1


def checked(tests: Sequence[Json], outcomes: Sequence[str] = ("passed", "xpassed")) -> bool:
    """Whether a test of trtconform's has one of the `outcomes`, and not only for outputs that show nothing."""
    return any(
        test["outcome"] in outcomes and uses_trtconform(test) and (judged(test) or not of_values(test))
        for test in tests
    )


def by_reference(test: Json) -> bool:
    """Whether a reference function ran in place of a plugin."""
    return any(BY_REFERENCE in build.get("plugins", {}).values() for build in test["builds"])


def has_headroom(test: Json) -> bool:
    """On one rank the cpu backend is the very run that the budget is made from, so its headroom says nothing."""
    return test["backend"] != "cpu" or test["ranks"] > 1


def headroom(*tests: Json) -> float | None:
    """The least among the checks that passed."""
    checks = [check for test in tests if has_headroom(test) for check in judged(test)]
    return min((check["headroom"] for check in checks if check["passed"]), default=None)


def error(*tests: Json) -> float | None:
    """The greatest relative RMS error among the checks."""
    errors = [check.get("error") for test in tests for check in judged(test)]
    return max((error for error in errors if error is not None), default=None)
