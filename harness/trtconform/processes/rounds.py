"""Waiting for every rank to finish one piece of work, and saying what happened if one does not."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from trtconform._util import progress
from trtconform.processes import launcher
from trtconform.processes.channel import Message
from trtconform.processes.launched import SRUN
from trtconform.processes.naming import name_exit, name_ranks
from trtconform.processes.pool import RankPool
from trtconform.status import Status

GRACE_SECONDS = 10.0
"""How long the others may go on after one rank has failed, before they are taken to be stuck."""
_TOGETHER_SECONDS = 0.3
_STACK_SECONDS = 5.0
_TICK = 0.2
_NOISE = ("/_pytest/", "/pluggy/", "<frozen runpy>", "/pytest_plugin/", "/pytest_benchmark/plugin", "/job_worker.py")


@dataclass
class Round:
    """What the ranks said during one piece of work, and how it ended."""

    messages: dict[int, list[Message]] = field(default_factory=lambda: defaultdict(list))
    done: set[int] = field(default_factory=set)
    troubled: dict[int, str] = field(default_factory=dict)
    """The ranks that failed or skipped, and said so."""
    fault: str | None = None
    """Why the ranks had to be killed; its first line is the cause."""
    failure: Status | None = None
    """The kind of that fault, unless it only followed from a rank's failure."""
    culprits: list[int] = field(default_factory=list)
    """The ranks that died or hung."""
    stage: str | None = None
    """The stage in which they did."""
    limit: float = math.inf
    """The seconds that this stage was allowed."""
    stacks: str = ""
    refused: bool = False
    """Whether a rank said itself why it cannot start."""

    def of_kind(self, rank: int, kind: str) -> list[Message]:
        return [message for message in self.messages[rank] if message["kind"] == kind]

    def output(self, rank: int, stream: str) -> str:
        return "".join(message.get(stream, "") for message in self.messages[rank])

    def exit_code(self, rank: int) -> int | None:
        return next((message["code"] for message in self.of_kind(rank, "exit")), None)


@dataclass(frozen=True)
class Timeouts:
    """How long to wait for ranks, and how often to show their stacks meanwhile."""

    timeout: float = math.inf
    stacks_every: float = math.inf
    show: Callable[[str], None] = print


@dataclass(frozen=True)
class _Stage:
    name: str | None
    limit: float
    start: float

    @property
    def deadline(self) -> float:
        return self.start + self.limit


def await_round(pool: RankPool, until: str, timeouts: Timeouts, doing: str = "") -> Round:
    """Wait until each rank has sent a message of kind `until`, or with ``hello``, has connected."""
    return _Watch(pool, until, timeouts, doing).wait()


def await_start(pool: RankPool, until: str, timeouts: Timeouts) -> Round:
    """Like `await_round`, for ranks that are starting."""
    result = await_round(pool, until, timeouts, "while starting")
    # Some libraries abort in MPI_Init under a foreign launcher, before a rank can see what is wrong.
    # Under srun the other ranks can connect only once MPI has started.
    joined = pool.launcher == SRUN and len(pool.channels) > 1
    if result.fault and not (result.refused or joined) and pool.launcher and launcher.may_be_foreign(pool.launcher):
        result.fault += f"; probably {launcher.mismatch(pool.launcher, launcher.library())}"
    return result


