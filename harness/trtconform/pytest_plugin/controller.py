"""Runs the tests that have the ``ranks`` marker on rank processes, and reports each as one test."""

import builtins
import itertools
import os
import warnings
from collections import defaultdict
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import NamedTuple

import pytest

from trtconform._util.files import write_atomically
from trtconform.errors import TrtconformError
from trtconform.processes.launched import detect, refuse_torchrun
from trtconform.processes.naming import name_ranks
from trtconform.processes.pool import RankPool
from trtconform.processes.rounds import Round, Timeouts
from trtconform.pytest_plugin import benchmarks, matrix, merging
from trtconform.pytest_plugin.options import settings_of
from trtconform.pytest_plugin.ranks import PLAIN_TEST_REMEDY, PytestRanks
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
    settings = settings_of(config)
    pool = config.stash.get(LAUNCHED_POOL, None)
    launch = detect()
    try:
        refuse_torchrun("plain pytest, which starts the ranks itself, or `mpirun -np N pytest`")
        backend = backend_name(config)
    except TrtconformError as error:
        raise pytest.UsageError(str(error)) from None
    if settings.size == "full" and backend == "cpu":
        raise pytest.UsageError(
            "--size full needs the tensorrt backend and a GPU. Use --size small on the cpu backend."
        )
    if launch and launch.size > 1:
        raise pytest.UsageError(
            f"these tests use trtconform, but that did not show when they were collected apart from {launch.launcher}, "
            f"and now it is too late to take over its ranks. Add --trtconform-ranks={launch.size} to the command."
        )
    if pool and (impossible := set(settings.ranks or ()) - {1, pool.size}):
        raise pytest.UsageError(
            f"--ranks asks for {min(impossible)} ranks, but the launcher started {pool.size}. Drop --ranks, or run "
            "plain pytest, which starts the ranks itself."
        )
    kinds = set(_kinds(config, items).values())
    if pool and len({kind for kind in kinds if kind.ranks == pool.size}) > 1:
        raise pytest.UsageError(
            "tf32 needs processes of its own, and the launcher starts only one set. Run --precision tf32 by itself, "
            "or run plain pytest."
        )
    if settings.no_gpu_sharing:
        _require_gpus([kind.ranks for kind in kinds if not pool or backend == "cpu"], backend)
    if kinds and _debugging(config) and not config.option.collectonly:
        raise pytest.UsageError(
            f"--pdb and --trace cannot reach the tests that run on {min(kinds).ranks} ranks. Run plain pytest with "
            "--ranks 1, or drop the option: -l, -s and --rank-stacks SECONDS show what the ranks do."
        )


def _require_gpus(rank_counts: Sequence[int], backend: str) -> None:
    from trtconform.runner.sharing import require_gpus

    try:
        require_gpus(max(rank_counts, default=1), backend)
    except TrtconformError as error:
        raise pytest.UsageError(str(error)) from None


def _debugging(config: pytest.Config) -> bool:
    return getattr(config.option, "usepdb", False) or getattr(config.option, "trace", False)


def _runs_tests(config: pytest.Config) -> bool:
    return not (config.option.setuponly or config.option.setupplan)


def _kinds(config: pytest.Config, items: Sequence[pytest.Item]) -> dict[pytest.Item, Kind]:
    """The tests that do not run in this process. Under a launcher, plain tests run on all its ranks."""
    if not _runs_tests(config):
        return {}
    kinds = {}
    for item in items:
        ranks = matrix.ranks_of(item)
        for_the_debugger = ranks == 1 and _debugging(config)
        if ranks and not for_the_debugger and not item.get_closest_marker("skip"):
            kinds[item] = Kind(ranks, _allows_tf32(config, item))
    if pool := config.stash.get(LAUNCHED_POOL, None):
        launched = next((kind for kind in kinds.values() if kind.ranks == pool.size), Kind(pool.size, tf32=False))
        kinds |= {item: launched for item in items if not matrix.uses_trtconform(item)}
    return kinds


