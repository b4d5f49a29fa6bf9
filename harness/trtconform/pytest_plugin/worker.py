"""A rank: pytest with the controller's arguments, running the tests it is told to and reporting back."""

import gc
import os
import sys
import warnings
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from trtconform.errors import PeerStopped
from trtconform.processes.channel import Message
from trtconform.processes.client import RankClient
from trtconform.processes.launched import remove_launcher_variables
from trtconform.pytest_plugin import benchmarks, matrix
from trtconform.pytest_plugin.state import BACKEND, RECORD_ATTRIBUTE, WORLD
from trtconform.pytest_plugin.subordinate import Subordinate


class Worker(Subordinate):
    """A launcher's rank collects what the command selects; any other collects the files that it is told to."""

    def __init__(self, client: RankClient, start: Message) -> None:
        super().__init__(client, start)
        self.errors: list[str] = []
        self.unshuffled: dict[pytest.Item, int] = {}
        self.in_plain_test = False

    def run(self) -> int:
        if self.start["launched"]:
            os.environ.update(self.client.launcher_variables)  # the project's own MPI tests may read them
        if coverage_file := self.start["coverage_file"]:  # pytest-cov combines every file that is named like this
            os.environ["COVERAGE_FILE"] = f"{coverage_file}.rank{self.client.rank}-{os.getpid()}"
        return super().run()

    def configure(self, config: pytest.Config) -> None:
        super().configure(config)
        config.stash[BACKEND] = self.start["backend"]
        vars(config.option).update(self.start["options"], trtconform_ranks=(self.client.size,))
        if not self.start["launched"]:
            config.args = self.start["files"]
            vars(config.option).update(keyword="", markexpr="", deselect=None)
        if config.option.basetemp:  # pytest empties it
            Path(config.option.basetemp).mkdir(parents=True, exist_ok=True)
            config.option.basetemp = Path(config.option.basetemp, f"rank{self.client.rank}-{os.getpid()}")

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self.unshuffled[item] = len(self.unshuffled)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.errors.append(f"{report.nodeid}:\n{report.longreprtext}")
            self.client.give_up("could not collect the tests")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        # The controller sets the order, so a plugin may shuffle the tests differently on each rank.
        items = {address(item): item for item in sorted(session.items, key=lambda item: self.unshuffled.get(item, -1))}
        plain = {test for test, item in items.items() if not matrix.uses_trtconform(item)}
        self.client.channel.send("collected", tests=list(items), plain=sorted(plain), errors=self.errors)
        gc.freeze()  # What is there by now is mostly modules, which the collector would go through again and again.
        while order := self.client.next_order():
            self.in_plain_test = order["test"] in plain
            if self.in_plain_test:
                os.environ.update(self.client.launcher_variables)
            else:
                remove_launcher_variables()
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
        if report.failed or (report.skipped and hasattr(report, "wasxfail")):
            self.client.give_up("failed")
        elif report.skipped and not self.in_plain_test:
            self.client.give_up("skipped")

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


if __name__ == "__main__":
    sys.exit(Worker.main())
