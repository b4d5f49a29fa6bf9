"""The terminal's view of one model's results."""

from collections.abc import Iterator

from trtconform.model.checklist import Subject
from trtconform.reporting import (
    checklist_table,
    dataset_views,
    decoding_table,
    digest,
    evidence,
    kernel_views,
    loss_views,
)
from trtconform.reporting.environment import run_headline
from trtconform.reporting.results import FAILURES, Json, cause
from trtconform.reporting.tables import aligned
from trtconform.status import Status


def tabulate(results: Json, title: str, *, verbose: bool = False) -> Iterator[str]:
    """The lines that ``trtconform check`` prints: a row for each precision and rank count, and then the failures."""
    tests = results["tests"]
    yield from (title, run_headline(results))
    builds = {(test["precision"], test["ranks"]): test for test in tests if "::test_builds" in test["id"]}
    rows = [
        ["precision", "ranks", "outputs", "RMS error", "headroom", "kernels", "sharding", "loss", "TensorRT's builder"]
    ]
    for test in tests:
        if "::test_builds" in test["id"]:
            continue
        error = evidence.error(test)
        headroom = evidence.headroom(test) if test["outcome"] == "passed" else None
        build = builds.get((test["precision"], test["ranks"]))
        rows.append(
            [
                test["precision"],
                str(test["ranks"]),
                _word(test, "passed"),
                "" if error is None else digest.relative_error(error),
                "" if headroom is None else f"{headroom:.0%}",
                kernel_views.cell(test),
                test["sharding"] or "",
                loss_views.cell(test),
                _word(build, "built, not run") if build else "",
            ]
        )
    yield from ("", *aligned(digest.used_columns(rows)), "")
    yield from decoding_table.table(tests)
    if streamed := dataset_views.table(tests):
        yield from (*aligned([row[1:] for row in streamed]), *dataset_views.lines(tests), "")
    problems: dict[str, list[Json]] = {}
    for test in tests:
        if test["outcome"] != "passed":  # the command that comes next may name the precision
            problems.setdefault(cause(test).replace(f"--precision {test['precision']}", ""), []).append(test)
    for alike in problems.values():
        yield f"{', '.join(dict.fromkeys(test['precision'] for test in alike))}: {cause(alike[0])}\n"
    yield from (f"{subject}: {cost}\n" for subject, cost in loss_views.by_workload(tests))
    if verbose:
        yield from checklist_table.lines(tests)
    yield from (f"oracle: {oracle}" for oracle in dict.fromkeys(test["oracle"] for test in tests) if oracle)
    yield from (f"plugins: {line}" for line in digest.plugin_lines(tests))
    yield from (f"note: {note}" for note in digest.notes(tests))


def _has_right_outputs(test: Json) -> bool:
    """Whether all that it fails for is its loss or a metric. Those have columns of their own."""
    subjects = {check["subject"] for check in test["checks"] if not check["passed"]}
    return bool(subjects) and subjects <= {Subject.LOSS, Subject.METRIC}


def _word(test: Json, passed: str) -> str:
    is_excessive = (test["error"] or {}).get("failure") == Status.EXCESSIVE_LOSS
    if (is_excessive or test.get("metrics")) and _has_right_outputs(test):
        return passed
    if test["outcome"] in FAILURES:
        return "not judged" if (test["error"] or {}).get("failure") == Status.NOT_JUDGED else "FAILED"
    return passed if test["outcome"] == "passed" else test["outcome"]
