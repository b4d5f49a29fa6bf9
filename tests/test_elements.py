"""Faults in the few values that matter: each element is held to its own noise, and an output's parts are told apart."""

import functools
import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trtconform
from fixtures.proof.tensor_cores import correct_in_fp16
from trtconform import Case, GraphBuilder, Precision, Sample, seeded
from trtconform.backends.cpu.backend import open_engine
from trtconform.compare.assess import assess
from trtconform.graph.loading import load_graph
from trtconform.reference.expectation import expect
from trtconform.reference.goldens.store import GoldenFile
from trtconform.reference.goldens.update import update
from trtconform.runner.worker import run_here


def head(side, classes=4, *, anchors_first=False, score_gain=1.0):
    """As YOLOv8's: each side of a box is the mean of a distribution, and lies beside the scores."""
    op = GraphBuilder("head")
    count = side * side
    x = op.input("x", [1, 128, side, side])
    features = op("Relu", op("Conv", x, seeded.normal("w", (32, 128, 3, 3), 1 / 24), pads=[1] * 4))
    bins = op("Reshape", op("Conv", features, seeded.normal("wb", (64, 32, 1, 1), 0.7)), [1, 4, 16, count])
    steps = 16 * np.arange(16, dtype=np.float32).reshape(16, 1)
    sides = op("ReduceSum", op("Mul", op("Softmax", bins, axis=2), steps), [2], keepdims=0)
    logits = op("Conv", features, seeded.normal("ws", (classes, 32, 1, 1), 0.45), np.full(classes, -8, np.float32))
    scores = op("Mul", op("Sigmoid", op("Reshape", logits, [1, classes, count])), score_gain)
    joined = op("Concat", op("Add", sides, 8 * (np.arange(count, dtype=np.float32) % side)), scores, axis=1)
    op("Transpose", joined, perm=[0, 2, 1] if anchors_first else [0, 1, 2], name="y")
    return op.model({"y": [1, count, 4 + classes] if anchors_first else [1, 4 + classes, count]})


@functools.cache
def detector(side, classes, anchors_first):
    model = head(side, classes, anchors_first=anchors_first)
    inputs = {"x": seeded.normal("x", (1, 128, side, side))}
    correct = [outputs["y"] for _, outputs in correct_in_fp16(load_graph(model), inputs)]
    return Case("head", model, [Sample("one", inputs)]), correct


def planted(y, fault, anchors_first=False, pixels=6):
    y = y.astype(np.float32)
    fields = y[0].T if anchors_first else y[0]
    best = np.argsort(fields[4:].max(0))[-8:]
    if fault == "moved":
        fields[0, best] += pixels
    elif fault == "weaker":
        fields[4:, best] *= 0.9
    else:
        fields[4:, best[-1]] = 0
    return y.astype(np.float16)


@pytest.mark.parametrize("anchors_first", [False, True])
@pytest.mark.parametrize(("side", "classes", "is_sketch"), [(32, 4, False), (48, 28, True)])
def test_a_fault_in_the_best_boxes_fails_and_a_golden_shows_it_too(tmp_path, side, classes, is_sketch, anchors_first):
    case, correct = detector(side, classes, anchors_first)
    golden = GoldenFile(tmp_path, case, case.samples[0], Precision.FP16)
    assert (update(golden), update(golden)) == ("new", None)
    assert bool(golden.load().outputs["y"].sketch) == is_sketch
    for expectation in (golden.load(), expect(case, case.samples[0].inputs, Precision.FP16)):
        for y in correct:
            assert (verdict := assess({"y": y}, expectation)), str(verdict)
            for fault in ("moved", "weaker", "lost"):
                assert not assess({"y": planted(y, fault, anchors_first)}, expectation), fault


