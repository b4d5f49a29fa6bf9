"""What a function can ask and say while an `Executor` runs it. Outside a worker, each call is harmless."""

from __future__ import annotations

import base64
import contextlib
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from trtconform.processes.world import World

if TYPE_CHECKING:
    from trtconform.processes.client import RankClient


JUDGING = "judging"
"""The stage of a job in which a crash is the reference's, and not the engine's."""


@dataclass
class RunningJob:
    """The job that this worker is in."""

    client: RankClient
    world: World
    retired: bool = False


_running: list[RunningJob] = []


@contextlib.contextmanager
def running(client: RankClient, world: World) -> Iterator[RunningJob]:
    """For the worker: connect this module's functions to one job."""
    _running.append(RunningJob(client, world))
    try:
        yield _running[-1]
    finally:
        _running.pop()


def world() -> World:
    """The ranks that run this job together, on a communicator that no other job uses."""
    return _running[-1].world if _running else World()


def retire() -> None:
    """Have this process replaced after the job, because it is no longer usable, as after a CUDA error."""
    if _running:
        _running[-1].retired = True


def give_up(reason: str) -> None:
    """Say that the job has failed on this rank, though it will return. Ranks that wait for it get `PeerStopped`.

    `reason` completes the sentence "rank 1 ...", as "failed" does.
    """
    if _running:
        _running[-1].client.give_up(reason)


def emit(event: object) -> None:
    """Add `event`, which can be pickled, to the call's `Transcript`. Unlike a result, it outlasts a crash."""
    if _running:
        _running[-1].client.channel.send("event", data=base64.b64encode(pickle.dumps(event)).decode())


def stage(name: str, timeout: float | None = None) -> None:
    """Name what the job does now, and restart its clock, with `timeout` or else with the limit of the call."""
    if _running:
        _running[-1].client.channel.send("stage", name=name, timeout=timeout)
