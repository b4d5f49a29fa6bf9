"""Our own conversion to a half type is never the cause of a failure, and the advice for a model that is unfit works."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnxruntime.quantization import quantize_dynamic

import trtconform
from trtconform import Case, GraphBuilder, Precision, Sample, retype, seeded
from trtconform.graph.loading import load_graph
from trtconform.reference.oracle.evaluate import evaluate
from trtconform.runner.worker import run_here

FREQUENCIES = np.float32(1e-4 ** (np.arange(16) / 16))
IMAGE = seeded.normal("image", (1, 4, 8, 640))


def timestep(dtype):
    op = GraphBuilder("timestep", opset=17)
    column = op("Cast", op("Unsqueeze", op.input("t", [2], dtype), [1]), to=TensorProto.FLOAT)
    wave = op("Sin", op("Mul", column, FREQUENCIES, name="angles"), name="wave")
    op("MatMul", wave, seeded.normal("w", (16, 16)), name="y")
    return op.model({"y": [2, 16]}), {"t": np.array([981.3, 733.7]).astype(dtype)}, "angles"


def rotary():
    op = GraphBuilder("rotary", opset=17)
    positions = op("Cast", op.input("positions", [1, 1, 8], np.int64), to=TensorProto.FLOAT)
    angles = op("MatMul", FREQUENCIES.reshape(1, 16, 1), positions, name="angles")
    op("Mul", op.input("x", [1, 16, 8]), op("Cos", angles), name="y")
    inputs = {"positions": 4001 + np.arange(8).reshape(1, 1, 8), "x": seeded.normal("x", (1, 16, 8))}
    return op.model({"y": [1, 16, 8]}), inputs, "angles"


def warp(grid_type=np.float32):
    op = GraphBuilder("warp", opset=17)
    x = op.input("x", IMAGE.shape)
    flow = op("Transpose", op("Conv", x, seeded.normal("w", (2, 4, 1, 1), 1e-3)), perm=[0, 2, 3, 1])
    base = np.stack(np.meshgrid(np.linspace(-1, 1, 640), np.linspace(-1, 1, 8)), -1).astype(grid_type)
    flow = op("Cast", flow, to=onnx.helper.np_dtype_to_tensor_dtype(base.dtype))
    op.nodes.append(onnx.helper.make_node("Constant", [], ["base"], value=onnx.numpy_helper.from_array(base)))
    op("GridSample", x, op("Add", flow, "base"), name="y")
    return op.model({"y": IMAGE.shape}), {"x": IMAGE}, "sampling positions"


def batch_norm():
    """Even the convolution's results do not fit fp16. Any builder folds the two into one."""
    op = GraphBuilder("normed", opset=17)
    large = op("Conv", op.input("x", IMAGE.shape), seeded.normal("w", (4, 4, 1, 1), 2e4))
    ones = np.ones(4, np.float32)
    op("Relu", op("BatchNormalization", large, ones, ones / 2, ones, 1.6e9 * ones), name="y")
    return op.model({"y": IMAGE.shape}), {"x": IMAGE}, "batch statistics"


SENSITIVE = {
    "float timestep": lambda: timestep(np.float32),
    "integer timestep": lambda: timestep(np.int64),
    "rotary": rotary,
    "warp": warp,
    "float64 grid": lambda: warp(np.float64),
    "batch norm": batch_norm,
}


@pytest.mark.parametrize("kind", SENSITIVE)
def test_what_a_half_type_would_ruin_stays_in_fp32_and_is_named(command, kind):
    model, inputs, reason = SENSITIVE[kind]()
    onnx.save(model, "model.onnx")
    np.savez("in", **inputs)
    code, said = command("check model.onnx --inputs in.npz --precision fp16")
    assert code == 0 and f"stayed in fp32 for {reason}" in said, said
    test = json.loads(Path("reports/results.json").read_text())["tests"][0]
    assert max(check["error"] or 0 for check in test["checks"]) < 1e-3
    assert list(test["builds"][0]["kept_fp32"]) == [reason]
    assert retype(model, "fp16").model.graph.output[0].type.tensor_type.elem_type == TensorProto.FLOAT16


