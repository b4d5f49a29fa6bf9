"""Plans and results that were made elsewhere, and an engine's life."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import zoo

from trtconform import Case, GraphBuilder, Precision, Precomputed, Sample, Stage, Status, seeded
from trtconform._util import tensors
from trtconform.backends import machine
from trtconform.cli.main import main
from trtconform.errors import InputError
from trtconform.graph.loading import load_graph
from trtconform.graph.retype import retyped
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
    assert result.status == Status.NOT_JUDGED
    assert "the stage threads was not run" in result.message
    all_that_can = run_here(
        Case("product", product(), [Sample("one", {"x": X})], lifecycle=True), Precision.FP16, "cpu"
    )
    assert all_that_can.passed
    assert [item.name for item in all_that_can.checklist if item.subject == "lifecycle"] == ["rebuild", "fresh-process"]
    assert "streams and refitting (timing-cache, profiles, threads, " in str(all_that_can)
    with pytest.raises(InputError, match="no stage 'thread'"):
        life("thread")


def test_a_second_build_with_other_answers_fails(monkeypatch):
    from trtconform.execute import lifecycle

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
    from trtconform.target import lifecycle

    def bind_stale(stages, engine, inputs, profile):
        launch = engine.prepare(inputs, profile, stages._outputs)
        lifecycle.write_other_data(launch, inputs)
        launch.buffer("x").write = lambda *arguments: None
        return launch

    assert life(stage, backend="tensorrt").passed
    monkeypatch.setattr(lifecycle.Lifecycle, "_bind", bind_stale)
    assert "values of output 'y' changed" in life(stage, backend="tensorrt").message


PLAIN_BUILDER = """
import {module} as trt
logger = trt.Logger()
builder = trt.Builder(logger)
network = builder.create_network(0)
parser = trt.OnnxParser(network, logger)
assert parser.parse_from_file("model.onnx")
config = builder.create_builder_config()
# settings
open("model.plan", "wb").write(builder.build_serialized_network(network, config))
"""
POLYGRAPHY = """
from polygraphy.backend.trt import CreateConfig, engine_bytes_from_network, network_from_onnx_path
plan = engine_bytes_from_network(network_from_onnx_path("model.onnx"), CreateConfig(tf32=True))
open("model.plan", "wb").write(plan)
"""


def build_elsewhere(folder, script, model, **variables):
    onnx.save(model, folder / "model.onnx")
    environment = {name: value for name, value in os.environ.items() if name != "NVIDIA_TF32_OVERRIDE"}
    environment["POLYGRAPHY_USE_TENSORRT_RTX"] = str(int(machine.tensorrt_module() == "tensorrt_rtx"))
    command = [sys.executable, "-c", script.format(module=machine.tensorrt_module())]
    return subprocess.run(command, cwd=folder, env=environment | variables).returncode == 0


def check_plan(folder, *words):
    plan = ["--engine", str(folder / "model.plan"), "--report-dir", str(folder)]
    return main(["check", str(folder / "model.onnx"), *plan, *words])


@pytest.mark.gpu
@pytest.mark.parametrize("script", [PLAIN_BUILDER, POLYGRAPHY], ids=["plain builder", "Polygraphy"])
def test_an_ordinary_plan_computes_in_tf32_and_the_failure_names_that(tmp_path, capsys, script):
    assert build_elsewhere(tmp_path, script, product())
    assert check_plan(tmp_path) == 1
    assert "pass --precision tf32" in " ".join(capsys.readouterr().out.split())
    assert check_plan(tmp_path, "--precision", "tf32") == 0


@pytest.mark.gpu
def test_a_plan_that_was_built_without_tf32_passes_in_fp32(tmp_path):
    assert build_elsewhere(tmp_path, PLAIN_BUILDER, product(), NVIDIA_TF32_OVERRIDE="0")
    assert check_plan(tmp_path) == 0


@pytest.mark.gpu
def test_case_files_run_each_plan_as_it_was_built(project):
    for name, variables in (("usual", {}), ("exact", {"NVIDIA_TF32_OVERRIDE": "0"})):
        case = 'format = 1\nmodel = "model.onnx"\nengine = "model.plan"\nprecisions = ["fp32"]\ngoldens = false\n'
        project.write(f"{name}/{name}.trtconform.toml", case)
        assert build_elsewhere(project.folder / name, PLAIN_BUILDER, product(), **variables)
    tests = project.pytest("-k", "outputs").results["tests"]
    failures = {test["id"].partition("/")[0]: test["error"] and test["error"]["failure"] for test in tests}
    assert failures == {"usual": "wrong values", "exact": None}
    plans = [str(project.folder / name / "model.plan") for name in ("usual", "exact")]
    assert main(["ab", *plans, "--threshold", "1000%"]) == 0


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("config.set_flag(trt.BuilderFlag.STRIP_PLAN)", "built without its weights"),
        ("config.set_flag(trt.BuilderFlag.VERSION_COMPATIBLE)", "pass --allow-host-code"),
    ],
    ids=["stripped", "host code"],
)
def test_a_plan_that_cannot_be_judged_as_it_is_gets_a_clear_message(tmp_path, capsys, setting, words):
    op = GraphBuilder("convolution")
    op("Conv", op.input("x", [1, 8, 8, 8]), seeded.normal("w", (8, 8, 1, 1)), name="y")
    if not build_elsewhere(tmp_path, PLAIN_BUILDER.replace("# settings", setting), op.model({"y": [1, 8, 8, 8]})):
        pytest.skip("this TensorRT builds no such plan here")
    assert check_plan(tmp_path) == 2
    assert words in capsys.readouterr().err


@pytest.mark.gpu
def test_tensors_that_a_plan_has_marked_by_name_are_judged(tmp_path, capsys):
    layers = "[network.get_layer(at).get_output(0) for at in range(network.num_layers)]"
    marking = f"[network.mark_debug(own) for own in {layers} if own.name == 'relu1']"
    assert build_elsewhere(tmp_path, PLAIN_BUILDER.replace("# settings", marking), zoo.cnn())
    code = check_plan(tmp_path, "--precision", "tf32", "--layers")
    if machine.tensorrt_version().startswith("1.6"):  # it never calls a listener for them, with or without trtconform
        assert code == 3 and "mark_unfused_tensors_as_debug_tensors" in capsys.readouterr().out
        return
    steps = json.loads((tmp_path / "results.json").read_text())["tests"][0]["layers"]["steps"]
    assert (code, [step["tensor"] for step in steps]) == (0, ["relu1", "y"])


@pytest.mark.gpu
def test_a_plan_that_takes_its_channels_last_is_judged(tmp_path):
    setting = "network.get_input(0).allowed_formats = 1 << int(trt.TensorFormat.HWC)"
    if not build_elsewhere(tmp_path, PLAIN_BUILDER.replace("# settings", setting), zoo.cnn()):
        pytest.skip("this TensorRT builds no such plan here")
    assert check_plan(tmp_path, "--precision", "tf32") == 0


@pytest.mark.gpu
def test_the_precision_of_a_plan_with_fp32_inputs_is_read_from_its_inspector(tmp_path):
    detailed = PLAIN_BUILDER.replace("# settings", "config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED")
    half = retyped(load_graph(zoo.cnn()), Precision.FP16, ("input:*", "output:*"))
    assert build_elsewhere(tmp_path, detailed, ir.to_proto(half.graph))
    onnx.save(zoo.cnn(), tmp_path / "model.onnx")
    assert check_plan(tmp_path) == 0
    assert json.loads((tmp_path / "results.json").read_text())["tests"][0]["precision"] == "fp16"
