"""The users of the registry agree on each operator, and both error models on the hardware."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from test_devices import spelled_out, with_block
from test_layers import on_cpu, steps_of

from trtconform import Arithmetic, GraphBuilder, judge, seeded
from trtconform.graph import walk
from trtconform.graph.footprint import inner_shapes
from trtconform.graph.index_arithmetic import index_arithmetic
from trtconform.graph.loading import load_graph
from trtconform.graph.partition import is_random
from trtconform.graph.quantized import quantized_precisions
from trtconform.parallel.transformer.sharding import shard_model
from trtconform.reference.kernels import blocks
from trtconform.reference.kernels.judging import judge_named
from trtconform.reference.oracle import devices
from trtconform.reference.oracle.dry_run import DryRun
from trtconform.reference.oracle.evaluate import Oracle, evaluate
from trtconform.reference.sharding.check import ShardingCheck


@pytest.mark.parametrize("place", [None, "cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("function", ["Gelu", "Cos", "Softplus", "Dropout"])
def test_scores_stay_in_blocks_through_any_pointwise_operator(function, place, monkeypatch):
    op = GraphBuilder("gated")
    x = op.input("x", [101, 4])
    op("MatMul", op(function, op("MatMul", x, op("Transpose", x)), name="shares"), x, name="y")
    op("Atan", "shares", name="z")
    oracle = Oracle(op.model({"y": [101, 4], "z": [101, 101]}))
    inputs = {"x": seeded.normal("x", (101, 4))}
    expected = oracle.evaluate(inputs, device=devices.HOST).values
    device = with_block(devices.in_torch(place) if place else devices.HOST, 1010)  # the last block has one row
    assert not hasattr(dict(oracle.start(device).stream(oracle.signature.conform(inputs)))["shares"], "dtype")
    for name, values in oracle.evaluate(inputs, device=device).values.items():
        np.testing.assert_allclose(values, expected[name], 1e-10, 1e-12)


@pytest.mark.parametrize("place", [None, "cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("style", ["plain", "causal", "regrouped", "by hand", "by column", "einsum"])
def test_kernels_are_judged_in_blocks_wherever_the_oracle_is(style, place, monkeypatch):
    model, inputs = spelled_out(style, 64)
    outputs = on_cpu(model, inputs, "fp16").outputs
    graph = steps_of(model, "fp16")
    (whole,) = judge_named(graph, inputs, outputs).steps
    kernel = next(operator._kernel for operator in graph.operators.values() if operator.kind in ("Softmax", "Div"))
    run = kernel.run
    rows = set()
    monkeypatch.setattr(kernel, "run", lambda inputs: rows.add(inputs[0].shape[-2]) or run(inputs))
    monkeypatch.setattr(blocks, "BLOCK", {False: 2048, True: 2048})
    monkeypatch.setattr(devices, "choose", lambda *_: devices.in_torch(place) if place else devices.HOST)
    (in_blocks,) = judge_named(graph, inputs, outputs).steps
    assert rows == {64 if style == "by column" else 16}
    assert in_blocks.status == "passed"
    assert in_blocks.usage == pytest.approx(whole.usage, rel=0.05)
    assert judge_named(graph, inputs, {"y": outputs["y"] * np.float16(1.05)}).first_wrong


@pytest.mark.parametrize(("opset", "terms"), [(11, 3 * 5), (13, 5)])
def test_an_old_softmax_sums_all_axes_from_the_second_on(opset, terms):
    op = GraphBuilder("softmax", opset)
    op("Softmax", op.input("x", [2, 3, 5]), name="y")
    found = evaluate(op.model({"y": [2, 3, 5]}), {"x": np.zeros((2, 3, 5))})
    assert found.summation.longest == terms == pytest.approx(1 / found.values["y"].max())


@pytest.mark.parametrize("mover", ["Identity", "Flatten", "Split"])
def test_index_arithmetic_keeps_its_type_through_any_copy(mover):
    op = GraphBuilder("buckets", opset=13)
    logarithm = op("Log", op("Cast", op.input("x", [2, 4], np.int64), to=TensorProto.FLOAT), name="logarithm")
    op("Cast", op(mover, logarithm), to=TensorProto.INT64, name="y")
    model = load_graph(op.model({"y": [2, 4]}, {"y": np.int64}))
    assert "logarithm" in map(walk.name_of, index_arithmetic(model))


@pytest.mark.parametrize(("settings", "draws"), [((), False), ((0.5, False), False), ((0.5, True), True)])
def test_a_dropout_is_random_only_in_training(settings, draws):
    op = GraphBuilder("dropout")
    op("Dropout", op.input("x", [4]), *settings, name="y")
    assert is_random(load_graph(op.model({"y": [4]})).graph[0]) == draws


def test_reverse_sequence_is_an_operator_on_tensors():
    op = GraphBuilder("reversed")
    op("Neg", op("ReverseSequence", op.input("x", [300, 2]), [300, 7], name="reversed"), name="y")
    model = load_graph(op.model({"y": [300, 2]}))
    inputs = {"x": seeded.normal("x", (300, 2))}
    assert DryRun(model).shapes(inputs) == {"y": (300, 2)}
    assert "reversed" in on_cpu(model, inputs, "fp16").named


def test_a_pool_of_quantized_values_takes_their_near_ties():
    op = GraphBuilder("pooled")
    grid = (0.05, np.zeros((), np.int8))
    quantized = op("QuantizeLinear", op("Tanh", op.input("x", [1, 2, 8, 8])), *grid)
    op("DequantizeLinear", op("MaxPool", quantized, kernel_shape=[2, 2], strides=[2, 2]), *grid, name="y")
    model = op.model({"y": [1, 2, 4, 4]})
    inputs = {"x": seeded.normal("x", (1, 2, 8, 8))}
    assert judge_named(steps_of(model, "fp16"), inputs, on_cpu(model, inputs, "fp16").outputs).passed


def test_an_mlp_is_sharded_through_any_pointwise_operator():
    op = GraphBuilder("mlp", opset=22)
    hidden = op("Atan", op("ThresholdedRelu", op("MatMul", op.input("x", [4, 8]), seeded.normal("up", (8, 16)))))
    op("MatMul", hidden, seeded.normal("down", (16, 8)), name="y")
    model = load_graph(op.model({"y": [4, 8]}))
    inputs = {"x": seeded.normal("x", (4, 8))}
    made = shard_model(model, "tensor", 2, inputs)
    assert made.summary.endswith("1 of 1 MLP")
    assert ShardingCheck(made, model).fault(inputs) is None


def test_shapes_are_found_through_a_where_a_sequence_and_control_flow():
    op = GraphBuilder("shapes")
    x = op.input("x", ["batch", 6])
    sizes = op("Shape", x)
    expanded = op("Expand", 1.0, op("Where", op("Equal", sizes, 6), 12, sizes), name="expanded")
    op("SequenceAt", op("SplitToSequence", expanded, 4, axis=1), 0, name="piece")
    branch = GraphBuilder("branch")
    branch("Neg", "piece", name="negated")
    either = branch.model({"negated": None}).graph
    op("If", op.input("flag", [], bool), then_branch=either, else_branch=either, name="chosen")
    body = GraphBuilder("body")
    body("Add", body.input("row", None), "chosen", name="summed")
    op("Scan", "piece", body=body.model({"summed": None}).graph, num_scan_inputs=1, name="y")
    found = inner_shapes(load_graph(op.model({"y": None})), {"x": (5, 6), "flag": ()})
    assert [found[name] for name in ("expanded", "piece", "chosen", "y")] == [(5, 12), (5, 4), (5, 4), (5, 5, 4)]


def test_both_error_models_allow_the_gpus_tanh_and_neither_does_on_a_cpu():
    op = GraphBuilder("tanh")
    op("Tanh", op("MatMul", op.input("x", [64, 16]), seeded.normal("w", (16, 64), 0.25), name="sums"), name="y")
    model = op.model({"y": [64, 64]})
    inputs = {"x": seeded.normal("x", (64, 16))}
    run = on_cpu(model, inputs, "fp32")
    approximate = {"y": run.outputs["y"] * (1 + seeded.normal("errors", (64, 64), 4.3e-6))}
    for arithmetic, passes in ((Arithmetic(), True), (Arithmetic.ieee(), False)):
        assert judge(model, inputs, approximate, "fp32", arithmetic=arithmetic).passed == passes
        verdict = judge(model, inputs, approximate, "fp32", arithmetic=arithmetic, layers={"sums": run.named["sums"]})
        assert verdict.layers.passed == passes


@pytest.mark.parametrize(
    ("stored", "precisions"),
    [("UINT8", {"int8"}), ("FLOAT8E5M2", {"fp8"}), ("UINT4", {"int4"}), ("INT16", set())],
)
def test_a_stored_type_counts_as_the_precision_of_its_kind(stored, precisions):
    op = GraphBuilder("stored", opset=21)
    op("DequantizeLinear", np.ones(4, helper.tensor_dtype_to_np_dtype(getattr(TensorProto, stored))), 0.5, name="y")
    assert quantized_precisions(load_graph(op.model({"y": [4]}))) == precisions


def test_a_wrong_kernel_is_described_in_percent():
    op = GraphBuilder("scaled")
    op("Exp", op.input("x", [64, 64]), name="y")
    model = op.model({"y": [64, 64]})
    inputs = {"x": seeded.normal("x", (64, 64))}
    exact = on_cpu(model, inputs, "fp16").outputs["y"]
    graph = steps_of(model, "fp16")
    assert (
        "is 8.6% off, where rounding explains 0.0" in judge_named(graph, inputs, {"y": exact * 1.086}).steps[0].problem
    )
    exact[3, 5] *= np.float16(1.01)
    assert "is off at [3, 5] by" in judge_named(graph, inputs, {"y": exact}).steps[0].problem


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < 29, reason="this onnx has a Gemm only of matrices")
def test_the_bias_of_a_gemm_with_more_axes_lies_along_the_last():
    op = GraphBuilder("linear", opset=29)
    op("Gemm", op.input("x", [2, 16, 32]), seeded.normal("w", (32, 24)), seeded.normal("b", (24,)), name="y")
    model = op.model({"y": [2, 16, 24]})
    inputs = {"x": seeded.normal("x", (2, 16, 32))}
    exact = evaluate(model, inputs).values["y"].astype(np.float32)
    assert judge_named(steps_of(model, "fp32"), inputs, {"y": exact}).passed
