"""Time and memory of ``trtconform check`` on large models, and Polygraphy's in the same run.

    python -m benchmarks.large_models FOLDER ROW...

Models that are not in FOLDER are made there. Each command starts with a cold cache. Memory is the peak of the private
memory of all its processes, TensorRT's builder included where there is a build.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import psutil

from trtconform import GraphBuilder, seeded
from trtconform.backends import machine

CHECK = [sys.executable, "-m", "trtconform", "check"]
POLYGRAPHY = [sys.executable, "-c", "from polygraphy.tools import main; raise SystemExit(main())", "run"]
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def private_bytes(process):
    """Of a process and all below it. Pages of files, which the system takes back when it needs to, do not count."""
    total = 0
    for member in (process, *process.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            memory = member.memory_info()
            total += memory.rss - memory.shared
    return total


def measure(label, *command, environment=None):
    """Prints a row, and returns its seconds."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        variables = os.environ | {"TRTCONFORM_CACHE": folder, "CUDA_CACHE_PATH": folder} | (environment or {})
        variables["POLYGRAPHY_USE_TENSORRT_RTX"] = str(int(machine.tensorrt_module() == "tensorrt_rtx"))
        start = time.monotonic()
        process = psutil.Popen(list(map(str, command)), cwd=folder, env=variables, stdout=log, stderr=subprocess.STDOUT)
        peak = 0
        while process.poll() is None:
            peak = max(peak, private_bytes(process))
            time.sleep(0.05)
        seconds = time.monotonic() - start
        print(
            f"| {label} | {seconds:.1f} s | {peak / 2**30:.2f} GiB | {building(Path(folder))} | {process.returncode} |"
        )
        log.seek(0)
        print("".join(f"    {line[:300]}\n" for line in log.read().splitlines()[-14:]), file=sys.stderr, flush=True)
        sys.stdout.flush()
    return seconds


def building(folder):
    """The seconds that TensorRT took to build and to load the engine, without its debug engine."""
    reports = folder.glob("reports/results.json")
    builds = [build for path in reports for test in json.loads(path.read_text())["tests"] for build in test["builds"]]
    return ", ".join(f"{build['build_seconds']:.1f} + {build['load_seconds']:.1f} s" for build in builds[:1])


def published(folder, name):
    if not (folder / f"{name}.onnx").exists():
        subprocess.run([sys.executable, "-m", "benchmarks.architectures", folder, name], check=True)
    return folder / f"{name}.onnx", "--inputs", folder / f"{name}.npz"


def llama(folder, name):
    subprocess.run([sys.executable, "-m", "benchmarks.llamas", folder, name], check=True)
    return folder / f"{name}.onnx"


def memory(folder):
    """With no builder: the cpu backend is the engine."""
    options = ("--backend", "cpu", "--no-build")
    measure("t5-small, 0.23 GiB, on the CPU", *CHECK, *published(folder, "t5-small"), *options, environment=NO_GPU)


def memory_llama(folder):
    options = (llama(folder, "llama-0.1b"), "--backend", "cpu", "--no-build")
    measure("Llama, 0.4 GiB, on the CPU", *CHECK, *options, environment=NO_GPU)


def write_attention(folder, tokens, *, operator):
    shape = [1, 8, tokens, 64]
    inputs = {name: seeded.normal(name, tuple(shape)).astype(np.float16) for name in "qkv"}
    op = GraphBuilder("attention", opset=23)
    query, key, value = (op.input(name, shape) for name in "qkv")
    if operator:
        op("Attention", query, key, value, name="y")
    else:
        scores = op("Mul", op("MatMul", query, op("Transpose", key, perm=[0, 1, 3, 2])), 0.125)
        op("MatMul", op("Softmax", scores), value, name="y")
    onnx.save(op.model({"y": shape}), folder / "attention.onnx")
    np.savez(folder / "inputs.npz", **inputs)
    return inputs


def judged_attention(folder, *, operator):
    """The arguments with which `check` judges torch's outputs."""
    import torch

    inputs = write_attention(folder, 8192, operator=operator)
    exact = torch.nn.functional.scaled_dot_product_attention(*(torch.from_numpy(x).float() for x in inputs.values()))
    np.savez(folder / "outputs.npz", y=exact.half().numpy())
    return folder / "attention.onnx", "--inputs", folder / "inputs.npz", "--outputs", folder / "outputs.npz"


def attention_on_the_cpu(_):
    for operator in (False, True):
        with tempfile.TemporaryDirectory() as folder:
            label = f"8 heads × 8,192 tokens on the CPU, {'as the operator' if operator else 'spelled out'}"
            measure(label, *CHECK, *judged_attention(Path(folder), operator=operator), environment=NO_GPU)
            measure("  Polygraphy, ONNX Runtime alone", *POLYGRAPHY, Path(folder, "attention.onnx"), "--onnxrt")


