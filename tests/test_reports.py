"""The reports: the page in a real browser, the Markdown and the JUnit file."""

import math
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from runs import check, entry, node_test, run, timing
from test_history import on_day

from trtconform import CaseResult
from trtconform.compare.expected import ExpectedOutput
from trtconform.compare.heat import heat_map
from trtconform.model.kernel_verdict import LayersVerdict, StepVerdict
from trtconform.reporting import junit, markdown, page
from trtconform.tools.gate.verdict import Thresholds, judge
from trtconform.tools.history import entries

HOSTILE = "</script><img src=x onerror='window.hacked=1'> `|*_[a](http://b) @c $style \x00\ud800"


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not program:
        pytest.skip("there is no Chromium")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=quiet)


@pytest.fixture
def visit(browser, tmp_path):
    tab, troubles = browser.new_context(offline=True).new_page(), []
    tab.on("pageerror", troubles.append)
    tab.on("console", lambda message: message.type != "error" or troubles.append(message.text))
    tab.on("request", lambda request: request.url.startswith("file:") or troubles.append(request.url))

    def open_page(source):
        if isinstance(source, dict):
            (tmp_path / "page.html").write_text(page.render(source))
        tab.goto((tmp_path / "page.html" if isinstance(source, dict) else source).as_uri())
        return tab

    yield open_page
    assert troubles == []


WRONG_SHARD = """
    import pytest

    @pytest.mark.ranks(2)
    def test_wrong_shard(attention, build_engine, golden):
        sample = attention.samples[-1]
        outputs = build_engine(attention).run(sample.inputs)
        outputs["output"][64:, :, :32] *= 2
        golden.check(attention, sample, outputs)
"""


