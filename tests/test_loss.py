"""The limit on what quantizing may cost sees labels, and the values that large ones hide."""

import numpy as np
import onnx
import pytest
import zoo
from hypothesis import given
from hypothesis import strategies as st

from trtconform import Case, GraphBuilder, Precision, Sample, Status, seeded
from trtconform.compare.hidden_error import HiddenError
from trtconform.runner.worker import run_here

ROWS = 24
SAMPLES = [Sample("one", {"x": seeded.normal("x", (ROWS, 64))})]
FIRST = np.arange(32) == 0
CAUSAL = np.triu(np.full((ROWS, 32), -1e9), 3)

TAILS = {
    "a fill": lambda op, y: op("Where", np.arange(32) < 30, y, -1e4, name="y"),
    "an added mask": lambda op, y: op("Add", y, CAUSAL, name="y"),
    "a large column": lambda op, y: op("Mul", y, np.where(FIRST, 500.0, 1.0), name="y"),
    "an offset": lambda op, y: op("Add", y, np.full(32, -100.0), name="y"),
    "labels": lambda op, y: op("ArgMax", y, axis=1, name="y"),
}


def model(tail, *, quantized=False, wrong=False):
    """A wrong one has all its columns negated but the first."""
    op = GraphBuilder("head")
    x = op.input("x", [ROWS, 64])
    if quantized:
        scale = (op.constant(np.float32(0.04)), op.constant(np.int8(0)))
        x = op("DequantizeLinear", op("QuantizeLinear", x, *scale), *scale)
    weights = zoo.weight("w", 64, 32) * np.where(FIRST | (not wrong), 1, -1)
    TAILS[tail](op, op("MatMul", x, op.constant(weights.astype(np.float32), "w")))
    return op.model({"y": [ROWS, 1 if tail == "labels" else 32]}, {"y": np.int64} if tail == "labels" else {})


@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.parametrize(("wrong", "status"), [(False, Status.PASSED), (True, Status.EXCESSIVE_LOSS)])
def test_the_limit_is_not_blinded(tail, wrong, status):
    case = Case("head", model(tail, quantized=True, wrong=wrong), SAMPLES, against=model(tail))
    result = run_here(case, Precision.FP32, "cpu")
    assert result.status == status, str(result)
    assert wrong or result.loss.error < 0.1


def hidden_error(actual, expected):
    found = HiddenError(are_logits=False)
    found.add(actual, expected)
    return found.error


@given(st.integers(0, 999), st.lists(st.integers(1, 40), min_size=1, max_size=3), st.booleans())
def test_values_of_one_kind_hide_nothing(seed, shape, rectified):
    random = np.random.default_rng(seed)
    expected = random.standard_normal(shape)
    actual = expected + 0.02 * random.standard_normal(shape)
    if rectified:
        actual, expected = np.maximum(actual, 0), np.maximum(expected, 0)
    assert hidden_error(actual, expected) < 0.15


def test_scores_beside_boxes_count_where_they_are_confident():
    random = np.random.default_rng(0)
    expected = np.concatenate([random.uniform(0, 640, (1, 4, 400)), random.uniform(0, 1e-4, (1, 2, 400))], 1)
    doubled = expected * np.array([1, 1, 1, 1, 2, 2])[:, None]
    assert hidden_error(doubled, expected) < 0.01
    expected[0, 4, :3] = 0.8
    assert hidden_error(expected * np.array([1, 1, 1, 1, 0.5, 0.5])[:, None], expected) == pytest.approx(0.5, abs=0.02)


def test_the_order_of_a_top_k_is_no_loss():
    def ranking(order):
        op = GraphBuilder("ranking")
        x = op.input("x", [1, 4])
        if order:
            scale = (op.constant(np.float32(0.01)), op.constant(np.int8(0)))
            x = op("Gather", op("DequantizeLinear", op("QuantizeLinear", x, *scale), *scale), order, axis=1)
        op.nodes.append(onnx.helper.make_node("TopK", [x, op.constant(np.array([2]))], ["best", "y"]))
        return op.model({"y": [1, 2]}, {"y": np.int64})

    sample = Sample("one", {"x": np.array([[0.9, 0.7, 0.3, 0.1]], np.float32)})
    cases = (Case("top", ranking(order), [sample], against=ranking(None)) for order in ([1, 0, 2, 3], [3, 2, 1, 0]))
    assert [run_here(case, Precision.FP32, "cpu").loss.error for case in cases] == [0, 1]
