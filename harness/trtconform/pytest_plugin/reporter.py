"""Gathers the results of a run, writes them, and sums them up. It stays idle until a test uses trtconform."""

import contextlib
import itertools
import os
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import pytest

from trtconform.errors import TrtconformError
from trtconform.pytest_plugin import matrix
from trtconform.pytest_plugin.options import settings_of
from trtconform.pytest_plugin.selection import Selection
from trtconform.pytest_plugin.state import BACKEND, NOT_CHECKED, NOT_RUN_ATTRIBUTE, RECORD_ATTRIBUTE, UNMATCHED
from trtconform.reporting.previous import PreviousReports
from trtconform.reporting.results import NOT_RUN, Json, Results, make_entry, read

INCONCLUSIVE = 3
"""The exit code of a run that has neither passed nor failed."""

_PREVIOUS = pytest.StashKey[PreviousReports | None]()
_RUNS_NO_TEST = ("collectonly", "help", "version", "markers", "showfixtures", "show_fixtures_per_test", "cacheshow")
"""Options of pytest."""


def backend_name(config: pytest.Config) -> str:
    """The backend of this run, with ``auto`` resolved."""
    if BACKEND not in config.stash:
        from trtconform.backends.choice import resolve

        config.stash[BACKEND] = resolve(settings_of(config).backend)
    return config.stash[BACKEND]


def report_folder(config: pytest.Config) -> Path:
    """Where this run's reports go."""
    return settings_of(config).report_dir or config.rootpath / "reports"


def set_reports_aside(config: pytest.Config, args: Sequence[str]) -> None:
    """Call this before any conftest.py is loaded, which is also before the options are parsed."""
    if any(getattr(config.known_args_namespace, option, None) for option in _RUNS_NO_TEST):
        return
    folder = config.rootpath / "reports"
    for flag, value in itertools.pairwise(word for arg in args for word in str(arg).split("=", 1)):
        if flag in ("--report-dir", "--trtconform-report-dir"):
            folder = Path(value).expanduser().absolute()
    config.stash[_PREVIOUS] = PreviousReports.set_aside(folder)


