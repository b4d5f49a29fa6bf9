"""The history: what a run adds to it, the shifts that it finds, and the command."""

import json
import math
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pytest
from projects import CHECKOUT
from runs import ENVIRONMENT, check, entry, run, timing
from test_many_models import save_model

from trtconform.reporting.commit import commit_of
from trtconform.reporting.results import encode
from trtconform.tools.gate.verdict import Thresholds, judge
from trtconform.tools.history import entries, shifts
from trtconform.tools.history.series import series_of

REVISION = {"opset": 17, "nodes": 3, "graph": "g", "weights": "w"}
OTHER_GPU = ENVIRONMENT | {"gpus": [{"name": "H", "capability": "8.9"}]}


def on_day(day, seconds=1e-3, environment=ENVIRONMENT, machine=1.0, **facts):
    started = (datetime(2026, 1, 1, tzinfo=UTC) + timedelta(days=day)).isoformat()
    commit = {"id": f"{int(day):08}" * 5, "subject": f"Work of day {day}", "modified": False}
    facts = {"timing": timing(seconds, machine, rounds=40, seed=int(day)), "revision": REVISION} | facts
    return run(entry(**facts), started=started, commit=commit, environment=environment)


def shown(command, runs, options=""):
    for each in runs:
        entries.append(each, Path("reports"))
    code, said = command(f"history {options}")
    assert code == 0, said
    return said


def latency_shifts(logarithms, machines=None):
    machines = np.ones(len(logarithms)) if machines is None else machines
    runs = [on_day(day, 1e-3 * math.exp(by), machine=machines[day]) for day, by in enumerate(logarithms)]
    return series_of(list(map(entries.entry_of, runs)))[0].shifts


def git(*arguments):
    author = ["-c", "user.name=A", "-c", "user.email=a@example.com", "-c", "commit.gpgsign=false"]
    return subprocess.run(["git", *author, *arguments], check=True, capture_output=True, text=True).stdout.strip()


def test_a_creep_that_the_gate_never_sees_is_found(command):
    noise = np.random.default_rng(0).normal(0, 0.01, 30)
    runs = [on_day(day, 1e-3 * 1.02 ** max(0, day - 19) * math.exp(noise[day])) for day in range(30)]
    assert {judge([runs[day]], [runs[day + 1]], Thresholds())["verdict"] for day in range(29)} == {"passed"}
    said = shown(command, runs)
    assert (
        re.search(r"a creep from 2026-01-(19|20|21) .* to 2026-01-30", said)
        and "worse: suite::test_a[fp16-1rank]: latency" in said
    )
    assert "a step" not in said and float(re.search(r"([\d.]+)% a run", said)[1]) == pytest.approx(2, abs=0.3)


@pytest.mark.parametrize("deviation", [0.01, 0.03, 0.1])
def test_noise_and_single_slow_runs_are_no_shift(deviation):
    random = np.random.default_rng(1)
    rule = shifts.Rule(math.log(1.05), math.log(1.08), 0.01, runs=3)
    for _ in range(40):
        values = random.normal(0, deviation, 40)
        values[[random.integers(15), random.integers(25, 40)]] += 0.5
        assert shifts.find(values, rule) == []


def test_a_step_is_placed_at_its_run_and_a_slower_machine_is_none():
    days = np.arange(20)
    ((kind, start, end, before, after),) = latency_shifts(0.08 * (days >= 12))
    assert (kind, start, end) == ("step", 11, 12) and after / before == pytest.approx(1.083, abs=0.01)
    assert latency_shifts(0.0 * days, machines=1 + 0.3 * (days >= 12)) == []


def test_a_burst_of_two_slow_runs_is_no_shift():
    values = np.array([0] * 20 + [2, 5, 4, 19, 16, -3, 5, -1]) / 100
    assert shifts.find(values, shifts.Rule(0.05, 0.08, 0.015, runs=3)) == []


def test_small_steps_add_up():
    rule = shifts.Rule(0.05, 0.08, 0.004)
    (creep,) = shifts.find(np.repeat([0, 0.03, 0.06, 0.09], 10), rule)
    assert (creep.kind, creep.start, creep.end) == ("creep", 9, 30)


def test_a_step_says_what_changed(command):
    def score(value):
        return [{"name": "top1", "score": value}, {"name": "wer", "score": value, "higher_is_better": False}]

    upgraded = ENVIRONMENT | {"tensorrt": "2"}
    retrained = {"revision": REVISION | {"weights": "v"}, "metrics": score(0.7), "checks": [check(error=9e-4)]}
    runs = [on_day(day, metrics=score(0.8)) for day in range(4)]
    runs += [on_day(day, 0.7e-3, upgraded, metrics=score(0.8)) for day in range(4, 8)]
    said = shown(command, [*runs, on_day(8, 0.7e-3, upgraded, **retrained)])
    _, newer, older = said.split("model: a step at ")
    assert older.startswith("2026-01-05 00:00 (00000004)") and "better: " in older and "(-30%)" in older
    assert "changed: tensorrt: 1 -> 2; commits 00000003..00000004, up to 'Work of day 4'" in older
    assert "changed: the weights changed; commits" in newer and "RMS error 3.0e-04 -> 9.0e-04 (3.0×)" in newer
    assert "0.8, of an earlier model" in older.partition("side by side")[2]
    assert "worse: suite::test_a[fp16-1rank]: top1 0.8 -> 0.7" in newer
    assert "better: suite::test_a[fp16-1rank]: wer 0.8 -> 0.7" in newer


