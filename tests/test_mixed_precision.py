"""``keep_fp32``: what it matches, and what ``auto`` finds."""

import json

import numpy as np
import pytest

from trtconform import Case, GraphBuilder, Precision, Sample, Status, seeded
from trtconform.errors import InputError
from trtconform.graph.fp32_regions import marked_nodes
from trtconform.graph.loading import load_graph
from trtconform.model.result import BUILD_ONLY
from trtconform.runner.fp32_search import in_precision
from trtconform.runner.worker import run_here

SAMPLES = [Sample("only", {"x": seeded.normal("mixed/x", (8, 64))})]


def normalized(*sizes):
    """For each size, a product that gives values so large, and an RMS normalization as torch exports it."""
    op = GraphBuilder("normalized")
    x = op.input("x", [8, 64])
    for layer, size in enumerate(sizes):
        x = op("MatMul", x, seeded.normal(f"mixed/{layer}", (64, 64), size / 8), name=f"linear{layer}")
        start = len(op.nodes)
        mean = op("ReduceMean", op("Pow", x, 2.0, name=f"pow{layer}"), [-1], name=f"mean{layer}")
        x = op("Div", x, op("Sqrt", mean, name=f"sqrt{layer}"), name=f"div{layer}")
        for node in op.nodes[start:]:
            scopes = f": net.Net/layers.{layer}: net.Block/layers.{layer}.norm: net.RMSNorm/{node.name}: aten.op"
            node.metadata_props.add(key="namespace", value=scopes)
    return op.model({x: [8, 64]})


def chain(*steps):
    op = GraphBuilder("chain")
    x = op.input("x", [8, 64])
    for operator, *operands in steps:
        x = op(operator, x, *operands)
    return op.model({x: [8, 64]})


@pytest.mark.parametrize(
    ("pattern", "labels"),
    [
        ("pow*", "pow0 pow1"),
        ("Sqrt", "sqrt0 sqrt1"),
        ("layers.1", "pow1 mean1 sqrt1 div1"),
        ("*.0.norm", "pow0 mean0 sqrt0 div0"),
        ("RMSNorm", "pow0 mean0 sqrt0 div0 pow1 mean1 sqrt1 div1"),
        ("*r[0m]", "linear0"),  # names come first, as they did before modules could be named
    ],
)
def test_nodes_are_named_by_name_operator_or_module(pattern, labels):
    assert marked_nodes(load_graph(normalized(1, 1)).graph, [pattern]) == set(labels.split())


def test_a_pattern_that_fits_nothing_is_refused():
    with pytest.raises(InputError, match="operator types or module paths"):
        marked_nodes(load_graph(normalized(1)).graph, ["layers.7"])


def test_auto_keeps_only_the_nodes_that_overflow_and_prints_a_list_that_works():
    case = Case("normalized", normalized(1, 2000), SAMPLES)
    assert "--keep-fp32 auto" in run_here(case, Precision.FP16, "cpu").message
    result = run_here(case.replace(keep_fp32="auto"), Precision.FP16, "cpu")
    assert result.passed
    (note,) = result.notes
    listed = json.loads(note.partition("keep_fp32 = ")[2])
    assert listed == ["pow1", "mean1", "sqrt1"]
    assert run_here(case.replace(keep_fp32=listed), Precision.FP16, "cpu").passed


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_auto_keeps_nothing_in_a_graph_that_needs_nothing(precision):
    case = Case("normalized", normalized(1), SAMPLES, keep_fp32="auto")
    assert not in_precision(case, Precision(precision)).keep_fp32


def test_auto_finds_a_cancellation_that_no_range_shows():
    model = chain(("Tanh",), ("Add", 1.0), ("Add", 1000.0), ("Sub", 1000.0), ("Relu",))
    case = Case("chain", model, SAMPLES, keep_fp32="auto")
    assert in_precision(case, Precision.FP16).keep_fp32 == ("add2", "Sub")


def test_a_mask_constant_is_no_overflow():
    mask = np.where(np.arange(64) < 40, 0, np.finfo(np.float32).min).astype(np.float32)
    case = Case("chain", chain(("Add", mask), ("Softmax",)), SAMPLES, keep_fp32="auto")
    assert not in_precision(case, Precision.FP16).keep_fp32


