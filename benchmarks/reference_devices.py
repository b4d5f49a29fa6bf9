"""The reference on the GPU beside that on the host: ``python -m benchmarks.reference_devices FOLDER``.

FOLDER has models with their inputs, as `benchmarks.architectures` writes them. For each it prints how far the two
oracles are apart, and in each precision the GPU's expected rounding error as a multiple of the host's, and the
headroom that the cpu backend's outputs have by it.
"""

import os
import sys
from pathlib import Path

import numpy as np

from trtconform import Arithmetic, Case, Precision, retype
from trtconform.backends.cpu.backend import open_engine
from trtconform.compare.assess import assess
from trtconform.reference.expectation import expect
from trtconform.reference.oracle import devices

PRECISIONS = (Precision.FP32, Precision.FP16, Precision.BF16)


def expectations(case, inputs, place):
    os.environ[devices.CHOICE] = place
    own = case.replace()  # a case keeps its oracle's values
    return [expect(own, inputs, precision, explain=False) for precision in PRECISIONS]


def first(expectation):
    return next(iter(expectation.outputs.values()))


def row(path):
    case = Case(path.stem, path)
    inputs = dict(np.load(path.with_suffix(".npz")))
    on_host, on_gpu = (expectations(case, inputs, place) for place in ("cpu", "gpu"))
    exact = first(on_host[0]).values
    cells = [path.stem, f"{np.abs(first(on_gpu[0]).values - exact).max() / np.abs(exact).max():.0e}"]
    for precision, ours, theirs in zip(PRECISIONS, on_gpu, on_host, strict=True):
        ratio = np.mean(first(ours).budget.noise.rows) / np.mean(first(theirs).budget.noise.rows)
        sound = open_engine(retype(case.graph, precision).graph, precision).run(inputs)
        cells.append(f"{ratio:.2f}, {assess(sound, ours, arithmetic=Arithmetic.ieee()).headroom:.0%}")
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    print(f"| Model | Oracles differ by | {' | '.join(PRECISIONS)} |")
    for path in sorted(Path(sys.argv[1]).glob("*.onnx")):
        print(row(path), flush=True)
