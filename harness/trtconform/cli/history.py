"""``trtconform history``: the runs of this project so far."""

import argparse
import fnmatch
from collections.abc import Sequence
from pathlib import Path

from trtconform._util.files import write_atomically
from trtconform._util.toml import suggestion
from trtconform.errors import InputError
from trtconform.reporting.tables import aligned
from trtconform.tools.history import entries, page, reading, setups, terminal
from trtconform.tools.history.entries import Entry


def history(options: argparse.Namespace) -> int:
    """Print the history, and write its page."""
    reports = Path(options.report_dir).expanduser()
    own = reports / entries.FOLDER
    sources = [Path(name).expanduser() for name in options.sources]
    runs, problems = reading.read_all([own, *sources] if own.is_dir() else sources)
    for problem in problems:
        print(f"left out: {problem}")
    runs = [run for run in runs if run.models]
    if not runs:
        raise InputError(
            f"no finished run of a model is in {' or '.join(map(str, [own, *sources]))}. "
            "Run pytest or `trtconform check`, or give results.json files."
        )
    if options.model:
        runs = _of_models(runs, options.model)
    tracks = [setups.Track(track.runs[-options.last :]) for track in setups.tracks_of(runs)]
    for track in tracks:
        print("\n".join(terminal.lines(track, verbose=options.verbose)))
    if table := setups.side_by_side(runs):
        print("\n".join([f"side by side: {setups.NO_VERDICT}", "", *aligned(table), ""]))
    path = reports / "history.html"
    write_atomically(path, page.render(tracks, table).encode(errors="backslashreplace"))
    print(f"wrote {path}")
    return 0


def _of_models(runs: Sequence[Entry], patterns: Sequence[str]) -> list[Entry]:
    """A pattern may leave out a model's folder."""
    names = sorted({name for run in runs for name in run.models})
    chosen = set()
    for pattern in patterns:
        found = {name for name in names if name == pattern or fnmatch.fnmatchcase(f"/{name}", f"*/{pattern}")}
        if not found:
            raise InputError(f"--model: no run has a model {pattern!r}. {suggestion(pattern, names)}")
        chosen |= found
    narrowed = []
    for run in runs:
        if models := {name: model for name, model in run.models.items() if name in chosen}:
            narrowed.append(run.model_copy(update={"models": models}))
    return narrowed