def test_a_quantized_precision_finds_them_unasked():
    result = run_here(Case("normalized", normalized(2000), SAMPLES), Precision.INT8, "cpu")
    assert result.passed
    assert "(1 Pow, 1 ReduceMean, 1 Sqrt)" in result.notes[-1]


@pytest.mark.builder
def test_auto_keeps_the_operators_that_tensorrt_refuses_in_the_type():
    case = Case("chain", chain(("Relu",), ("HardSwish",)), SAMPLES)
    refused = run_here(case, Precision.BF16, BUILD_ONLY)
    assert refused.status == Status.UNSUPPORTED
    assert "--keep-fp32 auto" in refused.message
    result = run_here(case.replace(keep_fp32="auto"), Precision.BF16, BUILD_ONLY)
    assert result.status == Status.BUILT
    assert result.notes[0].endswith('keep_fp32 = ["HardSwish"]')


@pytest.mark.builder
def test_a_gru_builds_and_passes_in_bf16_with_auto():
    op = GraphBuilder("gru")
    weights = [seeded.normal(f"mixed/gru{terms}", (1, 24, terms), 1 / 8) for terms in (64, 8)]
    op("GRU", op("Unsqueeze", op.input("x", [8, 64]), [1]), *weights, hidden_size=8, name="y")
    case = Case("gru", op.model({"y": [8, 1, 1, 8]}), SAMPLES, keep_fp32="auto")
    assert run_here(case, Precision.BF16, BUILD_ONLY).status == Status.BUILT
    assert run_here(case, Precision.BF16, "cpu").passed


@pytest.mark.parametrize(
    ("outlier", "kept"), [(10.0, ""), (2000.0, "outlier sum0 sum1 sum2 branch0 branch1 last head")]
)
def test_auto_keeps_a_residual_stream_only_if_it_has_outliers(outlier, kept):
    op = GraphBuilder("stream")
    x = op("Mul", op.input("x", [8, 64]), [outlier] + [1.0] * 63, name="outlier")
    x = op("Add", x, op("Sin", "x", name="position"), name="sum0")
    for layer in range(2):
        branch = op("Tanh", x, name=f"branch{layer}")
        x = op("Add", x, op("Neg", branch), name=f"sum{layer + 1}")
    op("Relu", op("MatMul", op("Tanh", x, name="last"), seeded.normal("mixed/head", (64, 4)), name="head"), name="y")
    case = in_precision(Case("stream", op.model({"y": [8, 4]}), SAMPLES, keep_fp32="auto"), Precision.FP16)
    assert marked_nodes(case.graph.graph, case.keep_fp32) == set(kept.split())


def test_the_nodes_that_auto_keeps_serve_an_input_with_larger_outliers():
    op = GraphBuilder("stream")
    x = op("Add", op.input("x", [8, 64]), op("Sin", "x"))
    x = op("Add", x, op("Cos", "x"))
    scaled = op("Mul", x, 0.125)
    variance = op("ReduceMean", op("Mul", scaled, scaled), [-1])
    normal = op("Div", scaled, op("Sqrt", op("Add", variance, 1e-6), name="root"))
    op("Add", normal, op("Tanh", normal), name="y")
    model = op.model({"y": [8, 64]})

    def with_outlier(size):
        x = seeded.normal("mixed/outliers", (8, 64))
        x[:, 0] = size
        return [Sample("given", {"x": x})]

    found = in_precision(Case("stream", model, with_outlier(1200), keep_fp32="auto"), Precision.FP16).keep_fp32
    assert "root" in marked_nodes(load_graph(model).graph, found)
    assert run_here(Case("stream", model, with_outlier(4000), keep_fp32=found), Precision.FP16, "cpu").passed


def test_a_folder_that_cannot_take_the_model_is_refused_before_the_search(tmp_path, monkeypatch):
    monkeypatch.setattr("trtconform.runner.fp32_search._with_nodes_found", lambda *_: pytest.fail("it searched"))
    (tmp_path / "file").touch()
    case = Case("normalized", normalized(1000), SAMPLES, keep_fp32=["auto"], save_model=tmp_path / "file" / "saved")
    with pytest.raises(InputError, match="Choose a writable folder"):
        run_here(case, Precision.FP16, "cpu")
