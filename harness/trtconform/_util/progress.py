"""Telling a command, which may be another process, what long step is under way."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from trtconform._util.cache import Cache

FILE = "TRTCONFORM_PROGRESS"
_LONG_FROM = 2.0
_AGAIN_EVERY = 20.0


def report(step: str) -> None:
    if name := os.environ.get(FILE):
        with contextlib.suppress(OSError):
            Path(name).write_text(step)


@contextlib.contextmanager
def shown(at_most_every: float = _LONG_FROM) -> Iterator[None]:
    """Print on stderr what this process and its children are doing, once the work has gone on for a while."""
    stop = threading.Event()

    def watch(path: Path) -> None:
        start = printed = time.monotonic()
        last = ""
        while not stop.wait(0.25):
            step, now = path.read_text(errors="replace"), time.monotonic()
            if step and now - printed >= (_AGAIN_EVERY if step == last else at_most_every):
                print(f"[{now - start:4.0f} s] {step}", file=sys.stderr, flush=True)
                last, printed = step, now

    with Cache().scratch() as folder:
        (path := folder / "progress").touch()
        os.environ[FILE] = str(path)
        (thread := threading.Thread(target=watch, args=(path,), daemon=True)).start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
            del os.environ[FILE]
