"""A discrete decision may tip where the deciding value is within its budget, and nowhere else."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from fixtures.proof.subjects import DECIDING
from trtconform import Case, Expected, GraphBuilder, Precision, Sample, Status, judge, retype, seeded
from trtconform.backends.cpu.backend import open_engine
from trtconform.compare.assess import assess
from trtconform.reference.goldens.store import GoldenFile
from trtconform.reference.goldens.update import update

halves = pytest.mark.parametrize("precision", [Precision.FP16, Precision.BF16])
X = {"x": seeded.normal("x", (200, 32))}
WEIGHTS = seeded.normal("w", (32, 24), 32**-0.5)
LOGITS = X["x"].astype(np.float64) @ WEIGHTS


def on_cpu(model, inputs, precision):
    return open_engine(retype(model, precision).graph, Precision(precision)).run(inputs)


def after_logits():
    op = GraphBuilder("decided")
    return op, op("MatMul", op.input("x", [200, 32]), WEIGHTS)


def top_k(op, scores, count, **attributes):
    op.nodes.append(helper.make_node("TopK", [scores, op.constant([count])], ["top", "best"], **attributes))


STEPS = {
    "threshold": (lambda op, x: op("Greater", op("Sigmoid", x), 0.5), bool),
    "after a ReLU": (lambda op, x: op("Greater", op("Reshape", op("Relu", x), [200, 24]), 0.0), bool),
    "cast": (lambda op, x: op("Cast", op("Mul", x, 4.0), to=TensorProto.INT64), np.int64),
    "quantize": (lambda op, x: op("QuantizeLinear", x, 0.05, np.int8(0), name="y"), np.int8),
    "round": (lambda op, x: op("Round", op("Mul", x, 3.0)), np.float32),
    "sign": (lambda op, x: op("Sign", x), np.float32),
    "gate": (lambda op, x: op("Where", op("Less", x, 0.0), op("Cos", x), -2.0), np.float32),
    "lookup": (lambda op, x: op("Gather", np.arange(24.0)[::-1] * 2, op("ArgMin", x, axis=1)), np.float32),
}


@halves
@pytest.mark.parametrize("name", STEPS)
def test_a_step_tips_only_near_its_edge(name, precision):
    op, logits = after_logits()
    step, dtype = STEPS[name]
    if (result := step(op, logits)) != "y":
        op("Identity", result, name="y")
    model = op.model({"y": [200, None]}, {"y": dtype})
    expected = Expected(model, X, precision)
    y = on_cpu(model, X, precision)["y"]
    assert expected.judge({"y": y})
    shifted = on_cpu(model, {"x": X["x"] + seeded.normal("shift", (200, 32), 60 * precision.roundoff)}, precision)["y"]
    assert not expected.judge({"y": shifted})


def test_tips_really_happen_and_one_far_from_the_edge_fails():
    op, logits = after_logits()
    op("Greater", logits, 0.0, name="y")
    model = op.model({"y": [200, 24]}, {"y": bool})
    expected = Expected(model, X, "bf16")
    assert (on_cpu(model, X, "bf16")["y"] != expected.values["y"]).any()
    assert expected.judge({"y": (LOGITS > 0) ^ (abs(LOGITS) < 0.005)})
    wrong = LOGITS > 0
    wrong.flat[abs(abs(LOGITS) - 0.2).argmin()] ^= True
    assert "differs in 1 of" in str(expected.judge({"y": wrong}))


def test_a_count_of_thresholds_may_be_off_by_those_in_doubt():
    op, logits = after_logits()
    op("ReduceSum", op("Cast", op("Greater", logits, 0.0), to=TensorProto.INT64), [0], name="y")
    model = op.model({"y": [1, 24]}, {"y": np.int64})
    y = on_cpu(model, X, "bf16")["y"]
    assert judge(model, X, {"y": y}, "bf16")
    assert not judge(model, X, {"y": y + 20}, "bf16")


def test_experts_may_be_swapped_only_for_tokens_whose_scores_tie():
    op, logits = after_logits()
    top_k(op, logits, 2)
    op("ReduceSum", op("Gather", seeded.normal("experts", (24, 64)), "best"), [1], keepdims=0, name="y")
    model = op.model({"y": [200, 64]})
    expected = Expected(model, X, "fp16")
    y = on_cpu(model, X, "fp16")["y"]
    assert expected.judge({"y": y})
    clearest = np.diff(np.sort(LOGITS, 1)[:, -3:-1]).argmax()
    y[clearest] *= 1.05
    assert not expected.judge({"y": y})


@pytest.fixture(scope="module", params=[Precision.FP16, Precision.BF16])
def detections(request):
    case = DECIDING["detector"]()
    inputs = case.samples[0].inputs
    return Expected(case.model, inputs, request.param), on_cpu(case.model, inputs, request.param)["output"]


def test_a_detector_passes_with_its_near_ties_reordered(detections):
    expected, output = detections
    assert (abs(output[..., 0] - expected.values["output"][..., 0]) > 50).any()
    assert expected.judge({"output": output})


@pytest.mark.parametrize(
    "fault",
    [
        lambda y: y.__setitem__((0, [0, 99]), y[0, [99, 0]]),
        lambda y: y.__setitem__((0, 51), y[0, 50]),
        lambda y: y.__setitem__((0, [50, 51], 0), y[0, [51, 50], 0]),
        lambda y: y.__setitem__((1, 7, 4), y[1, 7, 4] * 0.85),
        lambda y: y.__setitem__((1, 0, 6), 0),
        lambda y: y.__setitem__((0, slice(0, 99)), y[0, 1:].copy()),
        lambda y: y.__setitem__((..., slice(0, 4)), y[..., :4] * 1.05),
    ],
    ids=["order", "a box twice", "mixed boxes", "a score", "a flag", "the best is lost", "scale"],
)
def test_a_detector_fails_for_anything_else(detections, fault):
    expected, output = detections
    wrong = output.copy()
    fault(wrong)
    assert not expected.judge({"output": wrong})


@pytest.mark.parametrize("name", ["equal-scores-topk", "equal-scores-argmax"])
def test_of_exact_equals_the_first_is_taken(name):
    case = DECIDING[name]()
    inputs = case.samples[0].inputs
    expected = Expected(case.model, inputs, "fp16")
    first = on_cpu(case.model, inputs, "fp16")["output"]
    last = 99 - on_cpu(case.model, {"input": inputs["input"][:, ::-1]}, "fp16")["output"]
    assert expected.judge({"output": first})
    assert not expected.judge({"output": last})


def test_an_unsorted_top_k_may_come_in_any_order():
    op, logits = after_logits()
    top_k(op, logits, 3, sorted=0, largest=0)
    model = op.model({"top": [200, 3], "best": [200, 3]}, {"best": np.int64})
    expected = Expected(model, X, "fp32")
    best = LOGITS.argsort(1)[:, [2, 0, 1]]
    top = np.take_along_axis(LOGITS, best, 1).astype(np.float32)
    assert expected.judge({"top": top, "best": best})
    assert not expected.judge({"top": top, "best": best[:, ::-1]})


@halves
def test_non_zero_may_gain_and_lose_only_what_is_in_doubt(precision):
    op, logits = after_logits()
    op("GatherND", logits, op("Transpose", op("NonZero", op("Greater", logits, 1.0), name="where")), name="y")
    model = op.model({"where": [2, None], "y": [None]}, {"where": np.int64})
    expected = Expected(model, X, precision)

    def listing(mask):
        return {"where": np.array(np.nonzero(mask)), "y": LOGITS[mask].astype(precision.dtype)}

    assert expected.judge(on_cpu(model, X, precision))
    assert (1 - 3 * precision.roundoff < LOGITS).sum() > (LOGITS > 1).sum()
    assert expected.judge(listing(1 - 3 * precision.roundoff < LOGITS))
    assert not expected.judge(listing((LOGITS > 1) & (LOGITS.max() > LOGITS)))
    assert not expected.judge(listing(LOGITS > 0.7))
    assert not expected.judge({name: values[..., ::-1] for name, values in listing(LOGITS > 1).items()})


def suppression():
    op = GraphBuilder("suppression")
    x = op.input("x", [1, 200, 32])
    corner = op("Mul", op("Sigmoid", op("MatMul", x, WEIGHTS[:, :2])), 100.0)
    boxes = op("Concat", corner, op("Add", corner, 20.0), axis=2)
    scores = op("Transpose", op("Sigmoid", op("MatMul", x, WEIGHTS[:, 2:5])), perm=[0, 2, 1])
    op("NonMaxSuppression", boxes, scores, [40], [0.5], [0.6], name="kept")
    op("Gather", op("Squeeze", boxes, [0]), op("Gather", "kept", 2, axis=1), name="boxes")
    return op.model({"kept": [None, 3], "boxes": [None, 4]}, {"kept": np.int64}), {"x": X["x"][None]}


@halves
def test_suppression_may_tip_only_at_near_ties(precision):
    model, inputs = suppression()
    expected = Expected(model, inputs, precision)
    outputs = on_cpu(model, inputs, precision)
    assert precision == "fp16" or not np.array_equal(outputs["kept"], expected.values["kept"])
    assert expected.judge(outputs)
    assert not expected.judge({name: values[::-1] for name, values in outputs.items()})
    assert not expected.judge(
        {name: np.repeat(values, [2] + [1] * (len(values) - 1), 0) for name, values in outputs.items()}
    )
    assert not expected.judge({"kept": outputs["kept"], "boxes": np.roll(outputs["boxes"], 1, 0)})
    if precision == "fp16":
        assert not expected.judge({name: values[1:] for name, values in outputs.items()})


def test_a_golden_keeps_what_may_tip(tmp_path):
    op, logits = after_logits()
    op("Greater", logits, 0.0, name="y")
    for index, (model, inputs) in enumerate([suppression(), (op.model({"y": [200, 24]}, {"y": bool}), X)]):
        case = Case(f"case{index}", model, [Sample("only", inputs)])
        golden = GoldenFile(tmp_path, case, case.samples[0], Precision.BF16)
        update(golden)
        assert assess(on_cpu(model, inputs, "bf16"), golden.load())
        assert update(golden) is None


def test_decisions_beside_a_sequence_and_a_list_of_fixed_length():
    op, logits = after_logits()
    first = op(
        "SequenceAt",
        op("SplitToSequence", logits, [4, 20], axis=1),
        op("Min", op("ArgMax", op("Reshape", logits, [-1]), keepdims=0), 0),
    )
    op("Neg", first, name="y")
    count = int((LOGITS > 1).sum())
    op("Reshape", op("NonZero", op("Greater", logits, 1.0)), [2 * count], name="where")
    model = op.model({"y": [200, 4], "where": [2 * count]}, {"where": np.int64})
    outputs = {"y": -LOGITS[:, :4].astype(np.float16), "where": np.ravel(np.nonzero(LOGITS > 1))}
    assert judge(model, X, outputs)
    assert not judge(model, X, outputs | {"where": outputs["where"][::-1]})


def test_an_engine_is_not_blamed_for_the_near_ties_of_an_earlier_selection():
    op, logits = after_logits()
    top_k(op, op("Reshape", logits, [-1]), 500)
    rescored = op("Gather", seeded.normal("second stage", (200 * 24,)), "best")
    op.nodes.append(helper.make_node("TopK", [rescored, op.constant([400])], ["y", "places"]))
    op("Gather", "best", "places", name="chosen")
    model = op.model({"y": [400], "chosen": [400]}, {"chosen": np.int64})
    assert judge(model, X, on_cpu(model, X, "fp32"), "fp32")
    verdict = judge(model, X, on_cpu(model, X, "bf16"), "bf16")
    assert not verdict
    assert all(output.unstable for output in verdict.outputs if output.wrong)
    assert "near ties at node 'top' (TopK)" in str(verdict)


def test_a_rounded_length_that_tips_is_not_called_wrong():
    op = GraphBuilder("duration")
    x = op.input("x", [1])
    op("Expand", x, op("Cast", op("Ceil", op("Mul", x, 3.001), name="frames"), to=TensorProto.INT64), name="y")
    model, one = op.model({"y": ["n"]}), {"x": np.ones(1, np.float32)}
    (tipped,) = judge(model, one, on_cpu(model, one, "bf16"), "bf16").outputs
    assert tipped.unstable and "near ties at node 'frames' (Ceil)" in " ".join(tipped.problems)
    (short,) = judge(model, one, {"y": np.ones(3, np.float32)}, "fp32").outputs  # in fp32 it is no near tie
    assert short.status == Status.WRONG_SHAPE and not short.unstable


def test_a_tip_after_which_the_graph_cannot_be_run_leaves_the_output_open():
    op = GraphBuilder("duration")
    x = op.input("x", [1])
    frames = op("Cast", op("Ceil", op("Mul", x, 3.001), name="frames"), to=TensorProto.INT64)
    op("Reshape", op("Expand", x, frames), [2, -1], name="y")
    model, one = op.model({"y": [2, "n"]}), {"x": np.ones(1, np.float32)}
    assert judge(model, one, {"y": np.ones((2, 2), np.float32)}, "bf16")
    (short,) = judge(model, one, {"y": np.ones((2, 1), np.float32)}, "bf16").outputs
    assert short.unstable and "near ties at node 'frames' (Ceil)" in " ".join(short.problems)


def crowded_head(count):
    """A detector's head, of whose 4,800 scores all may cross the cut."""
    op, logits = after_logits()
    scores = op("Add", op("Mul", logits, 2.0**-9), 1.0)
    top_k(op, op("Reshape", scores, [-1]), count)
    op("Mod", "best", 24, name="labels")
    op("Gather", logits, op("Div", "best", 24), name="boxes")
    return op.model({"top": [count], "labels": [count], "boxes": [count, 24]}, {"labels": np.int64})


