"""A rank's own side of the conversation with the controller."""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import json
import os
import socket
import sys
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

from trtconform.processes.agent import BRIEFING, STACK_SIGNAL
from trtconform.processes.channel import Channel, Message
from trtconform.processes.launched import detect, remove_launcher_variables
from trtconform.processes.launcher import mismatch
from trtconform.processes.waiting import watched_by
from trtconform.processes.world import Place, World

if TYPE_CHECKING:
    from mpi4py import MPI


class RankClient:
    """Made once, first thing in a process that an agent has started. On several ranks, that starts MPI."""

    def __init__(self) -> None:
        briefing = json.loads(os.environ.pop(BRIEFING))
        faulthandler.enable()
        faulthandler.register(STACK_SIGNAL, briefing["stacks"])
        os.set_inheritable(briefing["channel"], False)
        self.channel = Channel(socket.socket(fileno=briefing["channel"]))
        atexit.register(self.channel.send, "goodbye")  # runs last, just before MPI is finalized
        self.rank = 0
        self.size: int = briefing["size"]
        self.launcher_variables: dict[str, str] = {}
        self._place = Place()
        self._everyone: MPI.Intracomm | None = None
        self._last: World | None = None
        self._trouble: str | None = None
        self._finished: set[int] = set()
        if self.size > 1:
            self._join(briefing["address"])

    def _join(self, address: object) -> None:
        launch = detect()
        from mpi4py import MPI

        if MPI.COMM_WORLD.Get_size() != self.size:
            launcher = launch.launcher if launch else "an unknown launcher"
            self.channel.send("fatal", text=mismatch(launcher, MPI.Get_library_version()))
            sys.exit(0)
        everyone = MPI.COMM_WORLD.Dup()
        self._everyone = everyone
        self.channel.send("address", address=everyone.bcast(address))
        here = everyone.Split_type(MPI.COMM_TYPE_SHARED)
        self.rank = everyone.Get_rank()
        self._place = Place(here.Get_rank(), here.Get_size())
        here.Free()
        self.launcher_variables = remove_launcher_variables()

    def next_order(self) -> Message | None:
        """None when it is time to stop."""
        while (message := self.channel.receive()) and message["kind"] in ("trouble", "finished"):
            pass  # news of a test that is over
        return message if message and message["kind"] != "stop" else None

    @contextlib.contextmanager
    def fresh_world(self, *, last_was_clean: bool) -> Iterator[World]:
        """A world on a new communicator, so that the collectives of different tests cannot pair up."""
        # MPI reuses the identity of a freed communicator, and a failed test may have left messages on its own.
        if self._last and last_was_clean:
            self._last.close()
        self._trouble = None
        self._finished = set()
        comm = None
        if self._everyone:
            from trtconform.processes.comm import duplicate

            comm = duplicate(self._everyone)
        self._last = World(comm, self._place)
        with watched_by(self._why_not_wait):
            yield self._last

    def give_up(self, reason: str) -> None:
        """Stop waiting for the others in this test, and have them stop waiting for this rank."""
        self._trouble = f"rank {self.rank} {reason}"
        self.channel.send("trouble", text=self._trouble)

    def _why_not_wait(self, peers: Collection[int]) -> str | None:
        for message in self.channel.pending():
            if message["kind"] == "trouble":
                self._trouble = self._trouble or message["text"]
            elif message["kind"] == "finished":
                self._finished.update(message["ranks"])
        if not self._trouble and (gone := self._finished.intersection(peers)):
            return f"rank {min(gone)} finished the test without it"
        return self._trouble
