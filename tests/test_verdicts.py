import dataclasses
import functools
import pickle
import re

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper, numpy_helper
from scipy import special

from fixtures.attention.case import attention_case
from fixtures.proof.correct import correct_outputs
from fixtures.proof.subjects import DELICATE, HELD_OUT, Layers, score
from fixtures.proof.trial import Trial
from trtconform import Arithmetic, Case, Expected, GraphBuilder, Precision, Tolerance, judge, retype, seeded
from trtconform._util import tensors
from trtconform.backends.cpu.backend import open_engine
from trtconform.compare.assess import assess
from trtconform.errors import InputError
from trtconform.reference.expectation import expect

FP16 = Precision.FP16


def correct(case, inputs, precision=FP16):
    return open_engine(retype(case.model, precision, keep_fp32=case.keep_fp32).model, precision).run(inputs)


@functools.cache
def attention(form, precision=FP16):
    """A [320, 2, 128] output, with its expectation whole or as a sketch."""
    case = attention_case("small", 320)
    expectation = expect(case, case.samples[-1].inputs, precision)
    if form == "sketch":
        expectation = expectation.compact()
        assert expectation.outputs["output"].values is None
    return correct(case, case.samples[-1].inputs, precision)["output"], expectation


forms = pytest.mark.parametrize("form", ["whole", "sketch"])


@forms
@pytest.mark.parametrize(
    ("where", "pattern"),
    [
        (np.s_[80:160], "rank 1's shard: only indices 80 to 159 of axis 0 (sequence)"),
        (np.s_[304:], "the last block: only indices 304 to 319"),
        (np.s_[:, 1], "one batch row: only index 1 of axis 1 (batch)"),
        (np.s_[..., 64:96], "one head or column block, number 2 of 4"),
        (np.s_[:], "all values are 1.49"),
    ],
)
def test_a_failure_names_its_pattern(form, where, pattern):
    output, expectation = attention(form)
    wrong = output.copy()
    wrong[where] *= 1.5
    assert assess({"output": output}, expectation).headroom > 0.3
    assert f"pattern: {pattern}" in str(assess({"output": wrong}, expectation, ranks=4))


@forms
def test_swapped_shards_and_unwritten_outputs_are_recognised(form):
    output, expectation = attention(form)
    assert "came as [3, 0, 1, 2]" in str(assess({"output": np.roll(output, 80, 0)}, expectation, ranks=4))
    blank = np.concatenate([output[:-1], tensors.unwritten((1, 2, 128), output.dtype)])
    assert "never written: 256 of 81,920" in str(assess({"output": blank}, expectation))


@forms
def test_tf32_in_an_fp32_engine_is_recognised(form):
    verdict = assess({"output": attention("whole", Precision.TF32)[0]}, attention(form, Precision.FP32)[1])
    assert "TF32" in str(verdict) and not verdict


def test_a_failure_gives_the_excess_the_count_and_the_worst_element():
    output, expectation = attention("whole")
    wrong = output.copy()
    wrong[7, 1, 9] = 5
    verdict = assess({"output": wrong}, expectation)
    assert verdict.headroom < 0
    for part in ("is 15% off, where rounding explains 0.3%", "1 of 81,920 values", "at [7, 1, 9], got 5, expected "):
        assert part in str(verdict)


@given(st.integers(0, 319), st.integers(0, 1), st.integers(0, 127), st.sampled_from([np.nan, np.inf, 10.0]))
def test_a_sketch_depends_on_every_element(row, batch, column, value):
    output, expectation = attention("sketch")
    wrong = output.copy()
    wrong[row, batch, column] = value
    assert not assess({"output": wrong}, expectation)


def test_a_sketch_of_very_many_rows_groups_them():
    op, x = GraphBuilder("tall"), {"x": seeded.normal("tall", (120_001, 16))}
    op("Tanh", op.input("x", x["x"].shape), name="y")
    case = Case("tall", op.model({"y": x["x"].shape}))
    expectation, y = expect(case, x, FP16).compact(), correct(case, x)["y"]
    assert len(expectation.outputs["y"].sketch.projections) == 40_001
    assert assess({"y": y}, expectation)
    y[[70_000, 70_001]] = y[[70_001, 70_000]]
    assert not assess({"y": y}, expectation)