def test_a_real_failure_shows_its_shard_and_the_command_that_reruns_it(project, visit):
    project.copy_suites()
    project.write("suites/test_wrong.py", WRONG_SHARD)
    assert project.pytest("suites/test_wrong.py", "--precision", "fp16").code == 1
    tab = visit(project.folder / "reports/report.html")
    assert tab.inner_text("h1") == "trtconform: failed" and tab.inner_text("#grid td button") == "FAILED"

    def colour(x, y):
        return tab.evaluate(f"[...document.querySelector('canvas').getContext('2d').getImageData({x}, {y}, 1, 1).data]")

    correct, border = [238, 241, 244, 255], [11, 87, 208, 255]
    assert colour(10, 60) == colour(100, 180) == correct != colour(10, 180) and colour(2, 120) == border
    command = tab.inner_text(".rerun")
    assert command == "pytest 'suites/test_wrong.py::test_wrong_shard[fp16-2ranks]' --precision=fp16 --ranks=2"
    suite = ElementTree.parse(project.folder / "reports/junit.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("1", "1")
    assert command in (project.folder / "reports/summary.md").read_text()


def test_five_thousand_results_are_drawn_a_page_at_a_time_and_filtered(visit):
    tests = [
        entry(f"test_{n}", workload=f"w{n % 500}", timing=timing(rounds=5) if n < 900 else None) for n in range(4999)
    ]
    results = run(*tests, entry("test_last", "failed", timing=None))
    results["gate"] = judge([run(*tests[:3])], [results], Thresholds())
    tab = visit(results)
    assert tab.locator("*").count() < 5000 and tab.inner_text("#count") == "5,000 of 5,000"
    assert "test_last" in tab.inner_text(".test") and tab.locator("#latency circle.before").count() == 3
    tab.fill("input", "TEST_432")
    assert tab.inner_text("#count") == "11 of 5,000"
    tab.click("#grid tbody tr:nth-child(3) button")
    assert tab.inner_text("#count") == "10 of 5,000"
    tab.select_option("select[aria-label=workload]", "")
    tab.click("#tests .more:visible")
    assert tab.locator(".test").count() == 200


def test_the_page_shows_each_step_and_a_click_gives_its_nodes(visit):
    right = StepVerdict("a", ("<b>first</b>",), ("MatMul",), "passed", 0.3, 3e-4, 1e-3, kernels=("gemm",))
    wrong = StepVerdict("b", ("second",), ("Add",), "wrong", math.inf, 0.2, 1e-3, "has NaN")
    layers = CaseResult(layers=LayersVerdict((right, wrong), 1.0)).as_json()["layers"]
    tab = visit(run(entry(outcome="failed", timing=None) | {"layers": layers}))
    assert "kernel 2: tensor b has NaN" in tab.inner_text(".layers pre")
    tab.click(".layers circle.now")
    assert "<b>first</b> (MatMul)" in tab.inner_text(".layers pre")


def test_the_page_shows_errors_and_folds_the_constants(visit):
    build = {"plan_bytes": 1, "origin": "built", "build_seconds": 1, "flushed": {f"w{n}": 2 for n in range(40)}}
    checks = [check(), check("empty", headroom=1.0, error=None, judged=False)]
    tab = visit(run(entry(backend="cpu", builds=[build], checks=checks, timing=None)))
    assert tab.locator("#remarks li").all_inner_texts() == [
        "note: in fp16, 40 constants had values flushed to zero; results.json names them"
    ]
    rows = [" ".join(row.split()) for row in tab.locator(".test tbody tr").all_inner_texts()]
    assert rows == ["y one golden 0 3.0e-4 passed", "y empty golden 0 not judged"]
    assert "error 3.0e-4" in tab.inner_text(".test summary")
    assert tab.locator("meter").count() == 0


def hostile(text):
    return run(
        entry(text, "failed", workload=text, message=text, notes=[text], rerun=text),
        entry(f"{text}2"),
        not_checked=[text],
    )


def test_text_stays_text_in_the_page(visit):
    tab = visit(hostile(HOSTILE))
    assert tab.evaluate("window.hacked") is None and tab.locator("img").count() == 0
    assert HOSTILE[:-2] in tab.text_content(".test pre")


MARKUP = [*"`|*_[]()<>&#!~\\\n -a@:/", "http://", "```", "\x00", "\x1b"]


@given(st.lists(st.sampled_from(MARKUP), min_size=1, max_size=20).map("".join))
def test_and_in_markdown_and_xml(text):
    def structure(results):
        tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(markdown.render(results))
        return [each.type for token in tokens for each in token.children or [token] if each.type != "text"]

    assert structure(hostile(f"a{text}a")) == structure(hostile("a"))
    assert len(ElementTree.fromstring(junit.render(hostile(text + HOSTILE)).encode()).findall(".//failure")) == 1


def test_no_report_shows_green_for_a_run_that_died_or_checked_nothing():
    assert 'errors="1"' in junit.render(run(finished=False)) and "did not finish" in markdown.render(
        run(finished=False)
    )
    assert "trtconform: checked nothing" in markdown.render(run(entry(outcome="skipped")))
    many = run(
        *(entry(f"test_{n}", "failed", message="x" * 9000, workload=str(n), notes=[f"{n}" * 999]) for n in range(300))
    )
    assert len(markdown.render(many)) < 65_536


def test_a_heat_map_marks_what_is_not_finite_and_takes_any_shape():
    values = np.ones((200, 3))
    wrong = values.copy()
    wrong[0, 1], wrong[-1, 2] = np.nan, 5
    rows = heat_map(wrong, ExpectedOutput(shape=(200, 3), dtype=values.dtype, values=values), 0, 1)["rows"]
    assert (len(rows), rows[0], set(rows[1:-1]), rows[-1]) == (64, "090", {"000"}, "008")
    assert heat_map(np.array(2), ExpectedOutput(shape=(), dtype=np.dtype(int), values=np.array(1)), 0, 2)["rows"] == [
        "8"
    ]


def test_the_page_shows_operator_by_precision_with_the_faulty_first(visit):
    tests = [
        node_test("abs", "Abs", "fp32"),
        node_test("conv", "Conv", "fp32"),
        node_test("conv", "Conv", "bf16", "unsupported"),
        node_test("mean", "<b>Mean", "bf16", "wrong values", "xfailed"),
        node_test("roi", "RoiAlign", "fp32", "crashed"),
    ]
    tab = visit(run(*tests))
    rows = tab.locator("#operators table").last.locator("tr").all_inner_texts()
    assert [" ".join(each.split()) for each in rows] == [
        "operator own types bf16",
        "RoiAlign 1 crashed",
        "<b>Mean 1 wrong values (known)",
        "Abs 1 passed",
        "Conv 1 passed 1 unsupported",
    ]
    tab.click("#operators button:has-text('unsupported')")
    assert tab.inner_text("#count") == "1 of 5" and "conv-bf16" in tab.inner_text("#tests .test")


def test_the_history_page_marks_shifts_and_keeps_text_as_text(visit, command, tmp_path):
    for day in range(24):
        seconds = 1e-3 * (1.3 if day >= 6 else 1) * 1.02 ** max(0, day - 13)
        entries.append(on_day(day, seconds, workload=HOSTILE[:-2]), tmp_path / "reports")
    assert command("history")[0] == 0
    tab = visit(tmp_path / "reports/history.html")
    chart = tab.locator("figure", has_text="latency")
    assert [chart.locator(mark).count() for mark in ("circle", ".step.bad", ".creep.bad")] == [24, 1, 1]
    assert tab.locator("summary").inner_text() == HOSTILE[:-2].strip() and not tab.locator("img").count()
