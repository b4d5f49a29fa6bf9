"""Runs of real TensorRT engines, for tests that have no GPU. ``python tests/recorded.py`` records them anew."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import zoo

from fixtures.patterns.findings import FINDINGS
from trtconform import Case, GraphBuilder, Precision, Sample, seeded
from trtconform.backends.tensorrt.traces import read_kernels
from trtconform.model.recording import Trace

FOLDER = Path(__file__).parent / "traces"
"""Each file holds one run of a debug engine, with the inspector's own text."""


def transformer():
    """Two blocks. TensorRT merges the Q, K and V products, and cuts the last normalization in two."""
    op = GraphBuilder("transformer")

    def norm(x, name):
        scale = 1 + seeded.normal(f"{name}/scale", (64,), 0.2)
        return op("LayerNormalization", x, scale, seeded.normal(f"{name}/shift", (64,), 0.1), name=name)

    def linear(x, name, *shape):
        product = op("MatMul", x, zoo.weight(name, *shape), name=name)
        return op("Add", product, seeded.normal(f"{name}/bias", shape[1:], 0.1), name=f"{name}/biased")

    x = op.input("x", [2, 16, 64])
    for block in "01":
        normal = norm(x, f"norm{block}")
        q, k, v = (op("Reshape", linear(normal, f"{name}{block}", 64, 64), [2, 16, 2, 32]) for name in "qkv")
        scores = op("MatMul", op("Transpose", q, perm=[0, 2, 1, 3]), op("Transpose", k, perm=[0, 2, 3, 1]))
        weights = op("Softmax", op("Mul", scores, 32**-0.5), axis=-1, name=f"softmax{block}")
        heads = op("Transpose", op("MatMul", weights, op("Transpose", v, perm=[0, 2, 1, 3])), perm=[0, 2, 1, 3])
        x = op("Add", x, linear(op("Reshape", heads, [2, 16, 64]), f"out{block}", 64, 64))
        hidden = op("Relu", linear(norm(x, f"inner{block}"), f"up{block}", 64, 128))
        x = op("Add", x, linear(hidden, f"down{block}", 128, 64))
    norm(x, "y")
    return Case("transformer", op.model({"y": [2, 16, 64]}), [Sample("normal", {"x": seeded.normal("x", (2, 16, 64))})])


def int8_products(offset):
    """With an offset, all terms of a sum have one sign."""
    op = GraphBuilder("int8_products", opset=21)
    zero = np.zeros((), np.int8)
    x = op.input("x", [32, 96])
    for name in ("first", "second"):
        steps = np.rint(seeded.normal(name, (96, 96), 20) + offset).astype(np.int8)
        scales = (2**-9 * (1 + np.arange(96) / 128)).astype(np.float32)
        weights = op("DequantizeLinear", steps, scales, np.zeros(96, np.int8), axis=1)
        quantized = op("QuantizeLinear", x, 2**-5, zero, name=f"{name}/q")
        product = op("MatMul", op("DequantizeLinear", quantized, 2**-5, zero, name=f"{name}/dq"), weights, name=name)
        x = op("LayerNormalization", op("Add", x, product), np.ones(96, np.float32), name=f"{name}/norm")
    sample = Sample("normal", {"x": seeded.normal("x", (32, 96)) + offset / 30})
    return Case("int8_products", op.model({x: [32, 96]}), [sample])


def finding(name):
    return next(found for found in FINDINGS if found.name == name).case(faulty=True)


RUNS = {
    "transformer": (transformer, Precision.BF16),
    "group_norm": (lambda: finding("group_norm_of_96_channels"), Precision.FP16),
    "int8_products": (lambda: int8_products(0), Precision.FP16),
    "int8_overflow": (lambda: int8_products(30), Precision.FP16),
}


def load(name):
    """The case, its precision and the trace of its first sample."""
    make, precision = RUNS[name]
    with np.load(FOLDER / f"{name}.npz") as file:
        facts = json.loads(file["facts"].tobytes())
        arrays = {
            key: file[str(index)].view(getattr(ml_dtypes, dtype, dtype)).reshape(shape)
            for index, (key, dtype, shape) in enumerate(facts["tensors"])
        }
    outputs = {key: arrays[key] for key in facts["outputs"]}
    return make(), precision, Trace(outputs, read_kernels(facts["inspector"], arrays))


def debug_engine(case, precision):
    """On the GPU."""
    from trtconform.execute.building import build_plan, load_engine
    from trtconform.prepare.build import prepare_build
    from trtconform.processes.world import World
    from trtconform.runner.worker import opened

    backend = opened("tensorrt")
    backend.enter(World())
    built = build_plan(backend, prepare_build(case, precision, World()).for_debugging, World())
    return load_engine(backend, built, World())[0]


def record(name):
    make, precision = RUNS[name]
    case = make()
    engine = debug_engine(case, precision)
    trace = engine.trace(case.samples[0].inputs)
    arrays = {key: array for kernel in trace.kernels for key, array in kernel.tensors.items()} | dict(trace.outputs)
    facts = {
        "inspector": engine.layers(),
        "tensors": [(key, array.dtype.name, array.shape) for key, array in arrays.items()],
        "outputs": list(trace.outputs),
    }
    raw = {str(index): np.frombuffer(array.tobytes(), np.uint8) for index, array in enumerate(arrays.values())}
    np.savez_compressed(FOLDER / f"{name}.npz", facts=np.frombuffer(json.dumps(facts).encode(), np.uint8), **raw)


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for run in RUNS:
        record(run)
