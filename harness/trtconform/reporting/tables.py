"""Tables for a terminal."""

from collections.abc import Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

_UNLIMITED = 1 << 16
_STYLES = {"ok": "green", "passed": "green", "FAILED": "bold red"}
"""By a cell's first word."""


def aligned(rows: Sequence[Sequence[str]], *, color: bool | None = None) -> list[str]:
    """The lines of a table whose first row is its header.

    On a terminal it has colours and fits the width; piped, it is plain text and no row is wrapped. `color` overrides
    what standard output is.
    """
    if not rows:
        return []
    console = Console(force_terminal=color)
    if not console.is_terminal:
        console.width = _UNLIMITED
    table = Table(*(Column(Text(title), overflow="fold") for title in rows[0]), box=None, pad_edge=False)
    for row in rows[1:]:
        cells = [Text(cell) for cell in row]
        for cell in cells:
            cell.stylize(_STYLES.get(cell.plain.partition(",")[0], ""))
        table.add_row(*cells)
    with console.capture() as captured:
        console.print(table)
    return [line.rstrip() for line in captured.get().splitlines()]
