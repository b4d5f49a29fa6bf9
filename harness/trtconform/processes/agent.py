"""The process that a launcher sees as a rank. It runs the real rank as its child, and outlives it.

A launcher kills every process as soon as one dies, and with them whoever would have written the reports. The agent
never starts MPI and runs no user code, so it can always say how its child died, what it printed, and where it hangs.
"""

import contextlib
import functools
import json
import math
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from typing import IO, Any

from trtconform.processes.channel import Channel, Message, ready
from trtconform.processes.launched import detect, launcher_descriptors
from trtconform.processes.lifetime import end_with_parent

ORDERS = "TRTCONFORM_AGENT"
"""JSON: the interpreter and the module to run, the rank count and, where it is known, the controller's address."""
BRIEFING = "TRTCONFORM_RANK"
STACK_SIGNAL = signal.SIGUSR2
_MOST_OUTPUT = 1 << 20
_ALONE_SECONDS = 180


def command() -> list[str]:
    """The one that starts an agent."""
    return [sys.executable, "-P", "-m", __spec__.name]


class _Log:
    """A file that the child writes and the agent reads."""

    def __init__(self) -> None:
        self.file: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115
        self._seen = 0

    def news(self) -> str:
        end = os.fstat(self.file.fileno()).st_size
        start = max(self._seen, end - _MOST_OUTPUT)
        cut = f"[{start - self._seen:,} earlier bytes left out]\n" if start > self._seen else ""
        self._seen = end
        return cut + os.pread(self.file.fileno(), max(0, end - start), start).decode(errors="replace")


class Agent:
    """Runs one rank as its child, and relays between that and the controller."""

    def __init__(self, orders: Message) -> None:
        launch = detect()
        self.rank = launch.rank if launch and orders["size"] > 1 else 0
        self.controller: Channel | None = None
        self.deadline = math.inf
        self.said_goodbye = False
        self.stdout = _Log()
        self.stderr = _Log()
        self.stacks = _Log()
        ours, theirs = socket.socketpair()
        briefing = orders | {"channel": theirs.fileno(), "stacks": self.stacks.file.fileno()}
        self.child = subprocess.Popen(
            [orders["python"] or sys.executable, "-P", "-u", "-m", orders["module"]],
            env=os.environ | {BRIEFING: json.dumps(briefing)},
            stdin=subprocess.DEVNULL,
            stdout=self.stdout.file,
            stderr=self.stderr.file,
            pass_fds=(theirs.fileno(), self.stacks.file.fileno(), *launcher_descriptors(os.environ)),
            process_group=0,
            preexec_fn=functools.partial(end_with_parent, os.getpid()),
        )
        theirs.close()
        self.worker = Channel(ours)
        if orders["address"]:
            self._connect(orders["address"])

    def _connect(self, address: list[Any]) -> None:
        host, port, token = address
        try:
            connection = socket.create_connection((host, port), timeout=30)
        except OSError as error:
            sys.exit(
                f"trtconform: rank {self.rank} cannot reach rank 0 at {host}:{port} ({error}). "
                "Set TRTCONFORM_HOST to an address of rank 0's machine that the others can reach."
            )
        connection.settimeout(None)
        self.controller = Channel(connection)
        self.controller.send("hello", rank=self.rank, token=token)

    def _tell(self, kind: str, **fields: Any) -> None:
        if self.controller:
            self.controller.send(kind, **fields, stdout=self.stdout.news(), stderr=self.stderr.news())

    def _relay_from_worker(self) -> None:
        for message in self.worker.pending():
            if message["kind"] == "goodbye":
                self.said_goodbye = True
            elif message["kind"] != "address":
                self._tell(**message)
            elif not self.controller:
                self._connect(message["address"])

    def _obey(self, message: Message) -> None:
        if message["kind"] == "kill":
            self.kill()
        elif message["kind"] == "stacks":
            self.child.send_signal(STACK_SIGNAL)
            time.sleep(0.3)
            self._tell("stacks", text=self.stacks.news())
        else:
            self.worker.send(**message)

    def kill(self) -> None:
        """End the child, and whatever it started."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.child.pid, signal.SIGKILL)

    def serve(self) -> int:
        start = time.monotonic()
        ended = False
        while self.controller is None or self.controller.open:
            channels = [channel for channel in (self.worker, self.controller) if channel and channel.open]
            ready(channels, 0.2 if self.worker.open or ended else 0.005)
            self._relay_from_worker()
            for message in self.controller.pending() if self.controller else ():
                self._obey(message)
            if not ended and self.child.poll() is not None:
                ended = True
                self.kill()
                while self.worker.open and ready([self.worker], 0):
                    self._relay_from_worker()
                self._tell("exit", code=self.child.returncode)
            if self.controller is None and (ended or time.monotonic() - start > _ALONE_SECONDS):
                return self._give_up()
            if time.monotonic() > self.deadline:
                break
        # MPICH's launcher may report only the exit code of the first rank that leaves without finalizing MPI.
        return 0 if self._left_in_order() else 1

    def _left_in_order(self) -> bool:
        """Not so a child that called ``os._exit(0)``."""
        return self.child.poll() == 0 and self.said_goodbye

    def terminate(self) -> None:
        """Open MPI kills every process once one has obeyed its SIGTERM, so let the controller write its reports."""
        self.deadline = min(self.deadline, time.monotonic() + (5 if self.controller else 0))

    def _give_up(self) -> int:
        """This rank never learnt where rank 0 is."""
        if self._left_in_order():  # its world has the wrong size; so has rank 0's, which reports it
            return 0
        print(f"trtconform: rank {self.rank} could not join the others.\n{self.stderr.news()}", file=sys.stderr)
        time.sleep(10)  # exiting makes the launcher kill rank 0, which may be about to report the same
        return 1


def main() -> int:
    """Serve the orders in the environment."""
    signal.signal(STACK_SIGNAL, signal.SIG_IGN)  # the child inherits this until it can answer the signal
    signal.signal(signal.SIGINT, lambda *_: None)  # the controller decides what Ctrl-C means
    agent = Agent(json.loads(os.environ.pop(ORDERS)))
    signal.signal(signal.SIGTERM, lambda *_: agent.terminate())
    try:
        return agent.serve()
    finally:
        agent.kill()
        agent.child.wait()


if __name__ == "__main__":
    sys.exit(main())
