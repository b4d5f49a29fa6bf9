"""The results for a pull request or a job summary."""

import re
from collections.abc import Iterable, Iterator

from trtconform.reporting import before_after, dataset_views, digest, operators
from trtconform.reporting.environment import run_headline
from trtconform.reporting.results import FAILURES, Json, cause

_MOST_BYTES = 60_000
"""GitHub takes a comment of 65,536 characters."""
_MOST_ROWS = 60
_MOST_FAILURES = 10


def plain(text: str) -> str:
    """Text that makes no markup, link, mention or table cell."""
    escaped = re.sub(r"[\\`*_\[\]<>|~&$#!]", r"\\\g<0>", " ".join(text.split()))
    return re.sub(r"@(?=\w)|:(?=//|\w+:)|(?<=www)\.", "\\g<0>\u200b", escaped)


def block(text: str) -> str:
    """A code block that no text can end early."""
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}text\n{text}\n{fence}"


def table(rows: digest.Table) -> str:
    """The first rows of a table."""
    lines = [f"| {' | '.join(map(plain, row))} |" for row in rows[: 1 + _MOST_ROWS]]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]]) + _more(len(rows) - 1 - _MOST_ROWS)


def _more(count: int) -> str:
    return f"\n\nreport.html has {count:,} more." if count > 0 else ""


def _listed(lines: Iterable[tuple[str, str]]) -> str:
    items = [f"- **{title}**: {plain(line[:400])}" for title, line in lines]
    return "\n".join(items[:_MOST_ROWS]) + _more(len(items) - _MOST_ROWS)


def _parts(results: Json) -> Iterator[str]:
    yield f"## trtconform: {digest.verdict(results)}"
    yield plain(f"{digest.tally(results)}; {run_headline(results)}.")
    if gate := results.get("gate"):
        yield from (f"### Gate: {gate['verdict']}", _listed(digest.gate_lines(gate)))
    if failures := [test for test in results["tests"] if test["outcome"] in FAILURES]:
        yield "### Failures"
        for test in failures[:_MOST_FAILURES]:
            yield f"**{plain(test['id'])}**\n\n" + block(
                "\n\n".join(filter(None, [cause(test)[:1500], test.get("rerun")]))
            )
        yield _more(len(failures) - _MOST_FAILURES).strip()
    if grid := digest.grid(results["tests"]):
        yield from ("### Results", table([grid[0], *sorted(grid[1:], key=lambda row: "FAILED" not in row[2:])]))
    if streamed := dataset_views.table(results["tests"]):
        yield from ("### Datasets", table(streamed), *map(plain, dataset_views.lines(results["tests"])))
    if gate and (accuracy := before_after.table(gate)):
        yield from ("### Accuracy against the baseline", table(accuracy))
    if totals := operators.totals(results["tests"]):
        yield from ("### Operators", table(totals))
    yield _listed(digest.remarks(results))
    if times := digest.times(results):
        yield from ("### Latency", table(times))


def render(results: Json) -> str:
    """The text of summary.md."""
    text = ""
    for part in filter(None, _parts(results)):
        if len((text + part).encode(errors="replace")) > _MOST_BYTES:
            return f"{text}report.html has the rest.\n"
        text += f"{part}\n\n"
    return text[:-1]
