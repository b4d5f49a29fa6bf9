"""Temporary folders that do not stay for good when their process is killed: the next user of the place removes them."""

import contextlib
import shutil
import socket
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

_IN_USE = "in-use"
_OLD_SECONDS = 24 * 3600
_own: set[Path] = set()


@contextlib.contextmanager
def scratch_folder(parent: Path, guard: FileLock) -> Iterator[Path]:
    """An empty folder under `parent`. `guard` keeps others from taking it for abandoned before it is locked."""
    with guard:
        folder = Path(tempfile.mkdtemp(prefix=_prefix(), dir=parent))
        in_use = FileLock(folder / _IN_USE, thread_local=False)
        in_use.acquire()
        _own.add(folder)
    try:
        _remove_abandoned(parent, guard)
        (folder / "files").mkdir()
        yield folder / "files"
    finally:
        shutil.rmtree(folder / "files", ignore_errors=True)
        in_use.release()
        shutil.rmtree(folder, ignore_errors=True)
        _own.discard(folder)
        _remove_abandoned(parent, guard)  # those of workers that were killed meanwhile


def remove_own_folders() -> None:
    """For a process that is about to exit without unwinding."""
    for folder in list(_own):
        shutil.rmtree(folder, ignore_errors=True)


def _prefix() -> str:
    return f"scratch-{socket.gethostname()}@"


def _remove_abandoned(parent: Path, guard: FileLock) -> None:
    """A lock may not reach across machines, so the folders of another machine must also be old."""
    for folder in set(parent.glob("scratch-*")) - _own:
        with contextlib.suppress(OSError):  # filelock's Timeout is one
            if folder.name.startswith(_prefix()) or time.time() - folder.stat().st_mtime > _OLD_SECONDS:
                with guard, FileLock(folder / _IN_USE, timeout=0):
                    shutil.rmtree(folder, ignore_errors=True)
