"""The gate, its baselines and ``ab``."""

import json
import math
import sys
from pathlib import Path

import numpy as np
import pytest
import zoo
from hypothesis import given
from hypothesis import strategies as st
from runs import ENVIRONMENT, check, entry, node_test, plain_test, released_check, run, timing
from scipy import stats

from trtconform._util import progress
from trtconform.backends import machine
from trtconform.cli.main import main
from trtconform.parallel.collectives import Collective
from trtconform.processes.world import World
from trtconform.runner.builders import plan_for
from trtconform.target.rounds import Effort, Iteration, warm
from trtconform.tools.gate import latency
from trtconform.tools.timing.ab import time_in_turns
from trtconform.tools.timing.bandwidth import bandwidth
from trtconform.tools.timing.statistics import median_interval


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """A dict among the arguments is saved as a file."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        for index, each in enumerate(arguments):
            if isinstance(each, dict):
                Path(f"{index}.json").write_text(json.dumps(each))
        code = main([f"{index}.json" if isinstance(each, dict) else str(each) for index, each in enumerate(arguments)])
        return code, "".join(capsys.readouterr())

    return call


PLUGIN = {"plan_bytes": 10**6, "plugins": {"P": "by its reference function"}}


@pytest.mark.parametrize(
    ("candidate", "code", "words"),
    [
        (run(entry(timing=timing(1.02e-3, seed=1))), 0, "gate: passed, with the times of 1 benchmark compared"),
        (run(entry(timing=timing(machine=1.12))), 0, "gate: passed"),
        (run(entry(timing=timing(0.5e-3))), 0, "is faster: -50.0%"),
        (run(entry(), entry("test_new")), 0, "1 test not in the baseline"),
        (run(entry(headroom=0.4)), 0, "gate: passed"),
        (run(environment=ENVIRONMENT | {"tensorrt": "2"}), 0, "changed: tensorrt: 1 -> 2"),
        (run(entry(timing=timing(9e-3), shared_gpu=True)), 0, "its time does not gate"),
        (run(entry(outcome="failed")), 1, "is a new failure: why"),
        (run(entry(), entry("test_new", "error")), 1, "test_new: is a new failure"),
        (run(entry("test_renamed")), 1, "test_a[fp16-1rank]: has gone missing"),
        (run(entry(outcome="skipped")), 1, "is now skipped: why"),
        (run(entry(outcome="xfailed")), 1, "is now xfailed"),
        (run(entry(timing=None)), 1, "is no longer timed"),
        (run(entry(checks=[])), 1, "no longer judges"),
        (run(finished=False), 1, "the run did not finish"),
        (run(environment=ENVIRONMENT | {"backend": "cpu"}), 1, "the run used the cpu backend"),
        (run(entry(backend="build only")), 1, "used a lesser backend: build only"),
        (run(entry(builds=[PLUGIN])), 1, "with reference functions for plugins"),
        (run(entry(headroom=0.2)), 1, "the headroom of 'y' fell from 60% to 20%"),
        (run(entry(timing=timing(1.15e-3))), 1, "is slower: +15.0%"),
        (run(entry(timing=timing(1.3e-3, machine=0.9))), 1, "is slower"),
        (run(entry(timing=timing(device_bytes=12 * 10**6))), 1, "device memory grew"),
        (run(entry(timing=timing() | {"seconds": [1e-3, 1.2e-3, 2e-3, 2e-3, 3e-3]})), 3, "only 5 rounds"),
        (run(entry(timing=timing(9e-3, rounds=19))), 3, "--benchmark-min-rounds=20"),
        (run(entry(timing=timing(9e-3, rounds=20))), 1, "is slower"),
        (run(entry(timing=timing() | {"seconds": [1e-3, 2e-3, 2e-3, 3e-3] * 5})), 3, "Repeat the runs"),
        (run(entry(timing=timing(machine=1.3))), 3, "the machine's by +30%"),
        (run(entry(timing=timing(l2="flushed"))), 3, "timed in another way"),
        (run(environment=ENVIRONMENT | {"gpus": [{"name": "H"}]}), 3, "the hardware differs"),
    ],
)
def test_the_gate(command, candidate, code, words):
    found, said = command("gate", run(), candidate)
    assert found == code and words in said


def test_an_old_failure_is_no_new_one_and_an_empty_baseline_passes_nothing(command):
    both = run(entry(), entry("test_b", "failed"))
    assert command("gate", both, both)[0] == 0
    assert command("gate", run(entry(outcome="skipped")), run())[0] == 3
    assert command("gate", run(), run(entry(timing=timing(1.15e-3))), "--threshold", "20%")[0] == 0


def test_an_old_failure_does_not_cover_another_output(command):
    def wrong(*outputs):
        checks = [check("one", output, -1.0, passed=False, failure="wrong values") for output in outputs]
        return run(entry(), entry("test_b", "failed", checks=checks))

    assert command("gate", wrong("y", "z"), wrong("y"))[0] == 0
    code, said = command("gate", wrong("y"), wrong("y", "z"))
    assert code == 1
    assert "fails in more than in the baseline: the output 'z'" in said


def tolerating(rtol, atol=0, **more):
    return check(tolerance={"rtol": rtol, "atol": atol}, **more)


EMPTY = check("one", "z", 1.0, judged=False, error=None)
FOUR = [check(sample, output) for sample in ("one", "two") for output in "yz"]


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        (FOUR, FOUR[:2], "no longer judges the sample 'two'"),
        (FOUR, FOUR[::2], "judges the output 'z' in fewer samples, or in none"),
        (FOUR, FOUR[:3], "judges the output 'z' in fewer samples"),
        (FOUR[:2], [check(), EMPTY], "judges the output 'z' in fewer samples"),
        (FOUR[:2], [EMPTY], "no longer judges any output"),
        ([released_check(), released_check("two")], [check()], "no longer judges the sample 'two'"),
        ([tolerating(1e-3)], [tolerating(1e-2)], "holds 'y' to rtol=0.01, atol=0, and the baseline to rtol=0.001"),
        ([tolerating(1e-3)], [tolerating(1e-4, 1)], "holds 'y' to rtol=0.0001, atol=1"),
        ([check()], [tolerating(0.5, headroom=0.99)], "and the baseline to the error budget"),
        ([check(error=0, headroom=1)], [tolerating(0.5, error=0, headroom=1)], "and the baseline to the error budget"),
        ([tolerating(1e-3, headroom=0.4)], [check()], "holds 'y' to the error budget"),
    ],
)
def test_a_run_that_shows_less_than_its_baseline_fails(command, before, after, words):
    code, said = command("gate", run(entry(checks=before)), run(entry(checks=after)))
    assert code == 1
    assert words in said


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (FOUR[:1], FOUR),
        ([check(), EMPTY], [check()]),
        ([check(), EMPTY], FOUR[:2]),
        ([tolerating(1e-2, 1)], [tolerating(1e-3, 1)]),
        ([check()], [tolerating(1e-3, headroom=0.5)]),
        ([released_check(), released_check("one", "z", 1.0)], [tolerating(0.5), EMPTY]),
        ([released_check(None, "all")], FOUR),
    ],
)
def test_a_run_that_shows_as_much_passes(command, before, after):
    assert command("gate", run(entry(checks=before)), run(entry(checks=after)))[0] == 0


@pytest.mark.parametrize("ours", [entry(outcome="skipped"), entry(checks=[EMPTY])])
def test_a_run_that_checked_nothing_is_no_baseline(command, tmp_path, ours):
    nothing = run(ours, plain_test())
    code, said = command("accept", "--force", nothing)
    assert code == 2
    assert "the run checked nothing" in said
    assert not (tmp_path / "reports").exists()
    assert command("gate", nothing, nothing)[0] == 3


@pytest.mark.parametrize(("seconds", "rounds"), [(1e-6, 1000), (0.01, 100), (0.2, 40), (1.5, 20), (60, 5)])
def test_a_slow_engine_is_timed_for_longer(seconds, rounds):
    assert Effort().rounds(seconds) == rounds


def test_the_time_of_a_reference_function_does_not_gate(command):
    code, said = command("gate", run(entry(builds=[PLUGIN])), run(entry(builds=[PLUGIN], timing=timing(9e-3))))
    assert code == 0 and "its time does not gate" in said


@pytest.mark.parametrize(("clock", "verdict"), [("CUDA events", "passed"), ("host clock", "inconclusive")])
def test_five_rounds_pass_only_by_the_steadier_clock(clock, verdict):
    few, many = timing(rounds=5, clock=clock), timing(clock=clock)
    assert latency.compare([few], [many], 0.1).verdict == verdict
    assert latency.compare([many], [many], 0.1).verdict == "passed"


def test_repeated_runs_show_the_noise_between_them():
    steady, shaky = ([timing(1e-3 * each) for each in levels] for levels in ((1, 1.01, 0.99), (1, 1.2, 0.8)))
    assert [latency.compare(each, [timing(1.15e-3)], 0.1).verdict for each in (steady, shaky)] == [
        "slower",
        "inconclusive",
    ]


def test_baselines_are_pinned_for_each_kind_of_machine(command, tmp_path):
    other = run(environment=ENVIRONMENT | {"gpus": [{"name": "NVIDIA H100/PCIe"}]})
    assert "there is no baseline for 1 x G" in command("gate", "reports/baselines", run())[1]
    assert command("accept", run(finished=False))[0] == command("accept", run(entry(outcome="failed")))[0] == 2
    assert command("accept", run())[0] == command("accept", other)[0] == 0
    for _ in range(2):
        assert "the times of 2 runs" in command("accept", "--add", run(entry(timing=timing(seed=5))))[1]
    names = sorted(path.name for path in (tmp_path / "reports/baselines").iterdir())
    assert names == ["tensorrt-1-x-g.json", "tensorrt-1-x-nvidia-h100-pcie.json"]
    assert command("gate", "reports/baselines", other)[0] == 0
    assert command("gate", "reports/baselines", run(entry(timing=timing(2e-3))), "--report-dir", "out")[0] == 1
    assert "is slower" in (tmp_path / "out/summary.md").read_text()


def test_results_of_the_first_release_are_read_whole(command, tmp_path):
    old = Path(__file__).with_name("released") / "results-1.json"
    (tmp_path / "windows.json").write_bytes(old.read_text().replace("\n", "\r\n").encode("utf-16"))
    code, said = command("gate", old, "windows.json", "--threshold", "50%")
    assert code == 0 and "1 benchmark compared" in said
    assert command("report", old)[0] == 0 and "attention" in (tmp_path / "reports/summary.md").read_text()
    assert "earlier error budget" not in said
    (tmp_path / "new.json").write_text(old.read_text().replace('"headroom"', '"measure": 2, "headroom"'))
    code, said = command("gate", old, "new.json", "--threshold", "50%")
    assert code == 0
    assert "earlier error budget" in said


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ({"benchmarks": []}, "is pytest-benchmark's"),
        (run(format=2), "from a later trtconform"),
        (run(tests=[{"id": "x"}]), "tests.0.outcome is missing"),
        (run(entry(timing=timing() | {"seconds": [0]})), "tests.0.timing.seconds.0 is 0, which is not valid"),
        (run(entry(timing=timing() | {"seconds": [math.nan]})), "seconds.0 is None"),
        (run(entry(checks=[check(tolerance=0.1)])), "checks.0.tolerance is 0.1"),
        (run(entry(checks=[check(headroom=None)])), "tests.0.checks.0 is"),
        ({}, "not a whole results.json"),
        (__file__, "is not JSON"),
        ("missing.json", "cannot read"),
    ],
)
def test_bad_results_are_refused(command, content, words):
    for arguments in ((content, run()), (run(), content)):
        code, said = command("gate", *arguments)
        assert code == 2 and words in said


def test_the_gate_as_an_option_of_pytest(project, command):
    zoo.saved(zoo.mlp(), project.folder)
    project.write("mlp.trtconform.toml", "model = 'model.onnx'\ngoldens = false\nprecisions = 'fp16'")
    arguments = ("--gate", "--benchmark-max-time=0.02", "--benchmark-min-rounds=40", "-k", "latency")
    first = project.pytest(*arguments)
    assert first.code == first.results["exit_code"] == 3
    assert "there is no baseline" in first.output
    assert "gate inconclusive, 1 passed" in first.output.splitlines()[-1]

    # The baseline is this very run, as if it had been a hundred times faster and had judged one more sample.
    (test,) = first.results["tests"]
    test["timing"]["seconds"] = [seconds / 100 for seconds in test["timing"]["seconds"]]
    test["checks"].append(test["checks"][0] | {"sample": "dropped"})
    assert command("accept", first.results)[0] == 0
    second = project.pytest(*arguments)
    assert second.code == 1
    assert second.outcomes == {"test_latency[fp16-1rank]": "passed"}
    assert "test_latency[fp16-1rank]: is slower" in second.output
    assert "no longer judges the sample 'dropped'" in second.output
    assert "gate failed, 1 passed" in second.output.splitlines()[-1]


class Scripted:
    """A candidate whose times are drawn, with a level of its own after each reload."""

    def __init__(self, seconds, seed, spread):
        self.seconds, self.chance, self.spread = seconds, np.random.default_rng(seed), spread

    def reload(self):
        self.level = self.seconds * self.chance.lognormal(0, self.spread)

    def turn(self):
        return self.level * (1 + self.chance.exponential(0.01) + 5 * (self.chance.random() < 0.1))


@pytest.mark.parametrize(
    ("ratio", "spread", "verdict"),
    [(1, 0.01, "passed"), (0.5, 0.01, "passed"), (1.1, 0.01, "slower"), (1.05, 0.3, "inconclusive")],
)
def test_a_duel_decides_only_what_the_times_can(monkeypatch, ratio, spread, verdict):
    monkeypatch.setattr("trtconform.tools.timing.ab._TRIAL_SECONDS", 0)
    sides = Scripted(1, 1, spread), Scripted(ratio, 2, spread)
    with progress.sent_to((steps := []).append):
        result = time_in_turns(*sides, 0.05, 0 if spread > 0.1 else math.inf)
    assert steps[-1] == f"timing both engines in turns: trial {result.trials}"
    assert result.verdict == verdict and result.interval[0] <= ratio <= result.interval[1]


def test_ab_times_models_and_environments_and_judges_them(command, tmp_path):
    from benchmarks.workloads import chain

    light, heavy = (zoo.saved(chain(layers, 64, 128).model, tmp_path, str(layers)) for layers in (1, 40))
    code, said = command("ab", light, heavy)
    assert code == 1 and "failed: B is slower by more than 5%" in said and said.count("its outputs pass") == 2
    code, said = command("ab", heavy, light, "--python-b", sys.executable, "--precision", "fp16")
    assert code == 0 and "B / A = 0." in said
    wrong = zoo.saved(zoo.overflowing(), tmp_path)
    code, said = command("ab", wrong, wrong, "--precision", "fp16", "--seconds", "0")
    assert code == 1 and "the time of a wrong answer is no result" in said
    for arguments, words in (
        ((light,), "nothing to compare"),
        ((light, "--python-b", "nowhere"), "is no Python"),
        ((light, "--python-b", "false"), "did not answer"),
        ((light, heavy, "--threshold", "lots"), "is not a share"),
        ((light, "missing.plan"), "cannot read"),
    ):
        code, said = command("ab", *arguments)
        assert code == 2 and words in said


@pytest.mark.gpu
def test_ab_takes_plans(command, tmp_path):
    from benchmarks.workloads import chain
    from trtconform import Precision
    from trtconform.backends.choice import open_builder

    for layers in (1, 40):
        plan = plan_for(open_builder(), chain(layers, 64, 128), Precision.FP16).plan
        (tmp_path / f"{layers}.plan").write_bytes(plan.data)
    code, said = command("ab", "1.plan", "40.plan", "--flush-l2")
    assert code == 1 and "a plan's outputs are not judged" in said


@given(st.integers(1, 400), st.sampled_from([0.95, 0.99]))
def test_the_medians_interval_is_the_narrowest_that_has_its_confidence(count, confidence):
    found = median_interval(range(count), confidence)
    outside = -1 if found is None else found[0]
    assert 2 * stats.binom.cdf(outside, count, 0.5) <= 1 - confidence < 2 * stats.binom.cdf(outside + 1, count, 0.5)
    assert found is None or found[1] == count - 1 - outside


def test_bandwidth_is_as_nccl_tests_defines_it():
    def bus(operation, *arguments, **keywords):
        return bandwidth(Collective(operation, 4, *arguments, **keywords), 100, 2)["bus"]

    assert [bus("all_reduce", "sum"), bus("all_gather"), bus("reduce_scatter", "sum"), bus("all_to_all")] == [
        75,
        150,
        37.5,
        37.5,
    ]
    assert [bus(each, "sum", root=0) for each in ("broadcast", "reduce", "gather", "scatter")] == [50, 50, 150, 37.5]


def test_the_warm_up_lasts_until_times_and_clocks_have_settled(monkeypatch):
    monkeypatch.setattr("trtconform.target.rounds._WINDOW_SECONDS", 0)

    class Warming:
        laps = 0

        def iterate(self):
            self.laps += 1
            return Iteration(1 + max(0, 10 - self.laps), 0)

        def state(self):
            return {"sm_mhz": 100 * min(self.laps, 20)}

    assert warm(Warming(), World(), 1000)[:2] == (22, True) and warm(Warming(), World(), 0)[:2] == (3, False)


def test_benchmarks_record_scaling_bandwidth_and_their_method(project):
    project.copy_suites()
    arguments = ("--benchmark-only", "--precision=fp16", "--ranks=1,2", "--benchmark-max-time=0.02")
    done = project.pytest("suites/benchmarks", *arguments, "-k", "swiglu or all_reduce")
    one, two = (done.test(f"test_swiglu_latency[fp16-{each}]")["timing"] for each in ("1rank", "2ranks"))
    assert two["speedup"] == one["median"] / two["median"] and one["items_per_second"] == 64 * one["per_second"]
    assert min(one["seconds"]) <= one["median"] <= one["p90"] <= one["p99"] and one["control"]
    (moved,) = [each["timing"] for each in done.results["tests"] if "all_reduce" in each["id"] and each["timing"]]
    assert moved["bandwidth"]["bus"] == pytest.approx(2 * 65_536 / moved["median"]) and "bus GB/s" in done.output
    if machine.gpus():
        assert one["cuda_graph"] and one["enqueue"] > 0 and one["device_bytes"] > 0 and one["clocks"]["sm_mhz"]
        assert two["shared"] == (len(machine.gpus()) < 2)


@pytest.mark.parametrize(
    ("before", "after", "code", "words"),
    [
        (("unsupported",), ("passed",), 0, "changed: Conv: unsupported -> passed (1 in fp16)"),
        (("passed",), ("unsupported",), 1, "changed: Conv: passed -> unsupported"),
        (("unsupported",), ("wrong values",), 1, "is a new failure"),
        (("wrong values", "xfailed"), ("wrong values",), 0, "fails, as in the baseline"),
        (("wrong values", "xfailed"), ("unsupported",), 0, "wrong values -> unsupported"),
        (("wrong values", "xfailed"), ("crashed",), 1, "fails in another way"),
        (("wrong values",), ("crashed",), 1, "fails in another way"),
    ],
)
def test_the_gate_says_which_operators_changed(command, before, after, code, words):
    old, new = (run(entry(), node_test("conv", "Conv", "fp16", *each)) for each in (before, after))
    got, said = command("gate", old, new)
    assert got == code and words in said
