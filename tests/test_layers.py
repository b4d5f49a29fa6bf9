"""Judging an engine step by step."""

import dataclasses
import json
import math

import numpy as np
import onnx_ir as ir
import pytest
import recorded
import runs
import scipy.special
import zoo
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper

import trtconform
from trtconform import Case, CaseResult, GraphBuilder, Precision, Sample, Status, Tolerance, retype, seeded
from trtconform._util.cache import Cache
from trtconform.backends import choice
from trtconform.backends.base import BuildOptions
from trtconform.backends.cpu.backend import CpuBackend
from trtconform.cli.main import main
from trtconform.compare.verdict import OutputVerdict, Verdict
from trtconform.errors import InputError
from trtconform.graph.extract import mark_outputs
from trtconform.graph.loading import load_graph
from trtconform.graph.signature import Signature
from trtconform.model.arithmetic import TENSOR_CORES, Arithmetic
from trtconform.model.kernel_verdict import LayersVerdict, StepVerdict
from trtconform.model.recording import KernelTrace, Trace
from trtconform.processes.world import World
from trtconform.reference.kernels.arrangements import layouts, samples_of
from trtconform.reference.kernels.graph import KernelGraph
from trtconform.reference.kernels.judging import judge_named, judge_trace
from trtconform.reporting.results import make_entry
from trtconform.runner.worker import run_here
from trtconform.tools.gate import verdict as gate
from trtconform.tools.triage.reducing import Trials, reduce

TRANSFORMER = recorded.transformer()
INPUTS = TRANSFORMER.samples[0].inputs


def on_cpu(model, inputs, precision):
    """A correct run, with every node's result."""
    precision = Precision.parse(precision)
    typed = retype(model, precision).graph
    backend = CpuBackend()
    plan = backend.compile(typed, BuildOptions(precision, debug=True))
    return backend.load(plan, Signature.of(typed), precision, World()).trace(inputs)


def steps_of(model, precision):
    return KernelGraph(retype(model, precision).graph, Precision.parse(precision), TENSOR_CORES)


def with_weights(model, node_name, change):
    changed = load_graph(model).clone()
    weights = next(node for node in changed.graph if node.name == node_name).inputs[1]
    weights.const_value = ir.tensor(change(weights.const_value.numpy()).astype(np.float32), name=weights.name)
    return changed


FAULTS = {"scaled": lambda weights: weights * 1.05, "rolled": lambda weights: np.roll(weights, 1)}


@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16", "bf16"])
def test_correct_layers_pass_and_a_wrong_node_is_named(precision):
    correct = on_cpu(TRANSFORMER.graph, INPUTS, precision)
    verdict = trtconform.judge(TRANSFORMER.graph, INPUTS, correct.outputs, precision, layers=correct.named)
    assert verdict.passed, str(verdict)
    assert verdict.layers.share == 1

    wrong = on_cpu(with_weights(TRANSFORMER.graph, "k1", FAULTS["scaled"]), INPUTS, precision)
    verdict = trtconform.judge(TRANSFORMER.graph, INPUTS, wrong.outputs, precision, layers=wrong.named)
    assert not verdict.passed
    assert [step.nodes for step in verdict.layers.steps if step.status == "wrong"] == [("k1",)]
    assert str(verdict).startswith("the engine computes a kernel wrongly: 5% off, where rounding explains")
    assert "'k1' (MatMul)" in str(verdict)


@pytest.mark.parametrize("distinct", [1, 2, 4])
def test_the_roundings_of_equal_values_need_not_average_out(distinct):
    op = GraphBuilder("equal values")
    x, z = op.input("x", [32, 64]), op.input("z", [32, 64])
    op("Mul", op("Mul", op("Mul", x, z), z), x, name="y")
    model = op.model({"y": [32, 64]})
    graph = steps_of(model, "bf16")
    for draw in np.random.default_rng(0).uniform(0.5, 2, (100, 2, distinct)):
        inputs = {name: np.resize(values, (32, 64)).astype(np.float32) for name, values in zip("xz", draw, strict=True)}
        outputs = on_cpu(model, inputs, "bf16").outputs
        assert judge_named(graph, inputs, outputs).passed
        assert not judge_named(graph, inputs, {"y": outputs["y"] * 1.05}).passed


