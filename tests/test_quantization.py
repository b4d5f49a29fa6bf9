"""fp8, int8 and int4: making them, judging them, and what they cost."""

import json
import math

import ml_dtypes
import numpy as np
import onnx
import pytest
import zoo
from hypothesis import given
from hypothesis import strategies as st
from runs import entry, run, without_checklist
from scipy import special

import trtconform
from fixtures import quantized as workloads
from trtconform import Case, GraphBuilder, Precision, Sample, Status, Subject, seeded
from trtconform.backends.cpu.backend import open_engine
from trtconform.cli.main import main
from trtconform.compare import similarity
from trtconform.errors import InputError
from trtconform.graph import qdq, walk
from trtconform.graph.loading import load_graph
from trtconform.model.loss import Loss, OutputLoss
from trtconform.model.precision import QUANTIZED_PRECISIONS
from trtconform.model.result import BUILD_ONLY
from trtconform.prepare.quantizing import quantized
from trtconform.reference.expectation import expect
from trtconform.reference.goldens.store import GoldenFile
from trtconform.reference.oracle.evaluate import evaluate
from trtconform.runner.fp32_search import in_precision
from trtconform.runner.worker import run_here
from trtconform.tools.fuzz.recipes import generate, realize

X = {"x": seeded.normal("quantization/x", (32, 64))}
FP8 = ml_dtypes.float8_e4m3fn


def weight(name, columns=64):
    return seeded.normal(f"quantization/{name}", (64, columns), 1 / 8)


def two_layers(outlier=1.0):
    """The second product reads a tensor whose first column is `outlier` times as large as the others."""
    op = GraphBuilder("two", 17)
    x = op.input("x", ["rows", 64])
    sizes = np.array([outlier] + [1.0] * 63, np.float32)
    hidden = op("Mul", op("Add", op("MatMul", x, weight("first"), name="first"), x, name="residual"), sizes)
    op("Gemm", hidden, (weight("second", 16) / sizes[:, None]).T, np.ones(16), transB=1, name="logits")
    return op.model({"logits": ["rows", 16]})


def case_of(model, **fields):
    return Case("two", model, [Sample("only", X)], **fields)


def one_product(stored=np.int8, quantize=1.0, dequantize=1.0, *, dropped=False, float_output=False):
    op = GraphBuilder("one", 21)
    x = op.input("x", [32, 64])
    scale = 3 / (127 if stored == np.int8 else 448)
    zero = np.zeros((), stored)
    steps = op("QuantizeLinear", x, scale * quantize, zero)
    op("MatMul", x if dropped else op("DequantizeLinear", steps, scale * dequantize, zero), weight("first"), name="y")
    if float_output:
        op("MatMul", op("Tanh", x), weight("second"), name="other")
    return op.model(dict.fromkeys(["y", "other"] if float_output else ["y"], (32, 64)))


def test_listing_the_precisions_asks_for_no_quantized_one():
    assert list(Precision) == ["fp32", "tf32", "fp16", "bf16"]
    assert Precision.parse(" INT8").dtype == np.float16


@pytest.mark.parametrize("precision", QUANTIZED_PRECISIONS)
def test_a_float_model_gets_the_form_that_tensorrt_fuses(precision):
    case = quantized(case_of(two_layers()), precision)
    onnx.checker.check_model(case.model, full_check=True)
    nodes = {node.name: node for node in case.graph.graph}
    for name in ("first", "logits"):
        activation, dequantize = (value.producer() for value in nodes[name].inputs[:2])
        steps, scale = (value.const_value.numpy() for value in dequantize.inputs)
        assert steps.dtype == qdq.STORED[precision]
        assert (scale > 0).all()
        assert (scale.astype(np.float16) == scale).all()
        assert (getattr(activation, "op_type", None) == "DequantizeLinear") == (precision != "int4")
    assert "x" in map(walk.name_of, nodes["residual"].inputs)
    assert quantized(case, precision) is case


def test_activations_are_calibrated_on_all_samples():
    samples = [Sample("large", {"x": 10 * X["x"]}), Sample("small", X)]
    graph = quantized(Case("two", two_layers(), samples), Precision.INT8).graph.graph
    covered = 127 * graph.initializers["x/scale"].const_value.numpy()
    assert 1 <= covered / np.abs(10 * X["x"]).max() < 1.04


def test_a_product_that_is_kept_in_fp32_is_not_quantized():
    case = quantized(case_of(two_layers(), keep_fp32=["Gemm"]), Precision.INT8)
    assert "1 of its 2 products" in case.notes[0]


@pytest.mark.parametrize(
    ("case", "precision", "words"),
    [
        (Case("two", two_layers()), "int8", "without samples"),
        (case_of(one_product()), "fp8", "came quantized to int8"),
        (case_of(two_layers(), engine="model.plan"), "fp8", "scales of its own"),
        (Case("two", two_layers(), [Sample("bad", {"x": X["x"] * np.inf})]), "fp8", "not finite"),
        (workloads.convolution_case(), "int4", "has no MatMul or Gemm"),
    ],
)
def test_what_cannot_be_quantized_is_refused(case, precision, words):
    with pytest.raises(InputError, match=words):
        quantized(case, Precision(precision))


