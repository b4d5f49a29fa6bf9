"""Waiting for other ranks without spinning, and giving up when they will never come."""

import os
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

from trtconform.errors import PeerStopped

Lookout = Callable[[Collection[int]], str | None]
"""Given the ranks that are waited for, says why waiting is pointless, or None."""

_SPIN_SECONDS = 0.002
_LAST_CHANCE_SECONDS = 0.25
_lookouts: list[Lookout] = []


@contextmanager
def watched_by(lookout: Lookout) -> Iterator[None]:
    """Have `wait_until` ask this whether waiting is pointless."""
    _lookouts.append(lookout)
    try:
        yield
    finally:
        _lookouts.remove(lookout)


def wait_until(done: Callable[[], object], what: str, peers: Collection[int]) -> None:
    """Poll `done`. Raises `PeerStopped` if one of the `peers` will never come."""
    start = time.monotonic()
    reason = None
    deadline = 0.0
    while not done():
        now = time.monotonic()
        if now - start < _SPIN_SECONDS:
            os.sched_yield()
            continue
        time.sleep(min(0.002, (now - start) / 20))
        if reason is None:
            # What a peer sent just before it stopped may still be on its way.
            reason = _lookouts[-1](peers) if _lookouts else None
            deadline = now + _LAST_CHANCE_SECONDS
        elif now > deadline:
            raise PeerStopped(f"was waiting in {what}, but {reason}. Every rank must make the same collective calls.")
