"""NCCL communicators: one for each set of ranks, made once."""

import os
import socket
from collections.abc import Callable, Sequence
from typing import Any

from trtconform.backends import machine, sessions
from trtconform.errors import InputError, PeerStopped, RunError, SetupError
from trtconform.processes.waiting import wait_until
from trtconform.processes.world import World
from trtconform.target.alias import give_alias

DEFAULTS = {"NCCL_RUNTIME_CONNECT": "0", "NCCL_GRAPH_REGISTER": "0"}
_NCCL_TYPES = {
    "FLOAT": "float32",
    "HALF": "float16",
    "BF16": "bfloat16",
    "INT32": "int32",
    "INT64": "int64",
    "INT8": "int8",
    "UINT8": "uint8",
    "FP8": "uint8",
    "BOOL": "uint8",
}


def nccl_type(tensorrt_type: str, *, reducing: bool = False) -> str:
    """The type in which NCCL carries the ``trt.DataType`` of this name. fp8 and bool travel as bytes."""
    if tensorrt_type not in _NCCL_TYPES:
        raise InputError(f"NCCL cannot carry {tensorrt_type} tensors. Cast to one of {', '.join(_NCCL_TYPES)}.")
    if reducing and tensorrt_type in ("FP8", "BOOL"):
        raise InputError(f"{tensorrt_type} travels as bytes, which cannot be reduced. Cast it to a wider type first.")
    return _NCCL_TYPES[tensorrt_type]


def configure(world: World, *, shared_gpu: bool) -> None:
    """Set what NCCL reads when it starts. Only NCCL_HOSTID overrides the user's value: it must differ by rank."""
    settings = dict(DEFAULTS)
    if shared_gpu:
        # NCCL refuses two ranks on one GPU unless it takes them for different machines.
        os.environ["NCCL_HOSTID"] = f"{socket.gethostname()}-rank{world.rank}"
        if world.local.size == world.size:
            settings |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    for name, value in settings.items():
        os.environ.setdefault(name, value)


class Communicator:
    """An NCCL communicator over the ranks of a world."""

    def __init__(self, native: Any, members: Sequence[int]) -> None:
        self._native = native
        self.members = tuple(members)

    @property
    def alive(self) -> bool:
        return bool(self._native.is_valid)

    @property
    def native(self) -> Any:
        """nccl4py's communicator."""
        if not self.alive:
            raise RunError(
                "the NCCL communicator was destroyed while an engine still needs it. Close engines before their "
                "communicator, and build this one again."
            )
        return self._native

    def wait(self, done: Callable[[], bool], work: str) -> None:
        """Wait for queued collectives. If a rank stops, give them up."""
        try:
            wait_until(done, work, self.members)
        except PeerStopped:
            self.abort()
            raise

    def abort(self) -> None:
        """End it without waiting for the other ranks, and free any kernel that waits for them."""
        if self.alive:
            self._native.abort()

    def destroy(self) -> None:
        if self.alive:
            self._native.destroy()


class Peers:
    """What an engine with collectives needs of the other ranks while it runs."""

    def __init__(self, world: World) -> None:
        self._world = world
        self.communicator: Communicator | None = None

    def meet(self) -> None:
        if self.communicator is None:
            raise RunError("this engine has collectives and no NCCL communicator. Call set_communicator first.")
        _ = self.communicator.native  # raises if it is gone; TensorRT would use freed memory
        self._world.barrier()

    def wait(self, is_done: Callable[[], bool]) -> None:
        assert self.communicator is not None
        self.communicator.wait(is_done, "the engine's NCCL collectives")

    def abort(self) -> None:
        assert self.communicator is not None
        self.communicator.abort()

    def largest(self, value: float) -> float:
        return max(self._world.allgather(value))


class Communicators:
    """The communicators of this process, which outlive the engines that use them."""

    def __init__(self) -> None:
        self._made: dict[tuple[int, ...], Communicator] = {}

    def of(self, world: World) -> Communicator:
        """The communicator of the ranks of `world`, numbered as they are there. All of them call this."""
        members = world.comm.members
        known = self._made.get(members)
        if all(world.allgather(known is not None and known.alive)):
            assert known is not None
            return known
        if known:
            known.abort()
        self._made[members] = Communicator(_connect(world), members)
        return self._made[members]

    def close(self) -> None:
        for members in sorted(self._made):
            self._made.pop(members).destroy()


def _connect(world: World) -> Any:
    if not machine.installed("nccl"):
        raise SetupError("engines with collectives need nccl4py. Install trtconform's [tensorrt] or [rtx] extra.")
    import nccl.core

    identifier = nccl.core.UniqueId.from_bytes(world.once(lambda: bytes(nccl.core.get_unique_id())))
    try:
        communicator = nccl.core.Communicator.init(world.size, world.rank, identifier)
    except Exception as error:  # nccl4py's errors share no base class
        raise RunError(f"NCCL could not connect the ranks: {error}. Run with NCCL_DEBUG=WARN for the cause.") from None
    if (release := sessions.release()) and not release.is_rtx:
        give_alias("libnccl.so.2", "libnccl.so")  # TensorRT 10.16 opens that, and pip's package lacks it
    return communicator