@forms
@pytest.mark.parametrize("precision", [FP16, Precision.BF16])
def test_torch_tensors_get_the_same_verdict(form, precision):
    output, expectation = attention(form, precision)
    for array in (output, np.roll(output, 1, 1)):
        tensor = torch.from_numpy(array.astype(np.float32)).to(getattr(torch, array.dtype.name))
        assert str(assess({"output": tensor}, expectation)) == str(assess({"output": array}, expectation))
        assert tensors.checksum(tensor) == tensors.checksum(array)


@forms
def test_two_engines_are_held_against_each_other(form):
    output, expectation = attention(form)
    assert assess({"output": output}, expectation, against={"output": output}).headroom == 1
    assert not assess({"output": output}, expectation, against={"output": output * 1.1})


def test_shape_type_and_names_must_match():
    output, expectation = attention("whole")
    for outputs, complaint in (
        ({"output": output[:1]}, "has shape (1, 2, 128), expected (320, 2, 128)"),
        ({"output": output.astype(np.float32)}, "has type float32, expected float16"),
        ({}, "is missing"),
        ({"output": output, "extra": output}, "'extra' is not an output"),
    ):
        verdict = assess(outputs, expectation)
        assert not verdict and complaint in str(verdict)
    assert assess({"output": np.asfortranarray(output.astype(">f2"))}, expectation)


def test_bf16_may_come_widened_but_not_more_exact():
    output, expectation = attention("whole", Precision.BF16)
    assert assess({"output": output.astype(np.float32)}, expectation)
    assert not assess({"output": attention("whole", Precision.FP32)[0]}, expectation)


def unary(kind, size, result_type=np.float32, shape=None, **attributes):
    op = GraphBuilder(kind)
    op(kind, op.input("x", size), name="y", **attributes)
    return op.model({"y": size if shape is None else shape}, {"y": result_type})


@pytest.mark.filterwarnings("error")
def test_nan_and_infinity_are_compared_by_position(tmp_path):
    onnx.save(unary("Log", [3]), path := tmp_path / "log.onnx")
    x = {"x": np.array([-1.0, 0.0, 1.0])}
    assert judge(path, x, {"y": np.array([np.nan, -np.inf, 0], np.float16)}).passed
    for wrong in (
        [0, -np.inf, 0],
        [np.nan, np.inf, 0],
        [np.nan, np.nan, 0],
        [np.nan, -np.inf, np.nan],
        [np.nan, -65504, 0],
    ):
        assert not judge(path, x, {"y": np.array(wrong, np.float16)}).passed


def test_an_exact_baseline_leaves_a_floor_of_a_rounding():
    x = seeded.normal("x", (8, 32)).astype(np.float16)
    assert judge(unary("Neg", x.shape), {"x": x}, {"y": -x}).headroom == 1
    nudged = -x
    nudged[3, 3] = np.nextafter(nudged[3, 3], np.float16(9))
    assert judge(unary("Neg", x.shape), {"x": x}, {"y": nudged})
    assert not judge(unary("Neg", x.shape), {"x": x}, {"y": x * np.float16(-1.005)})


def test_small_probabilities_are_judged_too():
    case, x = Case("softmax", unary("Softmax", [8, 500])), {"x": seeded.normal("logits", (8, 500), 3)}
    y = correct(case, x, Precision.BF16)["y"]
    assert judge(case.model, x, {"y": y}, "bf16")
    assert not judge(case.model, x, {"y": np.where(y < 1e-5, y + y, y)}, "bf16")


def test_large_logits_amplify_an_correct_truncation_without_an_alarm():
    net = Layers("logits")
    case = net.case(net.op("Softmax", net.op("Mul", net.linear(net.input(16, 512), 512, 200), 8.0), axis=-1), 2)
    assert Trial.of(case, 0, Precision.FP32).false_alarms() == {}


