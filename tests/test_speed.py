"""What makes a check quick changes no verdict. benchmarks/speed.py has the times."""

import dataclasses
import json

import numpy as np
import pytest
import zoo
from hypothesis import given
from hypothesis import strategies as st

from trtconform import Case, GraphBuilder, Precision, Sample, seeded
from trtconform._util import progress
from trtconform._util.cache import Cache
from trtconform.backends import sessions
from trtconform.graph.footprint import Work, work_of
from trtconform.graph.loading import load_graph
from trtconform.model.samples import Precomputed
from trtconform.reference import cached
from trtconform.reference.expectation import expect
from trtconform.reference.mixed import expect_mixed
from trtconform.reference.oracle import cost
from trtconform.runner.side_by_side import workers_for
from trtconform.runner.worker import run_here

H100 = 1.6e13
SMALL_JETSON = 2e10
"""Multiply-adds a second in float64."""


def convolutions(count, channels, height, width, gain=1.0):
    op = GraphBuilder("convolutions")
    shape = [1, channels, height, width]
    x = op.input("x", shape)
    for index in range(count):
        weights = seeded.normal(f"w{index}", (channels, channels, 3, 3), gain * (2 / 9 / channels) ** 0.5)
        x = op("Relu", op("Conv", x, weights, pads=[1] * 4))
    return op.model({x: shape})


def with_decisions():
    op = GraphBuilder("decisions")
    scores = op("MatMul", op.input("x", [4, 32]), zoo.weight("w", 32, 64))
    op("Softmax", scores, name="probabilities")
    op("ArgMax", scores, axis=1, name="best")
    op("Floor", op("Mul", scores, 50.0), name="levels")
    op("Gather", op("Transpose", scores), op("Squeeze", op("ArgMax", op("ReduceMax", scores, [0]), axis=1)), name="row")
    return op.model(dict.fromkeys(["probabilities", "best", "levels", "row"]), {"best": np.int64})


def assert_same(first, second):
    assert type(first) is type(second)
    if dataclasses.is_dataclass(first):
        assert_same(
            *({field.name: getattr(own, field.name) for field in dataclasses.fields(own)} for own in (first, second))
        )
    elif isinstance(first, dict):
        assert list(first) == list(second)
        assert_same(tuple(first.values()), tuple(second.values()))
    elif isinstance(first, tuple):
        for pair in zip(first, second, strict=True):
            assert_same(*pair)
    elif isinstance(first, np.ndarray):
        assert (first.dtype, first.shape, first.tobytes()) == (second.dtype, second.shape, second.tobytes())
    else:
        assert first == second or first != first


