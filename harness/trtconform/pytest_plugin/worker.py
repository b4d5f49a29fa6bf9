"""A rank: pytest with the controller's arguments, running the tests it is told to and reporting back."""

import os
import sys
import warnings
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest
from _pytest._io import TerminalWriter

from trtconform.errors import PeerStopped
from trtconform.execution.channel import Message
from trtconform.execution.client import RankClient
from trtconform.pytest_plugin import benchmarks
from trtconform.pytest_plugin.state import BACKEND, IS_RANK, RECORD_ATTRIBUTE, WORLD

_CONTROLLERS_JOB: dict[str, Any] = {
    **dict.fromkeys(("xmlpath", "log_file", "report_log", "htmlpath", "pastebin", "numprocesses"), None),
    **dict.fromkeys(
        ("lf", "failedfirst", "newfirst", "cacheclear", "stepwise", "stepwise_skip", "usepdb", "trace"), False
    ),
    "keyword": "",
    "markexpr": "",
    "deselect": None,
    "maxfail": 0,
    "dist": "no",
    "tx": [],
    "continue_on_collection_errors": True,
}


class Worker:
    def __init__(self, client: RankClient, start: Message) -> None:
        self.client, self.start = client, start
        self.errors: list[str] = []

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, int, int]:
        config.stash[IS_RANK], config.stash[BACKEND] = True, self.start["backend"]
        config.args = self.start["files"]
        vars(config.option).update(_CONTROLLERS_JOB, trtconform_ranks=(self.client.size,))
        if config.option.basetemp:  # pytest empties it
            Path(config.option.basetemp).mkdir(parents=True, exist_ok=True)
            config.option.basetemp = Path(config.option.basetemp, f"rank{self.client.rank}-{os.getpid()}")
        benchmarks.silence(config)
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        plugins = session.config.pluginmanager
        for name in ("lfplugin", "nfplugin"):  # they write the cache
            if plugins.has_plugin(name):
                plugins.unregister(name=name)
        if terminal := plugins.get_plugin("terminalreporter"):
            terminal._tw = TerminalWriter(Path(os.devnull).open("w"))  # noqa: SIM115

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.errors.append(f"{report.nodeid}:\n{report.longreprtext}")
            self.client.give_up("could not collect the tests")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        items = {address(item): item for item in session.items}
        self.client.channel.send("collected", tests=list(items), errors=self.errors)
        while order := self.client.next_order():
            with self.client.fresh_world(last_was_clean=order["last_was_clean"]) as world:
                session.config.stash[WORLD] = world
                item = items[order["test"]]
                session._setupstate.teardown_exact(item)  # in case the last test expected another to follow
                session.config.hook.pytest_runtest_protocol(item=item, nextitem=items.get(order["next"]))
            self.client.channel.send("done", benchmarks=benchmarks.take(session.config))
        session.testsfailed = 0
        return True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        report.trtconform_stopped = bool(call.excinfo and call.excinfo.errisinstance(PeerStopped))  # type: ignore[attr-defined]
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        crash = getattr(report.longrepr, "reprcrash", None)
        self.client.channel.send(
            "report",
            when=report.when,
            outcome=report.outcome,
            text=report.longreprtext,
            cause=crash.message if crash else report.longreprtext,
            skip=report.longrepr if isinstance(report.longrepr, tuple) else None,
            wasxfail=getattr(report, "wasxfail", None),
            stopped=getattr(report, "trtconform_stopped", False),
            duration=report.duration,
            sections=report.sections,
            properties=report.user_properties,
            record=getattr(report, RECORD_ATTRIBUTE, None),
        )
        if report.failed or report.skipped:
            self.client.give_up("skipped" if report.skipped and not hasattr(report, "wasxfail") else "failed")

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest":
            fields: dict[str, Any] = {
                "category": warning_message.category.__name__,
                "text": str(warning_message.message),
            }
            self.client.channel.send("warning", **fields, file=warning_message.filename, line=warning_message.lineno)


def address(item: pytest.Item) -> str:
    """A test's id, also where its file lies outside the rootdir and the id depends on the arguments."""
    path = item.path.relative_to(item.config.rootpath) if item.path.is_relative_to(item.config.rootpath) else item.path
    return f"{path}::{item.nodeid.partition('::')[2]}"


def main() -> int:
    client = RankClient()
    if not (start := client.next_order()):
        return 0
    os.environ.update(start["environment"])
    os.chdir(start["folder"])
    sys.path[:] = dict.fromkeys([*(str(Path(entry).absolute()) for entry in start["path"]), *sys.path])
    # The agent captures the output: what pytest holds in memory would be lost in a crash.
    return pytest.main([*start["arguments"], "--capture=no"], plugins=[Worker(client, start)])


if __name__ == "__main__":
    sys.exit(main())
