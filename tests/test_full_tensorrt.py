"""What only full TensorRT shows: weak typing, calibration, vectorized formats and plugins inside an engine.

    pytest tests -m weak_typing --tensorrt-python PATH

The test of a compiled plugin needs that TensorRT's headers and its libnvinfer, by CPATH and LIBRARY_PATH.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import zoo

from fixtures.patterns.findings import FINDINGS
from trtconform import GraphBuilder, Plugin, Precision, seeded
from trtconform.backends import sessions
from trtconform.plugins.standard import EFFICIENT_NMS
from trtconform.runner.run import Runner
from trtconform.target import plan_files
from trtconform.tools.triage import bug_report

pytestmark = pytest.mark.weak_typing

BUILD = """
import sys, tensorrt as trt
logger = trt.Logger()
builder = trt.Builder(logger)
network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH))
parser = trt.OnnxParser(network, logger)
assert parser.parse_from_file("built.onnx")
config = builder.create_builder_config()
config.set_tactic_sources(0)
config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
x, y = network.get_input(0), network.get_output(0)
exec(sys.argv[1])
open("model.plan", "wb").write(builder.build_serialized_network(network, config))
"""


@pytest.fixture(autouse=True)
def model(command, tmp_path):
    zoo.saved(zoo.cnn(), tmp_path)
    np.save("x.npy", seeded.normal("x", (2, 3, 12, 12)))


def their_python(*arguments):
    environment = {
        name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "NVIDIA_TF32_OVERRIDE")
    }
    command = [sessions.other_python() or sys.executable, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def build_plan(model, settings):
    onnx.save(model, "built.onnx")
    done = their_python("-c", BUILD, settings)
    assert done.returncode == 0, done.stderr


def first_test():
    return json.loads(Path("reports/results.json").read_text())["tests"][0]


def test_a_weakly_typed_engine_is_judged_kernel_by_kernel(command):
    code, said = command("check model.onnx --inputs x.npy --precision fp16 --weakly-typed")
    assert code == 0, said
    layers = first_test()["layers"]
    assert len(layers["steps"]) > 1 and "the debug engine" in layers["note"], said
    assert "is weakly typed" in said


def test_nodes_that_overflow_are_pinned_to_fp32(command):
    onnx.save(zoo.normalized(), "model.onnx")
    np.save("x.npy", seeded.normal("x", (8, 64), 400))
    code, said = command("check model.onnx --inputs x.npy --precision fp16 --weakly-typed --keep-fp32 auto")
    assert code == 0, said
    assert "for overflow" in said


def pointwise(gain=1.0):
    op = GraphBuilder("pointwise", opset=13)
    op("Mul", op("Tanh", op.input("x", [2, 3, 12, 12])), np.float32([1, 2, 3]).reshape(3, 1, 1) * gain, name="y")
    return op.model({"y": [2, 3, 12, 12]})


@pytest.mark.parametrize(("kind", "layouts"), [("float16", ("HWC8", "CHW2")), ("float32", ("CHW32", "HWC"))])
def test_padded_and_vectorized_formats_are_written_and_read(command, kind, layouts):
    onnx.save(pointwise(), "model.onnx")
    formats = [f"1 << int(trt.TensorFormat.{layout})" for layout in layouts]
    settings = f"x.dtype = y.dtype = trt.{kind}; x.allowed_formats, y.allowed_formats = {', '.join(formats)}"
    build_plan(pointwise(), settings + "; config.set_flag(trt.BuilderFlag.FP16)" * (kind == "float16"))
    code, said = command("check model.onnx --engine model.plan")
    assert code == 0, said
    assert first_test()["precision"] == ("fp16" if kind == "float16" else "fp32")


def test_a_plan_of_ultralytics_with_other_names_is_judged(command):
    onnx.save(pointwise(), "model.onnx")
    build_plan(pointwise(), "x.name, y.name = 'images', 'output0'")
    Path("model.engine").write_bytes(plan_files.joined({"imgsz": [12, 12]}, Path("model.plan").read_bytes()))
    code, said = command("check model.onnx --engine model.engine")
    assert code == 0 and "the plan's 'images' is taken to be the model's 'x'" in said, said
    onnx.save(pointwise(1.05), "model.onnx")
    assert command("check model.onnx --engine model.engine")[0] == 1


def test_a_trtexec_line_is_followed(command):
    onnx.save(zoo.mlp(), "model.onnx")
    line = "--fp16 --minShapes=x:1x32 --optShapes=x:4x32 --maxShapes=x:9x32 --workspace=64 --tacticSources=-CUDNN"
    code, said = command(f"check model.onnx --trtexec '{line}' --no-layers")
    assert code == 0 and "batch 1 to 9" in said and "is weakly typed" in said, said


def test_a_default_precision_that_this_tensorrt_lacks_is_skipped(command):
    if sessions.release().types_strongly:
        pytest.skip("it has bf16")
    code, said = command("check model.onnx --only bf16-1rank")
    assert (code, first_test()["outcome"]) == (3, "skipped"), said
    code, said = command("check model.onnx --precision bf16")
    assert (code, first_test()["outcome"], "has no bf16" in said) == (3, "failed", True), said


def test_an_output_whose_shape_depends_on_the_data(command):
    op = GraphBuilder("positives", opset=13)
    op("NonZero", op("Greater", op.input("x", ["n", 7]), 0.0), name="y")
    onnx.save(op.model({"y": [2, "count"]}, {"y": np.int64}), "model.onnx")
    code, said = command("check model.onnx --precision fp32 --shape n=1,5,40")
    assert code == 0, said


def test_efficient_nms_runs_inside_the_engine(command):
    op = GraphBuilder("nms", opset=13)
    inputs = [op.input("boxes", [2, 200, 4]), op("Sigmoid", op.input("logits", [2, 200, 3]))]
    fields = {"score_threshold": 0.6, "iou_threshold": 0.4, "max_output_boxes": 20, "background_class": -1}
    outputs = {"count": [2, 1], "kept": [2, 20, 4], "scores": [2, 20], "classes": [2, 20]}
    op.nodes.append(EFFICIENT_NMS.node(inputs, list(outputs), score_activation=0, box_coding=0, **fields))
    onnx.save(op.model(outputs, {"count": np.int32, "classes": np.int32}), "model.onnx")
    corner = np.abs(seeded.normal("corner", (2, 200, 2), 30))
    boxes = np.concatenate([corner, corner + 10 + np.abs(seeded.normal("size", (2, 200, 2), 20))], -1)
    np.savez("in.npz", boxes=boxes, logits=seeded.normal("logits", (2, 200, 3)))
    code, said = command("check model.onnx --inputs in.npz --precision fp32")
    assert code == 0, said
    assert first_test()["builds"][0]["plugins"] == {"EfficientNMS_TRT": "inside the engine"}


REFERENCE = """
import numpy as np
from trtconform import Plugin
REPEAT = Plugin("RepeatV2", reference=lambda x, times: np.concatenate([x] * int(times)))
"""


@pytest.mark.parametrize(("define", "expected"), [("RIGHT", 0), ("SKIPS_LAST", 1)])
def test_a_compiled_v2_plugin_runs_inside_the_engine(command, define, expected):
    if "CPATH" not in os.environ:
        pytest.skip("needs TensorRT's headers on CPATH")
    source = Path(__file__).with_name("plugin_v2.cpp")
    subprocess.run(
        ["g++", "-shared", "-fPIC", "-w", f"-D{define}", source, "-o", "librepeat.so", "-lnvinfer"], check=True
    )
    Path("reference.py").write_text(REFERENCE)
    op = GraphBuilder("repeated", opset=13)
    op.nodes.append(Plugin("RepeatV2").node([op("Tanh", op.input("x", ["n", 40]))], ["repeated"], times=3))
    op("Neg", "repeated", name="y")
    onnx.save(op.model({"y": ["m", 40]}), "model.onnx")
    options = "model.onnx --precision fp32 --shape n=1,4,9 --plugin librepeat.so --plugin reference.py"
    done = subprocess.run(
        [sys.executable, "-m", "trtconform", "check", *options.split()], capture_output=True, text=True
    )
    assert done.returncode == expected, done.stdout + done.stderr
    assert first_test()["builds"][0]["plugins"] == {"RepeatV2": "inside the engine"}
    subprocess.run([sys.executable, "-m", "trtconform", "pack", *options.split(), "--out", "job"], check=True)
    assert (ran := their_python("job/run.py")).returncode == 0, ran.stderr
    code, said = command("check job --plugin reference.py")
    assert code == expected, said
    assert expected == 0 or "RepeatV2" in first_test()["layers"]["steps"][1]["operators"], said


def test_a_bug_report_builds_weakly_typed_in_their_python(tmp_path):
    if sessions.release().number > (8, 5):
        pytest.skip("it needs a fault of TensorRT 8.5")
    finding = next(finding for finding in FINDINGS if finding.name == "reduction_with_axes_as_input")
    with Runner.for_search("tensorrt") as runner:
        result = runner.run(faulty := finding.case(faulty=True), Precision.FP16)
    control = bug_report.Control(finding.case(faulty=False), Precision.FP16, "a sum")
    bug_report.write(tmp_path / "report", faulty, Precision.FP16, result, "tensorrt", control)
    runs = [their_python(tmp_path / folder / "reproduce.py") for folder in ("report", "report/control")]
    assert [run.stdout.split()[-1:] for run in runs] == [["FAILED"], ["passed"]], runs