@pytest.mark.parametrize("steps", [0.48, 0.52, 1.5])
def test_values_that_all_lie_at_one_edge_between_two_steps_pass(steps):
    op = GraphBuilder("nearly equal values")
    op("Add", op.input("x", [32, 64]), op.input("z", [32, 64]), name="y")
    model = op.model({"y": [32, 64]})
    small = 2**-7 * (steps + seeded.normal("x", (32, 64), 0.02))
    inputs = {"x": small, "z": np.ones((32, 64), np.float32)}
    assert judge_named(steps_of(model, "bf16"), inputs, on_cpu(model, inputs, "bf16").outputs).headroom > 0.4


def test_a_long_sum_inside_an_if_is_allowed_its_roundings():
    op, taps = GraphBuilder("filter"), seeded.normal("taps", (1, 1, 16000))
    op.input("x", [1, 1, 16500])
    op.input("taps", taps.shape)
    result = [helper.make_tensor_value_info("r", TensorProto.FLOAT, None)]
    branch = helper.make_graph([helper.make_node("Conv", ["x", "taps"], ["r"])], "branch", [], result)
    op("If", op.input("flag", [], bool), then_branch=branch, else_branch=branch, name="y")
    inputs = {"x": seeded.normal("x", (1, 1, 16500)), "taps": taps, "flag": np.array(True)}
    in_sequence = (np.lib.stride_tricks.sliding_window_view(inputs["x"], 16000, 2) * taps).cumsum(-1)[..., -1]
    graph = KernelGraph(load_graph(op.model({"y": [1, 1, 501]})), Precision.FP32, Arithmetic.ieee())
    assert not judge_named(graph, inputs, {"y": in_sequence}).first_wrong
    assert judge_named(graph, inputs, {"y": in_sequence + np.float32(0.02)}).first_wrong


def test_half_precision_inside_an_fp32_engine_is_a_wrong_step():
    half = on_cpu(TRANSFORMER.graph, INPUTS, "tf32")
    assert judge_named(steps_of(TRANSFORMER.graph, "fp32"), INPUTS, half.named).first_wrong.nodes == ("q0",)


def test_a_step_that_spans_the_graph_does_not_count_as_judged():
    correct = on_cpu(TRANSFORMER.graph, INPUTS, "fp16")
    layers = trtconform.judge(TRANSFORMER.graph, INPUTS, correct.outputs, "fp16", layers={}).layers
    assert layers.passed
    assert layers.share == 0
    assert not layers.vouches


def test_layers_that_are_not_the_graphs_are_refused_or_wrong():
    correct = on_cpu(TRANSFORMER.graph, INPUTS, "fp16")
    graph = steps_of(TRANSFORMER.graph, "fp16")
    with pytest.raises(InputError, match="has no tensor 'q7'"):
        judge_named(graph, INPUTS, {"q7": correct.named["q0"]})
    assert "has shape (16, 64)" in judge_named(graph, INPUTS, {"q0": correct.named["q0"][0]}).first_wrong.problem


def test_a_mask_widens_no_budget_but_its_own():
    op = GraphBuilder("masked")
    masked = op("Mul", op("Sub", 1.0, op.input("mask", [8, 32])), -3e38)
    op("Add", op("MatMul", op.input("x", [8, 32]), zoo.weight("w", 32, 32)), masked, name="y")
    model = op.model({"y": [8, 32]})
    inputs = {"x": seeded.normal("x", (8, 32)), "mask": np.tri(8, 32, 10, np.float32)}
    y = on_cpu(model, inputs, "bf16").outputs["y"].astype(np.float32)
    graph = steps_of(model, "bf16")
    assert judge_named(graph, inputs, {"y": y}).passed
    assert judge_named(graph, inputs, {"y": np.where(inputs["mask"], y * 1.05, y)}).first_wrong


