"""Keeping an earlier run's reports from being taken for this run's.

They are set aside before anything of the user's is loaded, so they are gone however this run dies. That takes only
renames, which need no free space.
"""

import contextlib
import json
import re
from dataclasses import dataclass
from pathlib import Path

from trtconform.reporting.results import FILE_NAME, REPORTS

_FINISHED_RUN = re.compile(rb'\{\n "format": \d+,\n "environment": \{\s*"backend": .*\n "finished": true,', re.DOTALL)
_HEAD_BYTES = 1 << 13


@dataclass(frozen=True)
class PreviousReports:
    """The reports of a finished run in `folder`, which now have hidden names."""

    folder: Path

    @classmethod
    def set_aside(cls, folder: Path) -> "PreviousReports | None":
        """None if there are none. Another program's files are never touched, whatever their names."""
        previous = cls(folder)
        try:
            with (folder / FILE_NAME).open("rb") as file:
                if not _FINISHED_RUN.match(file.read(_HEAD_BYTES)):
                    return None
            (folder / FILE_NAME).replace(previous._hidden(FILE_NAME))
        except OSError:
            return None
        for name in REPORTS:
            with contextlib.suppress(OSError):
                (folder / name).replace(previous._hidden(name))
        return previous

    def _hidden(self, name: str) -> Path:
        return self.folder / f".{name}.previous"

    def moved(self, path: Path) -> Path:
        """Where the file `path` is now."""
        return self._hidden(FILE_NAME) if path.resolve() == (self.folder / FILE_NAME).resolve() else path

    def tested(self, node_id: str) -> bool:
        """Whether that run had this test, or one in this module or folder."""
        with contextlib.suppress(OSError):
            return f'"id": {json.dumps(node_id)[:-1]}'.encode() in self._hidden(FILE_NAME).read_bytes()
        return False

    def restore(self) -> None:
        """Put them back, unless another run has written its own meanwhile."""
        if (self.folder / FILE_NAME).exists():
            return
        for name in REPORTS:
            with contextlib.suppress(OSError):
                if not (self.folder / name).exists():
                    self._hidden(name).replace(self.folder / name)

    def delete(self) -> None:
        """Remove them for good."""
        for name in REPORTS:
            with contextlib.suppress(OSError):
                self._hidden(name).unlink()