def test_auto_also_serves_a_picture_that_is_not_square(command):
    """The scale is 1 for a square, and overflows for any other picture."""
    op = GraphBuilder("oblong", opset=17)
    x = op.input("x", [1, 3, "height", "width"])
    sides = op("Cast", op("Shape", x), to=TensorProto.FLOAT)
    difference = op("Abs", op("Sub", op("Gather", sides, np.int64(2)), op("Gather", sides, np.int64(3))))
    scale = op("Add", op("Mul", op("Sign", difference), 3e4), 1.0)
    op("Div", op("Mul", op("Mul", x, 100.0), scale), scale, name="y")
    onnx.save(op.model({"y": [1, 3, "height", "width"]}), "model.onnx")
    line = "check model.onnx --precision fp16 --no-build"
    code, said = command(line)
    assert code == 1 and "the sample wide" in said and "add --keep-fp32 auto" in said, said
    code, said = command(f"{line} --keep-fp32 auto")
    assert code == 0 and "for overflow" in said, said


def save_dynamically_quantized():
    """Its integer sums are far beyond fp16's range."""
    op = GraphBuilder("dynamic", opset=17)
    weights = abs(seeded.normal("w", (4, 4, 3, 3), 0.1))
    features = op("Conv", op.input("x", [1, 4, 8, 66]), weights, np.full(4, 30, np.float32))
    op("MatMul", op("Relu", features, name="after"), abs(seeded.normal("v", (64, 16), 0.1)), name="y")
    onnx.save(op.model({"y": [1, 4, 6, 16]}), "float.onnx")
    quantize_dynamic("float.onnx", "model.onnx")


def test_the_sums_of_a_dynamically_quantized_model_are_scaled_in_fp32(command):
    save_dynamically_quantized()
    code, said = command("check model.onnx --precision fp16 --no-build")
    assert code == 0 and "stayed in fp32 for integer sums" in said, said
    assert "after" not in retype("model.onnx", "fp16").kept["integer sums"]


@pytest.mark.builder
def test_the_refusal_of_a_dynamically_quantized_model_is_explained(command):
    save_dynamically_quantized()
    code, said = command("check model.onnx --precision fp16")
    assert code == 1 and "known: dynamic_quantization" in said, said