def test_a_comparison_may_tip_only_where_it_is_close():
    op = GraphBuilder("threshold")
    op("Greater", op("Mul", op.input("x", [2]), 1 / 3), 1.0, name="y")
    graph = steps_of(op.model({"y": [2]}, {"y": bool}), "fp16")
    inputs = {"x": np.array([3.002, 3.5])}
    assert judge_named(graph, inputs, {"y": np.array([False, True])}).passed
    assert judge_named(graph, inputs, {"y": np.array([True, True])}).passed
    assert judge_named(graph, inputs, {"y": np.array([True, False])}).first_wrong


def test_an_overflow_inside_a_step_is_the_models_fault():
    inputs = {"x": seeded.normal("x", (4, 32))}
    run = on_cpu(zoo.overflowing(), inputs, "fp16")
    layers = {name: run.named[name] for name in ("scaled", "normal")}
    verdict = trtconform.judge(zoo.overflowing(), inputs, run.outputs, "fp16", layers=layers)
    assert not verdict.passed
    assert verdict.layers.first_wrong is None
    assert "node 'square' (Mul), whose result reaches" in verdict.layers.first_overflow.problem


RIGHT = LayersVerdict((StepVerdict("y", ("y",), ("Add",), "passed", 0.3, 1e-3, 3e-3),), 1.0)


@pytest.mark.parametrize(
    ("output", "layers", "passes"),
    [
        ({}, {}, True),
        ({"usage": {"worst row": 9.0, "ceiling": 0.5}}, {}, False),
        ({"usage": {"worst row": 1.1, "ceiling": 1.1}}, {}, False),
        ({"usage": {}, "unstable": True}, {}, False),
        ({"tolerance": Tolerance(rtol=1e-3)}, {}, False),
        ({}, {"share": 0.5}, False),
        ({}, {"same_outputs": False}, False),
        ({}, {"finite": False}, False),
        ({}, {"steps": ()}, False),
    ],
)
def test_right_steps_excuse_only_a_small_excess(output, layers, passes):
    beyond = OutputVerdict("y", ("is 1.1× its budget",), {"worst row": 1.1, "ceiling": 0.5}, error=0.01)
    verdict = Verdict((dataclasses.replace(beyond, **output),)).with_layers(dataclasses.replace(RIGHT, **layers))
    assert verdict.passed == passes
    assert ("this is rounding that the model adds up" in str(verdict)) == passes


@settings(max_examples=25)
@given(st.lists(st.integers(1, 6), min_size=1, max_size=4), st.randoms(), st.integers(0, 2))
def test_a_tensor_is_found_in_any_order_and_beside_others(shape, random, before):
    wanted = seeded.normal("wanted", tuple(shape)).astype(np.float64)
    moved = wanted.transpose(random.sample(range(len(shape)), len(shape)))
    others = [seeded.normal(f"other{index}", moved.shape) for index in range(2)]
    array = np.concatenate([*others[:before], moved, *others[before:]], random.randrange(len(shape)))
    best = min(
        (closest for closest, _ in layouts(array, wanted.shape, *samples_of([wanted]))),
        key=lambda layout: layout.distance,
    )
    assert np.array_equal(best.take(array, wanted.shape), wanted)


@pytest.mark.parametrize("seed", range(12))
def test_rounding_does_not_choose_the_order_of_rows_that_are_nearly_equal(seed):
    wanted = np.tile(seeded.normal(f"row{seed}", (64,)).astype(np.float64), (49, 1))
    array = wanted + seeded.normal(f"rounding{seed}", wanted.shape, 1e-3)
    ((closest, _),) = layouts(array, wanted.shape, *samples_of([wanted]))
    assert np.array_equal(closest.take(array, wanted.shape), array)