@pytest.fixture
def all_is_long(monkeypatch, tmp_path):
    monkeypatch.setenv("TRTCONFORM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cost, "_LONG_FROM", 0)


@given(
    st.sampled_from(["fp32", "fp16", "bf16"]), st.sampled_from([1e-3, 1, 1e5]), st.sampled_from([expect, expect_mixed])
)
def test_an_expectation_comes_out_of_the_cache_bit_for_bit(precision, size, work_out):
    expectation = work_out(Case("m", with_decisions()), {"x": seeded.normal("x", (4, 32), size)}, Precision(precision))
    assert_same(cached.unpack(cached.pack(expectation)), expectation)


@pytest.mark.usefixtures("all_is_long")
def test_a_reference_is_computed_again_only_if_what_it_comes_from_has_changed():
    computed = []

    def is_computed(model=None, x="x", precision=Precision.FP16, **options):
        sample = Sample(f"named {len(computed)}", {"x": seeded.normal(x, (1, 4, 6, 6))})
        case = Case(sample.name, model or convolutions(2, 4, 6, 6), [sample], **options)
        computed.append(False)

        def work_out():
            computed[-1] = True
            return expect(case, sample.inputs, precision)

        cached.cached_expectation(case, sample, precision, work_out)
        return computed[-1]

    retrained = convolutions(2, 4, 6, 6, gain=1.01)
    changes = [{}, {"model": retrained}, {"x": "y"}, {"precision": Precision.BF16}, {"keep_fp32": ["*"]}]
    changes += [{"against": retrained}, {"engine": "model.plan"}]
    assert all(is_computed(**change) for change in changes)
    assert not any(is_computed(**change) for change in changes)


@pytest.mark.usefixtures("all_is_long")
def test_outputs_are_judged_every_time_though_their_reference_is_cached():
    model = convolutions(2, 4, 6, 6)
    sample = Sample("normal", {"x": seeded.normal("x", (1, 4, 6, 6))})
    ((name, right),) = expect(Case("m", model), sample.inputs, Precision.FP32).outputs.items()
    passed = []
    for gain in (1, 1.01, 1):
        outputs = [Precomputed({name: (gain * right.values).astype(np.float32)})]
        passed.append(run_here(Case("m", model, [sample], outputs=outputs), Precision.FP32, "cpu").passed)
    assert passed == [True, False, True]
    assert len(list(Cache().folder.glob("*.entry"))) == 1


@pytest.mark.usefixtures("all_is_long")
def test_a_damaged_reference_is_computed_again():
    def result():
        sample = Sample("normal", {"x": seeded.normal("x", (1, 4, 6, 6))})
        return run_here(Case("m", convolutions(2, 4, 6, 6), [sample]), Precision.FP16, "cpu")

    first = result()
    (entry,) = Cache().folder.glob("*.entry")
    whole = entry.read_bytes()
    assert result().checks == first.checks
    entry.write_bytes(whole[:-8] + bytes(range(8)))
    assert result().checks == first.checks
    assert entry.read_bytes() == whole


def test_the_work_of_a_graph_is_known_without_running_it():
    model = load_graph(convolutions(3, 8, 10, 20))
    assert work_of(model, {"x": (1, 8, 10, 20)}) == Work(6, 6 * 1600, 3 * 1600 * 72)


@pytest.mark.parametrize(
    ("count", "channels", "side", "rate", "cores", "is_faster"),
    [
        (34, 64, 240, H100, 4, True),  # few weights, and much work
        (34, 64, 16, H100, 4, False),
        (150, 8, 160, H100, 4, False),  # many small nodes
        (3, 512, 32, H100, 4, True),
        (3, 512, 32, SMALL_JETSON, 6, False),  # many weights, and slow in float64
    ],
)
def test_the_device_goes_by_the_work_and_the_float64_rate(monkeypatch, count, channels, side, rate, cores, is_faster):
    monkeypatch.setattr("trtconform._util.resources.threads", lambda: cores)
    model = load_graph(convolutions(count, channels, side, side))
    saved = cost.seconds_saved(model, {"x": np.empty((1, channels, side, side))}, rate)
    assert (saved > cost.GPU_START) == is_faster


def test_precisions_run_side_by_side_with_the_same_results(command, monkeypatch, tmp_path):
    monkeypatch.setenv("TRTCONFORM_CACHE_SIZE", "0")
    monkeypatch.setattr(cost, "_LONG_FROM", 0)
    monkeypatch.setattr("trtconform._util.resources.memory", lambda: 16 << 30)
    model = zoo.saved(convolutions(2, 4, 6, 6, gain=400), tmp_path)
    results = []
    for cores in (1, 2):
        monkeypatch.setattr("trtconform._util.resources.cores", lambda cores=cores: cores)
        case = Case("m", model, [Sample("normal", {"x": seeded.normal("x", (1, 4, 6, 6))})])
        assert workers_for(case, 2, "cpu") == cores
        assert workers_for(case.replace(save_model="saved"), 2, "cpu") == 1
        assert command(f"check {model} --backend cpu --no-build --precision fp16,bf16")[0] == 1
        tests = json.loads((tmp_path / "reports/results.json").read_text())["tests"]
        results.append([(test["precision"], test["outcome"], test["message"]) for test in tests])
    assert results[0] == results[1]
    assert [own[:2] for own in results[0]] == [("fp16", "failed"), ("bf16", "passed")]


def test_progress_says_how_long_the_rest_will_take(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    said = []
    with progress.sent_to(said.append):
        for work in progress.paced([10, 200, 30, 2], [10, 200, 30, 2]):
            progress.report("judging")
            now[0] += work
        progress.report("done")
    assert said == ["judging", "judging (about 4 min left)", "judging (about 30 s left)", "judging", "done"]


@pytest.mark.gpu
def test_compiled_kernels_are_kept_only_after_a_pass_and_change_no_bit(command, monkeypatch, tmp_path):
    monkeypatch.setenv("TRTCONFORM_CACHE", str(tmp_path / "cache"))
    model = zoo.saved(convolutions(2, 16, 20, 20), tmp_path)
    other = zoo.saved(convolutions(2, 16, 20, 20, gain=1.1), tmp_path / "other")

    def entries_after(options, code):
        assert command(f"check {model} --precision fp16 {options}")[0] == code
        (test,) = json.loads((tmp_path / "reports/results.json").read_text())["tests"]
        return len(list(Cache().folder.glob("*.entry"))), test["checks"]

    plans, _ = entries_after(f"--against {other}", 1)
    cold, warm = entries_after("", 0), entries_after("", 0)
    assert cold == warm
    assert cold[0] == plans + sessions.release().is_rtx
