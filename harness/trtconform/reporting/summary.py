"""The terminal's view of the results."""

import itertools
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence

from trtconform._util.plurals import plural
from trtconform.reporting import checklist_table, dataset_views, digest, operators
from trtconform.reporting.environment import headline
from trtconform.reporting.results import FAILURES, Json, Results
from trtconform.reporting.tables import aligned

_MOST_ROWS = 9
_MOST_REMARKS = {digest.NOTE: 3, digest.NOT_CHECKED: 6}
_LONGEST_REASON = 140


def summarize(
    results: Results, *, verbose: bool = False, benchmarks: bool = False, color: bool | None = None
) -> Iterator[str]:
    """The lines that end a run. They fit one screen, unless they are `verbose`.

    `benchmarks` says that pytest-benchmark prints its tables, to which this adds scaling and bandwidth.
    """
    content = results.as_json()
    yield headline(results.environment)
    yield from aligned(digest.grid(results.tests) if verbose else _short_grid(results.tests), color=color)
    if verbose and (totals := operators.totals(results.tests)):
        yield from ("", *aligned(totals, color=color), "")
    elif counts := Counter(operators.result(test) for test in results.tests if operators.operator(test)):
        yield f"node tests: {', '.join(f'{count:,} {result}' for result, count in counts.most_common())}"
    if streamed := dataset_views.table(results.tests):
        yield from ("", *aligned(streamed, color=color), *dataset_views.lines(results.tests), "")
    times = digest.times(content, only_ranks=benchmarks)
    if len(times) > 1 + _MOST_ROWS and not (verbose or benchmarks):
        yield f"timed: {plural(len(times) - 1, 'benchmark')}; -v or --benchmark-only shows their times"
    elif times:
        yield from ("", *aligned(times, color=color), "")
    remarks = digest.remarks(content) if verbose else _short_remarks(content)
    yield from (f"{title}: {line}" for title, line in remarks)
    for test in results.tests if verbose else ():
        if test["outcome"] in FAILURES:
            yield from (f"{digest.short_id(test)}: {line}" for line in checklist_table.details(test))
    if results.gate:
        yield from gate_summary(results.gate)


def _short_grid(tests: Sequence[Json]) -> digest.Table:
    """Of many workloads, those without a failure share their rows, which show the worst figures."""
    if len(whole := digest.grid(tests)) <= 1 + _MOST_ROWS:
        return whole
    failed = {test["workload"] for test in tests if test["outcome"] in FAILURES}
    others = [test for test in tests if test["workload"] and test["workload"] not in failed]
    title = f"worst of {plural(len({test['workload'] for test in others}), 'workload')}"
    folded = [test | {"workload": title} for test in others if test["outcome"] != "xfailed"]
    return digest.grid([*(test for test in tests if test["workload"] in failed), *folded])


def _short_remarks(results: Json) -> Iterator[tuple[str, str]]:
    for title, group in itertools.groupby(digest.remarks(results), key=lambda remark: remark[0]):
        lines = [line for _, line in group]
        most = _MOST_REMARKS.get(title, len(lines))
        if title == digest.EXPECTED and len(lines) > 1:
            count = sum(test["outcome"] == "xfailed" for test in results["tests"])
            lines = [f"{plural(count, 'test')}, for {len(lines)} reasons; -v shows them"]
        elif len(lines) > most + 1:
            lines[most:] = [f"{len(lines) - most} more; -v shows them"]
        if title == digest.NOT_CHECKED:
            lines = [textwrap.shorten(line, _LONGEST_REASON) for line in lines]
        yield from ((title, line) for line in lines)


def gate_summary(gate: Json) -> Iterator[str]:
    """The gate's findings, and its verdict."""
    yield from (f"{level}: {line}" for level, line in digest.gate_lines(gate))
    yield f"gate: {gate['verdict']}, with the times of {plural(len(gate['timings']), 'benchmark')} compared"
