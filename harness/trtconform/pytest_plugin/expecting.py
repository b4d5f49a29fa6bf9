"""Holding each test's ending against the known issues."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import pytest

from trtconform.errors import TrtconformError
from trtconform.model.result import BUILD_ONLY
from trtconform.pytest_plugin import matrix
from trtconform.pytest_plugin.options import settings_of
from trtconform.pytest_plugin.reporter import backend_name
from trtconform.pytest_plugin.state import FAILURE_ATTRIBUTE, RECORD_ATTRIBUTE, UNCOLLECTED
from trtconform.reporting.environment import describe
from trtconform.reporting.results import Json, result_of
from trtconform.status import Status
from trtconform.tools import known_issues
from trtconform.tools.known_issues import Issue, Setting, spellings


def _files(config: pytest.Config, items: Sequence[pytest.Item]) -> list[Path]:
    """Those that were named, and those in the folders from each test's up to the rootdir."""
    above = {folder for path in {item.path for item in items} for folder in path.parents}
    usual = [folder / known_issues.FILE_NAME for folder in sorted(above) if folder.is_relative_to(config.rootpath)]
    paths = [*settings_of(config).known_issues, *filter(Path.exists, usual)]
    return list(dict.fromkeys(path.resolve() for path in paths))


class Expectations:
    """A pytest plugin that turns known failures into expected ones, and their absence into a failure."""

    def __init__(self, config: pytest.Config, collected: Sequence[pytest.Item]) -> None:
        """`collected` includes the tests that are deselected."""
        self.config = config
        try:
            self.issues = [issue for path in _files(config, collected) for issue in known_issues.read(path)]
        except TrtconformError as error:
            raise pytest.UsageError(str(error)) from None
        self._items = {item.nodeid: item for item in collected} if self.issues else {}
        self._errors: dict[str, dict | None] = {}
        self._environment = describe(backend_name(config)) if self.issues else {}

    def unmatched(self) -> Iterator[str]:
        """A test that this run could not have collected is no reason to report its issue."""
        config = self.config
        if not self.issues or any("::" in arg for arg in config.args) or config.getoption("lf", False):
            return
        known = {name for nodeid in (*self._items, *config.stash.get(UNCOLLECTED, ())) for name in spellings(nodeid)}
        precisions = {matrix.precision_of(item) for item in self._items.values()}
        roots = [(config.invocation_params.dir / arg).resolve() for arg in config.args]
        settings = [Setting.of(self._environment, backend) for backend in (backend_name(config), BUILD_ONLY)]
        for issue in self.issues:
            if not any(map(issue.holds_in, settings)) or (issue.precisions and precisions.isdisjoint(issue.precisions)):
                continue
            whole = issue.file.name != known_issues.FILE_NAME or any(map(issue.file.is_relative_to, roots))
            for pattern in sorted(set(issue.tests) - set(issue.names(known))):
                if whole or pattern.partition("[")[0] in known:
                    yield f"{issue.name} in {issue.file.name}: {pattern}"

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        item = self._items.get(report.nodeid)
        record = getattr(report, RECORD_ATTRIBUTE, None) or {}
        if report.when == "teardown" and (error := self._errors.pop(report.nodeid, None)) and record:
            record["error"] = error  # each phase brings the record anew
        if item is None or hasattr(report, "wasxfail") or report.when == "teardown":
            return
        setting = Setting.of(self._environment, record.get("backend") or _usual_backend(item))
        names = spellings(item.nodeid)
        ranks = matrix.ranks_of(item) or record.get("ranks", 1)
        named = [
            issue for issue in self.issues if issue.covers(matrix.precision_of(item), ranks) and issue.names(names)
        ]
        expected = [issue for issue in named if issue.holds_in(setting)]
        possible = [issue for issue in named if issue.may_hold_in(setting)]
        if (expected or possible) and (ending := _ending(report, record)):
            _hold_against(expected, possible, report, record, ending)
            self._errors[report.nodeid] = record.get("error")


def _usual_backend(item: pytest.Item) -> str:
    """For a test that died before it could say."""
    names = getattr(item, "fixturenames", ())
    return BUILD_ONLY if "build_plan" in names and "build_engine" not in names else backend_name(item.config)


def _ending(report: pytest.TestReport, record: Json) -> str | None:
    """None if the test has not come to an end, or checked nothing."""
    if report.failed:
        kind = getattr(report, FAILURE_ATTRIBUTE, None) or (record.get("error") or {}).get("failure")
        return known_issues.kind_of(kind)
    if report.skipped:
        return Status.UNSUPPORTED if result_of(record) == Status.UNSUPPORTED else None
    return Status.PASSED if report.when == "call" else None


def _hold_against(
    issues: Sequence[Issue], possible: Sequence[Issue], report: pytest.TestReport, record: Json, ending: str
) -> None:
    """`issues` have to show. The `possible` ones explain a failure that matches them, and demand none."""
    traceback = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
    said = (record.get("error") or {}).get("text", "")
    explaining = []
    for failure in known_issues.failures(record, ending, said or traceback):
        issue = next((issue for issue in (*issues, *possible) if issue.explains(failure)), None)
        if issue is None:
            break
        explaining.append(str(issue) if issue in issues else f"{issue}; never measured with this TensorRT and GPU")
    else:
        report.outcome = "skipped"
        report.wasxfail = "; ".join(dict.fromkeys(explaining))
        return
    if not issues:
        return

    issue = issues[0]
    expected = " or ".join(issue.failure)
    if issue.message:
        expected += f" with the message {issue.message!r}"
    if ending == Status.PASSED:
        problem = f"{issue.name} expects {expected}, and this passes. Narrow or remove it in {issue.file}."
    else:
        problem = f"{issue.name} in {issue.file} expects {expected}, and this fails in another way: {failure}."
    problem = f"the known issue {problem}"
    if record:
        record["error"] = (record.get("error") or {"kind": "KnownIssue"}) | {"text": f"{problem}\n{said}".strip()}
    report.outcome = "failed"
    report.longrepr = f"{problem}\n\n{traceback}".strip()
