"""The gate holds a test to the checklist that it had, a baseline loses no test, and an issue covers only its item."""

import json
import shlex
from pathlib import Path

import onnx
import planted
import pytest
import runs

from trtconform import Check, Subject
from trtconform.cli.main import main
from trtconform.model.record import Record
from trtconform.reporting import results
from trtconform.tools import known_issues
from trtconform.tools.gate import baselines, verdict

RELEASED = Path(__file__).with_name("released") / "results-1-with-options.json"
"""Of `check` with `ALL_ON`, by the release before checklists."""
ALL_ON = {
    "precision": "--precision bf16,int8",
    "against": "--against source.onnx",
    "decode": "--decode 3",
    "layers": "--layers",
    "lifecycle": "--lifecycle",
    "loss": "--max-loss 0.2",
}
WEAKER = {
    "against": ("", "no longer checks: "),
    "decode": ("--decode 2", "decodes 2 tokens, and the baseline 3"),
    "layers": ("--no-layers", "kernels against the inputs of each kernel"),
    "lifecycle": ("", "no longer checks: lifecycle 'rebuild'"),
    "loss": ("--max-loss 0.5", "lets quantizing cost 0.5, and the baseline 0.2"),
}


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checked")
    onnx.save(planted.decoder(), folder / "lm.onnx")
    onnx.save(planted.decoder(), folder / "source.onnx")

    def run(**changes):
        line = f"check lm.onnx --backend cpu --no-build {' '.join((ALL_ON | changes).values())}"
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(folder)
            assert main(shlex.split(line)) == 0
        return results.read(folder / "reports/results.json")

    return run


@pytest.fixture(scope="module")
def pinned(checked):
    return checked()


def failures(baseline, candidate):
    findings = verdict.judge([baseline], [candidate], verdict.Thresholds())["findings"]
    return [f"{finding['test']} {finding['text']}" for finding in findings if finding["level"] == "failed"]


def test_the_same_options_pass_against_a_baseline_of_today_and_one_without_checklists(pinned):
    assert "checklist" not in json.loads(RELEASED.read_text())["tests"][0]
    assert failures(pinned, pinned) == []
    assert failures(results.read(RELEASED), pinned) == []


@pytest.mark.parametrize("option", WEAKER)
def test_a_weaker_checklist_fails_and_a_stronger_one_does_not(checked, pinned, option):
    changed, words = WEAKER[option]
    weaker = checked(**{option: changed})
    found = failures(pinned, weaker)
    assert any(words in line for line in found), found
    if option == "against":
        assert {precision for precision in ("bf16", "int8") if any(precision in line for line in found)} == {
            "bf16",
            "int8",
        }
    assert any(words in line for line in failures(results.read(RELEASED), weaker))
    assert option == "decode" or failures(weaker, pinned) == []  # fewer tokens are other samples too


def test_a_smaller_profile_fails_and_a_larger_one_does_not(checked):
    plain = dict.fromkeys(ALL_ON, "") | {"precision": "--precision bf16"}
    small, large = (checked(**plain, shape=f"--shape new=1,4,8 --shape past=0,8,{most}") for most in (15, 16))
    assert "has a smaller profile: 'past.key' runs from [1, 0, 64] to [4, 15, 64]" in failures(large, small)[0]
    assert failures(small, large) == []


def ids_in(path):
    return {test["id"].rpartition("::")[2]: test for test in results.read(path)["tests"]}


def test_accepting_a_part_of_the_tests_keeps_the_others(tmp_path):
    first = [runs.entry(name) for name in ("a", "gone", "skipped", "untimed")]
    repeat = [runs.entry(name, timing=runs.timing(seed=1)) for name in ("a", "gone")]
    baselines.accept([runs.run(*repeat), runs.run(*first)], tmp_path)
    later = [runs.entry("a", headroom=0.3), runs.entry("skipped", "skipped"), runs.entry("untimed", timing=None)]
    path, _, kept = baselines.accept([runs.run(*later, runs.entry("new"))], tmp_path)
    tests = ids_in(path)
    assert kept == 3
    assert tests["a"]["checks"][0]["headroom"] == 0.3
    assert [tests[test["id"].rpartition("::")[2]] for test in first[1:]] == first[1:]
    assert "new" in tests
    assert [[test["id"] for test in run["tests"]] for run in results.read(path)["earlier"]] == [["suite.py::gone"]]

    baselines.accept([runs.run(*later)], tmp_path, replace=True)
    assert {name: test["outcome"] for name, test in ids_in(path).items()} == {
        "a": "passed",
        "skipped": "skipped",
        "untimed": "passed",
    }


def unexplained(checks, failure=("wrong values",), **keys):
    record = Record()
    for check in checks:
        record.add_check(check)
    issue = known_issues.Issue(name="a", file=Path(), tests=("*",), failure=failure, reason="r", **keys)
    found = known_issues.failures(record.result.as_json(), "wrong values", "text")
    return [failure.subject for failure in found if not issue.explains(failure)]


WRONG = Check.on(Subject.OUTPUT, "y", problem="output 'y' is 5% off", sample="one")


@pytest.mark.parametrize(
    "other",
    [
        Check.on(Subject.LOSS, problem="too much", failure="excessive loss"),
        Check.not_judged(Subject.KERNELS, why="no room", sample="two"),
        *(Check.on(subject, problem="wrong") for subject in ("export", "source", "float model", "lifecycle")),
    ],
    ids=lambda check: check.subject,
)
def test_an_issue_about_outputs_covers_no_other_item(other):
    assert unexplained([WRONG]) == []
    assert unexplained([WRONG, other]) == [other.subject]


def test_no_issue_covers_what_was_not_judged():
    stage = Check.not_judged(Subject.LIFECYCLE, "threads", why="no GPU")
    assert unexplained([WRONG, stage], known_issues.KINDS, subjects=("output", "lifecycle")) == ["lifecycle"]
    assert known_issues.kind_of("not judged") not in known_issues.KINDS


def test_an_issue_may_name_its_subject_or_quote_it():
    stage = Check.on(Subject.LIFECYCLE, "threads", problem="the answers change in the stage threads")
    assert unexplained([WRONG, stage], subjects=("lifecycle",)) == ["output"]
    assert unexplained([WRONG, stage], message="in the stage threads") == ["output"]


def test_a_wrong_kernel_and_the_outputs_of_its_run_are_one_failure():
    kernel = Check.on(Subject.KERNELS, problem="where: 'up' (MatMul)", sample="one")
    elsewhere = Check.on(Subject.KERNELS, problem="where: 'down' (MatMul)", sample="two")
    assert unexplained([kernel, WRONG], message="output 'y'") == []
    assert unexplained([kernel, WRONG], message="'up'") == []
    assert unexplained([kernel, WRONG, elsewhere], message="output 'y'") == ["kernels"]
