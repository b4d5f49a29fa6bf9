"""Gathers the results of a run, writes them, and sums them up. It stays idle until a test uses trtconform."""

import os
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from trtconform.errors import TrtconformError
from trtconform.pytest_plugin import matrix
from trtconform.pytest_plugin.options import settings_of
from trtconform.pytest_plugin.state import BACKEND, NOT_CHECKED, NOT_RUN_ATTRIBUTE, RECORD_ATTRIBUTE, UNMATCHED
from trtconform.reporting.results import NOT_RUN, Json, Results, make_entry, read
from trtconform.result import CaseResult


def backend_name(config: pytest.Config) -> str:
    if BACKEND not in config.stash:
        from trtconform.backends.choice import resolve

        config.stash[BACKEND] = resolve(settings_of(config).backend)
    return config.stash[BACKEND]


def report_folder(config: pytest.Config) -> Path:
    return settings_of(config).report_dir or config.rootpath / "reports"


class Reporter:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.results: Results | None = None
        self.tests: dict[str, Json] = {}
        self.records: dict[str, Json] = {}
        self.closing_line = ""
        self._pinned: Json | None = None

    def _begin(self) -> Results:
        from trtconform.reporting.environment import describe

        self.results = Results(describe(backend_name(self.config)), not_checked=self.config.stash.get(NOT_CHECKED, []))
        self.results.unmatched_issues = self.config.stash.get(UNMATCHED, [])
        return self.results

    def _entry(self, nodeid: str) -> Json:
        blank = {"id": nodeid, "outcome": NOT_RUN, "message": "the run ended first", "seconds": 0.0}
        return self.tests.setdefault(nodeid, blank)

    def pytest_report_collectionfinish(self) -> list[str]:
        if self.results is None:
            return []
        from trtconform.reporting.environment import headline

        return [f"trtconform: {headline(self.results.environment)}"]

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if self.config.option.collectonly or not any(map(matrix.uses_trtconform, session.items)):
            return
        if not self.config.pluginmanager.has_plugin("trtconform-controller"):
            return  # the request was refused
        self._begin()
        for item in session.items:
            self._entry(item.nodeid)
            if matrix.uses_trtconform(item):
                self.records[item.nodeid] = CaseResult(
                    ranks=matrix.ranks_of(item) or 1, precision=matrix.precision_of(item)
                ).as_json()
        try:
            if settings_of(self.config).gate and self._baseline().suffix.lower() == ".json":
                option = "--baseline"
                self._pinned = read(self._baseline())  # now, as it may be the file that this run replaces
            option = "--report-dir"
            self._write()  # so that a run which dies leaves no earlier run's results behind
        except TrtconformError as error:
            self.results = None
            raise pytest.UsageError(f"{option}: {error}") from None

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._entry(report.nodeid).update(outcome="error", message=report.longreprtext)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if record := getattr(report, RECORD_ATTRIBUTE, None):
            self.records[report.nodeid] = record
        entry = self._entry(report.nodeid)
        entry["seconds"] += report.duration
        if report.when == "setup" or (entry["outcome"] != "failed" and (report.when == "call" or report.failed)):
            entry.update(_outcome(report))

    def _write(self) -> Path:
        from trtconform.pytest_plugin.rerun import rerun
        from trtconform.reporting import views

        assert self.results is not None
        self.results.tests = [
            make_entry(nodeid, entry["outcome"], entry["message"], entry["seconds"], self.records.get(nodeid))
            for nodeid, entry in self.tests.items()
        ]
        for test in self.results.tests:
            test["rerun"] = rerun(self.config, test)
        if self.results.exit_code is not None and settings_of(self.config).gate:
            self._gate(self.results)
        folder, junit = report_folder(self.config), getattr(self.config.option, "xmlpath", None)
        return views.publish(self.results, folder, leave=junit and Path(os.path.expandvars(junit)).expanduser())

    def _baseline(self) -> Path:
        return settings_of(self.config).baseline or report_folder(self.config) / "baselines"

    def _gate(self, results: Results) -> None:
        from trtconform.tools.gate.verdict import EXIT_CODES, Thresholds, against

        thresholds = Thresholds(*2 * [given]) if (given := settings_of(self.config).gate_threshold) else Thresholds()
        results.gate = against(self._pinned or self._baseline(), [results.as_json()], thresholds)
        results.exit_code = results.exit_code or EXIT_CODES[results.gate["verdict"]]

    @pytest.hookimpl(wrapper=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None]:
        yield
        if not self.records or (self.results is None and not self.config.pluginmanager.has_plugin("dsession")):
            return
        results = self.results or self._begin()  # under pytest-xdist this process collects nothing
        from trtconform.pytest_plugin.benchmarks import regressed

        results.exit_code = int(session.exitstatus) or int(regressed(self.config))
        results.finished = session.exitstatus in (0, 1) and all(
            each["outcome"] != NOT_RUN for each in self.tests.values()
        )
        results.golden_changes = [line for record in self.records.values() for line in record["golden_changes"]]
        if settings_of(self.config).update_golden:
            results.orphans = self._orphans()
        try:
            self.closing_line = f"results: {self._write()}, and report.html, summary.md and junit.xml beside it"
            session.exitstatus = session.exitstatus or (results.exit_code if results.gate else 0)
        except TrtconformError as error:
            self.closing_line = f"ERROR: {error}"
            session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR

    def _orphans(self) -> list[str]:
        from trtconform.reference.goldens.update import orphans

        used: dict[str, dict[str, set[str]]] = {}
        for record in self.records.values():
            for case, samples in record["samples"].items():
                used.setdefault(record["golden_folder"], {}).setdefault(case, set()).update(samples)
        return [line for folder, cases in used.items() for line in orphans(Path(folder), cases)]

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.results is None:
            return
        from trtconform.reporting.summary import summarize

        terminalreporter.section("trtconform")
        for line in summarize(self.results):
            terminalreporter.line(line)
        if settings_of(self.config).update_golden and not self.results.golden_changes:
            terminalreporter.line("no golden was written")
        terminalreporter.line(self.closing_line)


def _outcome(report: pytest.TestReport) -> Json:
    if report.failed:
        return {"outcome": "failed" if report.when == "call" else "error", "message": report.longreprtext}
    if hasattr(report, "wasxfail"):
        return {"outcome": "xfailed" if report.skipped else "xpassed", "message": report.wasxfail}
    if report.skipped:
        reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
        outcome = NOT_RUN if getattr(report, NOT_RUN_ATTRIBUTE, False) else "skipped"
        return {"outcome": outcome, "message": reason.removeprefix("Skipped: ")}
    if report.when == "setup":
        return {"outcome": NOT_RUN, "message": "the run ended first"}
    return {"outcome": "passed", "message": None}
