"""An mpi4py communicator whose blocking calls can be given up. Importing this module starts MPI."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from mpi4py import MPI

from trtconform.errors import RankError
from trtconform.processes.waiting import wait_until

_COLLECTIVES = (
    *("Barrier", "Bcast", "Gather", "Gatherv", "Scatter", "Scatterv", "Allgather", "Allgatherv", "Alltoall"),
    *("Alltoallv", "Alltoallw", "Reduce", "Allreduce", "Reduce_scatter", "Reduce_scatter_block", "Scan", "Exscan"),
    *("bcast", "gather", "scatter", "allgather", "alltoall", "reduce", "allreduce", "scan", "exscan"),
    *("Dup", "Clone", "Split", "Split_type", "Create"),
)


class GuardedComm(MPI.Intracomm):
    """Before each blocking collective, the ranks meet in a non-blocking one.

    A process inside a blocking MPI call can only be killed. One that polls can be told that a peer has failed, and
    go on to the next test. The meeting also shows ranks that are about to make different calls.
    """

    @functools.cached_property
    def members(self) -> tuple[int, ...]:
        """The ranks of this communicator, as the whole run numbers them."""
        group = self.Get_group()
        everyone = MPI.COMM_WORLD.Get_group()
        try:
            return tuple(group.Translate_ranks(None, everyone))
        finally:
            group.Free()
            everyone.Free()

    def meet(self, call: str) -> None:
        calls = np.empty(self.Get_size(), np.int32)
        mine = np.array([_COLLECTIVES.index(call)], np.int32)
        self._finish(self.Iallgather(mine, calls), call, self.members, (mine, calls))
        if (calls != mine).any():
            made = ", ".join(
                f"rank {rank} {_COLLECTIVES[code]}" for rank, code in zip(self.members, calls, strict=True)
            )
            raise RankError(f"the ranks made different collective calls: {made}. Every rank must make the same ones.")

    def _finish(self, request: MPI.Request, call: str, peers: tuple[int, ...], buffers: object) -> None:
        _in_flight[id(request)] = request, buffers  # stays if the wait is given up: MPI may still use the buffers
        wait_until(request.Test, call, peers)
        del _in_flight[id(request)]

    def _await_message(self, call: str, source: int, tag: int) -> None:
        peers = (self.members[source],) if 0 <= source < self.Get_size() else ()
        wait_until(lambda: self.Iprobe(source, tag), call, peers)

    def Abort(self, errorcode: int = 0) -> NoReturn:
        """End this rank alone. MPI_Abort would have the launcher kill the process that writes the reports too."""
        print(f"Abort({errorcode}) was called", file=sys.stderr, flush=True)
        os._exit(errorcode % 256 or 1)

    def barrier(self) -> None:
        self.Barrier()

    def recv(self, buf: Any = None, source: int = MPI.ANY_SOURCE, tag: int = MPI.ANY_TAG, status: Any = None) -> Any:
        self._await_message("recv", source, tag)
        return super().recv(buf, source, tag, status)

    def Recv(self, buf: Any, source: int = MPI.ANY_SOURCE, tag: int = MPI.ANY_TAG, status: Any = None) -> None:
        self._await_message("Recv", source, tag)
        super().Recv(buf, source, tag, status)

    def send(self, obj: Any, dest: int, tag: int = 0) -> None:
        self._finish(self.isend(obj, dest, tag), "send", self.members[dest : dest + 1], obj)

    def Send(self, buf: Any, dest: int, tag: int = 0) -> None:
        self._finish(self.Isend(buf, dest, tag), "Send", self.members[dest : dest + 1], buf)


_in_flight: dict[int, object] = {}


def _guarded(call: str) -> Callable[..., Any]:
    unguarded = getattr(MPI.Intracomm, call)

    @functools.wraps(unguarded)
    def method(self: GuardedComm, *args: Any, **kwargs: Any) -> Any:
        self.meet(call)
        result = unguarded(self, *args, **kwargs)
        return GuardedComm(result) if type(result) is MPI.Intracomm else result

    return method


for _call in _COLLECTIVES:
    setattr(GuardedComm, _call, _guarded(_call))


def duplicate(comm: MPI.Intracomm) -> GuardedComm:
    """Like ``comm.Dup()``, but without spinning on a core that another rank needs."""
    new, request = comm.Idup()
    wait_until(request.Test, "Dup", ())
    return GuardedComm(new)
