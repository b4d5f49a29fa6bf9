"""The history as one HTML page that needs nothing else, not even a script."""

import itertools
from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path
from string import Template

from trtconform import reporting
from trtconform.reporting import digest
from trtconform.tools.history import causes
from trtconform.tools.history.series import Series
from trtconform.tools.history.setups import NO_VERDICT, Track
from trtconform.tools.history.shifts import STEP

_WIDTH, _HEIGHT = 340, 116
_LEFT, _RIGHT, _TOP, _BOTTOM = 66, 334, 8, 96
"""The edges of a chart's plot."""
_MOST_OPEN = 8
"""Of more models, those without a shift start closed."""


def render(tracks: Sequence[Track], side_by_side: digest.Table) -> str:
    """The text of history.html."""
    parts = [part for track in tracks for part in _track(track)]
    if side_by_side:
        parts += ["<h2>Side by side</h2>", f'<p class="faint">{NO_VERDICT}</p>', _table(side_by_side)]
    return Template(Path(__file__).with_name("page.html").read_text(encoding="utf-8")).substitute(
        style=Path(reporting.__file__).with_name("page.css").read_text(encoding="utf-8"), body="\n".join(parts)
    )


def _track(track: Track) -> Iterator[str]:
    yield f'<h2>{escape(track.title)}</h2><p class="faint">{escape(causes.span(track))}</p><ul>'
    for finding in causes.findings(track):
        yield f"<li><b>{escape(finding.model)}</b>: {escape(finding.when)}<ul>"
        for is_worse, text in finding.moves:
            yield f'<li><span class="{_tone(is_worse)}">{"worse" if is_worse else "better"}</span>: {escape(text)}</li>'
        yield f'<li class="faint">changed: {escape("; ".join(finding.causes) or causes.UNKNOWN)}</li></ul></li>'
    yield from (f'<li class="unsure">{escape(line)}</li>' for line in causes.remarks(track))
    yield "</ul>"
    models = {name: list(own) for name, own in itertools.groupby(track.series, lambda series: series.model)}
    for name, own in models.items():
        is_open = len(models) <= _MOST_OPEN or any(series.shifts for series in own)
        yield f'<details class="test"{" open" * is_open}><summary><b>{escape(name)}</b></summary><div>'
        yield from map(_chart, own)
        yield "</div></details>"


def _tone(is_worse: bool) -> str:
    return "bad" if is_worse else "good"


def _chart(series: Series) -> str:
    """A dot for each run, a dashed line at each step, and a band over each creep."""
    show = series.kind.show
    low, high = series.extent
    last = len(series.values) - 1

    def x(position: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * (position / last if last else 0.5), 1)

    def y(value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (value - low) / (high - low), 1)

    parts = []
    for value in (low, high):
        parts.append(f'<path class="rule" d="M{_LEFT} {y(value)}H{_RIGHT}"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y(value) + 4}" text-anchor="end">{escape(show(value))}</text>')
    for run, place, anchor in ((series.runs[0], _LEFT, "start"), (series.runs[-1], _RIGHT, "end")):
        parts.append(f'<text x="{place}" y="{_HEIGHT - 4}" text-anchor="{anchor}">{run.started:%Y-%m-%d}</text>')
    for shift in series.shifts:
        outline = f"M{x(shift.end - 0.5)} {_TOP}V{_BOTTOM}"
        if shift.kind != STEP:
            outline = f"M{x(shift.start)} {_TOP}V{_BOTTOM}H{x(shift.end)}V{_TOP}z"
        title = f"<title>{shift.kind}: {escape(causes.size_of(series, shift))}</title>"
        parts.append(f'<path class="{shift.kind} {_tone(series.is_worse(shift))}" d="{outline}">{title}</path>')
    points = " ".join(f"{x(position)},{y(value)}" for position, value in enumerate(series.values))
    parts.append(f'<polyline class="now" points="{points}"/>')
    for position, (run, value) in enumerate(zip(series.runs, series.values, strict=True)):
        has_failed = series.figures(position).failed
        title = escape(f"{show(value)}{', failed' * has_failed}: {causes.when(run)}")
        tone = "beyond" if has_failed else "now"
        parts.append(f'<circle class="{tone}" cx="{x(position)}" cy="{y(value)}" r="2"><title>{title}</title></circle>')
    caption = f"<b>{escape(series.kind.name)}</b> {escape(series.latest)} · {escape(series.test)}"
    label = escape(f"{series.kind.name} of {series.model} over the runs")
    picture = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{label}">{"".join(parts)}</svg>'
    return f"<figure><figcaption>{caption}</figcaption>{picture}</figure>"


def _table(rows: digest.Table) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    body = "".join(line("td", row) for row in rows[1:])
    return f'<div class="scroll"><table>{line("th", rows[0])}{body}</table></div>'