def test_empty_and_scalar_outputs():
    empty = judge(unary("Neg", [0, 3]), {"x": np.zeros((0, 3))}, {"y": np.zeros((0, 3), np.float16)})
    assert (empty.passed, empty.result) == (False, "not judged")
    assert "'y' is empty even in float64" in str(empty)
    undefined = judge(unary("Log", [2, 3]), {"x": -np.ones((2, 3))}, {"y": np.full((2, 3), np.nan, np.float16)})
    assert (undefined.passed, undefined.result) == (False, "not judged")
    zeros = judge(unary("Relu", [2, 3]), {"x": -np.ones((2, 3))}, {"y": np.zeros((2, 3), np.float16)})
    assert zeros.passed and "all zero" in str(zeros)
    assert judge(unary("Neg", []), {"x": np.float32(2)}, {"y": np.float16(-2)})
    assert "at [], got 3" in str(judge(unary("Neg", []), {"x": np.float32(2)}, {"y": np.float16(3)}))


def test_integers_and_booleans_are_exact():
    model, x = unary("Cast", [2], np.int64, to=onnx.TensorProto.INT64), {"x": np.array([1000.0, 0])}
    assert judge(model, x, {"y": np.array([1000, 0])})
    assert not judge(model, x, {"y": np.array([1001, 0])}, tolerances={"y": Tolerance(atol=5)})
    model = unary("IsNaN", [1], bool)
    assert judge(model, {"x": [np.nan]}, {"y": np.array([True])})
    assert not judge(model, {"x": [np.nan]}, {"y": tensors.unwritten((1,), np.dtype(bool))})


def test_indices_may_differ_only_where_values_tie():
    x = {"x": np.array([[0.5, 3.0, 3.0002, 2.8]], np.float32)}
    model = unary("ArgMax", [1, 4], np.int64, [1], axis=1, keepdims=0)
    assert [judge(model, x, {"y": np.array([index])}).passed for index in (1, 2, 3, -2, 9)] == [
        True,
        True,
        *[False] * 3,
    ]
    assert not judge(model, x, {"y": np.array([1])}, "fp32")

    op = GraphBuilder("top")
    op.nodes.append(onnx.helper.make_node("TopK", [op.input("x", [1, 4]), op.constant([2])], ["values", "y"]))
    model = op.model({"y": [1, 2]}, {"y": np.int64})
    assert [judge(model, x, {"y": np.array([each])}).passed for each in ([2, 1], [1, 2], [2, 2], [2, 3])] == [
        True,
        True,
        False,
        False,
    ]


def chain(*steps):
    op = GraphBuilder("chain")
    value = op.input("x", [64])
    for index, (kind, operand) in enumerate(steps):
        value = op(kind, value, op.constant(operand, f"c{index}"), name=f"step{index}")
    return Case("chain", op.model({value: [64]}))


@pytest.mark.parametrize(
    ("steps", "scale", "explanation"),
    [
        (
            [("Add", 1.0), ("Mul", 6e4), ("Div", 6e4)],
            1,
            "overflows in fp16. It starts at node 'step1' (Mul)",
        ),
        ([("Add", 4000.0), ("Sub", 4000.0)], 1, "It starts at node 'step0' (Add)"),
        ([("Mul", 1e-9), ("Mul", 1e4)], 1, "Constant 'c0' has values too small for fp16"),
        ([("Div", 1e6)], 1000, "Constant 'c0' is too large for fp16"),
        ([("Mul", 1e-4), ("Pow", 2.0), ("Pow", -0.1)], 1, "overflows in fp16. It starts at node 'step1' (Pow)"),
        ([("Pow", 8.0), ("Pow", -0.1)], 1, "'step1' (Pow), which takes values that are too close to 0 for fp16"),
        ([("Mul", 0.5)], 1e6, "Input 'x' is too large: fp16 ends at 65,504"),
    ],
)
def test_a_graph_that_fails_in_a_precision_never_passes_and_is_explained(steps, scale, explanation):
    case, x = chain(*steps), {"x": seeded.normal("x", (64,), scale)}
    verdict = judge(case.model, x, correct(case, x))
    assert not verdict and explanation in str(verdict)
    assert judge(case.model, x, correct(case, x, Precision.FP32), "fp32")


