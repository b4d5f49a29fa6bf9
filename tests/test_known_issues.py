"""The file of expected failures, and what it does to a run."""

import codecs
import re
from fnmatch import fnmatchcase

import pytest
from hypothesis import given
from hypothesis import strategies as st
from projects import CHECKOUT

from trtconform.errors import InputError
from trtconform.reporting.results import cause
from trtconform.tools import known_issues
from trtconform.tools.known_issues import FILE_NAME, Issue, Setting, spellings

ENTRY = '[issue.a]\ntests = "test_a"\nfailure = "wrong values"\nreason = "why"\n'
HOPPER = Setting("TensorRT-RTX 1.6.1.120", ("NVIDIA H100 80GB HBM3", "9.0"))
BUILDING = Setting("TensorRT-RTX 1.6.1.120", only_built=True)


def read(tmp_path, text):
    (tmp_path / FILE_NAME).write_bytes(text if isinstance(text, bytes) else text.encode())
    return known_issues.read(tmp_path / FILE_NAME)


@pytest.mark.parametrize(
    ("scope", "holds"),
    [
        ('tensorrt = "tensorrt_rtx"\nversions = "1.6"', True),
        ('tensorrt = "TensorRT"', False),
        ('versions = ">=1.6, <1.7"', True),
        ('versions = "1.60"', False),
        ('versions = ">=1.7"', False),
        ('gpus = "h100"', True),
        ('gpus = ["8.9", "9.0"]', True),
        ('gpus = ["H10", "9", "none"]', False),
    ],
)
def test_scopes(tmp_path, scope, holds):
    (issue,) = read(tmp_path, ENTRY + scope)
    assert issue.holds_in(HOPPER) == holds
    assert not issue.holds_in(Setting(None)) and not issue.holds_in(BUILDING)


def test_without_a_gpu_only_what_happens_while_building_is_expected(tmp_path):
    crash = ENTRY.replace("wrong values", "crashed")
    assert [read(tmp_path, crash + each)[0].holds_in(BUILDING) for each in ("", 'gpus = "none"', 'gpus = "9.0"')] == [
        True,
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("pattern", "matches"),
    [
        ("test_a", True),
        ("test_a[x-axis_-1]", True),
        ("test_a[fp16-2ranks-x-axis_-1]", True),
        ("dir/test_f.py::test_a[x*]", True),
        ("test_f.py::*", True),
        ("test_a[x]", False),
        ("test_", False),
        ("test_[a]", False),
    ],
)
def test_patterns(tmp_path, pattern, matches):
    (issue,) = read(tmp_path, ENTRY.replace("test_a", pattern))
    assert bool(issue.names(spellings("dir/test_f.py::test_a[fp16-2ranks-x-axis_-1]"))) == matches


@given(st.text("ab*", max_size=8), st.text("ab", max_size=8))
def test_a_star_is_a_shells(pattern, name):
    issue = Issue(name="", file=CHECKOUT, tests=(pattern,), failure=(), reason="")
    assert bool(issue.names([name])) == fnmatchcase(name, pattern)


def test_a_file_as_windows_saves_it(tmp_path):
    loud = ENTRY.replace("failure", "Failure").replace("wrong values", "Wrong_Values").replace("\n", "\r\n")
    for data in (codecs.BOM_UTF8 + loud.encode(), loud.encode("utf-16")):
        assert read(tmp_path, data) == read(tmp_path, ENTRY)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (ENTRY.replace("values", "value"), "Did you mean 'wrong values'?"),
        (ENTRY.replace('reason = "why"', ""), "reason is missing"),
        (ENTRY + 'precision = "fp16"', "Did you mean 'precisions'?"),
        (ENTRY + 'versions = "newer"', 'like "1.6"'),
        (ENTRY + "versions = 1.6", "text in quotes"),
        (ENTRY + "ranks = 0", "from 1 to 1024"),
        (ENTRY.replace("[issue.a]", "[issues.a]"), "Did you mean 'issue'?"),
        ("format = 2\n" + ENTRY, "Upgrade trtconform"),
    ],
)
def test_a_bad_file_gets_one_clear_message(tmp_path, text, words):
    with pytest.raises(InputError, match=re.escape(words)):
        read(tmp_path, text)


