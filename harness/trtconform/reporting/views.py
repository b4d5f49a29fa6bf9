"""Writing the reports that are made from results.json."""

from pathlib import Path

from trtconform._util.files import write_atomically
from trtconform.reporting import junit, markdown, page
from trtconform.reporting.results import Json

VIEWS = {"report.html": page.render, "summary.md": markdown.render, "junit.xml": junit.render}


def write(results: Json, folder: Path, *, leave: Path | None = None) -> None:
    """`leave` is a file that something else writes."""
    for name, render in VIEWS.items():
        if leave is None or (folder / name).resolve() != leave.resolve():
            write_atomically(folder / name, render(results).encode(errors="backslashreplace"))
