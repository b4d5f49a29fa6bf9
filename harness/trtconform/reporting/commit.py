"""The commit of the project in which a run is made."""

import os
import subprocess
from pathlib import Path

from trtconform.reporting.results import Json

_OF_CI = ("GITHUB_SHA", "CI_COMMIT_SHA", "BUILDKITE_COMMIT", "GIT_COMMIT")
"""Variables that name it where git cannot, as in a container that does not own its checkout."""
_SECONDS = 5
_LONGEST_SUBJECT = 100


def commit_of(folder: Path) -> Json | None:
    """The ``commit`` of results.json. None outside a repository."""
    if head := _git(folder, "log", "-1", "--no-show-signature", "--format=%H %s"):
        name, _, subject = head.partition(" ")
        modified = bool(_git(folder, "status", "--porcelain", "--untracked-files=no"))
        return {"id": name, "subject": subject[:_LONGEST_SUBJECT], "modified": modified}
    for variable in _OF_CI:
        if given := os.environ.get(variable):
            return {"id": given, "subject": "", "modified": False}
    return None


def _git(folder: Path, *arguments: str) -> str:
    """What it prints; nothing if it fails, is not installed, or takes too long."""
    command = ["git", "--no-optional-locks", *arguments]
    try:
        done = subprocess.run(
            command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SECONDS, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.decode(errors="replace").strip()
