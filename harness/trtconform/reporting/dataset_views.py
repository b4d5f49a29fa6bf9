"""What the reports say of datasets: the table from which to pick a precision, and what stands behind it."""

from collections.abc import Iterator, Mapping, Sequence

from trtconform._util.percent import percent
from trtconform._util.plurals import plural
from trtconform.model.scores import Score
from trtconform.reporting import digest
from trtconform.reporting.results import Json

_NO_FASTER = 0.95
_MOST_LAYERS = 5


def scores(test: Json) -> list[Score]:
    """The test's metrics."""
    return [Score.from_json(entry) for entry in test.get("metrics", ())]


def _streamed(tests: Sequence[Json]) -> list[Json]:
    return [test for test in tests if test.get("dataset")]


def table(tests: Sequence[Json]) -> digest.Table:
    """A row for each precision, under one for the float model. Empty if no dataset has streamed."""
    tests = _streamed(tests)
    names = list(dict.fromkeys(score.name for test in tests for score in scores(test)))
    rows = []
    for workload in dict.fromkeys(test["workload"] for test in tests):
        own = [test for test in tests if test["workload"] == workload]
        if references := {score.name: (f"{score.reference:.4f}", "") for score in scores(own[0]) if score.labelled}:
            rows.append([workload, "float model", *_in_order(references, names), "", "", "", ""])
        for test in own:
            cells = {score.name: (f"{score.score:.4f}", _change(score)) for score in scores(test)}
            rows.append([workload, test["precision"], *_in_order(cells, names), *_costs(test)])
    titles = _in_order({name: (name, "change (95% interval)") for name in names}, names)
    header = ["model", "precision", *titles, "typical error", "latency", "memory", "plan"]
    return digest.used_columns([header, *rows]) if rows else []


def _in_order(cells: Mapping[str, tuple[str, str]], names: Sequence[str]) -> list[str]:
    return [cell for name in names for cell in cells.get(name, ("", ""))]


def _change(score: Score) -> str:
    verdict = "FAILED " if score.is_beyond else "" if score.is_within else "inconclusive "
    return f"{verdict}{score.describe_drop()}"


def _costs(test: Json) -> list[str]:
    """The cpu backend's times and sizes say nothing of TensorRT's."""
    dataset = test["dataset"]
    error = "NaN" if dataset["typical_error"] is None else percent(dataset["typical_error"])
    if test["backend"] == "cpu":
        return [error, "", "", ""]
    plan = max((build["plan_bytes"] for build in test["builds"]), default=None)
    sizes = [f"{count / 2**20:,.1f} MiB" if count else "" for count in (dataset["device_bytes"], plan)]
    return [error, digest.duration(dataset["seconds"]), *sizes]


def lines(tests: Sequence[Json]) -> Iterator[str]:
    """What the table was measured on, and why a quantized precision is no faster where it is not."""
    tests = _streamed(tests)
    said: dict[str, None] = {}
    for test in tests:
        dataset = test["dataset"]
        labels = "; the float model's answers are the labels" * any(not score.labelled for score in scores(test))
        said[f"{test['workload']} ran on {plural(dataset['samples'], 'sample')} of {dataset['name']}{labels}"] = None
    yield from said
    for test in tests:
        dataset = test["dataset"]
        rivals = [own for own in tests if own["workload"] == test["workload"] and own["precision"] in digest.FLOATS]
        best = min(rivals, key=lambda own: own["dataset"]["seconds"], default=None)
        if best and dataset["seconds"] > _NO_FASTER * best["dataset"]["seconds"]:
            kinds = {f"not in {test['precision']}": dataset["fell_back"], "for reformatting": dataset["reformats"]}
            if causes := [_layers(names, kind) for kind, names in kinds.items() if names]:
                subject = f"{test['workload']} in {test['precision']}"
                yield f"{subject} is no faster than in {best['precision']}: it has {' and '.join(causes)}"


def _layers(names: Sequence[str], kind: str) -> str:
    shown = ", ".join(map(repr, names[:_MOST_LAYERS])) + ", ..." * (len(names) > _MOST_LAYERS)
    return f"{plural(len(names), 'layer')} {kind} ({shown})"


def changed(tests: Sequence[Json]) -> digest.Table:
    """The samples whose own scores changed most."""
    rows = [
        [
            test["workload"],
            test["precision"],
            score.name,
            sample,
            *("" if own is None else f"{own:.4g}" for own in pair),
        ]
        for test in tests
        for score in scores(test)
        for sample, *pair in score.changed
    ]
    return [["model", "precision", "metric", "sample", "float model", "engine"], *rows] if rows else []
