"""Copying this package to where trtconform is not installed."""

from __future__ import annotations

from pathlib import Path

PACKAGE = "trtconform_target"
"""The name of the copy. It does not hide an installed trtconform."""
_TOP = Path(__file__).parents[1]


def files() -> dict[str, bytes]:
    """The copy's, by their paths."""
    sources = [_TOP / "errors.py", _TOP / "status.py", *sorted((_TOP / "target").glob("*.py"))]
    found = {f"{PACKAGE}/{path.relative_to(_TOP).as_posix()}": path.read_bytes() for path in sources}
    return {f"{PACKAGE}/__init__.py": b"", **found}


def copy_to(folder: Path) -> None:
    """A script in `folder` can then import ``trtconform_target.target``."""
    for name, content in files().items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