@pytest.mark.parametrize(("change", "wrong"), [(0.0, False), (0.04, True)])
def test_a_gelu_whose_tail_cancels_is_a_step_of_its_own(change, wrong):
    """As in wav2vec2, whose activations are mostly far below 0. TensorRT rounds erf to bf16 before it adds 1."""
    op = GraphBuilder("sparse", opset=20)
    op("MatMul", op("Gelu", op.input("x", [64, 64]), name="gelu"), zoo.weight("down", 64, 64), name="y")
    bf16 = Precision.BF16.dtype
    x = (seeded.normal("x", (64, 64)) - 2.5).astype(bf16).astype(np.float32)
    moved = x * (1 + change * np.sign(seeded.normal("fault", x.shape)))
    gelu = (moved / 2 * (1 + scipy.special.erf(moved / 2**0.5).astype(bf16).astype(np.float32))).astype(bf16)
    y = (gelu.astype(np.float32) @ zoo.weight("down", 64, 64).astype(bf16).astype(np.float32)).astype(bf16)
    trace = Trace({"y": y}, [KernelTrace("first", ["gelu"], {"_0": gelu}), KernelTrace("second", ["y"], {"y": y})])
    verdict = judge_trace(steps_of(op.model({"y": [64, 64]}), "bf16"), {"x": x}, trace)
    assert [(step.nodes, step.status == "wrong") for step in verdict.steps] == [(("gelu",), wrong), (("y",), False)]


def chain():
    op = GraphBuilder("chain")
    first = op("MatMul", op.input("x", [16, 32]), zoo.weight("first", 32, 32), name="first")
    second = op("MatMul", first, zoo.weight("second", 32, 32), name="second")
    weights = op("Softmax", op("Mul", second, 0.8, name="scaled"), axis=-1, name="softmax")
    op("MatMul", weights, zoo.weight("third", 32, 32), name="y")
    return op.model({"y": [16, 32]})


def as_kernels(run, **changes):
    """A kernel for each node of a correct run, with nameless tensors of which some are changed."""
    changed = {name: changes.get(name, np.asarray)(values) for name, values in run.named.items() if name != "y"}
    kernels = [KernelTrace(f"kernel of {name}", [name], {f"_{name}": values}) for name, values in changed.items()]
    return Trace(run.outputs, [*kernels, KernelTrace("kernel of y", ["y"], {"y": run.outputs["y"]})])


@pytest.mark.parametrize(
    "changes",
    [
        pytest.param({"first": lambda x: x * 0.8, "second": lambda x: x * 0.8}, id="a scale is applied early"),
        pytest.param({"scaled": lambda x: x - x.mean(-1, keepdims=True)}, id="an offset that cancels"),
        pytest.param({"second": lambda x: np.sort(x, None).reshape(x.shape)}, id="an unknown layout"),
        pytest.param(dict.fromkeys(("first", "second", "scaled", "softmax"), np.zeros_like), id="scratch memory"),
    ],
)
def test_tensors_that_the_graph_does_not_have_fail_no_sound_engine(changes):
    inputs = {"x": seeded.normal("x", (16, 32))}
    verdict = judge_trace(steps_of(chain(), "fp16"), inputs, as_kernels(on_cpu(chain(), inputs, "fp16"), **changes))
    assert verdict.passed, str(verdict)
    assert verdict.share == 1


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_kernel_does_not_escape_in_an_unknown_layout(fault):
    inputs = {"x": seeded.normal("x", (16, 32))}
    run = on_cpu(with_weights(chain(), "second", FAULTS[fault]), inputs, "bf16")
    trace = as_kernels(run, second=lambda x: np.sort(x, None).reshape(x.shape))
    wrong = judge_trace(steps_of(chain(), "bf16"), inputs, trace).first_wrong
    assert "second" in wrong.nodes
    assert "kernel of second" in wrong.kernels
    assert "first" not in wrong.nodes


@pytest.mark.parametrize(("order", "steps"), [(np.arange(16).reshape(2, 8).T.ravel(), 10), (np.arange(16) * 7 % 16, 1)])
def test_rows_in_another_order_through_many_kernels_fail_no_sound_engine(order, steps):
    op = GraphBuilder("rows")
    x = op.input("x", [16, 32])
    for name in (*"abcdefghi", "y"):
        x = op("MatMul", x, zoo.weight(name, 32, 32), name=name)
    model = op.model({"y": [16, 32]})
    inputs = {"x": seeded.normal("x", (16, 32))}
    trace = as_kernels(on_cpu(model, inputs, "fp16"), **dict.fromkeys("abcdefghi", lambda x: x[order]))
    verdict = judge_trace(steps_of(model, "fp16"), inputs, trace)
    assert verdict.passed, str(verdict)
    assert len(verdict.steps) == steps


