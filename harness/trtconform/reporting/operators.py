"""The node tests among a run's results, by operator and precision."""

from collections import Counter
from collections.abc import Iterator, Sequence

from trtconform.reporting.results import FAILURES, Json
from trtconform.status import Status

_ORDER = {str(result): at for at, result in enumerate(Status)}


def operator(test: Json) -> str | None:
    """None for any test but a node test."""
    return (test.get("conformance") or {}).get("operator")


def result(test: Json) -> str:
    """A failure that a known issue accounts for says so."""
    status = test["conformance"]["result"]
    return f"{status} (known)" if test["outcome"] == "xfailed" else status


def _title(precision: str) -> str:
    return "own types" if precision == "fp32" else precision


def _columns(tests: Sequence[Json]) -> dict[str, str]:
    return {test["precision"]: _title(test["precision"]) for test in tests if operator(test)}


def _counted(tests: Sequence[Json]) -> list[tuple[str, int]]:
    counts = Counter(map(result, tests))
    ordered = sorted(counts, key=lambda name: (_ORDER.get(name.partition(" (")[0], 0), name))
    return [(name, counts[name]) for name in ordered]


def totals(tests: Sequence[Json]) -> list[list[str]]:
    """How many node tests ended in each way."""
    own = [test for test in tests if operator(test)]
    counts = Counter((result(test), test["precision"]) for test in own)
    columns = _columns(own)
    rows = [[name, *(f"{counts[name, precision]:,}" for precision in columns)] for name, _ in _counted(own)]
    return [["node tests", *columns.values()], *rows] if rows else []


def matrix(tests: Sequence[Json]) -> Json | None:
    """For each operator and precision: the counts of its results, and whether any of them fails the run."""

    def cell(tests: Sequence[Json]) -> list[object]:
        return [_counted(tests), any(test["outcome"] in FAILURES for test in tests)]

    cells: dict[str, dict[str, list[Json]]] = {}
    for test in tests:
        if name := operator(test):
            cells.setdefault(name, {}).setdefault(test["precision"], []).append(test)
    columns = _columns(tests)
    rows = [[name, *(cell(own.get(precision, [])) for precision in columns)] for name, own in sorted(cells.items())]
    return {"columns": list(columns.items()), "rows": rows} if rows else None


def changes(before: Sequence[Json], after: Sequence[Json]) -> Iterator[str]:
    """A line for each operator whose node tests now end in another way."""
    old = {test["id"]: test["conformance"]["result"] for test in before if operator(test)}
    found: dict[tuple[str, str, str], Counter[str]] = {}
    for test in after:
        if (name := operator(test)) and old.get(test["id"], now := test["conformance"]["result"]) != now:
            found.setdefault((name, old[test["id"]], now), Counter())[_title(test["precision"])] += 1
    for (name, was, now), counts in sorted(found.items()):
        yield f"{name}: {was} -> {now} ({', '.join(f'{count} in {column}' for column, count in counts.items())})"
