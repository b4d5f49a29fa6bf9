"""Waiting for every rank to finish one piece of work, and saying what happened if one does not."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from trtconform.execution.channel import Message
from trtconform.execution.naming import name_exit, name_ranks
from trtconform.execution.pool import RankPool
from trtconform.status import Status

GRACE_SECONDS = 10.0
"""How long the others may go on after one rank has failed, before they are taken to be stuck."""
_TOGETHER_SECONDS = 0.3
_TICK = 0.2
_NOISE = ("/_pytest/", "/pluggy/", "<frozen runpy>", "/pytest_plugin/", "/pytest_benchmark/plugin")


@dataclass
class Round:
    messages: dict[int, list[Message]] = field(default_factory=lambda: defaultdict(list))
    done: set[int] = field(default_factory=set)
    troubled: dict[int, str] = field(default_factory=dict)
    """The ranks that failed or skipped, and said so."""
    fault: str | None = None
    """Why the ranks had to be killed; its first line is the cause."""
    failure: Status | None = None
    """The kind of that fault, unless it only followed from a rank's failure."""
    refused: bool = False
    """Whether a rank said itself why it cannot start."""

    def of_kind(self, rank: int, kind: str) -> list[Message]:
        return [message for message in self.messages[rank] if message["kind"] == kind]

    def output(self, rank: int, stream: str) -> str:
        return "".join(message.get(stream, "") for message in self.messages[rank])


@dataclass(frozen=True)
class Timeouts:
    timeout: float = math.inf
    stacks_every: float = math.inf
    show: Callable[[str], None] = print


def await_round(pool: RankPool, until: str, patience: Timeouts, doing: str = "") -> Round:
    """Wait until each rank has sent a message of kind `until`, or with ``hello``, has connected."""
    result, everyone = Round(), set(range(pool.size))
    start = last_stacks = time.monotonic()
    troubled_at, announced = math.inf, 0
    while True:
        for rank, message in pool.events(_TICK):
            _take(result, rank, message, until)
            if message["kind"] == "trouble" and len(result.troubled) == 1:
                troubled_at = time.monotonic()
                pool.send("trouble", everyone - {rank}, text=message["text"])
        if until == "hello":
            result.done = set(pool.channels)
        now, waiting = time.monotonic(), everyone - result.done
        if _deaths(result, until):
            _listen(pool, result, _TOGETHER_SECONDS, until)
            result.fault = "; ".join(f"{text} {doing}".strip() for text in _deaths(result, until))
            result.failure, result.refused = Status.CRASHED, any(result.of_kind(rank, "fatal") for rank in everyone)
        elif not waiting:
            return result
        elif now - start > patience.timeout:
            cause = f"{name_ranks(waiting)} timed out {doing} after {patience.timeout:g} s".replace("  ", " ")
            result.fault = f"{cause} (--rank-timeout)\n\n{_stacks(pool, result, until, waiting)}"
            result.failure = Status.TIMED_OUT
        elif now - troubled_at > GRACE_SECONDS and (stuck := waiting - result.troubled.keys()):
            cause = (
                f"{name_ranks(stuck)} had not stopped {GRACE_SECONDS:g} s after {next(iter(result.troubled.values()))}"
            )
            result.fault = f"{cause}\n\n{_stacks(pool, result, until, waiting)}"
        if result.fault:
            pool.kill()
            return result
        if len(result.done) > announced and now - start > _TICK:
            announced = len(result.done)
            pool.send("finished", waiting, ranks=sorted(result.done))
        if now - last_stacks > patience.stacks_every:
            patience.show(f"after {now - start:.0f} s:\n{_stacks(pool, result, until, waiting)}")
            last_stacks = time.monotonic()


def _take(result: Round, rank: int, message: Message, until: str) -> None:
    result.messages[rank].append(message)
    if message["kind"] == until:
        result.done.add(rank)
    elif message["kind"] == "trouble":
        result.troubled.setdefault(rank, message["text"])


def _listen(pool: RankPool, result: Round, seconds: float, until: str, enough: Callable[[], bool] = bool) -> None:
    deadline = time.monotonic() + seconds
    while not enough() and (left := deadline - time.monotonic()) > 0:
        for rank, message in pool.events(min(left, _TICK)):
            _take(result, rank, message, until)


def _deaths(result: Round, until: str) -> list[str]:
    causes = defaultdict(list)
    for rank, messages in sorted(result.messages.items()):
        for message in messages:
            if message["kind"] == "fatal":
                return [message["text"]]
            if message["kind"] == "exit" and (until != "exit" or message["code"] != 0):
                causes[message["code"]].append(rank)
    lost = "was lost: its launcher, agent or machine is gone"
    return [
        f"{name_ranks(ranks)} {lost if code is None else name_exit(code)}".replace(
            " was ", " was " if len(ranks) == 1 else " were "
        )
        for code, ranks in causes.items()
    ]


def _stacks(pool: RankPool, result: Round, until: str, waiting: Collection[int]) -> str:
    seen = {rank: len(result.of_kind(rank, "stacks")) for rank in waiting if rank in pool.channels}
    pool.send("stacks", seen)
    _listen(pool, result, 5, until, lambda: all(len(result.of_kind(rank, "stacks")) > seen[rank] for rank in seen))
    parts = []
    for rank in range(pool.size):
        if rank in seen:
            dump = "".join(message["text"] for message in result.of_kind(rank, "stacks")[seen[rank] :])
            parts.append(f"stack of rank {rank}:\n{without_noise(dump) or '  (not in Python code)'}")
        else:
            parts.append(f"rank {rank} {'never connected' if rank in waiting else 'has finished'}")
    return "\n".join(parts)


def without_noise(dump: str) -> str:
    """A faulthandler dump without the frames of pytest itself."""
    lines = dump.splitlines()
    return "\n".join(
        line
        for line in lines
        if not line.startswith("Extension modules: ")
        and not (line.startswith('  File "') and " line " in line and any(part in line for part in _NOISE))
    ).rstrip()