def dinov2(folder):
    model = published(folder, "dinov2-small")
    measure("dinov2-small, fp32, outputs only", *CHECK, *model, "--precision", "fp32", "--no-layers")
    measure("  Polygraphy", *POLYGRAPHY, model[0], "--trt", "--onnxrt")


def dinov2_layers(folder):
    model = published(folder, "dinov2-small")
    measure("dinov2-small, fp32, with layers", *CHECK, *model, "--precision", "fp32", "--layers")
    everything = ("--trt-outputs", "mark", "all", "--onnx-outputs", "mark", "all")
    measure("  Polygraphy, mark all", *POLYGRAPHY, model[0], "--trt", "--onnxrt", *everything)


def llama_1b(folder):
    measure("1.1B Llama, bf16, with layers", *CHECK, llama(folder, "llama-1.1b"), "--precision", "bf16", "--layers")


def llama_1b_prompt(folder):
    np.savez(folder / "prompt.npz", input_ids=seeded.integers("prompt", (1, 64), 32_000))
    options = ("--inputs", folder / "prompt.npz", "--precision", "bf16", "--layers")
    measure("1.1B Llama, bf16, with layers, one prompt", *CHECK, llama(folder, "llama-1.1b"), *options)


def llama_7b(folder):
    measure("7B Llama, bf16, with layers", *CHECK, llama(folder, "llama-7b"), "--precision", "bf16", "--layers")


def reference_alone(label, model, inputs):
    """The oracle and the baseline in bf16, with no TensorRT."""
    program = "import sys, numpy, trtconform; trtconform.Expected(sys.argv[1], dict(numpy.load(sys.argv[2])), 'bf16')"
    measure(f"the reference alone: {label}", sys.executable, "-c", program, model, inputs)


def write_chain(path, layers, width=128, rows=32_768):
    op = GraphBuilder("chain")
    x = op.input("x", [rows, width])
    for layer in range(layers):
        weights = seeded.normal(f"scaling/{layer}", (width, width), width**-0.5)
        x = op("Add", op("Mul", x, 0.5), op("Tanh", op("MatMul", x, weights)))
    op("Identity", x, name="y")
    onnx.save(op.model({"y": [rows, width]}), path, save_as_external_data=True)


def growth(folder):
    """Each pair differs tenfold: in weights, in nodes, and in tokens, which is a hundredfold in work."""
    np.savez(folder / "tokens.npz", input_ids=seeded.integers("tokens", (4, 64), 32_000))
    for name in ("llama-0.1b", "llama-1.1b"):
        reference_alone(name, llama(folder, name), folder / "tokens.npz")
    np.savez(folder / "rows.npz", x=seeded.normal("rows", (32_768, 128)))
    for layers in (100, 1000):
        write_chain(folder / f"chain-{layers}.onnx", layers)
        reference_alone(f"{4 * layers:,} nodes", folder / f"chain-{layers}.onnx", folder / "rows.npz")
    for tokens in (4096, 40_960):
        write_attention(folder, tokens, operator=False)
        reference_alone(f"8 heads × {tokens:,} tokens", folder / "attention.onnx", folder / "inputs.npz")


def write_long_attention(folder, length=56_320, heads=32):
    from polygraphy.tools import multi_device as md

    from fixtures.attention.data import Weights, tokens
    from fixtures.attention.graph import KEEP_FP32, SHARDING, attention_graph

    if not (folder / "long.npz").exists():
        model = attention_graph(Weights.seeded(heads, 128))
        onnx.save(model, folder / "long.onnx")
        ends = ([md.ShardTensor(name, 0, 3)] for name in ("input", "output"))
        layers = [md.AttentionLayerHint(SHARDING.queries[0], gather_kv=True, gather_q=False)]
        collective = md.DistCollective(nb_rank=2, reduce_scatter_reduce_op="max")
        hints = md.ShardHints("CP", layers, collective, *ends, SHARDING.key_axis, SHARDING.value_axis, 4)
        hints.save(str(folder / "long.hints.json"))
        np.savez(folder / "long.npz", input=tokens(length, 1, heads * 128))
    kept = [f"--keep-fp32={pattern}" for pattern in KEEP_FP32]
    return folder / "long.onnx", "--inputs", folder / "long.npz", "--precision", "fp16", *kept


def long_attention(folder):
    measure("attention at 56,320 tokens, 1 rank", *CHECK, *write_long_attention(folder))


def long_attention_on_2_ranks(folder):
    measure("attention at 56,320 tokens, 2 ranks", *CHECK, *write_long_attention(folder), "--ranks", 2)


ROWS = (memory, memory_llama, attention_on_the_cpu, dinov2, dinov2_layers, llama_1b, llama_1b_prompt, llama_7b)
ROWS += (growth, long_attention, long_attention_on_2_ranks)

if __name__ == "__main__":
    by_name = {row.__name__: row for row in ROWS}
    print("| Work | Time | Memory | Build and load | Exit code |")
    for name in sys.argv[2:] or by_name:
        by_name[name](Path(sys.argv[1]).absolute())
