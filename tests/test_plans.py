"""Plans and results that were made elsewhere, and an engine's life."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

from trtconform import Case, GraphBuilder, Precision, Precomputed, Sample, Stage, Status, seeded, tensors
from trtconform.backends import machine
from trtconform.cli.main import main
from trtconform.errors import InputError
from trtconform.runner.worker import run_here

WEIGHTS = seeded.normal("w", (256, 32), 1 / 16)
X = seeded.normal("x", (16, 256))


def product():
    op = GraphBuilder("product")
    op("MatMul", op.input("x", X.shape), WEIGHTS, name="y")
    return op.model({"y": [16, 32]})


def rounded(array, precision):
    return tensors.convert(array, Precision(precision).dtype).astype(np.float32)


@pytest.mark.parametrize(
    ("y", "options"),
    [
        (rounded(rounded(X, "fp16") @ rounded(WEIGHTS, "fp16"), "fp16"), "--precision fp16"),
        (rounded(X, "fp16") @ rounded(WEIGHTS, "fp16"), "--precision tf32 or --precision fp16"),
        (rounded(rounded(X, "bf16") @ rounded(WEIGHTS, "bf16"), "bf16"), "--precision bf16"),
        (1.2 * X @ WEIGHTS, ""),
    ],
    ids=["fp16", "tf32", "bf16", "wrong"],
)
def test_results_in_fp32_that_were_computed_in_less_fail_and_name_the_option(y, options):
    case = Case("product", product(), [Sample("one", {"x": X})], outputs=[Precomputed({"y": y})])
    result = run_here(case, Precision.FP32, "cpu")
    assert result.status == Status.WRONG_VALUES
    assert result.message.partition("If they were computed so, pass ")[2].removesuffix(".") == options


def test_a_plan_in_place_of_the_model_points_to_the_option(tmp_path, capsys):
    (tmp_path / "model.PLAN").write_bytes(b"ftrt")
    assert main(["check", str(tmp_path / "model.PLAN"), "--report-dir", str(tmp_path)]) == 2
    assert "check MODEL.onnx --engine" in capsys.readouterr().err


def life(*stages, backend="cpu"):
    case = Case("product", product(), [Sample("one", {"x": X})], lifecycle=stages)
    return run_here(case, Precision.FP16, backend)


def test_a_stage_that_cannot_run_is_named_and_is_no_pass():
    result = life(Stage.REBUILD, Stage.THREADS)
    assert result.passed
    assert [check.output for check in result.checks if check.against == "lifecycle"] == ["rebuild"]
    assert "not run: threads" in str(result)
    assert life(Stage.THREADS).status == Status.NOT_JUDGED
    with pytest.raises(InputError, match="no stage 'thread'"):
        life("thread")


def test_a_second_build_with_other_answers_fails(monkeypatch):
    from trtconform.runner import lifecycle

    build = lifecycle._Anew.compile
    monkeypatch.setattr(
        lifecycle._Anew,
        "compile",
        lambda self, model, options: build(self, lifecycle._with_other_weights(model), options),
    )
    result = life(Stage.REBUILD)
    assert result.status == Status.WRONG_VALUES
    assert "in the stage rebuild" in result.message


@pytest.mark.gpu
@pytest.mark.parametrize("stage", [Stage.THREADS, Stage.CUDA_GRAPH])
def test_a_stage_that_runs_on_stale_data_fails(monkeypatch, stage):
    """The first context keeps the other data, as it would if its inputs were baked in or shared."""
    from trtconform.backends.tensorrt import lifecycle

    def bind_stale(engine, inputs, profile):
        bindings = engine.prepare(inputs, profile=profile)
        lifecycle._write_other_data(bindings, inputs)
        bindings.given["x"].write = lambda array: None
        return bindings

    assert life(stage, backend="tensorrt").passed
    monkeypatch.setattr(lifecycle, "_bind", bind_stale)
    assert "values of output 'y' changed" in life(stage, backend="tensorrt").message


PLAIN_BUILDER = """
import sys
import {module} as trt
logger = trt.Logger()
builder = trt.Builder(logger)
network = builder.create_network(0)
parser = trt.OnnxParser(network, logger)
assert parser.parse_from_file("model.onnx")
open("model.plan", "wb").write(builder.build_serialized_network(network, builder.create_builder_config()))
"""


@pytest.mark.gpu
@pytest.mark.parametrize("override", [None, "0"])
def test_a_plan_of_the_plain_builder_is_judged_as_it_was_built(tmp_path, monkeypatch, capsys, override):
    onnx.save(product(), tmp_path / "model.onnx")
    environment = {name: value for name, value in os.environ.items() if name != "NVIDIA_TF32_OVERRIDE"}
    if override:
        environment["NVIDIA_TF32_OVERRIDE"] = override
    script = PLAIN_BUILDER.format(module=machine.tensorrt_module())
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    monkeypatch.chdir(tmp_path)
    words = ["check", "model.onnx", "--engine", "model.plan"]
    if override:
        assert main(words) == 0
    else:
        assert main(words) == 1
        assert "pass --precision tf32" in " ".join(capsys.readouterr().out.split())
        assert main([*words, "--precision", "tf32"]) == 0
