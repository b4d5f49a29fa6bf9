"""A pytest that another pytest has started with its own arguments: a rank, or the probe. It writes no report."""

import atexit
import gc
import os
import sys
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest
from _pytest._io import TerminalWriter

from trtconform.processes.channel import Message
from trtconform.processes.client import RankClient
from trtconform.pytest_plugin import benchmarks
from trtconform.pytest_plugin.state import IS_RANK, SUBORDINATE_PLUGIN

_CONTROLLERS_JOB: dict[str, Any] = {
    **dict.fromkeys(("xmlpath", "log_file", "report_log", "htmlpath", "pastebin", "numprocesses"), None),
    **dict.fromkeys(
        ("lf", "failedfirst", "newfirst", "cacheclear", "stepwise", "stepwise_skip", "usepdb", "trace"), False
    ),
    "maxfail": 0,
    "dist": "no",
    "tx": [],
    "continue_on_collection_errors": True,
}


class Subordinate:
    """A pytest plugin. `start` is the first message from the pytest that started this one."""

    def __init__(self, client: RankClient, start: Message) -> None:
        self.__name__ = SUBORDINATE_PLUGIN
        self.client = client
        self.start = start

    def configure(self, config: pytest.Config) -> None:
        """Change the options, before any plugin has read them."""
        config.stash[IS_RANK] = True
        vars(config.option).update(_CONTROLLERS_JOB)
        benchmarks.silence(config)
        if coverage := config.pluginmanager.get_plugin("_cov"):
            vars(coverage.options).update(cov_report={}, cov_fail_under=None)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, int, int]:
        self.configure(config)
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        plugins = session.config.pluginmanager
        for name in ("lfplugin", "nfplugin"):  # they write the cache
            if plugins.has_plugin(name):
                plugins.unregister(name=name)
        if terminal := plugins.get_plugin("terminalreporter"):
            terminal._tw = TerminalWriter(Path(os.devnull).open("w", encoding="utf-8", errors="replace"))  # noqa: SIM115

    def run(self) -> int:
        os.environ.update(self.start["environment"])
        os.chdir(self.start["folder"])
        sys.path[:] = dict.fromkeys([*(str(Path(entry).absolute()) for entry in self.start["path"]), *sys.path])
        # The agent captures the output: what pytest holds in memory would be lost in a crash.
        return pytest.main([*self.start["arguments"], "--capture=no"], plugins=[self])

    @classmethod
    def main(cls) -> int:
        client = RankClient()
        atexit.register(gc.freeze)  # Collecting garbage is most of what an exit costs.
        start = client.next_order()
        return cls(client, start).run() if start else 0
