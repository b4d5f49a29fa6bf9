"""How much of each limit sound outputs use, and whether TF32 or fp16 passes as fp32, by the outputs alone.

python -m benchmarks.output_score [--cpu | --torch] [--seconds N] [--models FOLDER] [--save FOLDER] [NAME ...]

It takes torch, transformers, timm and torchvision. For each precision a line gives the per cent used of the limits on
overall RMS, worst row, worst column, worst element, gain, offset and the ceiling. The last column gives how many times
its fp32 budget the result in TF32 is, and that in fp16. A `!` marks a false alarm or a miss.
"""

import argparse
import contextlib
import functools
import io
import multiprocessing
import os
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np

from fixtures.proof.subjects import DECIDING, DELICATE, SUBJECTS
from trtconform import Case, Precision, Sample, retype
from trtconform._util import resources
from trtconform.backends import choice
from trtconform.backends.cpu.backend import open_engine
from trtconform.compare.assess import assess
from trtconform.execute import building
from trtconform.processes.world import World
from trtconform.reference.expectation import expect
from trtconform.runner.builders import plan_for
from trtconform.target import tf32

CALIBRATION = "bert-wide bert gpt2 llama t5 dinov2 segformer resnet mobilenetv3 convnext swin gemma2 squeezenet"
HELD_OUT = "distilbert gpt-neox bart clip-vision mixer densenet"
GRAPHS = "matmul-k64 matmul-k1024 matmul-k16384 matmul-k4096-offset score classifier router gated-cell convolution"
PRECISIONS = (Precision.FP32, Precision.FP16, Precision.BF16)
ALL_GRAPHS = DECIDING | DELICATE | SUBJECTS


def prepare(with_tf32):
    os.environ[tf32.REQUEST] = str(int(with_tf32))
    warnings.simplefilter("ignore")


def export(name, options):
    if name not in ALL_GRAPHS and not (options.models / f"{name}.npz").exists():
        from benchmarks import architectures

        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            architectures.export(name, options.models)


def open_case(name, options):
    if name in ALL_GRAPHS:
        return ALL_GRAPHS[name]()
    return Case(name, options.models / f"{name}.onnx", [Sample("given", dict(np.load(options.models / f"{name}.npz")))])


def run_in_torch(case, precision):
    """The model that was exported, run eagerly."""
    import torch

    from benchmarks import architectures

    architecture = architectures.ARCHITECTURES[case.name]
    torch.manual_seed(0)
    inputs = architecture.inputs()
    model = architectures.FirstOutput(architecture.make(), list(inputs)).eval()
    dtype = getattr(torch, precision.dtype.name)
    with torch.no_grad():
        if not architecture.trained:
            architectures.randomize(model, inputs.values())
        output = model.to(dtype)(*(x.to(dtype) if x.is_floating_point() else x for x in inputs.values()))
    return {case.graph.graph.outputs[0].name: output.float().numpy().astype(precision.dtype)}


def run(case, precision, options):
    """The outputs for the first sample."""
    inputs = case.samples[0].inputs
    if options.torch and precision == Precision.TF32:
        return open_engine(retype(case.graph, precision).graph, precision).run(inputs)
    if options.torch:
        return run_in_torch(case, precision)
    backend = open_backend("cpu" if options.cpu else "tensorrt")
    engine, _ = building.load_engine(backend, plan_for(backend, case, precision, World()), World())
    with engine:
        return engine.run(inputs)


open_backend = functools.cache(choice.open_backend)


def measure(name, precision, options):
    """The outputs and, but for TF32, what is expected of them."""
    case = open_case(name, options)
    outputs = run(case, precision, options)
    if options.save:
        np.savez(options.save / f"{name}.{precision}.npz", *(array.astype(np.float32) for array in outputs.values()))
    if precision == Precision.TF32:
        return outputs, None
    return outputs, expect(case, case.samples[0].inputs, precision, explain=False)


