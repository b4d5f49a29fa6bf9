"""What all views of the results show, as text."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from trtconform._util.percent import by_part
from trtconform._util.plurals import plural
from trtconform.model.result import BUILD_ONLY, BY_REFERENCE, SHARDING_NOT_CHECKED
from trtconform.reporting import evidence, loss_views, model_names, operators
from trtconform.reporting.results import FAILURES, NOT_RUN, Json, result_of
from trtconform.status import Status

Table = list[list[str]]
"""With its header first; empty if it has no rows."""
NOTE = "note"
NOT_CHECKED = "not checked"
EXPECTED = "expected to fail, and did"
FLOATS = ("fp32", "tf32", "fp16", "bf16")
_SWAMPED = 2.0
"""Times the error of the whole output."""


def duration(seconds: float) -> str:
    """With three digits and a unit."""
    scale, unit = next((step for step in ((1.0, "s"), (1e-3, "ms")) if seconds >= step[0]), (1e-6, "µs"))
    decimals = max(0, 3 - len(str(int(seconds / scale))))
    return f"{seconds / scale:.{decimals}f} {unit}"


def relative_error(error: float) -> str:
    """With two digits, as in ``3.1e-04``."""
    return f"{error:.1e}" if error else "0"


def verdict(results: Json) -> str:
    """In a few words. A run in which no test of trtconform's passed has not passed."""
    tests = results["tests"]
    if not results["finished"]:
        return "did not finish"
    if results["exit_code"] == 1 or any(test["outcome"] in FAILURES for test in tests):
        return "failed"
    if results.get("gate") and results["gate"]["verdict"] != "passed":
        return results["gate"]["verdict"]
    if evidence.checked(tests):
        return "passed"
    return "only known issues" if evidence.checked(tests, ("xfailed",)) else "checked nothing"


def tally(results: Json) -> str:
    """How many tests have each outcome."""
    counts = Counter(test["outcome"] for test in results["tests"])
    return ", ".join(f"{count:,} {outcome}" for outcome, count in counts.most_common()) or "no tests"


def used_columns(rows: Table) -> Table:
    """Without the columns that have only a header."""
    used = [column for column in zip(*rows, strict=True) if any(column[1:])]
    return [list(row) for row in zip(*used, strict=True)]


def grid(tests: Sequence[Json]) -> Table:
    """A row for each workload and precision, and a column for each rank count."""
    workloads: dict[str, dict[str, list[Json]]] = {}
    for test in tests:
        if test.get("workload"):
            workloads.setdefault(test["workload"], {}).setdefault(test["precision"] or "", []).append(test)
    counts = sorted({test["ranks"] for test in tests if test.get("workload")})
    rows = [
        [workload, precision, *(_cell([test for test in own if test["ranks"] == count]) for count in counts)]
        for workload, precisions in workloads.items()
        for precision, own in precisions.items()
    ]
    return [["", "", *(plural(count, "rank") for count in counts)], *rows] if rows else []


def _cell(tests: Sequence[Json]) -> str:
    if any(test["outcome"] in FAILURES for test in tests):
        return "FAILED"
    known = sum(test["outcome"] == "xfailed" for test in tests)
    if known and len(tests) > known:
        return f"{_cell([test for test in tests if test['outcome'] != 'xfailed'])}; {known} known to fail"
    passed = [test for test in tests if test["outcome"] == "passed"]
    if any(map(evidence.judged, passed)):
        builds = [build for test in passed for build in test["builds"]]
        words = ["ok as copies" if builds and all(build.get("copy") for build in builds) else "ok"]
        if any(test.get("sharding") == SHARDING_NOT_CHECKED for test in passed):
            words.append("sharding not checked")
        if (error := evidence.error(*passed)) is not None:
            words.append(f"error {relative_error(error)}")
        if (headroom := evidence.headroom(*passed)) is not None:
            words.append(f"{headroom:.0%} headroom")
        return ", ".join(words)
    if passed:
        return "built, not run" if all(test["backend"] == BUILD_ONLY for test in passed) else "ran, not judged"
    return tests[0]["outcome"] if tests else "-"