class _Watch:
    def __init__(self, pool: RankPool, until: str, timeouts: Timeouts, doing: str) -> None:
        self.pool = pool
        self.until = until
        self.timeouts = timeouts
        self.doing = f" {doing}".rstrip()
        self.result = Round()
        self.everyone = set(range(pool.size))
        self.start = time.monotonic()
        self.troubled_at = math.inf
        self.stages = dict.fromkeys(self.everyone, _Stage(None, timeouts.timeout, self.start))
        self.deaths: dict[int, Message] = {}

    def wait(self) -> Round:
        result = self.result
        last_stacks = self.start
        announced = 0
        while True:
            self._receive(_TICK)
            now = time.monotonic()
            waiting = self.everyone - result.done
            if self.deaths:
                self._record_crash()
            elif not waiting:
                return result
            elif now > max(self.stages[rank].deadline for rank in waiting):  # The others may be waiting for that one.
                self._record_timeout(waiting)
            elif now - self.troubled_at > GRACE_SECONDS and (stuck := waiting - result.troubled.keys()):
                trouble = next(iter(result.troubled.values()))
                self._record_hang(stuck, f"{name_ranks(stuck)} had not stopped {GRACE_SECONDS:g} s after {trouble}")
            if result.fault:
                self.pool.kill()
                return result
            if len(result.done) > announced and now - self.start > _TICK:
                announced = len(result.done)
                self.pool.send("finished", waiting, ranks=sorted(result.done))
            if now - last_stacks > self.timeouts.stacks_every:
                self.timeouts.show(f"after {now - self.start:.0f} s:\n{self._stacks()}")
                last_stacks = time.monotonic()

    def _receive(self, seconds: float) -> None:
        for rank, message in self.pool.events(seconds):
            self._take(rank, message)
        if self.until == "hello":
            self.result.done = set(self.pool.channels)

    def _receive_until(self, enough: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not enough() and (left := deadline - time.monotonic()) > 0:
            self._receive(min(left, _TICK))

    def _take(self, rank: int, message: Message) -> None:
        result = self.result
        kind = message["kind"]
        result.messages[rank].append(message)
        if kind == self.until:
            result.done.add(rank)
        if kind == "fatal" or (kind == "exit" and (self.until != "exit" or message["code"] != 0)):
            self.deaths.setdefault(rank, message)
        elif kind == "trouble":
            if not result.troubled:
                self.troubled_at = time.monotonic()
                self.pool.send("trouble", self.everyone - {rank}, text=message["text"])
            result.troubled.setdefault(rank, message["text"])
        elif kind == "stage":
            limit = self.timeouts.timeout if message["timeout"] is None else message["timeout"]
            self.stages[rank] = _Stage(message["name"], limit, time.monotonic())
        elif kind == "progress" and rank == 0:
            progress.relay(message["text"])

    def _record_crash(self) -> None:
        self._receive_until(lambda: self.pool.exited == self.everyone, _TOGETHER_SECONDS)
        result = self.result
        result.failure = Status.CRASHED
        result.culprits = sorted(self.deaths)
        result.stage = self.stages[next(iter(self.deaths))].name
        refusals = [message["text"] for message in self.deaths.values() if message["kind"] == "fatal"]
        result.refused = bool(refusals)
        result.fault = refusals[0] if refusals else "; ".join(cause + self.doing for cause in self._causes_of_death())

    def _causes_of_death(self) -> list[str]:
        by_code = defaultdict(list)
        for rank, message in sorted(self.deaths.items()):
            by_code[message["code"]].append(rank)
        causes = []
        for code, ranks in by_code.items():
            how = "was lost: its launcher, agent or machine is gone" if code is None else name_exit(code)
            if len(ranks) > 1:
                how = how.replace("was ", "were ", 1)
            causes.append(f"{name_ranks(ranks)} {how}")
        return causes

    def _record_timeout(self, waiting: Collection[int]) -> None:
        limit = self._last_stage(waiting).limit
        self.result.failure = Status.TIMED_OUT
        self._record_hang(waiting, f"{name_ranks(waiting)} timed out{self.doing} after {limit:g} s (--rank-timeout)")

    def _record_hang(self, ranks: Collection[int], cause: str) -> None:
        result = self.result
        stage = self._last_stage(ranks)
        result.stage = stage.name
        result.limit = stage.limit
        result.culprits = sorted(ranks)
        result.stacks = self._stacks()
        result.fault = f"{cause}\n\n{result.stacks}"

    def _last_stage(self, ranks: Collection[int]) -> _Stage:
        return max((self.stages[rank] for rank in ranks), key=lambda stage: (stage.deadline, stage.start))

    def _stacks(self) -> str:
        result = self.result
        waiting = self.everyone - result.done
        seen = {rank: len(result.of_kind(rank, "stacks")) for rank in waiting if rank in self.pool.channels}
        self.pool.send("stacks", seen)
        self._receive_until(
            lambda: all(len(result.of_kind(rank, "stacks")) > seen[rank] for rank in seen), _STACK_SECONDS
        )
        parts = []
        for rank in range(self.pool.size):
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
