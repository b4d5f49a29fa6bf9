"""The history for a terminal."""

from collections.abc import Iterator, Sequence

import numpy as np

from trtconform._util.plurals import plural
from trtconform.reporting.tables import aligned
from trtconform.tools.history import causes
from trtconform.tools.history.series import Series
from trtconform.tools.history.setups import Track

_BARS = "▁▂▃▄▅▆▇█"
_MOST_BARS = 30
_MOST_ROWS = 40
_MOST_FINDINGS = 12


def lines(track: Track, *, verbose: bool) -> Iterator[str]:
    """A row for each figure, and then its steps and creeps. Of many figures, only those that have shifted."""
    yield f"{track.title}: {causes.span(track)}"
    shown = track.series
    if len(shown) > _MOST_ROWS and not verbose:
        shown = [series for series in shown if series.shifts][:_MOST_ROWS]
    if shown:
        yield from ("", *aligned([["model", "test", "figure", "first", "last", "runs"], *map(_row, shown)]))
    if hidden := len(track.series) - len(shown):
        yield f"{plural(hidden, 'more figure')}; -v shows them"
    yield ""
    findings = causes.findings(track)
    for finding in findings if verbose else findings[:_MOST_FINDINGS]:
        yield f"{finding.model}: {finding.when}"
        yield from (f"  {'worse' if is_worse else 'better'}: {text}" for is_worse, text in finding.moves)
        yield f"  changed: {'; '.join(finding.causes) or causes.UNKNOWN}"
    if len(findings) > _MOST_FINDINGS and not verbose:
        yield f"{len(findings) - _MOST_FINDINGS:,} earlier ones; -v shows them"
    yield from causes.remarks(track)
    yield ""


def _row(series: Series) -> list[str]:
    return [
        series.model,
        series.test,
        series.kind.name,
        series.kind.show(series.values[0]),
        series.latest,
        _bars(series),
    ]


def _bars(series: Series) -> str:
    values: Sequence[float] = series.values
    if len(values) > _MOST_BARS:
        values = [float(np.median(part)) for part in np.array_split(np.asarray(values), _MOST_BARS)]
    low, high = series.extent
    return "".join(_BARS[round((value - low) / (high - low) * (len(_BARS) - 1))] for value in values)
