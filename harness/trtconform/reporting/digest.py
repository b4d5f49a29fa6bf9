"""What all views of the results show, as text."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from trtconform.plugins.plugin import BY_REFERENCE
from trtconform.reporting import operators
from trtconform.reporting.results import FAILURES, NOT_RUN, Json, result_of
from trtconform.status import Status

Table = list[list[str]]
"""With its header first; empty if it has no rows."""


def plural(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"


def duration(seconds: float) -> str:
    scale, unit = next((each for each in ((1.0, "s"), (1e-3, "ms")) if seconds >= each[0]), (1e-6, "µs"))
    return f"{seconds / scale:.{max(0, 3 - len(str(int(seconds / scale))))}f} {unit}"


def verdict(results: Json) -> str:
    """In one word or two. A run that judged nothing has not passed."""
    tests = results["tests"]
    if not results["finished"]:
        return "did not finish"
    if results["exit_code"] == 1 or any(test["outcome"] in FAILURES for test in tests):
        return "failed"
    if results.get("gate") and results["gate"]["verdict"] != "passed":
        return results["gate"]["verdict"]
    return "passed" if any(test["outcome"] == "passed" for test in tests) else "checked nothing"


def tally(results: Json) -> str:
    return ", ".join(
        f"{count:,} {outcome}" for outcome, count in Counter(t["outcome"] for t in results["tests"]).most_common()
    )


def headroom(test: Json) -> float | None:
    return min((each["headroom"] for each in test["checks"] if each["passed"]), default=None)


def grid(tests: Sequence[Json]) -> Table:
    cells: dict[tuple[str, str], dict[int, list[Json]]] = {}
    for test in tests:
        if test.get("workload"):
            cells.setdefault((test["workload"], test["precision"] or ""), {}).setdefault(test["ranks"], []).append(test)
    counts = sorted({count for own in cells.values() for count in own})
    first = {workload: at for at, workload in enumerate(dict.fromkeys(workload for workload, _ in cells))}
    rows = [
        [*key, *(_cell(cells[key].get(count, [])) for count in counts)]
        for key in sorted(cells, key=lambda k: first[k[0]])
    ]
    return [["", "", *(plural(count, "rank") for count in counts)], *rows] if rows else []


def _cell(tests: Sequence[Json]) -> str:
    if any(test["outcome"] in FAILURES for test in tests):
        return "FAILED"
    known = sum(test["outcome"] == "xfailed" for test in tests)
    if known and len(tests) > known:
        return f"{_cell([test for test in tests if test['outcome'] != 'xfailed'])}; {known} known to fail"
    passed = [test for test in tests if test["outcome"] == "passed"]
    if headrooms := [each for each in map(headroom, passed) if each is not None]:
        return f"ok, {min(headrooms):.0%} headroom"
    if passed:
        return "built, not run" if all(test["backend"] == "build only" for test in passed) else "ran, not judged"
    return tests[0]["outcome"] if tests else "-"


def timed(tests: Sequence[Json]) -> list[Json]:
    """The time of a wrong answer is no result."""
    return [test for test in tests if test["timing"] and test["outcome"] == "passed"]


def family(test: Json) -> str:
    """Its id without the rank count."""
    return re.sub(r"(?<=[\[-])\d+ranks?(?=[\]-])", "", test["id"])


def add_scaling(tests: Sequence[Json]) -> None:
    alone = {family(test): test["timing"]["median"] for test in timed(tests) if test["ranks"] == 1}
    for test in timed(tests):
        if test["ranks"] > 1 and family(test) in alone:
            test["timing"]["speedup"] = alone[family(test)] / test["timing"]["median"]


def is_shared(test: Json) -> bool:
    return bool(test["shared_gpu"] or test["timing"].get("shared"))


def short_id(test: Json) -> str:
    return test["id"].rpartition("::")[2] if "::test_latency[" not in test["id"] else test["id"].rpartition("/")[2]


def times(results: Json, *, only_ranks: bool = False) -> Table:
    changes, rows = (results.get("gate") or {}).get("timings", {}), []
    for test in timed(results["tests"]):
        timing, change = test["timing"], changes.get(test["id"])
        moved = timing.get("bandwidth")
        throttled = (timing.get("clocks") or {}).get("throttled")
        remarks = ["ranks share a GPU or CPU"] * is_shared(test) + ["not judged"] * (not test["checks"])
        remarks += [f"throttled by {', '.join(throttled)}"] if throttled else []
        if test["ranks"] > 1 or not only_ranks:
            rows.append(
                [
                    short_id(test),
                    duration(timing["median"]),
                    duration(timing["p99"]) if "p99" in timing and not only_ranks else "",
                    f"{change['ratio'] - 1:+.1%} ({change['low'] - 1:+.0%} to {change['high'] - 1:+.0%})"
                    if change
                    else "",
                    f"{timing['speedup']:.3g}×" if "speedup" in timing else "",
                    *(f"{moved[kind] / 1e9:.3g}" if moved else "" for kind in ("algorithm", "bus")),
                    "; ".join(remarks),
                ]
            )
    header = ["benchmark", "median", "p99", "against baseline", "speedup", "algorithm GB/s", "bus GB/s", "remarks"]
    used = [at for at in range(len(header)) if any(row[at] for row in rows)]
    return [[row[at] for at in used] for row in (header, *rows)] if rows else []


def remarks(results: Json) -> Iterator[tuple[str, str]]:
    """Each with its title."""
    tests = results["tests"]
    others = [test for test in tests if not operators.operator(test)]
    built = sum(result_of(test) == Status.BUILT for test in tests)
    builder = results["environment"].get("tensorrt")
    unjudged = sum(not test["checks"] for test in timed(tests))
    for title, lines in (
        ("note", list(dict.fromkeys(note for test in tests for note in test["notes"]))),
        ("plugins", plugin_lines(tests)),
        ("not checked", [*results["not_checked"], *_reasons(others, "skipped", NOT_RUN), *_refusals(tests)]),
        ("not checked", [f"the outputs of {plural(unjudged, 'benchmark')}"] * bool(unjudged)),
        ("not checked", [f"the outputs of {plural(built, 'graph')}, which {builder} only built"] * bool(built)),
        ("expected to fail, and did", _reasons(tests, "xfailed")),
        ("known issue that names no test", results.get("unmatched_issues", [])),
        ("golden written", results["golden_changes"]),
        ("orphan", results["orphans"]),
    ):
        yield from ((title, line) for line in lines)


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
    return [f"{plural(count, 'test')}: {why}" for why, count in counts.items()]


def _refusals(tests: Sequence[Json]) -> list[str]:
    """The node tests have too many reasons for a line each."""
    skipped = Counter(
        operators.result(test) for test in tests if operators.operator(test) and test["outcome"] == "skipped"
    )
    return [f"{plural(count, 'node test')}: {result}; report.html has the reasons" for result, count in skipped.items()]


def gate_lines(gate: Json) -> Iterator[tuple[str, str]]:
    """Findings that many tests share take one line."""
    alike: dict[tuple[str, str], list[str | None]] = {}
    for each in gate["findings"]:
        alike.setdefault((each["level"], each["text"]), []).append(each["test"])
    for (level, text), tests in alike.items():
        if len(tests) > 3:
            yield level, f"{tests[0]} and {len(tests) - 1:,} more: {text}"
        else:
            yield from ((level, f"{test}: {text}" if test else text) for test in tests)
    yield from (("changed", line) for line in gate["changes"])
