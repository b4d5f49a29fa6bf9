"""What a run prints."""

import pytest
from runs import check, entry, finished, node_test, plain_test, run

from trtconform.reporting import digest
from trtconform.reporting.model_table import tabulate
from trtconform.reporting.summary import aligned, summarize

CONSTANTS = {"plan_bytes": 1, "case": "model", "clamped": {"mask": 4}, "flushed": {f"w{n}": 2 for n in range(40)}}
FOLDED = "in fp16, 1 constant had values clamped to the type's range and 40 constants had values flushed to zero"


def many_workloads():
    tests = [
        entry(
            f"test_{n}[{precision}-{ranks}ranks]",
            workload=f"model{n}",
            precision=precision,
            ranks=ranks,
            notes=[str(n)],
        )
        for n in range(30)
        for precision in ("fp32", "fp16", "bf16")
        for ranks in (1, 2, 4)
    ]
    tests[3]["checks"] = [check(headroom=0.25, error=0.004)]
    tests += [
        entry(f"test_{outcome}{n}", outcome, message=str(n)) for n in range(20) for outcome in ("xfailed", "skipped")
    ]
    return [*tests, node_test("abs", "Abs"), node_test("conv", "Conv", result="unsupported")]


def test_a_green_summary_fits_a_screen_and_shows_the_worst_figures():
    results = finished(*many_workloads())
    lines = list(summarize(results))
    assert len(lines) <= 20
    assert "worst of 31 workloads  fp16  ok, error 4.0e-03, 25% headroom" in "\n".join(lines)
    assert "node tests: 1 passed, 1 unsupported" in lines
    assert "expected to fail, and did: 20 tests, for 20 reasons; -v shows them" in lines
    verbose = "\n".join(summarize(results, verbose=True))
    for words in ("model29", "test_29[bf16-4ranks]", "note: 29", "not checked: 1 test: 19", "and did: 1 test: 19"):
        assert words in verbose


def test_a_workload_that_fails_keeps_its_own_rows():
    lines = summarize(finished(*many_workloads(), entry("test_bad", "failed", workload="model7")))
    assert [line.split()[:3] for line in lines if "FAILED" in line] == [["model7", "fp16", "FAILED"]]


@pytest.mark.parametrize(
    ("facts", "cell"),
    [
        ({}, "ok, error 3.0e-04, 60% headroom"),
        ({"backend": "cpu"}, "ok, error 3.0e-04"),
        ({"backend": "cpu", "ranks": 2}, "ok, error 3.0e-04, 60% headroom"),
        ({"checks": [check(headroom=1.0, error=None, judged=False)]}, "ran, not judged"),
    ],
)
def test_a_pass_shows_its_error_and_only_a_headroom_that_means_something(facts, cell):
    assert digest.grid([entry(**facts)])[1] == ["model", "fp16", cell]
    table = "\n".join(tabulate(run(entry(**facts)), "title"))
    assert ("3.0e-04" in table) == ("error" in cell)
    assert ("headroom" in table) == ("60%" in table) == ("headroom" in cell)


def test_all_changed_constants_take_one_line():
    results = finished(entry(builds=[CONSTANTS] * 2), entry("test_b", builds=[CONSTANTS]))
    for lines in (summarize(results), tabulate(results.as_json(), "title")):
        assert [line for line in lines if "constant" in line] == [f"note: {FOLDED}; results.json names them"]


def test_a_plain_test_does_not_make_a_run_pass():
    assert digest.verdict(run(entry(), plain_test())) == "passed"
    assert digest.verdict(run(entry(outcome="skipped"), plain_test())) == "checked nothing"
    assert digest.verdict(run(entry(outcome="xfailed"), plain_test())) == "only known issues"


def test_a_table_is_plain_text_when_piped_and_takes_no_markup():
    name = "[red]a[/b] :smile: " + "long " * 60 + "name"
    assert aligned([["[bold]", "b"], [name, "FAILED"]]) == [f"{'[bold]':{len(name)}}  b", f"{name}  FAILED"]


def test_a_table_has_colours_on_a_terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "\x1b[1;31mFAILED" in aligned([["a", "b"], ["[red]", "FAILED"]], color=True)[1]
