"""Writing results.json and the reports that are made from it."""

import contextlib
from pathlib import Path

from trtconform._util.files import write_atomically
from trtconform.reporting import digest, junit, markdown, page
from trtconform.reporting.previous import PreviousReports
from trtconform.reporting.results import FILE_NAME, REPORTS, Json, Results, encode

VIEWS = {"report.html": page.render, "summary.md": markdown.render, "junit.xml": junit.render}


def publish(results: Results, folder: Path, *, leave: Path | None = None) -> Path:
    """Write results.json and its views into `folder`, and return the path of results.json.

    Call it when a run starts, too: a run that dies then leaves "did not finish". If a file cannot be written, as on a
    full disk, this raises `InputError` and leaves no report at all. `leave` is a file that something else writes.
    """
    digest.add_scaling(results.tests)
    PreviousReports(folder).delete()
    path = folder / FILE_NAME
    try:
        write_atomically(path, encode(results.as_json()))
        write(results.as_json(), folder, leave=leave)
    except BaseException:
        for name in REPORTS:
            with contextlib.suppress(OSError):
                (folder / name).unlink()
        raise
    return path


def write(results: Json, folder: Path, *, leave: Path | None = None) -> None:
    """Write the views alone."""
    for name, render in VIEWS.items():
        if leave is None or (folder / name).resolve() != leave.resolve():
            write_atomically(folder / name, render(results).encode(errors="backslashreplace"))