TESTS = """
    import os, time
    import numpy as np, pytest
    from trtconform import Check, Mismatch, Subject, Tolerance, Verdict
    from trtconform.compare.tolerance import compare
    from trtconform.status import Status

    CHECKS = {
        "its_own": [("a", "pooled", "wrong values"), ("b", "pooled", "wrong values")],
        "two_issues": [("a", "pooled", "wrong values"), ("odd", "logits", "wrong values")],
        "only_another": [("a", "logits", "wrong values")],
        "another_too": [("a", "pooled", "wrong values"), ("b", "logits", "wrong values")],
        "another_kind_too": [("a", "pooled", "wrong values"), ("b", "pooled", "wrong shape")],
    }

    def hold(actual):
        Verdict((compare("y", actual, np.ones(2), Tolerance()),)).require("y")

    def test_as_expected(precision): hold(np.zeros(2) if precision == "fp16" else np.ones(2))
    def test_mended(precision): hold(np.ones(2))
    def test_another_kind(precision): hold(np.ones(3))
    def test_its_own_assertion(precision): assert False
    def test_another_message(precision): hold(np.zeros(2))
    def test_out_of_scope(precision): hold(np.zeros(2))

    def fail_in(record, *checks):
        record.name("model")
        for sample, output, kind in checks:
            message = f"output {output!r} is off"
            record.add_check(Check.on(Subject.OUTPUT, output, problem=message, sample=sample, failure=kind))
        raise Mismatch("output 'logits' is off\\noutput 'pooled' passed", failure=Status.WRONG_VALUES)

    @pytest.mark.parametrize("checks", CHECKS.values(), ids=CHECKS)
    def test_outputs(checks, precision, trtconform_record): fail_in(trtconform_record, *checks)

    @pytest.mark.ranks(1, 2)
    def test_crash(world):
        if world.rank == 1:
            os.abort()

    @pytest.mark.ranks(1)
    def test_hangs_and_was_to_crash(world): time.sleep(100)
"""
ISSUES = """
    [issue.half]
    tests = ["test_as_expected", "test_mended", "test_another_kind", "test_its_own_assertion", "test_renamed"]
    precisions = "fp16"
    failure = "wrong values"
    reason = "the <reason>"
    link = "https://example.com/1"

    [issue.worded]
    tests = "test_another_message"
    failure = "wrong values"
    message = "NaN"
    reason = "why"

    [issue.one_output]
    tests = "test_outputs"
    failure = "wrong values"
    message = "output 'pooled'"
    reason = "why"

    [issue.one_sample]
    tests = "test_outputs"
    failure = "wrong values"
    message = "model odd in"
    reason = "why"

    [issue.elsewhere]
    tests = ["test_out_of_scope", "test_not_here"]
    versions = "0.1"
    failure = "wrong values"
    reason = "why"
"""
CRASHES = """
    [issue.two]
    tests = "test_crash"
    ranks = 2
    failure = "crashed"
    reason = "it aborts"

    [issue.one]
    tests = "test_hangs*"
    failure = "crashed"
    reason = "it aborts"
"""


def test_a_known_issue_excuses_its_own_failure_and_nothing_else(project):
    project.write("sub/test_it.py", TESTS)
    project.write(f"sub/{FILE_NAME}", ISSUES)
    project.write("more.toml", CRASHES)
    run = project.pytest("--precision=fp32,fp16", "--rank-timeout=4", "--known-issues=more.toml")
    assert run.code == 1 and {name: each for name, each in run.outcomes.items() if "fp32" not in name} == {
        "test_as_expected[fp16]": "xfailed",
        "test_mended[fp16]": "failed",
        "test_another_kind[fp16]": "failed",
        "test_its_own_assertion[fp16]": "failed",
        "test_another_message[fp16]": "failed",
        "test_out_of_scope[fp16]": "failed",
        "test_outputs[fp16-its_own]": "xfailed",
        "test_outputs[fp16-two_issues]": "xfailed",
        "test_outputs[fp16-only_another]": "failed",
        "test_outputs[fp16-another_too]": "failed",
        "test_outputs[fp16-another_kind_too]": "failed",
        "test_crash[1rank]": "passed",
        "test_crash[2ranks]": "xfailed",
        "test_hangs_and_was_to_crash[1rank]": "failed",
    }
    assert run.outcomes["test_as_expected[fp32]"] == run.outcomes["test_mended[fp32]"] == "passed"
    assert run.test("test_as_expected[fp16]")["message"] == "half: the <reason> (https://example.com/1)"
    assert "and this passes" in run.junit["test_mended[fp16]"]["failure"]
    for name, kind in (
        ("another_kind[fp16]", "wrong shape"),
        ("assertion[fp16]", "other"),
        ("fp16-another_too]", "wrong values in output 'logits' of the sample b"),
        ("to_crash[1rank]", "timed out"),
    ):
        assert f"fails in another way: {kind}" in cause(run.test(name))
    assert run.results["unmatched_issues"] == [f"half in {FILE_NAME}: test_renamed"] and "names no test" in run.output

    run = project.pytest("--precision=fp16", "-k", "as_expected", "-x", "--numprocesses=1")
    assert (run.code, run.outcomes) == (0, {"test_as_expected[fp16]": "xfailed"})


def test_a_released_file_opens_whole():
    (issue,) = known_issues.read(CHECKOUT / "tests/released/known-issues-1.toml")
    assert str(issue) == "encoder_in_bf16: the pooled output is wrong at batch 1 (https://example.com/tickets/123)"
    assert issue.holds_in(Setting("TensorRT 10.13.0.35", ("NVIDIA L4", "8.9"))) and not issue.holds_in(HOPPER)
    assert (issue.covers("bf16", 1), issue.covers("bf16", 2), issue.covers("fp16", 1)) == (True, False, False)
    assert issue.names(spellings("t.py::test_operator[resize_up_cubic-bf16]")) and issue.failure == ("wrong values",)