def test_a_top_k_among_thousands_of_near_ties_keeps_its_records_together():
    expected = Expected(crowded_head(20), X, "bf16")
    best = np.argsort(-LOGITS, None)[np.random.default_rng(0).permutation(100)[:20]]
    scores = (1 + LOGITS.flat[best] / 512).astype(Precision.BF16.dtype)
    outputs = {"top": scores, "labels": best % 24, "boxes": LOGITS[best // 24].astype(scores.dtype)}
    assert (verdict := expected.judge(outputs)), str(verdict)
    assert expected.judge(outputs | {"labels": np.roll(outputs["labels"], 1)}).wrong


def test_a_top_k_that_is_too_long_to_match_is_not_called_wrong():
    model = crowded_head(4500)
    verdict = judge(model, X, on_cpu(model, X, "bf16"), "bf16")
    assert not verdict.passed
    assert "cannot be judged: in bf16, near ties at" in str(verdict)


def test_a_top_k_along_another_axis_is_called_wrong_only_where_no_tie_can_explain_it():
    op, logits = after_logits()
    top_k(op, logits, 20, axis=0)
    op("Mod", "best", 7, name="labels")
    model = op.model({"top": [20, 24], "labels": [20, 24]}, {"labels": np.int64})
    outputs = on_cpu(model, X, "bf16")
    expected = Expected(model, X, "bf16")
    assert "cannot be judged: in bf16, near ties at" in str(expected.judge(outputs))
    scaled = expected.judge(outputs | {"top": outputs["top"] * 2}).outputs[0]
    assert scaled.status == Status.WRONG_VALUES

    op, logits = after_logits()
    top_k(op, logits, 2, axis=0)
    op("Mod", "best", 7, name="labels")
    model = op.model({"labels": [2, 24]}, {"labels": np.int64})
    assert judge(model, X, on_cpu(model, X, "fp32"), "fp32")
    (rolled,) = judge(model, X, {"labels": on_cpu(model, X, "fp32")["labels"][::-1]}, "fp32").outputs
    assert rolled.status == Status.WRONG_VALUES
