"""The terminal's view of the results."""

from collections.abc import Iterator, Sequence

from trtconform.reporting import digest, operators
from trtconform.reporting.environment import headline
from trtconform.reporting.results import Json, Results


def summarize(results: Results) -> Iterator[str]:
    content = results.as_json()
    yield headline(results.environment)
    yield from aligned(digest.grid(results.tests))
    if totals := operators.totals(results.tests):
        yield from ("", *aligned(totals), "")
    if scaling := digest.times(content, only_ranks=True):  # pytest-benchmark's table has the rest
        yield from ("", *aligned(scaling), "")
    yield from (f"{title}: {line}" for title, line in digest.remarks(content))
    if results.gate:
        yield from gate_summary(results.gate)


def gate_summary(gate: Json) -> Iterator[str]:
    yield from (f"{level}: {line}" for level, line in digest.gate_lines(gate))
    yield f"gate: {gate['verdict']}, with the times of {digest.plural(len(gate['timings']), 'benchmark')} compared"


def aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(text.ljust(width) for text, width in zip(row, widths, strict=True)).rstrip()
