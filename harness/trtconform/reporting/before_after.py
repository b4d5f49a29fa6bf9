"""Each model in the baseline and now: its accuracy, and whether it is still the same model."""

import math
from collections.abc import Sequence

from trtconform._util.plurals import plural
from trtconform.graph import revision
from trtconform.reporting import digest, evidence, loss_views
from trtconform.reporting.results import Json

Pairs = Sequence[tuple[Json, Json]]
"""Each test that both runs have: in the baseline, and now."""
_FORMS = {"error": digest.relative_error, "headroom": "{:.0%}".format, "loss": "{:.2g}".format}


def changed_models(pairs: Pairs) -> list[str]:
    """A line for each model whose weights, nodes or opset changed."""
    found: dict[str, dict[str, None]] = {}
    for before, after in pairs:
        if after["workload"] and (changes := revision.changes(before.get("revision"), after.get("revision"))):
            found.setdefault(after["workload"], {}).update(dict.fromkeys(changes))
    return [f"{name}: {'; '.join(changes)}" for name, changes in found.items()]


def accuracy(pairs: Pairs) -> list[Json]:
    """The gate's ``accuracy``: by workload, precision and rank count, the worst figures before and after."""
    groups: dict[tuple[str, str, int], list[tuple[Json, Json]]] = {}
    for before, after in pairs:
        if after["workload"] and evidence.judged(before):
            groups.setdefault((after["workload"], after["precision"], after["ranks"]), []).append((before, after))
    rows = []
    for (workload, precision, ranks), own in groups.items():
        before, after = map(_figures, zip(*own, strict=True))
        rows.append({"workload": workload, "precision": precision, "ranks": ranks, "before": before, "after": after})
    return rows


def _figures(tests: Sequence[Json]) -> Json:
    losses = [loss for loss in map(loss_views.finite_error, tests) if loss is not None]
    has_failed = any(not check["passed"] for test in tests for check in evidence.judged(test))
    headroom = None if has_failed else evidence.headroom(*tests)
    return {"error": evidence.error(*tests), "headroom": headroom, "loss": max(losses, default=None)}


def table(gate: Json) -> digest.Table:
    """The gate's ``accuracy``, with the rows whose error grew most first."""

    def growth(row: Json) -> float:
        before, after = row["before"]["error"], row["after"]["error"]
        if before == after:
            return 1.0
        return after / before if before and after is not None else math.inf

    rows = [["workload", "precision", "ranks", "RMS error", "headroom", "cost of quantizing"]]
    for row in sorted(gate.get("accuracy", ()), key=growth, reverse=True):
        ranks = plural(row["ranks"], "rank") if row["ranks"] > 1 else ""
        rows.append([row["workload"], row["precision"] or "", ranks, *(_cell(row, figure) for figure in _FORMS)])
    return digest.used_columns(rows)


def _cell(row: Json, figure: str) -> str:
    values = [row["before"][figure], row["after"][figure]]
    if values == [None, None]:
        return ""
    return " → ".join("none" if value is None else _FORMS[figure](value) for value in values)