@pytest.mark.parametrize(
    ("other", "first_day"), [(OTHER_GPU, 10), (ENVIRONMENT | {"tensorrt": "2"}, 0.5)], ids=["machine", "tensorrt"]
)
def test_two_setups_stand_side_by_side_with_no_verdict(command, other, first_day):
    runs = [*(on_day(day, 2e-3) for day in range(8)), *(on_day(first_day + day, 5e-3, other) for day in range(8))]
    said = shown(command, runs)
    (row,) = [line for line in said.partition("side by side")[2].splitlines() if "latency" in line]
    assert [round(float(word)) for word in row.split()[3::2]] == [2, 5]
    assert "worse" not in said and "better" not in said


def test_too_few_runs_and_failures_are_not_called_steady(command):
    said = shown(command, [on_day(0), on_day(1, outcome="failed", checks=[check(passed=False, error=None)])])
    assert "too few runs to tell" in said and "failed when last run" in said and "no step" not in said


def test_artifacts_join_the_history_and_each_run_counts_once(command):
    for day in (1, 2, 3):
        Path(f"artifacts/{day}").mkdir(parents=True)
        content = encode(on_day(day) | {"finished": day < 3}).replace(b"\n", b"\r\n")
        Path(f"artifacts/{day}/results.json").write_bytes(b"\xef\xbb\xbf" + content)
    said = shown(command, [on_day(0), on_day(1)], "artifacts")
    assert ": 3 runs, " in said and "left out: artifacts/3/results.json is of a run that did not finish" in said
    assert ": 2 runs, 2026-01-02" in shown(command, [], "artifacts --last 2 --model 'mod*'")
    assert ": 1 run, " in shown(command, [], f"{CHECKOUT}/tests/released/results-1.json --report-dir other")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("<<<<<<< HEAD", "is not JSON"),
        ('{"format": 2, "models": {}}', "Upgrade trtconform"),
        ('{"format": 1, "models": {}}', "id is missing"),
        ("[]", "is not a whole results.json"),
        (encode(run(started="soon")).decode(), "no valid 'started'"),
    ],
    ids=range(5),
)
def test_a_bad_file_is_refused_by_name_and_left_out_of_a_folder(command, content, words):
    path = Path("reports/history/20260101T000000Z-0.json")
    path.parent.mkdir(parents=True)
    path.write_text(content)
    assert words in shown(command, [on_day(1)])
    code, said = command(f"history {path}")
    assert code == 2 and words in said


def test_no_runs_and_an_unknown_model_are_bad_input(command):
    assert command("history")[0] == 2
    shown(command, [on_day(0)])
    code, said = command("history --model modle")
    assert code == 2 and "Did you mean 'model'?" in said


@pytest.mark.skipif(not shutil.which("git"), reason="there is no git")
def test_concurrent_runs_and_branches_merge(command):
    git("init", "-q", "-b", "main")
    git("commit", "--allow-empty", "-m", "Begin")
    for first, branch in enumerate(("one", "two")):
        git("checkout", "-q", "-b", branch, "main")
        runs = [on_day(0) | {"tests": [entry() | {"seconds": 4 * first + each}]} for each in range(4)]
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(entries.append, runs, [Path("reports")] * 4))
        git("add", ".")
        git("commit", "-m", branch)
    git("merge", "one", "-m", "Merge")
    assert ": 8 runs" in command("history")[1]
    assert commit_of(Path()) == {"id": git("rev-parse", "HEAD"), "subject": "Merge", "modified": False}
    next(Path("reports/history").iterdir()).unlink()
    assert commit_of(Path())["modified"]


def test_check_adds_an_entry_and_an_unwritable_history_changes_no_verdict(command, monkeypatch):
    monkeypatch.setenv("GITHUB_SHA", "abc")
    monkeypatch.setenv("GIT_DIR", "none")
    save_model("m.onnx")
    line = "check m.onnx --precision fp16 --backend cpu --no-build"
    assert command(line)[0] == 0
    (path,) = Path("reports/history").iterdir()
    stored = json.loads(path.read_text())
    assert (stored["format"], stored["commit"]["id"], stored["models"]["m"]["revision"]["nodes"]) == (1, "abc", 2)
    assert 0 < stored["models"]["m"]["tests"]["outputs[fp16-1rank]"]["error"] < 0.01 and path.stat().st_size < 1500
    assert ": 1 run, " in command("history reports/results.json")[1]
    shutil.rmtree(path.parent)
    path.parent.touch()
    code, said = command(line)
    assert code == 0 and "this run is not in the history" in said