@settings(max_examples=10)
@given(st.sampled_from([1, 3, 16]), st.sampled_from([1, 3, 5]), st.booleans(), st.integers(0, 99))
def test_correct_kernels_pass_on_pictures_with_flat_regions(channels, size, depthwise, seed):
    """Filters that add up to nothing leave only their own rounding there, and the same in every pixel."""
    op = GraphBuilder("edges")
    x = op.input("x", [1, channels, 24, 24])
    for layer in range(2):
        filters = seeded.normal(f"{seed}/{layer}", (channels, 1 if depthwise else channels, size, size))
        filters -= filters.mean((2, 3), keepdims=True) * (size > 1)
        filters /= np.sqrt(filters[0].size)
        bias = np.full(channels, 0.5, np.float32)
        x = op("Relu", op("Conv", x, filters, bias, pads=[size // 2] * 4, group=channels if depthwise else 1))
    op("Identity", x, name="y")
    model = op.model({"y": [1, channels, 24, 24]})
    picture = np.full((1, channels, 24, 24), 3.3, np.float32)
    picture[..., :10] = seeded.normal(f"{seed}", (1, channels, 24, 10))
    expected = trtconform.Expected(model, {"x": picture}, "fp16")
    for way, outputs in correct_in_fp16(load_graph(model), {"x": picture}):
        assert expected.judge(outputs).outputs[0].usage["own noise"] < 0.6, way


@pytest.mark.parametrize("seed", range(3))
def test_a_weaker_detection_fails_among_a_background_of_large_logits(seed):
    """As BlazeFace's scores, which come before their sigmoid."""
    op = GraphBuilder("logits")
    op("MatMul", op.input("x", [1, 512, 64]), abs(seeded.normal(f"w/{seed}", (64, 1), 1 / 50)), name="y")
    model = op.model({"y": [1, 512, 1]})
    levels = -np.geomspace(2, 2000, 512, dtype=np.float32).reshape(512, 1)
    levels[0] = 2
    inputs = {"x": levels * (1 + seeded.normal(f"x/{seed}", (1, 512, 64), 0.5))}
    expected = trtconform.Expected(model, inputs, "fp16")
    for way, outputs in correct_in_fp16(load_graph(model), inputs):
        assert expected.judge(outputs), way
        outputs["y"][0, 0] -= 0.5
        assert expected.judge(outputs).outputs[0].usage["own noise"] > 1, way


def test_a_failure_shows_the_largest_damage_and_each_part():
    case, (y, *_) = detector(32, 4, False)
    expected = trtconform.Expected(case.model, case.samples[0].inputs, "fp16")
    halved = y.copy()
    halved[:, 4:] /= 2
    text = str(expected.judge({"y": halved}))
    assert f"expected {y[0, 4:].max():.2f}" in text and "off in [:, 0:4], 50% off in [:, 4:8]. That is" in text, text
    text = str(expected.judge({"y": planted(y, "moved", pixels=4)}))
    assert "output 'y' has a value that is 4" in text and "where rounding explains" in text, text


def test_a_pass_and_the_loss_of_quantizing_give_each_part(command):
    onnx.save(head(16), "model.onnx")
    np.save("x", seeded.normal("x", (1, 128, 16, 16)))
    code, said = command("check model.onnx --inputs x.npy --precision fp16,int8 --no-build --no-layers")
    assert code == 0 and "model in fp16: output 'y' is 0.0" in said, said
    tests = json.loads(Path("reports/results.json").read_text())["tests"]
    (loss,) = next(test["loss"]["outputs"] for test in tests if test["loss"])
    assert list(loss["parts"]) == ["[:, 0:4]", "[:, 4:8]"] and loss["parts"]["[:, 4:8]"] > 2 * loss["error"]
    assert said.count("off in [:, 4:8]") >= 2


@pytest.mark.parametrize("anchors_first", [False, True])
@pytest.mark.parametrize(("side", "classes"), [(16, 4), (48, 28)], ids=["whole", "sketch"])
def test_updating_a_golden_says_how_far_each_part_moved(tmp_path, side, classes, anchors_first):
    sample = Sample("one", {"x": seeded.normal("x", (1, 128, side, side))})
    for gain in (1.0, 0.5):
        case = Case("head", head(side, classes, anchors_first=anchors_first, score_gain=gain), [sample])
        said = update(GoldenFile(tmp_path, case, sample, Precision.FP32))
    axes = ":, :, " if anchors_first else ":, "
    assert f"off in [{axes}0:4], 50% off in [{axes}4:{4 + classes}]" in said, said


def test_a_class_whose_weights_round_badly_is_no_false_alarm():
    """Its logit is off by the same amount in every row, and by far more than the other classes'."""
    op = GraphBuilder("classes")
    weights = seeded.normal("w", (16, 500), 0.02)
    weights[:2, 7] = 60.015, -60
    op("Softmax", op("MatMul", op.input("x", [40, 16]), weights), name="y")
    x = seeded.normal("x", (40, 16))
    x[:, :2] = 1
    assert run_here(Case("classes", op.model({"y": [40, 500]}), [Sample("x", {"x": x})]), Precision.FP16, "cpu").passed


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_many_divisions_by_a_rounded_reciprocal_are_no_false_alarm(precision):
    """TensorRT-RTX computes the hard swishes of a PicoDet so, and their errors all point one way."""

    def chain(divide):
        op = GraphBuilder("chain")
        x = op("MatMul", op.input("x", [256, 32]), seeded.normal("w", (32, 32), 0.2))
        for _ in range(12):
            x = divide(op, op("Mul", x, 5.9))
        return op.model({op("Identity", x, name="y"): [256, 32]})

    inputs = {"x": seeded.normal("x", (256, 32))}
    engine = trtconform.retype(chain(lambda op, x: op("Mul", x, 1 / 6)), precision).graph
    y = open_engine(engine, Precision(precision)).run(inputs)["y"]
    model = chain(lambda op, x: op("Div", x, 6.0))
    assert trtconform.judge(model, inputs, {"y": y}, precision)
    assert not trtconform.judge(model, inputs, {"y": y}, precision, arithmetic=trtconform.Arithmetic.ieee())
    too_small = (y.astype(np.float32) * (1 - 24 * Precision(precision).roundoff)).astype(y.dtype)
    assert not trtconform.judge(model, inputs, {"y": too_small}, precision)


@pytest.mark.parametrize(("operator", "edge"), [("Relu", 0.0), ("Clip", 0.25)])
def test_a_value_that_is_just_cut_off_may_come_out_by_a_rounding(operator, edge):
    """No rounded run shows an error in a row that is all cut off, though an engine may have one there."""
    op = GraphBuilder("cut")
    sums = op(
        "Add", op("MatMul", op.input("x", [32, 64]), seeded.normal("w", (64, 32), 1 / 8)), op.input("b", [32, 32])
    )
    op(operator, sums, *([edge] if edge else []), name="y")
    model = op.model({"y": [32, 32]})
    inputs = {"x": seeded.normal("x", (32, 64)), "b": np.zeros((32, 32), np.float32)}
    inputs["b"][5] = -20
    inputs["b"][5, 7] = edge - 2e-3 - (inputs["x"] @ seeded.normal("w", (64, 32), 1 / 8))[5, 7]
    expected = trtconform.Expected(model, inputs, "fp16")
    _, outputs = next(correct_in_fp16(load_graph(model), inputs))
    for error, passes in ((2.5e-3, True), (0.1, False)):
        outputs["y"][5, 7] = edge + error
        assert (expected.judge(outputs).outputs[0].usage["own noise"] < 1) == passes