class Reporter:
    """A pytest plugin for the one process that reports."""

    def __init__(self, config: pytest.Config, selection: Selection) -> None:
        self.config = config
        self._selection = selection
        self.results: Results | None = None
        self.tests: dict[str, Json] = {}
        self.records: dict[str, Json] = {}
        self.closing_line = ""
        self._pinned: Json | None = None
        self._warnings: list[str] = []
        self._refused = False
        self._benchmark_tables = False
        self._previous = config.stash.get(_PREVIOUS, None)
        if _PREVIOUS in config.stash and not (self._previous and self._previous.folder == report_folder(config)):
            self._restore()  # --report-dir is the project's own option
            self._previous = PreviousReports.set_aside(report_folder(config))

    def _restore(self) -> None:
        if self._previous:
            self._previous.restore()
        self._previous = None

    def _restore_if_unrelated(self) -> None:
        """A run without a test of trtconform's leaves the earlier reports, unless it was meant to replace them."""
        if not self._previous or self.records or not self.tests or settings_of(self.config).gate:
            return
        for node_id, test in self.tests.items():
            if test.get("uncollected") or (test["outcome"] == "skipped" and self._previous.tested(node_id)):
                return
        self._restore()

    def _begin(self) -> Results:
        from trtconform.reporting.commit import commit_of
        from trtconform.reporting.environment import describe

        self.results = Results(describe(backend_name(self.config)), not_checked=self.config.stash.get(NOT_CHECKED, []))
        self.results.commit = commit_of(self.config.rootpath)
        self.results.unmatched_issues = self.config.stash.get(UNMATCHED, [])
        return self.results

    def _pin_baseline(self) -> None:
        """Read it now, as it may be the file that this run replaces."""
        baseline = self._baseline()
        if settings_of(self.config).gate and baseline.suffix.lower() == ".json":
            self._pinned = read(self._previous.moved(baseline) if self._previous else baseline)

    def _entry(self, nodeid: str) -> Json:
        blank = {"outcome": NOT_RUN, "message": "the run ended first", "seconds": 0.0}
        return self.tests.setdefault(nodeid, blank)

    def pytest_report_collectionfinish(self) -> list[str]:
        if self.results is None or self.config.get_verbosity() < 0:
            return []
        from trtconform.reporting.environment import headline

        return [f"trtconform: {headline(self.results.environment)}"]

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if self.config.option.collectonly:
            return
        for item in session.items:
            self._entry(item.nodeid)
            if matrix.uses_trtconform(item):
                self.records[item.nodeid] = {
                    "ranks": matrix.ranks_of(item) or 1,
                    "precision": matrix.precision_of(item),
                }
        self._restore_if_unrelated()
        self._refused = bool(self.records) and not self.config.pluginmanager.has_plugin("trtconform-controller")
        if self._refused or not self.records:
            return
        self._begin()
        try:
            option = "--baseline"
            self._pin_baseline()
            option = "--report-dir"
            self._write()  # so that a run which is killed leaves "did not finish"
        except TrtconformError as error:
            self.results = None
            self._refused = True
            raise pytest.UsageError(f"{option}: {error}") from None

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._entry(report.nodeid).update(outcome="error", message=report.longreprtext, uncollected=True)
        elif report.skipped:
            self._entry(report.nodeid).update(outcome="skipped", message=_skip_reason(report))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if record := getattr(report, RECORD_ATTRIBUTE, None):
            self.records[report.nodeid] = record
        entry = self._entry(report.nodeid)
        entry["seconds"] += report.duration
        if report.when == "setup" or (entry["outcome"] != "failed" and (report.when == "call" or report.failed)):
            entry.update(_outcome(report))

    def _write(self) -> Path:
        from trtconform.pytest_plugin.rerun import rerun
        from trtconform.reporting import model_names, views

        assert self.results is not None
        self.results.tests = [
            make_entry(nodeid, entry["outcome"], entry["message"], entry["seconds"], self.records.get(nodeid))
            for nodeid, entry in self.tests.items()
        ]
        self.results.tests = model_names.kept_apart(self.results.tests)
        for test in self.results.tests:
            test["rerun"] = rerun(self.config, test)
        if self.results.exit_code == pytest.ExitCode.OK and self._checked_nothing():
            self.results.exit_code = INCONCLUSIVE
        if self.results.exit_code is not None and settings_of(self.config).gate:
            self._gate(self.results)
        junit = getattr(self.config.option, "xmlpath", None)
        leave = Path(os.path.expandvars(junit)).expanduser() if junit else None
        return views.publish(self.results, report_folder(self.config), leave=leave)

    def _checked_nothing(self) -> bool:
        """Whether tests of trtconform's were to run, and all were skipped or showed nothing."""
        from trtconform.reporting import evidence

        assert self.results is not None
        runs_tests = not (self.config.option.setuponly or self.config.option.setupplan)
        return runs_tests and not evidence.checked(self.results.tests, ("passed", "xpassed", "xfailed"))

    def _baseline(self) -> Path:
        return settings_of(self.config).baseline or report_folder(self.config) / "baselines"

    def _gate(self, results: Results) -> None:
        from trtconform.tools.gate.verdict import EXIT_CODES, Thresholds, against

        share = settings_of(self.config).gate_threshold
        thresholds = Thresholds(latency=share, memory=share) if share else Thresholds()
        results.gate = against(
            self._pinned or self._baseline(), [results.as_json()], thresholds, self._selection.leaves_out
        )
        if results.exit_code in (pytest.ExitCode.OK, INCONCLUSIVE):
            results.exit_code = EXIT_CODES[results.gate["verdict"]] or results.exit_code

    @pytest.hookimpl(wrapper=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None]:
        yield
        ended_well = session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
        if ended_well:
            self._restore_if_unrelated()  # under pytest-xdist this process collects nothing, and knows only now
        if self._refused or session.exitstatus == pytest.ExitCode.USAGE_ERROR or not (self.records or self._previous):
            if self._previous:
                self._previous.delete()
            return
        from trtconform.pytest_plugin import benchmarks
        from trtconform.tools.history import entries

        try:
            if self.results is None:
                self._begin()
                self._pin_baseline()
            results = self.results
            assert results is not None
            results.exit_code = int(session.exitstatus) or int(benchmarks.regressed(self.config))
            results.finished = ended_well and all(test["outcome"] != NOT_RUN for test in self.tests.values())
            results.golden_changes = [
                line for record in self.records.values() for line in record.get("golden_changes", ())
            ]
            if settings_of(self.config).update_golden:
                results.orphans = self._orphans()
            path = self._write()
            self._warnings = entries.append(results.as_json(), path.parent)
            with contextlib.suppress(ValueError):
                path = path.relative_to(self.config.invocation_params.dir)
            self.closing_line = f"results: {path}, and report.html, summary.md and junit.xml beside it"
            if results.gate or results.exit_code == INCONCLUSIVE:
                session.exitstatus = session.exitstatus or results.exit_code
        except TrtconformError as error:
            self.closing_line = f"ERROR: {error}"
            session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR
            if self.results:
                self.results.finished = False
        timed = {nodeid for nodeid, record in self.records.items() if record.get("timing")}
        self._benchmark_tables = benchmarks.keep_tables_if_wanted(self.config, timed)

    def _orphans(self) -> list[str]:
        from trtconform.reference.goldens.update import orphans
        from trtconform.sources.rivals import case_files_in

        used: dict[str, dict[str, set[str]]] = {}
        for record in self.records.values():
            for case, sample in record.get("samples", ()):
                used.setdefault(record["golden_folder"], {}).setdefault(case, set()).add(sample)
        lines = []
        for name, cases in used.items():
            folder = Path(name)
            others = [spec.title for spec in case_files_in(folder.parent).values() if spec.goldens]
            home = self.config.rootpath if settings_of(self.config).golden_dir else folder.parent
            lines += orphans(folder, cases, others if self._selection.takes_all_in(home) else None)
        return lines

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.results is None or not self.closing_line:
            return
        from trtconform.reporting import digest, summary

        terminalreporter.section(f"trtconform: {digest.verdict(self.results.as_json())}")
        for line in summary.summarize(
            self.results,
            verbose=self.config.get_verbosity() > 0,
            benchmarks=self._benchmark_tables,
            color=terminalreporter.hasmarkup,
        ):
            terminalreporter.line(line)
        if settings_of(self.config).update_golden and not self.results.golden_changes:
            terminalreporter.line("no golden was written")
        terminalreporter.line("\n".join([*self._warnings, self.closing_line]))
        if self.results.gate and (verdict := self.results.gate["verdict"]) != "passed":
            _end_in_red(terminalreporter, f"gate {verdict}")
        elif self.results.exit_code == INCONCLUSIVE and self.results.finished:
            _end_in_red(terminalreporter, "checked nothing")


def _end_in_red(terminal: Any, words: str) -> None:
    """pytest's last line counts only tests, and would be green."""
    build = terminal.build_summary_stats_line
    terminal.build_summary_stats_line = lambda: ([(words, {"red": True, "bold": True}), *build()[0]], "red")


def _skip_reason(report: pytest.TestReport | pytest.CollectReport) -> str:
    reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
    return reason.removeprefix("Skipped: ")


def _outcome(report: pytest.TestReport) -> Json:
    if report.failed:
        return {"outcome": "failed" if report.when == "call" else "error", "message": report.longreprtext}
    if hasattr(report, "wasxfail"):
        return {"outcome": "xfailed" if report.skipped else "xpassed", "message": report.wasxfail}
    if report.skipped:
        outcome = NOT_RUN if getattr(report, NOT_RUN_ATTRIBUTE, False) else "skipped"
        return {"outcome": outcome, "message": _skip_reason(report)}
    if report.when == "setup":
        return {"outcome": NOT_RUN, "message": "the run ended first"}
    return {"outcome": "passed", "message": None}