def timed(tests: Sequence[Json]) -> list[Json]:
    """The time of a wrong answer is no result."""
    return [test for test in tests if test["timing"] and test["outcome"] == "passed"]


def family(test: Json) -> str:
    """Its id without the rank count."""
    return re.sub(r"(?<=[\[-])\d+ranks?(?=[\]-])", "", test["id"])


def add_scaling(tests: Sequence[Json]) -> None:
    """Give each timing on several ranks its ``speedup`` over the same test on one."""
    alone = {family(test): test["timing"]["median"] for test in timed(tests) if test["ranks"] == 1}
    for test in timed(tests):
        if test["ranks"] > 1 and family(test) in alone:
            test["timing"]["speedup"] = alone[family(test)] / test["timing"]["median"]


def is_shared(test: Json) -> bool:
    """Whether the ranks of a timed test share a GPU or CPU."""
    return bool(test["shared_gpu"] or test["timing"].get("shared"))


def short_id(test: Json) -> str:
    """Without its file, unless that is a case file; and with its folder, if that is part of its model's name."""
    if (folder := model_names.folder_of(test)) and f"{test['workload']}/".startswith(f"{folder}/"):
        return test["id"]
    return test["id"].rpartition("/" if ".toml::" in test["id"] else "::")[2]


def times(results: Json, *, only_ranks: bool = False) -> Table:
    """A row for each benchmark or, with `only_ranks`, for each on several ranks."""
    changes = (results.get("gate") or {}).get("timings", {})
    rows = [["benchmark", "median", "p99", "against baseline", "speedup", "algorithm GB/s", "bus GB/s", "remarks"]]
    for test in timed(results["tests"]):
        if only_ranks and test["ranks"] == 1:
            continue
        timing = test["timing"]
        change = changes.get(test["id"])
        bandwidth = timing.get("bandwidth")
        rows.append(
            [
                short_id(test),
                duration(timing["median"]),
                duration(timing["p99"]) if "p99" in timing and not only_ranks else "",
                f"{change['ratio'] - 1:+.1%} ({change['low'] - 1:+.0%} to {change['high'] - 1:+.0%})" if change else "",
                f"{timing['speedup']:.3g}×" if "speedup" in timing else "",
                *(f"{bandwidth[kind] / 1e9:.3g}" if bandwidth else "" for kind in ("algorithm", "bus")),
                "; ".join(_timing_remarks(test)),
            ]
        )
    return used_columns(rows)


def _timing_remarks(test: Json) -> Iterator[str]:
    if "past" in (timing := test["timing"]):
        yield f"batch {timing['batch']}, past {timing['past']}: {timing['items_per_second']:,.0f} tokens a second"
    if is_shared(test):
        yield "ranks share a GPU or CPU"
    if not evidence.judged(test):
        yield "not judged"
    if throttled := (test["timing"].get("clocks") or {}).get("throttled"):
        yield f"throttled by {', '.join(throttled)}"


def remarks(results: Json) -> Iterator[tuple[str, str]]:
    """Each with its title."""
    tests = results["tests"]
    for title, lines in (
        ("cost of quantizing", list(loss_views.lines(tests))),
        (NOTE, notes(tests)),
        ("plugins", plugin_lines(tests)),
        (NOT_CHECKED, list(_not_checked(results))),
        (EXPECTED, _reasons(tests, "xfailed")),
        ("known issue that names no test", results.get("unmatched_issues", [])),
        ("golden written", results["golden_changes"]),
        ("orphan", results["orphans"]),
    ):
        yield from ((title, line) for line in lines)


