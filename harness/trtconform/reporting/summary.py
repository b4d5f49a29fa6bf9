"""The terminal's view of the results."""

from collections import Counter
from collections.abc import Iterator, Sequence

from trtconform.plugins.plugin import BY_REFERENCE
from trtconform.reporting.environment import headline
from trtconform.reporting.results import NOT_RUN, Json, Results


def summarize(results: Results) -> Iterator[str]:
    yield headline(results.environment)
    yield from _grid([test for test in results.tests if test.get("workload")])
    notes = dict.fromkeys(note for test in results.tests for note in test.get("notes", ()))
    for title, lines in (
        ("note", list(notes)),
        ("plugins", plugin_lines(results.tests)),
        ("not checked", [*results.not_checked, *_reasons(results.tests, "skipped", NOT_RUN)]),
        ("expected to fail, and did", _reasons(results.tests, "xfailed")),
        ("golden written", results.golden_changes),
        ("orphan", results.orphans),
    ):
        yield from (f"{title}: {line}" for line in lines)


def plugin_lines(tests: Sequence[Json]) -> list[str]:
    names: dict[str, dict[str, None]] = {}
    for test in tests:
        for name, how in (each for build in test["builds"] for each in build.get("plugins", {}).items()):
            done = "built" if test["backend"] == "build only" else "ran"
            caveat = ", so its own code was not checked" if how == BY_REFERENCE else ", not run" * (done != "ran")
            names.setdefault(f"{done} {how}{caveat}", {})[name] = None
    return [f"{', '.join(own)}: {how}" for how, own in names.items()]


def _reasons(tests: Sequence[Json], *outcomes: str) -> list[str]:
    counts = Counter(test["message"] for test in tests if test["outcome"] in outcomes)
    return [f"{count} test{'s' * (count != 1)}: {why}" for why, count in counts.items()]


def _grid(tests: Sequence[Json]) -> Iterator[str]:
    counts = sorted({test["ranks"] for test in tests})
    rows = [["", "", *(f"{count} rank{'s' * (count != 1)}" for count in counts)]]
    for workload, precision in dict.fromkeys((test["workload"], test["precision"]) for test in tests):
        own = [test for test in tests if (test["workload"], test["precision"]) == (workload, precision)]
        rows.append([workload, precision or "", *(_cell([each for each in own if each["ranks"] == n]) for n in counts)])
    yield from aligned(rows) if tests else ()


def aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(text.ljust(width) for text, width in zip(row, widths, strict=True)).rstrip()


def _cell(tests: Sequence[Json]) -> str:
    if any(test["outcome"] in ("failed", "error") for test in tests):
        return "FAILED"
    passed = [test for test in tests if test["outcome"] == "passed"]
    headrooms = [check["headroom"] for test in passed for check in test["checks"] if check["passed"]]
    if headrooms:
        return f"ok, {min(headrooms):.0%} headroom"
    if passed:
        return "built, not run" if all(test["backend"] == "build only" for test in passed) else "ran, not judged"
    return tests[0]["outcome"] if tests else "-"
