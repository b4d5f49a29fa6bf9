"""Lines of JSON over a socket. This, and not MPI, carries the news of a failure: MPI may be what is stuck."""

import contextlib
import json
import select
import socket
import threading
from collections import deque
from typing import Any

Message = dict[str, Any]


class Channel:
    """One end of a connection that carries messages."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.open = True
        self._sending = threading.Lock()
        self._partial = bytearray()
        self._inbox: deque[Message] = deque()
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def fileno(self) -> int:
        return self.connection.fileno()

    @property
    def backlog(self) -> int:
        """How many bytes of an unfinished message have come."""
        return len(self._partial)

    def send(self, kind: str, **fields: Any) -> None:
        """A message to a process that is gone is dropped; reading shows that it is gone."""
        line = json.dumps({"kind": kind, **fields}, default=str).encode() + b"\n"
        with self._sending, contextlib.suppress(OSError):
            self.connection.sendall(line)

    def _read(self) -> None:
        try:
            data = self.connection.recv(1 << 18)
            self._partial += data
            if b"\n" in data:
                *lines, self._partial = self._partial.split(b"\n")
                self._inbox.extend(map(json.loads, lines))
        except (OSError, ValueError, RecursionError):
            data = b""
        self.open = bool(data)

    def pending(self) -> list[Message]:
        """What has come so far, without waiting."""
        if self.open and ready([self], 0):
            self._read()
        messages = list(self._inbox)
        self._inbox.clear()
        return messages

    def receive(self) -> Message | None:
        """The next message, or None once the other end is gone."""
        while self.open and not self._inbox:
            self._read()
        return self._inbox.popleft() if self._inbox else None

    def close(self) -> None:
        self.open = False
        self.connection.close()


def ready(sources: list[Any], seconds: float) -> bool:
    """Wait until one of `sources` can be read. Unlike select.select, poll takes descriptors of any number."""
    poll = select.poll()
    for source in sources:
        poll.register(source, select.POLLIN)
    return bool(poll.poll(seconds * 1000))