def _allows_tf32(config: pytest.Config, item: pytest.Item) -> bool:
    """A case file's own plan needs TF32 as its build had it, whatever the precision."""
    spec = getattr(item.parent, "spec", None)
    if spec and spec.engine and backend_name(config) == "tensorrt" and not config.option.collectonly:
        from trtconform.backends.plan_probe import case_was_built_with_tf32

        sources = [(source, spec.folder) for source in spec.plugins]
        sources += [(source, config.invocation_params.dir) for source in settings_of(config).plugin]
        return case_was_built_with_tf32(spec.path(spec.engine), tuple(sources))
    precision = matrix.precision_of(item)
    return precision == "tf32" or bool(spec and spec.builder.allows_tf32 and precision != "fp32")


class Controller:
    """The plugin that hands tests to ranks. It is there only in a run that needs it."""

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        settings = settings_of(config)
        self.timeouts = Timeouts(settings.rank_timeout, settings.rank_stacks, self._show)
        self.launched = config.stash.get(LAUNCHED_POOL, None)
        self.kinds: dict[pytest.Item, Kind] = {}
        self.queues: dict[Kind, list[pytest.Item]] = defaultdict(list)
        self.following: dict[pytest.Item, pytest.Item] = {}
        self.pools: dict[Kind, PytestRanks] = {}
        self.cannot_start: dict[Kind, str] = {}
        self.complaints: set[str] = set()
        self.busy: Kind | None = None

    def _show(self, text: str) -> None:
        if terminal := self.config.pluginmanager.get_plugin("terminalreporter"):
            terminal.ensure_newline()
            terminal.write_line(text)
            terminal.flush()

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        self.kinds = _kinds(self.config, session.items)
        for item in session.items:
            if item in self.kinds:
                self.queues[self.kinds[item]].append(item)
        self.following = {item: after for queue in self.queues.values() for item, after in itertools.pairwise(queue)}
        if self.launched and (path := getattr(self.config.option, "xmlpath", None)):
            write_atomically(Path(os.path.expandvars(path)).expanduser(), _UNFINISHED)
        result = yield
        if (
            self.launched
            and not self.launched.ended
            and _runs_tests(self.config)
            and not self.config.option.collectonly
        ):
            self._collect_on_idle_ranks(Kind(self.launched.size, tf32=False))
        return result

    def _collect_on_idle_ranks(self, kind: Kind) -> None:
        """They may find tests that this process did not."""
        try:
            self._start(kind)
        except TrtconformError as error:
            self._complain(f"collection on {kind.ranks} ranks", str(error))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
        if (kind := self.kinds.get(item)) is None:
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

    def _launched_pool(self, kind: Kind) -> RankPool | None:
        return self.launched if self.launched and self.launched.size == kind.ranks else None

    def _start(self, kind: Kind) -> None:
        self.pools[kind] = PytestRanks(self.config, kind.ranks, self.timeouts, self._launched_pool(kind))
        if disagreement := self.pools[kind].start(self.queues[kind], with_tf32=kind.tf32):
            self._complain(f"collection on {kind.ranks} ranks", disagreement)

    def _run(self, item: pytest.Item, kind: Kind) -> list[pytest.TestReport]:
        if (pool := self._launched_pool(kind)) and pool.ended:
            return merging.not_run(item, "the launcher's ranks were lost earlier; plain pytest would start new ones")
        if kind in self.cannot_start:
            return merging.not_run(item, self.cannot_start[kind])
        if kind not in self.pools:
            try:
                self._start(kind)
            except TrtconformError as error:
                self._dismiss(kind)
                self.cannot_start[kind] = f"{kind.ranks} ranks could not be started"
                return merging.refused(item, str(error))
        ranks = self.pools[kind]
        if lacking := ranks.lacking(item):
            cause = f"{name_ranks(lacking)} did not collect this test"
            return merging.refused(item, cause if matrix.uses_trtconform(item) else f"{cause}. {PLAIN_TEST_REMEDY}")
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
        said = [warning for rank in sorted(result.messages) for warning in result.of_kind(rank, "warning")]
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
                report.sections = [section for section in report.sections if section[0].startswith("Captured log")]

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
    report.longrepr = f"{report.longrepr}\n\n{text}" if report.failed else text
    report.outcome = "failed"
