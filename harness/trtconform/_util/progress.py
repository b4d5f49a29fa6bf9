"""Showing the user which long step is under way, in this process or in one of its workers."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")

_LONG_FROM = 2.0
_AGAIN_EVERY = 20.0
_REFRESH_EVERY = 0.25
_WORTH_SAYING = 5.0
_TELLING_SHARE = 0.03
"""Of a loop's work. The time of less is mostly that of getting started."""


@dataclass
class _Listener:
    receive: Callable[[str], None]
    follows_workers: bool


@dataclass(eq=False)
class _Pace:
    """How far a loop has got. `done` and `total` are amounts of work."""

    total: float
    start: float
    done: float = 0.0
    end: float | None = None
    """When it is expected to end."""

    def advance(self, work: float) -> None:
        self.done += work
        if self.total > self.done >= _TELLING_SHARE * self.total:
            self.end = self.start + (time.monotonic() - self.start) * self.total / self.done


_listeners: list[_Listener] = []
_paces: list[_Pace] = []


def report(step: str) -> None:
    """Say what this process does now. Without a listener, nothing happens."""
    for listener in _listeners[-1:]:
        listener.receive(step + _time_left())


def paced(items: Iterable[T], work: Sequence[float] | int) -> Iterator[T]:
    """The items. Steps that are reported meanwhile say how long the rest will take.

    `work` is an amount for each item, or their count if they are alike; 0 if that is not known.
    """
    pace = _Pace(work if isinstance(work, int) else sum(work), time.monotonic())
    _paces.append(pace)
    try:
        for index, item in enumerate(items):
            yield item
            pace.advance(1 if isinstance(work, int) else work[index])
    finally:
        _paces.remove(pace)


def _time_left() -> str:
    end = _paces[0].end if _paces else None
    seconds = end - time.monotonic() if end else 0.0
    if seconds < _WORTH_SAYING:
        return ""
    return f" (about {round(seconds / 60)} min left)" if seconds > 100 else f" (about {5 * round(seconds / 5)} s left)"


def relay(step: str) -> None:
    """Pass on what a worker has reported."""
    for listener in _listeners[-1:]:
        if listener.follows_workers:
            listener.receive(step)


@contextlib.contextmanager
def sent_to(receive: Callable[[str], None], *, follow_workers: bool = True) -> Iterator[None]:
    """Give every reported step to `receive`."""
    listener = _Listener(receive, follow_workers)
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


@contextlib.contextmanager
def shown(at_most_every: float = _LONG_FROM, *, follow_workers: bool = True) -> Iterator[None]:
    """Show the steps on stderr: as a live status line on a terminal, and as sparse plain lines elsewhere.

    Args:
        at_most_every: the seconds between plain lines.
        follow_workers: False shows only the steps of this process.
    """
    display = _Display(at_most_every)
    thread = threading.Thread(target=display.run, daemon=True)
    with sent_to(display.set_step, follow_workers=follow_workers):
        thread.start()
        try:
            yield
        finally:
            display.stop.set()
            thread.join()


class _Display:
    def __init__(self, at_most_every: float) -> None:
        self.stop = threading.Event()
        self._at_most_every = at_most_every
        self._start = time.monotonic()
        self._step = ""

    def set_step(self, step: str) -> None:
        self._step = step

    def run(self) -> None:
        if sys.stderr.isatty():
            self._update_status_line()
        else:
            self._print_lines()

    def _line(self) -> str:
        return f"[{time.monotonic() - self._start:4.0f} s] {self._step}"

    def _update_status_line(self) -> None:
        from rich.console import Console
        from rich.live import Live
        from rich.text import Text

        console = Console(stderr=True, soft_wrap=True)
        # Rich prints redirected text on its own stream, so a stdout that goes to a file must be left alone.
        with Live(console=console, auto_refresh=False, transient=True, redirect_stdout=sys.stdout.isatty()) as live:
            console.show_cursor()  # A process that is killed could not show it again.
            while not self.stop.wait(_REFRESH_EVERY):
                if self._step:
                    text = Text(self._line(), style="dim")
                    text.truncate(console.width - 1, overflow="ellipsis")
                    live.update(text, refresh=True)

    def _print_lines(self) -> None:
        printed_at = self._start
        printed_step = ""
        while not self.stop.wait(_REFRESH_EVERY):
            pause = _AGAIN_EVERY if self._step == printed_step else self._at_most_every
            if self._step and time.monotonic() - printed_at >= pause:
                printed_at = time.monotonic()
                printed_step = self._step
                print(self._line(), file=sys.stderr, flush=True)