def test_a_kernel_that_only_moves_a_tensor_clears_no_wrong_one_before_it():
    op = GraphBuilder("moved")
    x = op("MatMul", op.input("x", [16, 32]), zoo.weight("first", 32, 32), name="first")
    for name in "abcdef":
        x = op("Add", x, seeded.normal(name, (32,), 0.1), name=name)
    x = op("Transpose", op("Mul", x, 0.1, name="scaled"), name="moved")
    op("Transpose", op("Tanh", x, name="tanh"), name="y")
    model = op.model({"y": [16, 32]})
    inputs = {"x": seeded.normal("x", (16, 32))}
    run = on_cpu(with_weights(model, "first", lambda weights: weights * 1.009), inputs, "bf16")
    kernels = [
        KernelTrace("first", ["first"], {"first": run.named["first"]}),
        KernelTrace("sums", list("abcdef"), {"f": run.named["f"]}),
        KernelTrace("move", ["moved"], {"unscaled": run.named["f"].T.copy()}),
        KernelTrace("rest", ["scaled", "tanh", "y"], run.outputs),
    ]
    assert judge_trace(steps_of(model, "bf16"), inputs, Trace(run.outputs, kernels)).first_wrong.nodes == ("first",)


def test_a_size_that_is_computed_in_floats_hides_no_fault():
    op = GraphBuilder("square")
    side = op("Cast", op("Pow", np.float32([16]), np.float32(0.5)), to=ir.DataType.INT64)
    op("Add", op.input("x", [4, 4]), op("Reshape", np.arange(16.0), op("Concat", side, side, axis=0)), name="y")
    x = seeded.normal("x", (4, 4))
    for offset in (0, 1):
        y = x + np.arange(offset, 16 + offset, dtype=np.float32).reshape(4, 4)
        verdict = judge_named(steps_of(op.model({"y": [4, 4]}), "fp32"), {"x": x}, {"y": y})
        assert (verdict.passed, verdict.share) == (not offset, 1)


def test_one_wrong_row_shows_among_many_batches_and_tokens():
    op = GraphBuilder("rows")
    op("Mul", op.input("x", [8, 8, 256]), 3.0, name="y")
    x = seeded.normal("x", (8, 8, 256)).astype(np.float16)
    y = 3 * x.astype(np.float32)
    y[5, 2] *= 1 + 8 * 2.0**-12
    wrong = judge_named(steps_of(op.model({"y": [8, 8, 256]}), "fp16"), {"x": x}, {"y": y}).first_wrong
    assert "in the row from [5, 2, 0]" in wrong.problem


def test_an_output_in_the_middle_of_the_graph_is_one_step_among_the_others():
    inputs = {"x": seeded.normal("x", (16, 32))}
    model = mark_outputs(load_graph(chain()), ["first"])
    trace = as_kernels(on_cpu(model, inputs, "fp16"))
    verdict = judge_trace(steps_of(model, "fp16"), inputs, trace)
    assert [step.nodes for step in verdict.steps] == [("first",), ("second",), ("scaled",), ("softmax",), ("y",)]


