"""The reference on the GPU beside that on the host: ``python -m benchmarks.reference_devices FOLDER``.

FOLDER has models with their inputs, as `benchmarks.architectures` writes them. For each it prints how far the two
oracles are apart, and in each precision the GPU's expected rounding error as a multiple of the host's.
"""

import os
import sys
from pathlib import Path

import numpy as np

from trtconform import Case, Precision
from trtconform.reference.expectation import expect
from trtconform.reference.oracle import devices

PRECISIONS = (Precision.FP32, Precision.FP16, Precision.BF16)


def first_outputs(path, place):
    os.environ[devices.CHOICE] = place
    case = Case(path.stem, path)
    inputs = dict(np.load(path.with_suffix(".npz")))
    return [next(iter(expect(case, inputs, kind, explain=False).outputs.values())) for kind in PRECISIONS]


if __name__ == "__main__":
    print(f"| Model | Oracles differ by | {' | '.join(PRECISIONS)} |")
    for path in sorted(Path(sys.argv[1]).glob("*.onnx")):
        on_host, on_gpu = (first_outputs(path, place) for place in ("cpu", "gpu"))
        apart = np.abs(on_gpu[0].values - on_host[0].values).max() / np.abs(on_host[0].values).max()
        ratios = [
            np.mean(ours.budget.noise.rows) / np.mean(theirs.budget.noise.rows)
            for ours, theirs in zip(on_gpu, on_host, strict=True)
        ]
        print(f"| {path.stem} | {apart:.0e} | {' | '.join(f'{ratio:.2f}' for ratio in ratios)} |", flush=True)