def notes(tests: Sequence[Json]) -> list[str]:
    """The tests' own notes, and one line for all that converting to a precision has changed or spared."""
    lines = model_names.shared_notes(tests)
    lines += dict.fromkeys(line for test in tests for line in _swamped_errors(test))
    parts = []
    for precision in dict.fromkeys(test["precision"] for test in tests):
        builds = [build for test in tests if test["precision"] == precision for build in test["builds"]]
        if changes := list(_conversion_changes(builds)):
            parts.append(f"in {precision}, {', '.join(changes[:-1])}{' and ' * (len(changes) > 1)}{changes[-1]}")
    if parts:
        lines.append(f"{'; '.join(parts)}; results.json names them")
    return lines


def _swamped_errors(test: Json) -> Iterator[str]:
    """For an output that passed, where large values make its one error say little. A failure has its own line."""
    checks = [check for check in evidence.of_values(test) if check.get("parts") and check["passed"]]
    worst = {check["output"]: check for check in sorted(checks, key=lambda check: max(check["parts"].values()))}
    for output, check in worst.items():
        if max(check["parts"].values()) > _SWAMPED * (check["error"] or 0):
            yield f"{test['workload']} in {test['precision']}: output {output!r} is {by_part(check['parts'])}"


def _conversion_changes(builds: Sequence[Json]) -> Iterator[str]:
    for key, change in (("clamped", "clamped to the type's range"), ("flushed", "flushed to zero")):
        if constants := {(build.get("case"), name) for build in builds for name in build.get(key, ())}:
            yield f"{plural(len(constants), 'constant')} had values {change}"
    kept: dict[str, set[object]] = {}
    for build in builds:
        for reason, labels in build.get("kept_fp32", {}).items():
            kept.setdefault(reason, set()).update((build.get("case"), label) for label in labels)
    for reason, nodes in kept.items():
        yield f"{plural(len(nodes), 'node')} stayed in fp32 for {reason}"


def plugin_lines(tests: Sequence[Json]) -> list[str]:
    """How each plugin was built or run."""
    names: dict[str, dict[str, None]] = {}
    for test in tests:
        done = "built" if test["backend"] == BUILD_ONLY else "ran"
        for name, how in (plugin for build in test["builds"] for plugin in build.get("plugins", {}).items()):
            text = f"{done} {how}"
            if how == BY_REFERENCE:
                text += ", so its own code was not checked"
            elif done == "built":
                text += ", not run"
            names.setdefault(text, {})[name] = None
    return [f"{', '.join(own)}: {text}" for text, own in names.items()]


def _not_checked(results: Json) -> Iterator[str]:
    tests = results["tests"]
    yield from results["not_checked"]
    if built := sum(result_of(test) == Status.BUILT for test in tests):
        yield f"the outputs of {plural(built, 'graph')}, which {results['environment'].get('tensorrt')} only built"
    if unjudged := sum(not evidence.judged(test) for test in timed(tests)):
        yield f"the outputs of {plural(unjudged, 'benchmark')}"
    # The node tests have too many reasons for a line each.
    skipped = [test for test in tests if operators.operator(test) and test["outcome"] == "skipped"]
    for result, count in Counter(map(operators.result, skipped)).items():
        yield f"{plural(count, 'node test')}: {result}; report.html has the reasons"
    yield from _reasons([test for test in tests if not operators.operator(test)], "skipped", NOT_RUN)


def _reasons(tests: Sequence[Json], *outcomes: str) -> list[str]:
    counts = Counter(test["message"] for test in tests if test["outcome"] in outcomes)
    return [f"{plural(count, 'test')}: {why}" for why, count in counts.most_common()]


def gate_lines(gate: Json) -> Iterator[tuple[str, str]]:
    """Findings that many tests share take one line."""
    alike: dict[tuple[str, str], list[str | None]] = {}
    for finding in gate["findings"]:
        alike.setdefault((finding["level"], finding["text"]), []).append(finding["test"])
    for (level, text), tests in alike.items():
        if len(tests) > 3:
            yield level, f"{tests[0]} and {len(tests) - 1:,} more: {text}"
        else:
            yield from ((level, f"{test}: {text}" if test else text) for test in tests)
    yield from (("changed", line) for line in gate["changes"])