def test_the_loss_is_that_of_the_graph_and_names_the_layer_with_the_outlier():
    case = case_of(two_layers(outlier=200))
    result = run_here(case, Precision.INT8, "cpu")
    actual = evaluate(in_precision(case, Precision.INT8).graph, X).values["logits"]
    expected = evaluate(case.graph, X).values["logits"]
    (loss,) = result.loss.outputs
    assert loss.error == pytest.approx(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
    assert loss.top1 == np.mean(actual.argmax(1) == expected.argmax(1))
    assert loss.error > 0.25
    assert result.passed
    assert [layer.node for layer in result.loss.layers] == ["logits", "first"]
    assert result.loss.layers[1].error < 0.02
    assert Loss.from_json(result.as_json()["loss"]).outputs[0].error == pytest.approx(loss.error, rel=1e-4)


def test_a_model_that_came_quantized_fails_by_its_loss_and_not_by_its_engine():
    parent = two_layers(outlier=200)
    model = quantized(case_of(parent), Precision.INT8).model
    result = run_here(case_of(model, against=parent), Precision.FP32, "cpu")
    assert result.status == Status.EXCESSIVE_LOSS
    assert [check.subject for check in result.checks if not check.passed] == [Subject.LOSS]
    assert run_here(case_of(model, against=parent, max_loss=2), Precision.FP32, "cpu").passed


def test_check_shows_both_answers(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    path = zoo.saved(two_layers(), tmp_path)
    np.savez("x.npz", **X)
    command = ["check", str(path), "--inputs", "x.npz", "--backend", "cpu", "--no-build", "--max-loss", "0.05"]
    assert main([*command, "--precision", "int8,int4"]) == 1
    rows = {line.split()[0]: line for line in reversed(capsys.readouterr().out.splitlines()) if line}
    assert "passed" in rows["int8"]
    assert "passed" in rows["int4"]
    assert "is above 0.05" in rows["int4"]
    assert "top-1 agreement" in rows["output"]
    assert main([*command, "--precision", "fp16"]) == 2


@pytest.mark.parametrize(
    ("before", "after", "code"),
    [(0.1, 0.105, 0), (0.1, 0.05, 0), (0.1, 0.12, 1), (0.1, math.inf, 1), (0.1, None, 1), (None, 0.1, 0)],
)
def test_the_gate_fails_a_loss_that_grew(before, after, code, tmp_path):
    for name, error in (("before", before), ("after", after)):
        loss = error and Loss((OutputLoss("y", error, 1.0),)).as_json()
        (tmp_path / name).write_text(json.dumps(run(without_checklist(entry(loss=loss)))))
    assert main(["gate", str(tmp_path / "before"), str(tmp_path / "after")]) == code


@pytest.mark.parametrize("stored", [np.int8, FP8])
@pytest.mark.parametrize("fault", [{}, {"quantize": 1.05, "dequantize": 1.05}, {"dequantize": 1.05}, {"dropped": True}])
def test_outputs_alone_show_a_wrong_scale_and_a_dropped_pair(stored, fault):
    outputs = open_engine(trtconform.retype(one_product(stored, **fault), "fp16").graph, Precision.FP16).run(X)
    assert trtconform.judge(one_product(stored), X, outputs, "fp16").passed == (not fault)


def stored_weight(*, axis=1, block_size=0, stored=np.int8):
    op = GraphBuilder("stored", 21)
    x = op("DequantizeLinear", op("QuantizeLinear", op.input("x", [32, 64]), 0.02, np.int8(0)), 0.02, np.int8(0))
    steps = (seeded.integers("quantization/steps", (64, 64), 15) - 7).astype(stored)
    scale = 0.02 + 0.002 * seeded.integers("quantization/scale", (4, 64), 4).astype(np.float32)
    scale = scale[:: 4 * block_size // 64] if block_size else scale[0]
    op("MatMul", x, op("DequantizeLinear", steps, scale, axis=axis, block_size=block_size), name="y")
    return op.model({"y": [32, 64]})


def test_outputs_alone_show_a_wrong_axis_a_wrong_block_and_missing_saturation():
    def passes(model, engine, inputs=X):
        return trtconform.judge(model, X, open_engine(engine, Precision.FP32).run(inputs), "fp32").passed

    in_blocks = {"axis": 0, "stored": ml_dtypes.int4}
    assert passes(stored_weight(), stored_weight())
    assert not passes(stored_weight(), stored_weight(axis=0))
    assert not passes(stored_weight(block_size=16, **in_blocks), stored_weight(block_size=32, **in_blocks))
    assert not passes(stored_weight(), stored_weight(), {"x": np.maximum(X["x"], -127 * 0.02)})  # and not at -128


def test_a_pair_leaves_the_budget_of_an_output_that_does_not_depend_on_it():
    with_pair = load_graph(one_product(float_output=True))
    without = load_graph(one_product(float_output=True, dropped=True))
    without.graph.remove(without.graph[0], safe=True)
    ours, theirs = (expect(Case("one", model), X, Precision.FP16).outputs for model in (with_pair, without))
    assert ours["y"].budget.ceiling
    assert ours["other"].budget.ceiling is None
    np.testing.assert_array_equal(ours["other"].budget.noise.rows, theirs["other"].budget.noise.rows)


def test_a_graph_in_which_levels_change_without_end_is_judged_by_its_kernels():
    op = GraphBuilder("chaotic")
    x = op.input("x", [32, 64])
    for layer in range(8):
        x = op("Sin", op("MatMul", x, 4 * weight(layer)))
    case = case_of(op.model({x: [32, 64]}), layers=None)
    result = run_here(case, Precision.INT8, "cpu")
    assert max(check.error or 0 for check in result.checks) > 0.7
    assert result.passed, str(result)
    assert "only --layers can judge it" in run_here(case.replace(layers=False), Precision.INT8, "cpu").message


def test_a_float_model_is_not_judged_as_a_quantized_one():
    with pytest.raises(InputError, match="no Q/DQ"):
        trtconform.Expected(two_layers(), X, "int8")


@pytest.mark.parametrize(("prefix", "stored", "largest"), [("TRT_FP8", FP8, 448), ("TRT_INT4", ml_dtypes.int4, 7)])
def test_modelopts_operators_compute_what_onnxs_do(prefix, stored, largest):
    op = GraphBuilder("modelopt", 17)
    scale = np.float32(2 / largest)
    op(
        f"{prefix}DequantizeLinear",
        op(f"{prefix}QuantizeLinear", op.input("x", [32, 64]), scale, name="q"),
        scale,
        name="y",
    )
    model = op.model({"y": [32, 64]})
    model.opset_import.add(domain="trt", version=1)
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("q", onnx.TensorProto.UINT8, None))
    for node in model.graph.node:
        node.domain = "trt"
    steps = X["x"].astype(np.float64) / scale
    steps = np.clip(steps, -448, 448).astype(FP8) if stored == FP8 else np.clip(np.rint(steps), -8, 7)
    np.testing.assert_array_equal(evaluate(model, X).values["y"], steps.astype(np.float64) * scale)
    assert run_here(case_of(model), Precision.FP32, "cpu").passed


@pytest.mark.builder
def test_a_format_that_needs_blackwell_is_built_and_not_judged():
    case = workloads.blackwell_case("nvfp4")
    assert run_here(case, Precision.FP16, BUILD_ONLY).status == Status.BUILT
    result = run_here(case, Precision.FP16, "cpu")
    assert result.status == Status.NOT_JUDGED
    assert "Blackwell" in result.message


@pytest.mark.parametrize("precision", QUANTIZED_PRECISIONS)
def test_the_shipped_goldens_are_those_of_the_graphs_that_are_made_here(precision, trtconform_golden_dir):
    cases = [workloads.product_case(), workloads.mlp_case()]
    if precision != "int4":
        cases += [workloads.convolution_case(), workloads.attention_case(precision)]
    for case in (in_precision(case, precision) for case in cases):
        for sample in case.samples:
            assert GoldenFile(trtconform_golden_dir, case, sample, precision).load().unstable is None


@pytest.mark.parametrize("precision", QUANTIZED_PRECISIONS)
def test_the_hunt_draws_sound_quantized_graphs(precision):
    for trial in range(3):
        recipe = generate(1, trial, [precision], [1])
        case = realize(recipe)[1]
        assert quantized(case, precision) is case
        assert run_here(case, recipe.precision, "cpu").passed, recipe


@given(st.integers(0, 1000), st.floats(0, 3))
def test_the_measures_are_scipys_and_ignore_a_shift_of_the_logits(seed, noise):
    expected, other = np.random.default_rng(seed).normal(size=(2, 5, 7))
    actual = expected + noise * other
    wanted = special.rel_entr(special.softmax(expected, -1), special.softmax(actual, -1)).sum(-1)
    np.testing.assert_allclose(similarity.kl_divergence(actual + 100, expected), wanted, atol=1e-10)
    assert similarity.cosine(3 * expected, expected) == pytest.approx(1)
    assert similarity.relative_error(1.5 * expected, expected) == pytest.approx(0.5)


def test_the_measures_take_masked_logits_and_never_forgive_a_nan():
    expected = np.array([[0, 1, -np.inf], [0, 1, 2]])
    actual = np.array([[0, 1, -np.inf], [0, 1, np.nan]])
    assert similarity.kl_divergence(actual, expected).tolist() == [0, math.inf]
    assert similarity.same_top1(actual, expected).tolist() == [True, False]
    assert similarity.relative_error(actual, expected) == math.inf
