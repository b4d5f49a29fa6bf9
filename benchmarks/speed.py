"""The time to a verdict, with Polygraphy and TensorRT's own floor in the same run.

    python -m benchmarks.speed FOLDER [ROW...]

Models are fetched or made in FOLDER. A command starts with a cold cache, unless its row says "again". With no GPU the
cpu backend is the engine, and the rows that are about TensorRT are left out.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

from benchmarks.large_models import CHECK, POLYGRAPHY, llama, measure
from benchmarks.published import BY_NAME
from trtconform import Case, GraphBuilder, Precision, Sample, retype, seeded
from trtconform.backends import machine
from trtconform.graph import saving
from trtconform.prepare.quantizing import quantized

FLOOR = """
import sys, numpy as np
from trtconform.target.recipe import Recipe
from trtconform.target.session import Session
from trtconform.target.tensors import Tensor
model, name, array = sys.argv[1], sys.argv[2], np.load(sys.argv[3]).astype(np.float16)
session = Session()
plan = session.build(model, Recipe("fp16", profiles=[{name: [array.shape] * 3}]))["plan"]
engine = session.load(plan)
engine.prepare({name: Tensor.of(array)}, 0, engine.contexts[0].outputs).run()
"""
"""Builds, compiles and runs once, and judges nothing."""

LOADER = """
import os, numpy as np
def pictures():
    draw = np.random.default_rng(0)
    for _ in range(int(os.environ["PICTURES"])):
        yield {"x": draw.standard_normal((1, 3, 224, 224), np.float32)}
"""


def beside_the_peers(folder, model, name, array):
    """Polygraphy and the floor get the graph in fp16, so that all three build the same engine."""
    if not machine.gpus():
        return
    half = folder / f"{model.stem}-fp16.onnx"
    saving.save(retype(model, Precision.FP16).graph, half)
    shape = f"{name}:{list(np.load(array).shape)}".replace(" ", "")
    measure("  Polygraphy", *POLYGRAPHY, half, "--trt", "--onnxrt", "--input-shapes", shape, "--atol", "inf")
    measure("  TensorRT alone", sys.executable, "-c", FLOOR, half, name, array)


def cold_and_again(label, *command):
    with tempfile.TemporaryDirectory() as cache:
        for own in (label, "  again"):
            measure(own, *command, environment={"TRTCONFORM_CACHE": cache, "CUDA_CACHE_PATH": cache})


def detector(folder):
    model = BY_NAME["nudenet"].fetch(folder)
    np.save(picture := folder / "picture.npy", seeded.normal("picture", (1, 3, 320, 320), 0.25) + 0.5)
    options = ("--inputs", picture, "--precision", "fp16", "--layers")
    cold_and_again("YOLOv8n at 320², fp16, with kernels", *CHECK, model, *options)
    beside_the_peers(folder, model, "images", picture)


def detector_with_no_options(folder):
    cold_and_again("YOLOv8n, no options", *CHECK, BY_NAME["nudenet"].fetch(folder))


def write_convolutions(folder, count, height, width):
    op = GraphBuilder("convolutions")
    shape = [1, 64, height, width]
    x = op.input("x", shape)
    for index in range(count):
        weights = seeded.normal(f"convolutions/{index}", (64, 64, 3, 3), (2 / 9 / 64) ** 0.5)
        x = op("Relu", op("Conv", x, weights, pads=[1] * 4))
    onnx.save(op.model({x: shape}), folder / "convolutions.onnx")
    np.save(folder / "features.npy", seeded.normal("features", tuple(shape)))
    return folder / "convolutions.onnx", "--inputs", folder / "features.npy", "--precision", "fp16", "--layers"


def convolutions(folder):
    model, *options = write_convolutions(folder, 34, 270, 480)
    measure("34 convolutions of 64 channels at 270 × 480, fp16, with kernels", *CHECK, model, *options)
    beside_the_peers(folder, model, "x", folder / "features.npy")


def basic_pitch(folder):
    options = ("--precision", "fp32,fp16", "--backend", "cpu", "--no-build")
    cold_and_again("basic-pitch, fp32 and fp16, on the CPU", *CHECK, BY_NAME["basic-pitch"].fetch(folder), *options)


def llama_kernels(folder):
    """The difference has the debug engine's load and runs too."""
    if not machine.gpus():
        return
    command = (*CHECK, llama(folder, "llama-1.1b"), "--precision", "bf16")
    with tempfile.TemporaryDirectory() as cache:
        kept = {"TRTCONFORM_CACHE": cache, "TRTCONFORM_CACHE_SIZE": "32G"}
        measure("1.1B Llama, bf16, with kernels", *command, "--layers", environment=kept)
        measure("  again", *command, "--layers", environment=kept)
        measure("  again, without kernels", *command, "--no-layers", environment=kept)


def dataset(folder):
    """The rate is from the difference of two sizes, so it leaves out the start and the build."""
    (folder / "loader.py").write_text(LOADER)
    options = ("--inputs", f"{folder / 'loader.py'}:pictures", "--metric", "top1", "--max-drop", 1, "--no-build")
    command = (*CHECK, BY_NAME["orientation"].fetch(folder), *options, "--precision", "fp16")
    few, many = (
        measure(f"{n:,} pictures of 224², top1", *command, environment={"PICTURES": str(n)}) for n in (100, 1000)
    )
    print(f"|   pictures a second | {900 / (many - few):.0f} |")


def growth(folder):
    for count, height, width in ((3, 54, 96), (30, 54, 96), (3, 180, 288)):
        label = f"{count} convolutions at {height} × {width}"
        measure(label, *CHECK, *write_convolutions(folder, count, height, width), "--no-build")


def quantizing(_):
    for nodes in (500, 5000):
        op = GraphBuilder("chain")
        x = op.input("x", [4, 16])
        for layer in range(nodes // 2):
            x = op("Tanh", op("MatMul", x, seeded.normal(f"chain/{layer}", (16, 16), 0.25)))
        case = Case("chain", op.model({x: [4, 16]}), [Sample("normal", {"x": seeded.normal("x", (4, 16))})])
        start = time.monotonic()
        quantized(case, Precision.INT8)
        print(f"| quantizing {nodes:,} nodes | {time.monotonic() - start:.1f} s |")


ROWS = (detector, detector_with_no_options, convolutions, basic_pitch, llama_kernels, dataset, growth, quantizing)

if __name__ == "__main__":
    by_name = {row.__name__: row for row in ROWS}
    folder = Path(sys.argv[1]).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    print(f"{machine.processor()}; {', '.join(gpu.name for gpu in machine.gpus()) or 'no GPU'}")
    print("| Work | Time | Memory | Build and load | Exit code |")
    for name in sys.argv[2:] or by_name:
        by_name[name](folder)
