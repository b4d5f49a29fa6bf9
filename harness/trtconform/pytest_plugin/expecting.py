"""Holding each test's ending against the known issues."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import pytest

from trtconform.errors import TrtconformError
from trtconform.pytest_plugin import matrix
from trtconform.pytest_plugin.options import settings_of
from trtconform.pytest_plugin.reporter import backend_name
from trtconform.pytest_plugin.state import FAILURE_ATTRIBUTE, RECORD_ATTRIBUTE
from trtconform.reporting.environment import describe
from trtconform.reporting.results import result_of
from trtconform.status import Status
from trtconform.tools import known_issues
from trtconform.tools.known_issues import OTHER, Issue, Setting, spellings


def _files(config: pytest.Config, items: Sequence[pytest.Item]) -> list[Path]:
    """Those that were named, and those in the folders from each test's up to the rootdir."""
    above = {folder for path in {item.path for item in items} for folder in path.parents}
    found = (each / known_issues.FILE_NAME for each in sorted(above) if each.is_relative_to(config.rootpath))
    named = (each.resolve() for each in settings_of(config).known_issues)
    return list(dict.fromkeys([*named, *(each.resolve() for each in found if each.exists())]))


class Expectations:
    def __init__(self, config: pytest.Config, collected: Sequence[pytest.Item]) -> None:
        """`collected` includes the tests that are deselected."""
        self.config = config
        try:
            self.issues = [issue for path in _files(config, collected) for issue in known_issues.read(path)]
        except TrtconformError as error:
            raise pytest.UsageError(str(error)) from None
        self._collected = collected if self.issues else []
        self._items = {item.nodeid: item for item in self._collected}
        self._errors: dict[str, dict | None] = {}
        self._environment = describe(backend_name(config)) if self.issues else {}

    def unmatched(self) -> Iterator[str]:
        """A test that this run could not have collected is no reason to report its issue."""
        if not self.issues or any("::" in each for each in self.config.args) or self.config.getoption("lf", False):
            return
        config, known = self.config, {each for item in self._collected for each in spellings(item.nodeid)}
        precisions = {matrix.precision_of(item) for item in self._collected}
        roots = [(config.invocation_params.dir / each).resolve() for each in config.args]
        backends = {backend_name(config), "build only"}
        for issue in self.issues:
            here = any(issue.holds_in(Setting.of(self._environment, each)) for each in backends)
            if not here or (issue.precisions and precisions.isdisjoint(issue.precisions)):
                continue
            whole = issue.file.name != known_issues.FILE_NAME or any(map(issue.file.is_relative_to, roots))
            for pattern in sorted(set(issue.tests) - set(issue.names(known))):
                if whole or pattern.partition("[")[0] in known:
                    yield f"{issue.name} in {issue.file.name}: {pattern}"

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        item, record = self._items.get(report.nodeid), getattr(report, RECORD_ATTRIBUTE, None) or {}
        if report.when == "teardown" and (error := self._errors.pop(report.nodeid, None)) and record:
            record["error"] = error  # each phase brings the record anew
        if item is None or hasattr(report, "wasxfail") or report.when == "teardown":
            return
        setting, names = (
            Setting.of(self._environment, record.get("backend") or _usual_backend(item)),
            spellings(item.nodeid),
        )
        scope = matrix.precision_of(item), matrix.ranks_of(item) or record.get("ranks", 1)
        issues = [each for each in self.issues if each.covers(*scope) and each.names(names) and each.holds_in(setting)]
        if issues and (ending := _ending(report, record)):
            _settle(report, issues, ending)
            self._errors[report.nodeid] = record.get("error")


def _usual_backend(item: pytest.Item) -> str:
    """For a test that died before it could say."""
    names = getattr(item, "fixturenames", ())
    return "build only" if "build_plan" in names and "build_engine" not in names else backend_name(item.config)


def _ending(report: pytest.TestReport, record: dict) -> str | None:
    """None if the test has not come to an end, or checked nothing."""
    if report.failed:
        return getattr(report, FAILURE_ATTRIBUTE, None) or (record.get("error") or {}).get("failure") or OTHER
    if report.skipped:
        return Status.UNSUPPORTED if result_of(record) == Status.UNSUPPORTED else None
    return Status.PASSED if report.when == "call" else None


def _settle(report: pytest.TestReport, issues: Sequence[Issue], ending: str) -> None:
    text = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
    record = getattr(report, RECORD_ATTRIBUTE, None) or {}
    said = (record.get("error") or {}).get("text", "")
    if issue := next((each for each in issues if each.explains(ending, said or text)), None):
        report.outcome, report.wasxfail = "skipped", str(issue)
        return
    issue = issues[0]
    expected = " or ".join(issue.failure) + f" with the message {issue.message!r}" * bool(issue.message)
    if ending == Status.PASSED:
        problem = (
            f"the known issue {issue.name} expects {expected}, and this passes. Narrow or remove it in {issue.file}."
        )
    else:
        problem = (
            f"the known issue {issue.name} in {issue.file} expects {expected}, and this fails in another way: {ending}."
        )
    if record:
        record["error"] = (record.get("error") or {"kind": "KnownIssue"}) | {"text": f"{problem}\n{said}".strip()}
    report.outcome, report.longrepr = "failed", f"{problem}\n\n{text}".strip()
