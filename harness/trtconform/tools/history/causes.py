"""A step or a creep in words: how far, when, and what else changed then."""

from collections.abc import Iterator
from datetime import UTC
from typing import NamedTuple

from trtconform._util.plurals import plural
from trtconform.graph import revision
from trtconform.reporting.environment import differences
from trtconform.tools.history.entries import Entry
from trtconform.tools.history.series import Series
from trtconform.tools.history.setups import Track
from trtconform.tools.history.shifts import STEP, Shift

UNKNOWN = "nothing that the runs record"
_SHORT_ID = 8


class Finding(NamedTuple):
    """The shifts that one model made between the same two runs."""

    model: str
    when: str
    moves: list[tuple[bool, str]]
    """Each with whether it is for the worse."""
    causes: list[str]


def when(run: Entry) -> str:
    """Its time in UTC, and its commit."""
    return f"{run.started.astimezone(UTC):%Y-%m-%d %H:%M}" + (f" ({_commit(run)})" if run.commit else "")


def span(track: Track) -> str:
    """How many runs it has, and from when to when."""
    ends = dict.fromkeys(map(when, (track.runs[0], track.runs[-1])))
    return f"{plural(len(track.runs), 'run')}, {' to '.join(ends)}"


def remarks(track: Track) -> Iterator[str]:
    """What the charts cannot show: tests that last failed, and figures with too few runs to tell a shift."""
    failing: dict[str, dict[str, bool]] = {}
    for run in track.runs:
        for name, model in run.models.items():
            failing.setdefault(name, {}).update({test: figures.failed for test, figures in model.tests.items()})
    for name, tests in failing.items():
        if failed := [test for test, has_failed in tests.items() if has_failed]:
            yield f"{name}: failed when last run: {', '.join(failed)}"
    short = sum(len(series.values) < 2 * series.kind.rule.runs for series in track.series)
    if short < len(track.series) and not any(series.shifts for series in track.series):
        yield f"no step and no creep in {plural(len(track.series) - short, 'figure')}"
    if short:
        yield f"too few runs to tell a step in {plural(short, 'figure')}"


def findings(track: Track) -> list[Finding]:
    """The newest first."""
    found: dict[tuple[str, str, str, str], Finding] = {}
    shifts = [(series, shift) for series in track.series for shift in series.shifts]
    for series, shift in sorted(shifts, key=lambda pair: pair[0].runs[pair[1].end].started, reverse=True):
        first = series.runs[shift.start]
        last = series.runs[shift.end]
        time = f"a step at {when(last)}" if shift.kind == STEP else f"a creep from {when(first)} to {when(last)}"
        finding = found.setdefault((series.model, shift.kind, first.id, last.id), Finding(series.model, time, [], []))
        finding.moves.append((series.is_worse(shift), f"{series.test}: {size_of(series, shift)}"))
        finding.causes.extend(cause for cause in _causes(series, shift) if cause not in finding.causes)
    return list(found.values())


def size_of(series: Series, shift: Shift) -> str:
    """As in ``latency 1.00 ms -> 1.20 ms (+20%)``."""
    kind = series.kind
    size = f"{shift.after - shift.before:+.3g}"
    if kind.least is not None:
        ratio = shift.after / shift.before
        size = f"{ratio:,.1f}×" if ratio >= 2 else f"{ratio - 1:+.0%}"
        if shift.kind != STEP:
            runs = shift.end - shift.start
            size += f", {ratio ** (1 / max(runs, 1)) - 1:+.1%} a run over {plural(runs, 'run')}"
    levels = [shift.before, shift.after]
    for side, position in enumerate((shift.start, shift.end)):
        if kind.least is not None and series.values[position] < kind.least:
            levels[side] = series.values[position]
            size = "from almost nothing" if side == 0 else "to almost nothing"
    return f"{kind.name} {' -> '.join(map(kind.show, levels))} ({size})"


def _causes(series: Series, shift: Shift) -> Iterator[str]:
    first = series.runs[shift.start]
    last = series.runs[shift.end]
    before, after = (run.models[series.model].revision for run in (first, last))
    if before and after:
        old, new = ({"quantization": series.figures(position).quantization} for position in (shift.start, shift.end))
        yield from revision.changes(before.model_dump() | old, after.model_dump() | new)
    samples = {series.figures(position).samples for position in (shift.start, shift.end)}
    if len(samples - {""}) > 1:
        yield "the samples or shapes changed"
    yield from differences(first.environment.model_dump(), last.environment.model_dump())
    if first.commit and last.commit and first.commit.id != last.commit.id:
        subject = f", up to {last.commit.subject!r}" if last.commit.subject else ""
        yield f"commits {first.commit.id[:_SHORT_ID]}..{last.commit.id[:_SHORT_ID]}{subject}"
    if any(run.commit and run.commit.modified for run in (first, last)):
        yield "files with changes that were not committed"


def _commit(run: Entry) -> str:
    assert run.commit is not None
    return run.commit.id[:_SHORT_ID] + (", modified" if run.commit.modified else "")