def collect(names, options):
    """By name and precision: what `measure` gave, or the error. What is not done in time is left out."""
    results = {}
    deadline = time.monotonic() + options.seconds
    context = multiprocessing.get_context("spawn")
    special = max(1, options.workers // 5)
    os.environ["OMP_NUM_THREADS"] = "1"
    with (
        context.Pool(max(1, options.workers - special), prepare, (False,)) as pool,
        context.Pool(special, prepare, (True,)) as tf32_pool,
    ):

        def start(name, _):
            for precision in (*PRECISIONS, Precision.TF32):
                keep = functools.partial(results.__setitem__, (name, precision))
                workers = tf32_pool if precision == Precision.TF32 and not options.torch else pool
                workers.apply_async(measure, (name, precision, options), callback=keep, error_callback=keep)

        def fail(name, error):
            results.update({(name, precision): error for precision in Precision})

        for name in names:
            callbacks = {"callback": functools.partial(start, name), "error_callback": functools.partial(fail, name)}
            pool.apply_async(export, (name, options), **callbacks)
        while len(results) < len(Precision) * len(names) and time.monotonic() < deadline:
            time.sleep(0.2)
        return dict(results)


def report(name, results, tally):
    """One line. `tally` counts each kind of outcome."""
    done = {kind: results[name, kind] for kind in Precision if isinstance(results.get((name, kind)), tuple)}
    cells = []
    for precision in PRECISIONS:
        if precision not in done:
            cells.append(f"{results.get((name, precision), 'not finished')!s:.60}")
            tally["not run"] += 1
            continue
        (verdict,) = assess(*done[precision]).outputs
        if verdict.unstable:
            cells.append("unstable")
            tally["unstable"] += 1
            continue
        usage = "/".join(f"{100 * share:.0f}" for share in verdict.usage.values())
        cells.append(f"{'' if verdict.passed else '!'}{usage} ({verdict.error or 0:.1e})")
        tally["passed" if verdict.passed else "false alarms"] += 1
    excesses = []
    for precision in (Precision.TF32, Precision.FP16):
        if precision in done and Precision.FP32 in done:
            (sound, expectation), (lower, _) = done[Precision.FP32], done[precision]
            if all(np.array_equal(lower[output], sound[output]) for output in sound):
                excesses.append("same")
                continue
            verdict = assess({output: array.astype(np.float32) for output, array in lower.items()}, expectation)
            excesses.append(f"{'!' if verdict.passed else ''}{1 - verdict.headroom:.2g}")
            tally["missed as fp32" if verdict.passed else "caught as fp32"] += 1
    print(f"{name:22} " + " | ".join(f"{cell:30}" for cell in cells) + " | " + " ".join(excesses), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help="of architectures or graphs")
    parser.add_argument("--cpu", action="store_true", help="judge the cpu backend, and not TensorRT")
    parser.add_argument("--torch", action="store_true", help="judge torch's eager outputs; TF32 is emulated")
    parser.add_argument("--seconds", type=float, default=135, help="when to report what is done")
    parser.add_argument("--workers", type=int, default=resources.cores())
    parser.add_argument("--models", type=Path, help="where the exports are kept")
    parser.add_argument("--save", type=Path, help="where to write the outputs")
    options = parser.parse_args()
    graphs = [] if options.torch else [*DELICATE, *DECIDING, *GRAPHS.split()]
    names = options.names or [*graphs, *CALIBRATION.split(), *HELD_OUT.split()]
    with tempfile.TemporaryDirectory() as scratch:
        options.models = options.models or Path(scratch)
        for folder in filter(None, (options.models, options.save)):
            folder.mkdir(parents=True, exist_ok=True)
        results = collect(names, options)
    kinds = ("passed", "false alarms", "unstable", "not run", "caught as fp32", "missed as fp32")
    tally = dict.fromkeys(kinds, 0)
    print(f"{'':22} " + " | ".join(f"{precision + ' (RMS error)':30}" for precision in PRECISIONS) + " | TF32 fp16")
    for name in names:
        report(name, results, tally)
    print(", ".join(f"{kind}: {count}" for kind, count in tally.items()))


if __name__ == "__main__":
    main()