@pytest.mark.parametrize(("added", "passes"), [(1, True), (0, False)])
def test_a_product_may_leave_its_bias_to_the_next_kernel_which_has_to_add_it(added, passes):
    x = seeded.normal("x", (1, 768)).astype(np.float16)
    weights = zoo.weight("w", 768, 64).astype(np.float16)
    bias = seeded.normal("bias", (64,), 0.01).astype(np.float16)
    op = GraphBuilder("head")
    op("Relu", op("Gemm", op.input("x", [1, 768]), *map(np.float32, (weights, bias)), name="gemm"), name="y")
    sums = (x.astype(np.float32) @ weights).astype(np.float16)
    outputs = {"y": np.maximum(sums + added * bias, 0)}
    kernels = [KernelTrace("product", ["gemm"], {"sums": sums}), KernelTrace("rest", ["gemm", "y"], outputs)]
    verdict = judge_trace(steps_of(op.model({"y": [1, 64]}), "fp16"), {"x": x}, Trace(outputs, kernels))
    assert verdict.steps[0].error < 1e-3
    assert verdict.passed if passes else verdict.first_wrong.nodes == ("gemm", "y")


def test_a_recorded_sound_engine_passes_kernel_by_kernel():
    case, precision, trace = recorded.load("transformer")
    verdict = judge_trace(steps_of(case.graph, precision), case.samples[0].inputs, trace)
    assert verdict.vouches, str(verdict)
    assert verdict.share == 1
    assert {"q0", "k0", "v0"} <= {step.tensor.removesuffix("/biased") for step in verdict.steps}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("node", ["k0", "v1", "out0", "up1", "down1"])
def test_a_recorded_engine_fails_at_the_node_in_which_the_graph_differs(node, fault):
    case, precision, trace = recorded.load("transformer")
    graph = steps_of(with_weights(case.graph, node, FAULTS[fault]), precision)
    wrong = judge_trace(graph, case.samples[0].inputs, trace).first_wrong
    assert node in wrong.nodes
    assert len(wrong.kernels) <= 3


def test_a_recorded_fault_of_tensorrt_is_located():
    case, precision, trace = recorded.load("group_norm")
    wrong = judge_trace(steps_of(case.graph, precision), case.samples[0].inputs, trace).first_wrong
    assert "InstanceNormalization" in wrong.operators
    assert "Conv" not in wrong.operators
    assert "Gnor" in wrong.kernels[-1]


