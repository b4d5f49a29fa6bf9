"""Runs the tests that have the ``ranks`` marker on rank processes, and reports each as one test."""

import builtins
import itertools
import os
import warnings
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pytest

from trtconform._util.files import write_atomically
from trtconform.errors import TrtconformError
from trtconform.execution.launched import detect
from trtconform.execution.naming import name_ranks
from trtconform.execution.rounds import Round, Timeouts
from trtconform.pytest_plugin import benchmarks, matrix, merging
from trtconform.pytest_plugin.options import settings_of
from trtconform.pytest_plugin.ranks import PytestRanks
from trtconform.pytest_plugin.reporter import backend_name
from trtconform.pytest_plugin.state import LAUNCHED_POOL

_UNFINISHED = (
    b'<?xml version="1.0" encoding="utf-8"?><testsuites><testsuite name="pytest" tests="1" errors="1" failures="0" '
    b'skipped="0"><testcase classname="trtconform" name="run"><error message="the run did not finish: its launcher '
    b'killed it, or it is still going"/></testcase></testsuite></testsuites>'
)


class Kind(NamedTuple):
    """The tests of one kind share their processes."""

    ranks: int
    tf32: bool


def check_request(config: pytest.Config, items: Sequence[pytest.Item]) -> None:
    """Refuse at once what cannot be done."""
    settings, pool, launch = settings_of(config), config.stash.get(LAUNCHED_POOL, None), detect()
    try:
        backend = backend_name(config)
    except TrtconformError as error:
        raise pytest.UsageError(str(error)) from None
    if settings.size == "full" and backend == "cpu":
        raise pytest.UsageError(
            "--size full needs the tensorrt backend and a GPU. Use --size small on the cpu backend."
        )
    if launch and launch.size > 1:
        raise pytest.UsageError(
            f"these tests use trtconform, which {launch.launcher} hid until it was too late to take over the ranks. "
            f"Add --trtconform-ranks={launch.size} to the command."
        )
    if pool and (impossible := set(settings.ranks or ()) - {1, pool.size}):
        raise pytest.UsageError(
            f"--ranks asks for {min(impossible)} ranks, but the launcher started {pool.size}. Drop --ranks, or run "
            "plain pytest, which starts the ranks itself."
        )
    if pool and len({_kind(item) for item in items if matrix.ranks_of(item) == pool.size} - {None}) > 1:
        raise pytest.UsageError(
            "tf32 needs processes of its own, and the launcher starts only one set. Run --precision tf32 by itself, "
            "or run plain pytest."
        )


def _kind(item: pytest.Item) -> Kind | None:
    """None for a test that needs no ranks. With --pdb, one rank is this process, where the debugger can reach it."""
    ranks = matrix.ranks_of(item)
    option = item.config.option
    if ranks is None or item.get_closest_marker("skip") or option.setuponly or option.setupplan:
        return None
    return None if ranks == 1 and (option.usepdb or option.trace) else Kind(ranks, matrix.precision_of(item) == "tf32")