def test_a_constant_that_does_not_fit_is_named_inside_a_branch_and_once_for_all_outputs(tmp_path, command):
    factor = numpy_helper.from_array(np.float32(2**20), "factor")
    nodes = [
        helper.make_node("Constant", [], ["factor"], value=factor),
        helper.make_node("Div", ["large", "factor"], ["r"], "inner"),
    ]
    branch = helper.make_graph(nodes, "branch", [], [helper.make_tensor_value_info("r", 1, [64])])
    op = GraphBuilder("branching")
    op("Mul", op.input("x", [64]), 1000.0, name="large")
    chosen = op("If", op.input("flag", [], bool), then_branch=branch, else_branch=branch, name="y")
    onnx.save(op.model({chosen: [64], op("Neg", chosen, name="z"): [64]}), tmp_path / "model.onnx")
    code, said = command("check model.onnx --precision fp16 --no-build")
    assert code == 1 and said.count("is too large for fp16; it is used by node 'inner' (Div)") == 1
    assert "also:  No engine can get output 'z' right." in said


def test_the_ceiling_holds_however_wide_the_budget_is():
    output, expectation = attention("whole")
    expected = expectation.outputs["output"]
    noise = dataclasses.replace(expected.budget.noise, rows=expected.budget.noise.rows * 1e4)
    wide = dataclasses.replace(expected, budget=dataclasses.replace(expected.budget, noise=noise, elements=None))
    verdict = assess({"output": output[::-1]}, dataclasses.replace(expectation, outputs={"output": wide}))
    assert not verdict
    assert "no fp16 result passes above 3%. That comes from rounding." in str(verdict)


def test_explicit_tolerances_replace_the_budget():
    model, x, y = unary("Neg", [2]), {"x": np.array([1.0, 2.0])}, {"y": np.array([-1.0, -2.1], np.float16)}
    assert judge(model, x, y, tolerances={"y": Tolerance(rtol=0.06)})
    assert not judge(model, x, y, tolerances={"y": Tolerance(rtol=0.04)})
    with pytest.raises(InputError, match="tolerance for 'z'"):
        judge(model, x, y, tolerances={"z": Tolerance()})


