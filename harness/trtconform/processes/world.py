"""The ranks of one test."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar, cast

from trtconform.errors import PeerStopped, TrtconformError

if TYPE_CHECKING:
    from trtconform.processes.comm import GuardedComm

T = TypeVar("T")
_PIECE = 256 << 20  # MPI counts are 32-bit in most libraries


@dataclass(frozen=True)
class Place:
    """Where a rank stands among the ranks on its machine."""

    rank: int = 0
    size: int = 1


class World:
    """The type of the ``world`` fixture: a test's ``rank``, its number of ranks as ``size``, and ``comm``.

    A world of one does not start MPI unless ``comm`` is used.

    Example:
        >>> @pytest.mark.ranks(2)
        ... def test_sum(world: World):
        ...     assert world.comm.allreduce(1) == world.size
    """

    def __init__(self, comm: GuardedComm | None = None, local: Place | None = None) -> None:
        self.rank = comm.Get_rank() if comm else 0
        self.size = comm.Get_size() if comm else 1
        self.local = local or Place(self.rank, self.size)
        self._parts: list[World] = []
        if comm:
            self.comm = comm

    @cached_property
    def comm(self) -> GuardedComm:
        """An mpi4py communicator that no other test uses."""
        from mpi4py import MPI

        from trtconform.processes.comm import GuardedComm

        return GuardedComm(MPI.COMM_SELF.Dup())

    def __repr__(self) -> str:
        return f"World(rank={self.rank}, size={self.size})"

    def split(self, group: int, order: int = 0) -> World:
        """The world of the ranks that name the same `group`, numbered by `order`, then by rank. All ranks call this."""
        self._parts.append(World(cast("GuardedComm", self.comm.Split(group, order)), self.local))
        return self._parts[-1]

    def close(self) -> None:
        for part in self._parts:
            part.close()
        if "comm" in vars(self):
            self.comm.free()

    def barrier(self) -> None:
        if self.size > 1:
            self.comm.Barrier()

    def allgather(self, value: T) -> list[T]:
        return self.comm.allgather(value) if self.size > 1 else [value]

    def each(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result of `work`. If it raises one of our errors on any rank, all raise that error."""
        try:
            mine: T | TrtconformError = work()
        except PeerStopped:
            raise
        except TrtconformError as error:
            mine = error
        results: list[T] = []
        for result in self.allgather(mine):
            if isinstance(result, TrtconformError):
                raise mine if isinstance(mine, TrtconformError) else result
            results.append(result)
        return results

    def once(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0, and give every rank its result or its error."""
        return self.each(lambda: [work()] if self.rank == 0 else [])[0][0]

    def deliver(self, wanted: Sequence[int], sources: Mapping[int, int], held: Mapping[int, memoryview]) -> memoryview:
        """Give rank r the item ``wanted[r]``, which rank ``sources[item]`` has in `held`. All ranks call this."""
        received = {}
        for item, source in sources.items():
            receivers = [rank for rank, own in enumerate(wanted) if own == item]
            received[item] = self.send_bytes(held.get(item), source, receivers)
        mine = received[wanted[self.rank]]
        assert mine is not None
        return mine

    def send_bytes(self, data: memoryview | None, source: int, receivers: Collection[int]) -> memoryview | None:
        """Copy `data`, of any size, from `source` to `receivers`. All ranks call this; others get None."""
        involved = self.rank == source or self.rank in receivers
        if not set(receivers) - {source}:
            return data if involved else None
        group = self.comm.Split(int(involved), key=-1 if self.rank == source else self.rank)
        if involved:
            size = group.bcast(data.nbytes if data is not None else 0)
            data = data if self.rank == source and data is not None else memoryview(bytearray(size))
            for start in range(0, size, _PIECE):
                group.Bcast(data.cast("B")[start : start + _PIECE])
        group.Free()
        return data if involved else None
