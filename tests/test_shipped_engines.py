"""What users bring of a weakly typed engine: its outputs, its calibration cache, its trtexec line."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
import stored_jobs
import torch
import zoo
from onnx import numpy_helper
from torch.nn import functional

import trtconform
from trtconform import BuilderSettings, GraphBuilder, Precision, seeded
from trtconform.errors import InputError
from trtconform.graph import calibration_cache
from trtconform.sources.spec import CaseSpec
from trtconform.sources.trtexec import with_trtexec
from trtconform.target.archive import Archive

CACHE = Archive(stored_jobs.FOLDER / "cnn/tensorrt8/int8.zip")[0]["calibration_cache"]
"""What TensorRT 8.5.3 wrote for `zoo.cnn`."""
X = seeded.normal("a", (2, 3, 12, 12))


def weights(model):
    return [torch.tensor(numpy_helper.to_array(tensor)) for tensor in model.graph.initializer]


def normalized_in(half, x):
    """As an engine computes `zoo.normalized` that keeps the normalization in fp32."""
    x = torch.tensor(x)
    unit = x / (x * x).mean(-1, keepdim=True).sqrt()
    return (unit.to(half) @ weights(zoo.normalized())[0].to(half)).float().numpy()


@pytest.mark.parametrize("scale", [400, 1e5], ids=["squares overflow", "inputs overflow"])
@pytest.mark.parametrize(("gain", "passes"), [(1, True), (1.05, False), (0.95, False)])
def test_fp16_outputs_may_come_from_layers_in_fp32(scale, gain, passes):
    x = seeded.normal("x", (8, 64), scale)
    verdict = trtconform.judge(zoo.normalized(), {"x": x}, {"y": normalized_in(torch.half, x) * gain}, "fp16")
    assert verdict.passed == passes, str(verdict)
    assert passes or "times what they should be" in str(verdict)


def test_outputs_that_did_overflow_are_told_where():
    x = seeded.normal("x", (8, 64), 400)
    verdict = trtconform.judge(zoo.normalized(), {"x": x}, {"y": np.zeros((8, 32), np.float32)}, "fp16")
    assert not verdict.passed and "overflows" in str(verdict) and "'squares'" in str(verdict)


def test_a_cache_of_tensorrts_is_read():
    scales = calibration_cache.scales(CACHE)
    assert {"x", "relu1", "y"} <= scales.keys()
    assert 0.5 < 127 * scales["x"] / np.abs(X).max() < 1.5


def in_int8(gain=1.0):
    """`zoo.cnn` by torch's quantizers, with TensorRT's scales."""
    scales = calibration_cache.scales(CACHE)
    first, first_bias, second, second_bias = weights(zoo.cnn(gain))

    def levels(values, name):
        return torch.fake_quantize_per_tensor_affine(values, scales[name], 0, -128, 127)

    def convolution(values, filters, bias):
        steps = filters.abs().amax((1, 2, 3)) / 127
        filters = torch.fake_quantize_per_channel_affine(filters, steps, torch.zeros(16, dtype=torch.int), 0, -127, 127)
        return functional.conv2d(values, filters, bias, padding=1)

    inner = levels(convolution(levels(torch.tensor(X), "x"), first, first_bias).relu(), "relu1")
    summed = levels((convolution(inner, second, second_bias) + inner).relu(), "relu2")
    return functional.max_pool2d(summed, 2).numpy()


@pytest.fixture
def check_int8(command):
    zoo.saved(zoo.cnn(), Path())
    np.save("x", X)
    Path("scales.cache").write_text(CACHE)

    def check(y, options=""):
        np.save("y", y)
        return command(f"check model.onnx --inputs x.npy --outputs y.npy --precision int8 {options}")

    return check


@pytest.mark.parametrize(
    ("gain", "options", "expected"),
    [
        (1.0, "", 0),
        (1.2, "", 0),
        (2.0, "", 1),
        (1.2, "--max-loss 0.05", 1),
        (1.0, "--calibration-cache scales.cache", 0),
        (1.2, "--calibration-cache scales.cache", 1),
        (1.2, "--calibration-cache scales.cache --max-loss inf", 1),
    ],
)
def test_calibrated_int8_is_held_to_the_loss_and_with_its_cache_to_the_scales(check_int8, gain, options, expected):
    code, said = check_int8(in_int8(gain), options)
    assert code == expected and "what quantizing cost" in said, said


def test_nan_fails_calibrated_int8_under_any_limit(check_int8):
    y = in_int8()
    y[0, 0, 0, 0] = np.nan
    code, said = check_int8(y, "--max-loss inf")
    assert code == 1 and "NaN" in said, said


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_cache_that_went_through_windows_is_the_same(tmp_path, encoding):
    (tmp_path / "cache").write_text(CACHE + "\n", encoding, newline="\r\n")
    assert calibration_cache.read(tmp_path / "cache") == CACHE


@pytest.mark.parametrize(
    "text",
    ["", "x: 3c010204\n", "TRT-8503-EntropyCalibration2\nx: zz\n", "TRT-8503-EntropyCalibration2\nother: 3c010204"],
)
def test_a_cache_that_is_none_or_another_models_is_refused(check_int8, text):
    Path("scales.cache").write_text(text)
    code, said = check_int8(in_int8(), "--calibration-cache scales.cache")
    assert code == 2 and "cache" in said, said


def followed(line, folder):
    zoo.saved(zoo.mlp(), folder)
    return with_trtexec(CaseSpec(folder=folder, model="model.onnx"), line)


def test_a_trtexec_line_becomes_the_keys_of_a_case(tmp_path):
    line = (
        "/usr/src/tensorrt/bin/trtexec --onnx=model.onnx \\\r\n --best --calib='my scales' --saveEngine=m.plan "
        "--minShapes=x:1x32 --optShapes=x:4x32 --maxShapes=x:9x32 --memPoolSize=workspace:2G "
        "--builderOptimizationLevel=4 --tacticSources=-CUDNN,+CUBLAS --staticPlugins=a.so --loadInputs=x:x.bin"
    )
    spec = followed(line, tmp_path)
    assert spec.builder == BuilderSettings(
        workspace=2 << 30,
        optimization_level=4,
        flags=("FP16", "INT8", "TF32"),
        weakly_typed=True,
        calibration_cache="my scales",
        tactic_sources=("-CUDNN", "+CUBLAS"),
    )
    assert (spec.precisions, spec.plugins, spec.samples) == ((Precision.INT8,), ("a.so",), ("x=x.bin@4x32",))
    assert spec.profiles == ({"x": [[1, 32], [4, 32], [9, 32]]},)
    assert followed("--workspace=64", tmp_path).builder.workspace == 64 << 20


@pytest.mark.parametrize(
    ("line", "precision"), [("", "tf32"), ("--noTF32", "fp32"), ("--fp16", "fp16"), ("--fp16 --bf16", "bf16")]
)
def test_a_trtexec_line_gives_the_precision(tmp_path, line, precision):
    assert followed(line, tmp_path).precisions == (precision,)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--fp16 --useDLACore=0", "--useDLACore cannot be followed"),
        ("--int8", "made-up scales"),
        ("--calib=c", "only with --int8"),
        ("--fp16 --stronglyTyped", "takes its precisions from the model"),
        ("--fp16=0", "--fp16 alone"),
        ("--workspace 64", "--workspace=VALUE"),
        ("--minShapes=x:1x32", "no --optShapes"),
        ("--shapes=x:1,32", "NAME:VALUE"),
        ("--memPoolSize=dlaSRAM:1", "'dlaSRAM'"),
        ("--calib='open", "cannot be read"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(tmp_path, line, words):
    with pytest.raises(InputError, match=words):
        followed(line, tmp_path)


@pytest.fixture
def doubling(command):
    op = GraphBuilder("doubling")
    op("Mul", op.input("in/x", ["n", "width"]), 2.0, name="out:0")
    onnx.save(op.model({"out:0": ["n", "width"]}), "model.onnx")
    x = seeded.normal("x", (3, 20))
    x.tofile("x.bin")
    return x


@pytest.mark.parametrize(
    ("file", "kind", "precision"),
    [("out_0.output.3.20.fp32.raw", np.float32, "fp32"), ("out_0.output.3.20.bf16.raw", ml_dtypes.bfloat16, "bf16")],
)
def test_trtexecs_raw_files_are_read(command, doubling, file, kind, precision):
    for gain, expected in ((2, 0), (2.2, 1)):
        (gain * doubling).astype(kind).tofile(file)
        code, said = command(f"check model.onnx --inputs x.bin@3x20 --outputs {file}")
        assert code == expected and f"\n{precision} " in said, said


@pytest.mark.parametrize(("given", "words"), [("x.bin", "does not say its shape"), ("x.bin@3x21", "has 240 bytes")])
def test_a_raw_file_of_unknown_or_other_shape_is_refused(command, doubling, given, words):
    code, said = command(f"check model.onnx --inputs {given}")
    assert code == 2 and words in said, said


@pytest.mark.parametrize(
    ("dimensions", "first", "expected", "words"),
    [("3x20", "", 0, "passed"), ("3x20", "-nan", 1, "NaN"), ("-1x20", "", 0, "passed"), ("-1x-1", "", 2, "--engine")],
)
def test_trtexecs_exported_outputs_are_read(command, doubling, dimensions, first, expected, words):
    printed = [f"{value:.6g}" for value in 2 * doubling.ravel()]
    values = ", ".join([first or printed[0], *printed[1:]])
    head = json.dumps({"name": "out:0", "dimensions": dimensions})[:-1]
    Path("out.json").write_text(f'[\n  {head}\n  , "values" : [ {values} ]\n  }}\n]\n')
    code, said = command("check model.onnx --inputs x.bin@3x20 --outputs out.json")
    assert code == expected and words in said, said


@pytest.mark.parametrize(("operator", "exact"), [("Tanh", np.tanh), ("Sigmoid", lambda x: 0.5 + np.tanh(x / 2) / 2)])
def test_the_gpus_tanh_passes_in_a_graph_with_no_product(operator, exact):
    """Its error was measured as 4.3e-6 of the value."""
    op = GraphBuilder("pointwise")
    op(operator, op.input("x", X.shape), name="y")
    wanted = exact(X.astype(np.float64))
    errors = seeded.normal("errors", X.shape) * (wanted - exact(0.0))
    expected = trtconform.Expected(op.model({"y": X.shape}), {"x": X}, "fp32")
    verdicts = [expected.judge({"y": np.float32(wanted + size * errors)}).passed for size in (4.3e-6, 3e-4)]
    assert verdicts == [True, False]


def test_tf32_operands_may_be_truncated():
    def truncated(values):
        return (values.view(torch.int32) & -(1 << 13)).view(torch.float32)

    first, first_bias, second, second_bias = weights(zoo.cnn())
    inner = functional.conv2d(truncated(torch.tensor(X)), truncated(first), first_bias, padding=1).relu()
    summed = functional.conv2d(truncated(inner), truncated(second), second_bias, padding=1) + inner
    y = functional.max_pool2d(summed.relu(), 2).numpy()
    expected = trtconform.Expected(zoo.cnn(), {"x": X}, "tf32")
    assert [expected.judge({"y": y * np.float32(gain)}).passed for gain in (1, 0.995)] == [True, False]
