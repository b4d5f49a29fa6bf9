"""How ``trtconform check`` grows with the model and its inputs: ``python -m benchmarks.scaling [--huge]``.

Each row is ten times its base in one respect. ``--huge`` checks a model of 2.25 GiB instead.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import onnx

from trtconform import GraphBuilder, seeded


def write(path, layers, width, rows):
    op = GraphBuilder("chain")
    x = op.input("x", [rows, width])
    for layer in range(layers):
        weights = seeded.normal(f"scaling/{layer}", (width, width), width**-0.5)
        x = op("Add", op("Mul", x, 0.5), op("Tanh", op("MatMul", x, weights) if width > 8 else op("Cos", x)))
    op("Identity", x, name="y")
    onnx.save(op.model({"y": [rows, width]}), path, save_as_external_data=True)


def check(label, *size, options=("--precision", "fp32")):
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            [sys.executable, "-m", __spec__.name, str(Path(folder, "model.onnx")), *map(str, size)], check=True
        )
        start, environment = time.monotonic(), os.environ | {"TRTCONFORM_CACHE": folder}
        command = [sys.executable, "-m", "trtconform", "check", "model.onnx", *options]
        process = subprocess.Popen(
            command, cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        output = process.stdout.read().decode()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, output
    print(f"| {label} | {time.monotonic() - start:.0f} s | {usage.ru_maxrss / 2**20:.2f} GiB |", flush=True)


if __name__ == "__main__":
    if len(sys.argv) == 5:
        write(sys.argv[1], *map(int, sys.argv[2:]))
    elif "--huge" in sys.argv:
        check("2.25 GiB of weights, in fp16", 36, 4096, 1, options=("--precision", "fp16"))
    else:
        for scale in (1, 10):
            check(f"{400 * scale:,} nodes", 100 * scale, 8, 1, options=("--precision", "fp32", "--no-build"))
            check(f"{32 * scale} MiB of weights", 2 * scale, 2048, 1)
            check(f"{8 * scale} MiB of input", 2, 128, 16_384 * scale)
