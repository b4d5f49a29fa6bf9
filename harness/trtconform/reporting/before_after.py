"""Each model in the baseline and now: its accuracy, and whether it is still the same model."""

import math
from collections.abc import Callable, Sequence

from trtconform._util.plurals import plural
from trtconform.graph import revision
from trtconform.reporting import dataset_views, digest, evidence, loss_views
from trtconform.reporting.results import Json

Pairs = Sequence[tuple[Json, Json]]
"""Each test that both runs have: in the baseline, and now."""
_FORMS: dict[str, Callable[[float], str]] = {
    "error": digest.relative_error,
    "headroom": "{:.0%}".format,
    "loss": "{:.2g}".format,
}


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
    metrics = {score.name: score.score for test in tests for score in dataset_views.scores(test)}
    finite = {name: score for name, score in metrics.items() if math.isfinite(score)}
    return {"error": evidence.error(*tests), "headroom": headroom, "loss": max(losses, default=None), "metrics": finite}


def table(gate: Json) -> digest.Table:
    """The gate's ``accuracy``, with the rows whose error grew most first."""

    def growth(row: Json) -> float:
        before, after = row["before"]["error"], row["after"]["error"]
        if before == after:
            return 1.0
        return after / before if before and after is not None else math.inf

    rows = [["workload", "precision", "ranks", "RMS error", "headroom", "cost of quantizing", "metrics"]]
    for row in sorted(gate.get("accuracy", ()), key=growth, reverse=True):
        ranks = plural(row["ranks"], "rank") if row["ranks"] > 1 else ""
        cells = [_cell(row["before"][figure], row["after"][figure], form) for figure, form in _FORMS.items()]
        old, new = (row[side]["metrics"] for side in ("before", "after"))
        scores = (f"{name} {_cell(old.get(name), new.get(name), '{:.4f}'.format)}" for name in old | new)
        rows.append([row["workload"], row["precision"] or "", ranks, *cells, "; ".join(scores)])
    return digest.used_columns(rows)


def _cell(before: float | None, after: float | None, form: Callable[[float], str]) -> str:
    if before is None and after is None:
        return ""
    return " → ".join("none" if value is None else form(value) for value in (before, after))