@pytest.mark.parametrize("make", [zoo.encoder, zoo.quantized, zoo.selecting])
def test_check_judges_the_layers_when_asked(make, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    arguments = ["check", str(zoo.saved(make(), tmp_path)), "--precision=fp16", "--backend=cpu", "--no-build"]
    assert main([*arguments, "--layers"]) == 0
    assert "right, 100% of the graph" in capsys.readouterr().out
    layers = json.loads((tmp_path / "reports/results.json").read_text())["tests"][0]["layers"]
    assert {step["status"] for step in layers["steps"]} == {"passed"}


def test_layers_are_off_unless_asked_for_on_the_cpu():
    assert run_here(TRANSFORMER.replace(layers=None), Precision.FP16, "cpu").layers is None


def test_an_unfit_model_gets_two_answers():
    case = Case("overflowing", zoo.overflowing(), [Sample("normal", {"x": seeded.normal("x", (4, 32))})], layers=True)
    result = run_here(case, Precision.FP16, "cpu")
    assert result.failed
    assert "node 'square'" in result.message
    assert result.layers.passed


def test_cutting_down_begins_with_the_nodes_of_the_wrong_step():
    case = TRANSFORMER
    wrong = on_cpu(with_weights(case.graph, "up1", FAULTS["scaled"]), INPUTS, "fp16")
    layers = judge_named(steps_of(case.graph, "fp16"), INPUTS, wrong.named)
    failure = CaseResult.ended(Status.WRONG_VALUES, "").replace(layers=layers)
    tried = []

    def run(smaller):
        tried.append([node.name for node in smaller.graph.graph])
        return failure if "up1" in tried[-1] else CaseResult()

    assert len(reduce(Trials(run), case, failure, math.inf).case.graph.graph) == 1
    assert tried[0] == ["up1"]


def test_the_gate_fails_a_test_that_is_no_longer_watched_and_none_that_newly_is():
    results = (run_here(TRANSFORMER.replace(layers=layers), Precision.FP16, "cpu") for layers in (False, True))
    plain, watched = (runs.run(make_entry("test", "passed", None, 1.0, result.as_json())) for result in results)
    assert gate.judge([plain], [watched], gate.Thresholds())["verdict"] == "passed"
    (finding,) = gate.judge([watched], [plain], gate.Thresholds())["findings"]
    assert finding["text"].startswith("no longer checks: kernels against the inputs of each kernel")


@pytest.mark.builder
def test_tensorrt_builds_a_watched_plan_that_names_the_nodes(tmp_path):
    builder = choice.open_builder(Cache(tmp_path))
    assert builder.why_no_debug_engine(TRANSFORMER.graph) is None
    plain, watched = (builder.compile(TRANSFORMER.graph, BuildOptions(Precision.FP32, debug=on)) for on in (0, 1))
    assert b"[ONNX Layer: softmax1]" in bytes(watched.data)
    assert watched.origin == "built"
    assert bytes(watched.data) != bytes(plain.data)


@pytest.mark.builder
def test_a_plan_that_is_built_apart_is_cached_as_any_other(tmp_path):
    builder = choice.open_builder(Cache(tmp_path))
    options = BuildOptions(Precision.FP32, debug=True)
    apart = builder.compile(TRANSFORMER.graph, dataclasses.replace(options, apart=True))
    assert apart.origin == "built"
    assert b"[ONNX Layer: softmax1]" in bytes(apart.data)
    again = builder.compile(TRANSFORMER.graph, options)
    assert (again.origin, bytes(again.data)) == ("cache", bytes(apart.data))


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16", "bf16"])
def test_a_real_engine_is_watched_by_default(precision, tmp_path):
    result = trtconform.run(zoo.saved(TRANSFORMER.model, tmp_path), precision)
    assert result.passed, str(result)
    assert result.layers.vouches
    assert len(result.builds) == 1


@pytest.mark.gpu
def test_a_plan_from_elsewhere_says_that_it_is_not_watched(tmp_path):
    plan = choice.open_builder().compile(TRANSFORMER.graph, BuildOptions(Precision.FP32))
    (tmp_path / "model.plan").write_bytes(plan.data)
    result = trtconform.run(TRANSFORMER.replace(engine=tmp_path / "model.plan", layers=None), "fp32")
    assert result.passed, str(result)
    assert "not judged kernel by kernel: a plan shows its inner tensors only if" in str(result)


@pytest.mark.gpu
@pytest.mark.parametrize(("gain", "status"), [(1.0, Status.PASSED), (1.03, Status.WRONG_VALUES)])
def test_a_plan_with_debug_tensors_is_judged_kernel_by_kernel(tmp_path, gain, status):
    typed = retype(zoo.cnn(gain), "fp16").graph
    plan = choice.open_builder().compile(typed, BuildOptions(Precision.FP16, debug=True))
    (tmp_path / "model.plan").write_bytes(plan.data)
    samples = [Sample("x", {"x": seeded.normal("x", (2, 3, 12, 12))})]
    result = trtconform.run(Case("cnn", zoo.cnn(), samples, engine=tmp_path / "model.plan", layers=True), "fp16")
    assert result.status == status, str(result)
    assert result.layers.share == 1 and len(result.layers.steps) > 1
    assert gain == 1 or "conv2" in result.layers.first_wrong.nodes


@pytest.mark.parametrize("name", recorded.RUNS)
def test_what_an_earlier_sample_showed_of_the_kernels_changes_no_verdict(name):
    case, precision, trace = recorded.load(name)
    inputs = case.samples[0].inputs
    seen = steps_of(case.graph, precision)
    assert judge_trace(seen, inputs, trace) == judge_trace(seen, inputs, trace) and seen.recognised
    for index, kernel in list(enumerate(trace.kernels))[::3]:
        scaled = {key: (array.astype(np.float32) * 1.03).astype(array.dtype) for key, array in kernel.tensors.items()}
        kernels = [*trace.kernels[:index], dataclasses.replace(kernel, tensors=scaled), *trace.kernels[index + 1 :]]
        faulty = dataclasses.replace(trace, kernels=kernels)
        assert judge_trace(seen, inputs, faulty) == judge_trace(steps_of(case.graph, precision), inputs, faulty)