@pytest.mark.parametrize(
    ("inputs", "complaint"),
    [
        ({"z": [1.0, 2.0]}, r"the graph takes \['x'\]"),
        ({"x": [1.0]}, r"has shape \(1,\)"),
        ({"x": ["a", "b"]}, "holds"),
    ],
)
def test_wrong_inputs_are_refused(inputs, complaint):
    with pytest.raises(InputError, match=complaint):
        judge(unary("Neg", [2]), inputs, {})


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (b"hello, world", "not an ONNX model"),
        (b"version https://git-lfs", "LFS"),
    ],
)
def test_a_file_that_is_no_model_is_refused(tmp_path, content, complaint):
    if content is not None:
        (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(InputError, match=complaint):
        judge(tmp_path / "m.onnx", {}, {})


def test_a_lucky_baseline_on_a_tiny_output_raises_no_false_alarm():
    case = score("score")
    for seed in range(30):
        inputs = {"input": seeded.normal(f"lucky/{seed}", (2, 256))}
        expectation = expect(case, inputs, FP16)
        fused = correct(case, {"input": inputs["input"].astype(np.float16)}, Precision.FP32)["output"].astype(
            np.float16
        )
        assert assess({"output": fused}, expectation), seed


@pytest.mark.slow
def test_the_score_on_graphs_that_were_not_calibrated_on():
    trials = [Trial.of(make(), 0, precision) for make in HELD_OUT.values() for precision in Precision]
    assert [alarm for trial in trials for alarm in trial.false_alarms().values()] == []
    faults = sum(len(trial.faults) for trial in trials)
    assert faults > 500
    assert sum(len(trial.missed()) for trial in trials) <= faults / 100


@pytest.mark.parametrize("name", DELICATE)
def test_sound_variants_of_delicate_graphs_pass(name):
    case = DELICATE[name]()
    inputs = case.samples[1].inputs
    for precision in (Precision.FP32, FP16, Precision.BF16):
        expectation = expect(case, inputs, precision)
        for _, output in correct_outputs(case, inputs, precision):
            assess({"output": output}, expectation).require(f"{name} in {precision}")


@pytest.mark.parametrize("precision", [Precision.FP32, FP16, Precision.BF16])
def test_gelu_may_be_computed_in_rounded_steps(precision):
    case = DELICATE["gelu-negative"]()
    inputs = case.samples[0].inputs

    def rounded(values):
        return values.astype(precision.dtype).astype(np.float64)

    x = rounded(rounded(inputs["input"]) - (np.arange(64.0) % 10)[:, None])
    stepwise = rounded(x * rounded(1 + rounded(special.erf(rounded(x / 2**0.5))))) / 2
    assert judge(case.model, inputs, {"output": stepwise.astype(precision.dtype)}, precision)


def test_the_tanh_of_a_gelu_after_a_product_may_be_the_gpus():
    op = GraphBuilder("tail", opset=20)
    weight = seeded.normal("weight", (256, 256), 1 / 16)
    op("Gelu", op("Sub", op("MatMul", op.input("x", [64, 256]), weight), 4.0), approximate="tanh", name="y")
    x = seeded.normal("x", (64, 256), 0.5)
    inner = x.astype(np.float64) @ weight - 4
    tanh = np.tanh((2 / np.pi) ** 0.5 * (inner + 0.044715 * inner**3))
    expected = Expected(op.model({"y": [64, 256]}), {"x": x}, "fp32")

    def with_error(size):
        return {"y": (inner / 2 * (1 + tanh * (1 + seeded.normal("error", tanh.shape, size)))).astype(np.float32)}

    assert expected.judge(with_error(6e-7))
    assert not expected.judge(with_error(6e-7), arithmetic=Arithmetic.ieee())
    assert not expected.judge(with_error(1e-5))


def test_a_small_sigmoid_is_no_fault_of_the_model():
    x = {"x": seeded.normal("x", (16, 64)) - 20}
    model = unary("Sigmoid", [16, 64])
    assert judge(model, x, {"y": special.expit(x["x"])}, "fp32")
    assert judge(model, x, open_engine(model, Precision.FP32).run(x), "fp32")
    assert judge(model, x, {"y": 0.5 + np.tanh(x["x"] / 2) / 2}, "fp32"), "TensorRT 8 computes it so, and gives 0"
    assert not judge(model, x, {"y": special.expit(x["x"] + 10)}, "fp32")


@pytest.mark.parametrize("precision", [Precision.FP32, FP16, Precision.BF16])
@pytest.mark.parametrize(("name", "small"), [("masked-logits", np.s_[20:, :28]), ("boxes-and-scores", np.s_[..., 4:])])
def test_large_values_do_not_hide_their_small_neighbours(name, small, precision):
    case = DELICATE[name]()
    output = correct(case, case.samples[0].inputs, precision)["output"]
    output[small] *= 1 + 32 * max(precision.roundoff, 1e-5)
    assert "far smaller than their neighbours" in str(
        judge(case.model, case.samples[0].inputs, {"output": output}, precision)
    )


def deep_mlp():
    net = Layers("deep")
    x = net.input(4, 256)
    for _ in range(12):
        inner = net.op("Gelu", net.linear(net.norm("LayerNormalization", x, 256), 256, 1024))
        x = net.op("Add", x, net.linear(inner, 1024, 256))
    return net.case(net.linear(x, 256, 2), 2)


def test_a_deep_fp32_model_allows_truncation_but_no_lower_precision():
    case = deep_mlp()
    inputs = case.samples[0].inputs
    expected = Expected(case.model, inputs, "fp32")
    truncated = {"output": dict(correct_outputs(case, inputs, Precision.FP32))["truncating accumulator"]}
    assert expected.judge(truncated)
    for lower in (Precision.TF32, FP16):
        assert not expected.judge({"output": correct(case, inputs, lower)["output"].astype(np.float32)})


@pytest.mark.parametrize(
    ("precision", "variant"), [(FP16, "fp16 accumulator"), (Precision.FP32, "truncating accumulator")]
)
def test_an_accumulator_is_allowed_only_to_an_arithmetic_that_has_it(precision, variant):
    net = Layers("long")
    case = net.case(net.linear(net.input(8, 4096), 4096, 32), 2)
    outputs = dict(correct_outputs(case, case.samples[0].inputs, precision))
    expected = pickle.loads(pickle.dumps(Expected(case.model, case.samples[0].inputs, precision)))
    assert expected.judge({"output": outputs[variant]})
    assert not expected.judge({"output": outputs[variant]}, arithmetic=Arithmetic.ieee())
    assert expected.judge({"output": outputs["summed in sequence"]}, arithmetic=Arithmetic.ieee())


@forms
@pytest.mark.parametrize(
    ("change", "pattern"),
    [
        (lambda y: y + 0.5, r"all values are too large by 0\.(5|499)"),
        (lambda y: -y, r"all values are -(1|0\.999)\S* times what they should be$"),
        (lambda y: 2 * y - 1, r"all values are (2|1\.99)\S* times what they should be, minus (1|0\.99)"),
        (lambda y: y * np.abs(y) * 30, None),
        (lambda y: np.maximum(y, 0), None),
    ],
)
def test_a_scale_or_an_offset_is_named_only_if_it_explains_everything(form, change, pattern):
    output, expectation = attention(form)
    text = str(assess({"output": change(output)}, expectation))
    assert "rounding explains" in text
    assert re.search(pattern, text) if pattern else "all values" not in text


def test_an_overflow_is_not_blamed_on_a_mask_that_was_harmless():
    op = GraphBuilder("decoder")
    x = op.input("x", [16, 16])
    mask = op("Where", np.tri(16, dtype=bool), 0.0, op.constant(np.finfo(np.float32).min, "fill"))
    for layer in range(2):
        squares = op("Pow", x, 2.0, name=f"squares{layer}")
        normal = op("Div", x, op("Sqrt", op("ReduceMean", squares, [-1])))
        x = op("Add", x, op("Mul", op("MatMul", op("Softmax", op("Add", normal, mask)), normal), 1000.0))
    inputs = {"x": seeded.normal("x", (16, 16))}
    text = str(judge(op.model({x: [16, 16]}), inputs, {x: np.zeros((16, 16), np.float16)}))
    assert "It starts at node 'squares1' (Pow), whose result should reach" in text


def test_the_baseline_rounds_after_slices_whose_axes_are_declared():
    """torch's dynamo exporter declares every weight, and rotary embeddings join two such slices."""
    op = GraphBuilder("rotary")
    x = op("Reshape", op.input("x", [64]), [1, 64])
    axes = op.constant([1], "axes")
    joined = op("Concat", op("Slice", x, [32], [64], axes), op("Slice", x, [0], [32], axes), axis=1)
    op("Mul", op("Mul", joined, 6e4, name="large"), 1e-4, name="y")
    model = op.model({"y": [1, 64]})
    model.graph.value_info.append(onnx.helper.make_tensor_value_info(axes, onnx.TensorProto.INT64, [1]))
    verdict = judge(model, {"x": seeded.normal("x", (64,))}, {"y": np.zeros((1, 64), np.float16)})
    assert "It starts at node 'large'" in str(verdict)


def test_the_gpus_tanh_is_allowed_after_an_fp32_product():
    case = DELICATE["tanh-k32"]()
    expected = Expected(case.model, case.samples[0].inputs, "fp32")
    exact = expected.values["output"]
    approximate, coarse = (
        {"output": (exact * (1 + seeded.normal("tanh", exact.shape, size))).astype(np.float32)}
        for size in (4.3e-6, 4e-5)
    )
    assert expected.judge(approximate)
    assert not expected.judge(approximate, arithmetic=Arithmetic.ieee())
    assert not expected.judge(coarse)