def test_a_loop_that_goes_wrong_is_not_run_again_for_each_tensor_that_it_reads(monkeypatch):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        looped (float[8, 64] x) => (float[8, 64] y) <int64 steps = {2}, float large = {4000}> {
            y = Loop <body = step (int64 i, bool going, float[8, 64] state) => (bool goes, float[8, 64] next) {
                goes = Identity(going)
                shifted = Add(state, large)
                next = Sub(shifted, large)
            }> (steps, "", x)
        }""")
    monkeypatch.setattr("trtconform.reference.error_source.Oracle", None)
    result = run_here(Case("looped", model, [Sample("x", {"x": X})]), Precision.FP16, "cpu")
    assert "(Loop), whose result is" in result.message


def test_a_sine_of_activations_is_converted():
    op = GraphBuilder("snake")
    embedded = op("Gather", seeded.normal("table", (9, 16)), op.input("ids", [4], np.int64))
    op("Add", op("Sin", op("Mul", embedded, 2.0)), op("Sin", op("Mul", op.input("x", [4, 16]), 2.0)), name="y")
    assert retype(op.model({"y": [4, 16]}), "fp16").kept == {}


@pytest.mark.parametrize("half_angles", [False, True])
def test_an_engine_of_anothers_may_have_the_angles_in_either_type(half_angles):
    model, _, _ = timestep(np.float32)
    t = np.float32([17.3, 29.7])
    kind = np.float16 if half_angles else np.float32
    wave = np.sin(np.float32(t.astype(kind)[:, None] * FREQUENCIES.astype(kind))).astype(np.float16)
    y = np.float16(np.float32(wave) @ seeded.normal("w", (16, 16)))
    expected = trtconform.Expected(model, {"t": t}, "fp16")
    assert [expected.judge({"y": y * np.float16(gain)}).passed for gain in (1, 1.05)] == [True, False]


def chain(*steps):
    op = GraphBuilder("chain")
    x = op.input("x", [8, 64])
    for number, (operator, *constants) in enumerate(steps):
        x = op(operator, x, *constants, name=f"{operator.lower()}{number}")
    op("Identity", x, name="y")
    return op.model({"y": [8, 64]})


X = seeded.normal("x", (8, 64))
UNFIT = {
    "an angle": (chain(("Mul", 981.0), ("Cos",)), X, "It starts at node 'mul0' (Mul), whose result reaches"),
    "a cancellation": (chain(("Add", 4000.0), ("Sub", 4000.0)), X, "node 'add0' (Add), whose result reaches 4,003"),
    "a coarse input": (chain(("Sub", 4000.0)), X + 4000, "the input 'x', which reaches 4,003, where the values of"),
    "a large input": (chain(("Mul", 1e-3)), X * 1e6, "Input 'x' is too large"),
    "a large output": (chain(("Mul", 1e3), ("Mul", 1e3)), X, "node 'mul1' (Mul), whose result should reach"),
    "many roundings": (
        chain(("Mul", 40.0), *[("Mul", 1.1), ("Mul", 0.91)] * 24, ("Cos",)),
        X,
        "Earlier nodes make the error, and it grows until the result of node 'cos49' (Cos) is",
    ),
    "a small output": (chain(("Mul", 1e-3), ("Mul", 2e-4)), X, "It starts at node 'mul1' (Mul), whose result is"),
    "most rows": (
        chain(("Add", 60.0), ("Sub", 60.0), ("Mul", np.float32([1e3, *[1] * 7])[:, None])),
        X * np.float32([1, *[0.05] * 7])[:, None] * 3,
        "loses too much accuracy",
    ),
}


@pytest.mark.parametrize("kind", UNFIT)
def test_the_advice_names_where_the_error_is_made_and_following_it_works(command, kind):
    model, x, words = UNFIT[kind]
    onnx.save(model, "model.onnx")
    np.save("x", x)
    line = "check model.onnx --inputs x.npy --precision fp16 --no-build"
    code, said = command(line)
    assert code == 1 and words in said and "add --keep-fp32 auto" in said, said
    code, said = command(f"{line} --keep-fp32 auto")
    assert code == 0, said
    printed = json.loads(re.search(r"keep_fp32 = (\[.*\])", said)[1])
    assert run_here(Case("m", model, [Sample("x", {"x": x})], keep_fp32=printed), Precision.FP16, "cpu").passed


@pytest.mark.parametrize(
    ("change", "words"),
    [(lambda y: np.where(y > 0.9, np.nan, y), "has NaN"), (lambda y: -3 * y, "is 400% off, where rounding gives")],
    ids=["NaN", "gross"],
)
def test_a_fault_is_named_where_the_model_is_unfit_too(change, words):
    model = UNFIT["an angle"][0]
    y = np.cos(np.float32(np.float16(X) * np.float16(981)))
    expected = trtconform.Expected(model, {"x": X}, "fp16")
    assert "No engine can" in str(expected.judge({"y": np.float16(y)}))
    verdict = expected.judge({"y": np.float16(change(y))})
    assert words in str(verdict) and "besides, the model loses too much" in str(verdict)
    assert not verdict.outputs[0].by_rounding


def mask(foreground):
    op = GraphBuilder("mask")
    op("Sigmoid", op("Mul", op.input("x", [1, 1, 64, 64]), 3.0), name="y")
    x = seeded.normal("logits", (1, 1, 64, 64)) / 3 - 6
    x[0, 0, 20:30, 10:50] += foreground
    return op.model({"y": [1, 1, 64, 64]}), {"x": x}


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("foreground", [0, 8], ids=["blank", "with an object"])
def test_a_mask_that_is_mostly_background_is_fit_and_a_speck_in_it_fails(precision, foreground):
    model, inputs = mask(foreground)
    assert run_here(Case("mask", model, [Sample("one", inputs)]), Precision(precision), "cpu").passed
    y = evaluate(load_graph(model), inputs).values["y"].astype(np.float32)
    expected = trtconform.Expected(model, inputs, precision)
    assert expected.judge({"y": y})
    y[0, 0, 50, 50] = 0.05
    assert not expected.judge({"y": y})


def test_tiny_values_that_are_no_probabilities_do_underflow():
    result = run_here(
        Case("tiny", chain(("Abs",), ("Mul", 1e-4), ("Mul", 1e-4)), [Sample("x", {"x": X})]), Precision.FP16, "cpu"
    )
    assert "loses too much accuracy" in result.message


@pytest.mark.parametrize(
    "attributes", [{"strides": [4]}, {"strides": [4], "dilations": [2]}, {"strides": [3], "group": 2}, {}], ids=str
)
def test_a_transposed_convolution_has_as_many_terms_as_meet_in_one_result(attributes):
    op = GraphBuilder("upsampling")
    op("ConvTranspose", op.input("x", [1, 6, 40]), np.ones((6, 1, 10), np.float32), name="y", **attributes)
    found = evaluate(load_graph(op.model({"y": [1, "c", "n"]})), {"x": np.ones((1, 6, 40), np.float32)})
    assert found.summation.longest_product == found.values["y"].max()
