"""However a run ends, the reports of the one before it are never taken for its own."""

import shutil

import pytest
from projects import CHECKOUT
from runs import entry, finished

from trtconform.cli.main import main
from trtconform.reporting import views
from trtconform.reporting.previous import PreviousReports
from trtconform.reporting.results import REPORTS

OURS = "def test_a(precision): pass"
KILL = "import os, signal; os.kill(os.getpid(), signal.SIGKILL)"
NO_SPACE = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (6000, 6000))"
"""Room for results.json, and not for the page."""


@pytest.fixture
def reports(project):
    """The folder of a green run of suite.py, in a project that also has a plain test."""
    project.write("pytest.ini", "[pytest]\npython_files = suite.py test_*.py")
    project.write("suite.py", OURS)
    project.write("test_own.py", "def test_own(): pass")
    folder = project.folder / "reports"
    views.publish(finished(entry("test_a[fp16]")), folder)
    return folder


def contents(folder):
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.glob("*.*")}


@pytest.mark.parametrize(
    ("file", "text", "arguments", "heading"),
    [
        ("suite.py", "import no_such_module", [], "did not finish"),
        ("suite.py", "import no_such_module", ["--continue-on-collection-errors"], "failed"),
        ("suite.py", "import pytest; pytest.importorskip('no_such_module')", [], "checked nothing"),
        ("suite.py", f"import pytest\n@pytest.mark.skip\n{OURS}", [], "checked nothing"),
        ("suite.py", f"import pytest\n@pytest.mark.skip\n{OURS}", ["-n1"], "checked nothing"),
        ("suite.py", OURS, ["-k", "no_such_test"], "did not finish"),
        ("suite.py", f"def test_a(precision): {KILL}", [], "did not finish"),
        ("suite.py", KILL, [], None),
        ("conftest.py", "import no_such_module", [], None),
        ("suite.py", OURS, ["--precision=fp7"], None),
        ("trtconform-known-issues.toml", "[issue", [], None),
        ("conftest.py", NO_SPACE, [], None),
        ("suite.py", f"def test_a(precision): {NO_SPACE}", [], None),
    ],
)
def test_no_green_report_is_left(project, reports, file, text, arguments, heading):
    project.write(file, text)
    run = project.pytest(*arguments)
    assert "Traceback" not in run.output or "no_such_module" in text
    if heading:
        assert f"= trtconform: {heading} =" in run.output or KILL in text
        assert (reports / "summary.md").read_text().startswith(f"## trtconform: {heading}\n")
        assert sorted(contents(reports)) == sorted(REPORTS)
        assert (reports / "history").exists() == (heading != "did not finish")
    else:
        assert run.code != 0
        assert contents(reports).keys().isdisjoint(REPORTS)
    assert "is not TOML" in run.output or text != "[issue"
    assert main(["accept", str(reports), "--baselines", str(project.folder / "baselines")]) == 2


@pytest.mark.parametrize("model", ["missing.onnx", "typo.toml"])
def test_nor_by_a_check_that_is_refused(project, reports, model):
    project.write("typo.toml", "modle = 'a.onnx'")
    assert main(["check", str(project.folder / model), "--report-dir", str(reports)]) == 2
    assert contents(reports).keys().isdisjoint(REPORTS)


def test_the_folder_that_is_named_is_the_one_that_is_cleared(project, reports):
    shutil.copytree(reports, project.folder / "named")
    before = contents(reports)
    project.write("conftest.py", KILL)
    project.pytest("--report-dir", "named")
    assert not (project.folder / "named/results.json").exists()
    assert contents(reports) == before


@pytest.mark.parametrize("arguments", [["test_own.py"], ["test_own.py", "-n1"], ["--collect-only"]])
def test_a_run_of_other_tests_leaves_the_reports(project, reports, arguments):
    before = contents(reports)
    assert project.pytest(*arguments).code == 0
    assert contents(reports) == before


def test_the_last_results_can_be_the_baseline(project, reports):
    project.write("suite.py", "def test_renamed(precision): pass")
    run = project.pytest("--baseline=reports/results.json")
    assert run.code == 1
    assert "test_a[fp16]: has gone missing" in run.output


def test_only_trtconforms_own_reports_are_set_aside(tmp_path):
    (tmp_path / "results.json").write_text('{\n "format": 1,\n "finished": true,\n "score": 3\n}')
    (tmp_path / "junit.xml").touch()
    before = contents(tmp_path)
    assert PreviousReports.set_aside(tmp_path) is None
    assert contents(tmp_path) == before
    shutil.copy(CHECKOUT / "tests/released/results-1.json", tmp_path / "results.json")
    assert PreviousReports.set_aside(tmp_path)
