"""What the reports say of the cost of quantizing."""

import math
from collections.abc import Iterator, Sequence

from trtconform.model.loss import Loss
from trtconform.reporting.results import Json


def of(test: Json) -> Loss | None:
    """The test's loss, if it has one."""
    return Loss.from_json(test["loss"]) if test.get("loss") else None


def finite_error(test: Json) -> float | None:
    """The largest relative error of an output, if the test has a loss and that is finite."""
    loss = of(test)
    return loss.error if loss and math.isfinite(loss.error) else None


def cell(test: Json) -> str:
    """In a table: the largest relative error of an output."""
    loss = of(test)
    if loss is None:
        return ""
    return f"FAILED, {loss.error:.2g} is above {loss.limit:g}" if loss.excessive else f"{loss.error:.2g}"


def by_workload(tests: Sequence[Json]) -> Iterator[tuple[str, Loss]]:
    """Each distinct loss, with the workload and the precisions that have it."""
    precisions: dict[tuple[str, Loss], list[str]] = {}
    for test in tests:
        if loss := of(test):
            precisions.setdefault((test["workload"], loss), []).append(test["precision"])
    for (workload, loss), names in precisions.items():
        yield f"{workload} in {', '.join(dict.fromkeys(names))}", loss


def lines(tests: Sequence[Json]) -> Iterator[str]:
    """Each distinct loss in a line, with the layer that loses most."""
    for subject, loss in by_workload(tests):
        worst = [f"most is lost in {layer}" for layer in loss.layers[:1]]
        yield f"{subject}: {'; '.join([*map(str, loss.outputs), *worst])}"