class Controller:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        settings = settings_of(config)
        self.timeouts = Timeouts(settings.rank_timeout, settings.rank_stacks, self._show)
        self.pools: dict[Kind, PytestRanks] = {}
        self.cannot_start: dict[Kind, str] = {}
        self.complaints: set[str] = set()
        self.busy: Kind | None = None

    def _show(self, text: str) -> None:
        if terminal := self.config.pluginmanager.get_plugin("terminalreporter"):
            terminal.ensure_newline()
            terminal.write_line(text)
            terminal.flush()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        self.queues: dict[Kind | None, list[pytest.Item]] = defaultdict(list)
        for item in session.items:
            self.queues[_kind(item)].append(item)
        self.following = {item: after for queue in self.queues.values() for item, after in itertools.pairwise(queue)}
        if LAUNCHED_POOL in self.config.stash and (path := getattr(self.config.option, "xmlpath", None)):
            write_atomically(Path(os.path.expandvars(path)).expanduser(), _UNFINISHED)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
        if (kind := _kind(item)) is None:
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        self.busy = kind
        reports = self._run(item, kind)
        if item not in self.following and (problem := self._dismiss(kind)):
            _fail(reports[-1], problem)
        self.busy = None
        # Fixtures of this process that were kept for a local test which turned out not to be next.
        local = pytest.CallInfo.from_call(lambda: item.session._setupstate.teardown_exact(nextitem), "teardown")
        if local.excinfo:
            _fail(reports[-1], str(local.excinfo.getrepr(style="short")))
        for report in reports:
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def _run(self, item: pytest.Item, kind: Kind) -> list[pytest.TestReport]:
        launched = self.config.stash.get(LAUNCHED_POOL, None)
        pool = launched if launched and launched.size == kind.ranks else None
        if pool and pool.ended:
            return merging.not_run(item, "the launcher's ranks were lost earlier; plain pytest would start new ones")
        if kind in self.cannot_start:
            return merging.not_run(item, self.cannot_start[kind])
        if kind not in self.pools:
            try:
                self.pools[kind] = PytestRanks(self.config, kind.ranks, self.timeouts, pool)
                disagreement = self.pools[kind].start(self.queues[kind], with_tf32=kind.tf32)
            except TrtconformError as error:
                self._dismiss(kind)
                self.cannot_start[kind] = f"{kind.ranks} ranks could not be started"
                return merging.refused(item, str(error))
            if disagreement:
                self._complain(f"collection on {kind.ranks} ranks", disagreement)
        ranks = self.pools[kind]
        if lacking := ranks.lacking(item):
            return merging.refused(item, f"{name_ranks(lacking)} did not collect this test")
        result = ranks.run(item, self.following.get(item))
        if result.fault:
            self._dismiss(kind)
        reports = merging.merge(item, result, kind.ranks)
        self._pass_on(item, result, reports)
        return reports

    def _pass_on(self, item: pytest.Item, result: Round, reports: list[pytest.TestReport]) -> None:
        if not any(report.failed for report in reports):  # the time of a wrong answer is no result
            for done in result.of_kind(0, "done"):
                for measurement in done["benchmarks"]:
                    benchmarks.adopt(item, measurement)
        said = [each for rank in sorted(result.messages) for each in result.of_kind(rank, "warning")]
        for name, text, file, line in dict.fromkeys((w["category"], w["text"], w["file"], w["line"]) for w in said):
            category = getattr(builtins, name, None) or type(name, (Warning,), {})
            message = warnings.WarningMessage(category(text), category, file, line)
            arguments = {"warning_message": message, "when": "runtest", "nodeid": item.nodeid, "location": None}
            item.ihook.pytest_warning_recorded.call_historic(kwargs=arguments)
        if self.config.option.capture == "no":
            for title, content in reports[-1].sections:
                if not title.startswith("Captured log"):
                    self._show(content.rstrip())
            for report in reports:
                report.sections = [each for each in report.sections if each[0].startswith("Captured log")]

    def _complain(self, subject: str, text: str) -> None:
        """Report an error that belongs to no test."""
        if text not in self.complaints:
            self.complaints.add(text)
            self.config.hook.pytest_collectreport(report=pytest.CollectReport(subject, "failed", text, []))

    def _dismiss(self, kind: Kind) -> str | None:
        if (ranks := self.pools.get(kind)) is None:
            return None
        problem = ranks.stop()
        self.pools.pop(kind).close()
        return problem

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self.busy in self.pools:  # interrupted
            self.pools[self.busy].pool.kill()
        for kind in list(self.pools):
            if problem := self._dismiss(kind):
                self._complain(f"exit of {kind.ranks} ranks", problem)
                session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED


def _fail(report: pytest.TestReport, text: str) -> None:
    report.outcome, report.longrepr = "failed", f"{report.longrepr}\n\n{text}" if report.failed else text
