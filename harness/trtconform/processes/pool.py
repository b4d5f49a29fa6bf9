"""The controller's side: a set of rank processes, kept for many tests or jobs."""

import contextlib
import json
import os
import secrets
import signal
import socket
import subprocess
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from trtconform._util.resources import thread_limits
from trtconform.errors import SetupError
from trtconform.processes import agent
from trtconform.processes.channel import Channel, Message, ready
from trtconform.processes.launched import Launch, launcher_descriptors, on_this_machine
from trtconform.processes.launcher import find_launcher


def agent_environment(
    module: str, size: int, address: Sequence[object] | None, *, neighbours: int, python: str | None = None
) -> dict[str, str]:
    """The variables that tell an agent what to run. So many `neighbours` share this machine's cores."""
    orders = {"module": module, "size": size, "address": address, "python": python}
    return {agent.ORDERS: json.dumps(orders), **thread_limits(neighbours)}


class RankPool:
    """`size` processes that run `module`, each under an agent.

    Args:
        environment: variables to add to those of this process.
        launch: this process is rank 0 of it, and the other agents are there already.
        python: the ranks' interpreter, if it is not this one.
        pools: how many such pools share the cores.
    """

    def __init__(
        self,
        module: str,
        size: int,
        environment: Mapping[str, str] | None = None,
        launch: Launch | None = None,
        *,
        python: str | None = None,
        pools: int = 1,
    ) -> None:
        self.size = size
        self.launch = launch
        self.channels: dict[int, Channel] = {}
        self.exited: set[int] = set()
        self._killed = False
        self._strangers: list[Channel] = []
        self._token = secrets.token_hex(16)
        self.launcher = launch.launcher if launch else None
        command = agent.command()
        if size > 1 and not launch:
            self.launcher = find_launcher().name
            command = [*find_launcher().starting(size), *command]
        local = launch is None or launch.one_machine
        chosen = "127.0.0.1" if local else os.environ.get("TRTCONFORM_HOST", "")
        host = chosen or socket.gethostname()
        try:
            self._listener = socket.create_server((chosen, 0), backlog=size + 8)
        except OSError as error:
            raise SetupError(f"cannot listen on {host} for the ranks ({error}). Check TRTCONFORM_HOST.") from None
        self._listener.setblocking(False)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        inherited = dict(os.environ) if launch else on_this_machine(os.environ)
        address = (host, self._listener.getsockname()[1], self._token)
        neighbours = launch.neighbours if launch else size * pools
        orders = agent_environment(module, size, address, neighbours=neighbours, python=python)
        self._process = subprocess.Popen(
            command,
            env=inherited | orders | dict(environment or {}),
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            pass_fds=launcher_descriptors(inherited),
            process_group=0,
        )

    def send(self, kind: str, ranks: Iterable[int] | None = None, /, **fields: Any) -> None:
        for rank in list(self.channels) if ranks is None else self.channels.keys() & ranks:
            self.channels[rank].send(kind, **fields)

    def kill(self) -> None:
        """End the ranks at once. Their agents stay, so that a launcher sees nothing yet. Any thread may call this."""
        self._killed = True
        self.send("kill")

    @property
    def ended(self) -> bool:
        return self._killed or bool(self.exited)

    def events(self, seconds: float) -> list[tuple[int, Message]]:
        """What the ranks say within `seconds`. A rank that is lost says ``exit`` with no code."""
        listening = [self._listener] if len(self.channels) < self.size else []
        channels = [channel for channel in (*self._strangers, *self.channels.values()) if channel.open]
        ready([*listening, *channels], seconds)
        found = self._admit() if listening else []
        found += [(rank, message) for rank, channel in self.channels.items() for message in channel.pending()]
        self.exited.update(rank for rank, message in found if message["kind"] == "exit")
        launcher_ended = not found and self._process.poll() is not None
        for rank in sorted(set(range(self.size)) - self.exited):
            lost = not self.channels[rank].open if rank in self.channels else launcher_ended
            if lost:
                self.exited.add(rank)
                found.append((rank, {"kind": "exit", "code": None, "stderr": self._launcher_output()}))
        return found

    def _admit(self) -> list[tuple[int, Message]]:
        """Take in the agents that know the token. Returns what they said after their greeting."""
        with contextlib.suppress(BlockingIOError):
            while True:
                connection = self._listener.accept()[0]
                connection.setblocking(True)
                self._strangers.append(Channel(connection))
        found = []
        for channel in list(self._strangers):
            messages = channel.pending()
            if not messages and channel.open and channel.backlog < 1024:
                continue
            self._strangers.remove(channel)
            hello = messages[0] if messages and isinstance(messages[0], dict) else {}
            if not secrets.compare_digest(ascii(hello.get("token")), ascii(self._token)):
                channel.close()
                continue
            self.channels[hello["rank"]] = channel
            if self._killed:
                channel.send("kill")
            found += [(hello["rank"], message) for message in messages[1:]]
        return found

    def _launcher_output(self) -> str:
        return os.pread(self._log.fileno(), 1 << 16, 0).decode(errors="replace")

    def close(self) -> None:
        """End every process of the pool. An agent kills its rank and exits when its connection closes."""
        complete = len(self.channels) == self.size
        for channel in (*self._strangers, *self.channels.values()):
            channel.close()
        self._listener.close()
        for sign, seconds in ((0, 5 if complete else 0), (signal.SIGTERM, 5), (signal.SIGKILL, 5)):
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                if self._process.poll() is None:
                    os.killpg(self._process.pid, sign)
                    self._process.wait(seconds)
        self._log.close()
