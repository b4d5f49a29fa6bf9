"""How well engines are judged kernel by kernel: ``python -m benchmarks.layer_score FOLDER``.

FOLDER holds what `benchmarks.architectures` exports. Each model is built in each precision and judged as it is, which
must pass, and then with faults. The records go into a file, a line for each engine; ``--report`` only sums that up.
"""

import argparse
import itertools
import json
import pickle
import random
import time
from collections import Counter
from pathlib import Path

import numpy as np

from benchmarks import layer_faults
from trtconform import Case, Precision, Sample, judge, retype
from trtconform.backends import choice
from trtconform.errors import TrtconformError
from trtconform.execute.building import build_plan, load_engine
from trtconform.model.arithmetic import TENSOR_CORES
from trtconform.prepare.build import prepare_build
from trtconform.processes.world import World
from trtconform.reference.kernels.graph import KernelGraph
from trtconform.reference.kernels.judging import judge_trace
from trtconform.reference.oracle import devices
from trtconform.runner import worker
from trtconform.runner.run import Runner

HELD_OUT = {"gemma3", "starcoder2", "stablelm", "cohere", "granite", "codegen", "xglm", "electra", "convbert"}
HELD_OUT |= {"roformer", "squeezebert", "mt5", "siglip", "hubert", "ghostnet", "edgenext", "cait", "davit", "gmlp"}
HELD_OUT |= {"nfnet", "eva02", "repvit", "dla", "efficientvit"}
"""The method and its limits were settled without these."""
TRAINED = {"distilgpt2", "SmolLM2-135M-Instruct", "distilbert-sst2", "t5-small", "whisper-tiny", "dinov2-small"}
TRAINED |= {"resnet-50", "detr", "ms-marco-MiniLM", "flan-t5-small", "wav2vec2-base", "vit-base", "whisper-base"}
WITHOUT_EFFECT = ("no tensor of the engine changes by a rounding", "in float64 no output changes by 0.001%")
PRECISIONS = (Precision.FP32, Precision.FP16, Precision.BF16)


def traced(case, precision, backend, path):
    """A run of the case's debug engine. It is kept in `path`, so that scoring it again needs no GPU."""
    if not path.exists():
        runs_on = worker.opened(choice.resolve(backend))
        runs_on.enter(World())
        built = build_plan(runs_on, prepare_build(case, precision, World()).for_debugging, World())
        with load_engine(runs_on, built, World())[0] as engine:
            path.write_bytes(pickle.dumps(engine.trace(case.samples[0].inputs)))
    return pickle.loads(path.read_bytes())


def score(path, precision, options):
    """In a worker: the record of one model in one precision."""
    inputs = dict(np.load(path.with_suffix(".npz")))
    case = Case(path.stem, path, [Sample("given", inputs)])
    stem = f"{case.name}.{precision}"
    draw = random.Random(stem)
    trace = traced(case, precision, options.backend, options.traces / f"{stem}.trace")
    wrong_engines = []
    for index in range(options.wrong_engines):
        model, node, kind = layer_faults.in_weights(case.graph, draw)
        wrong = traced(case.replace(source=model), precision, options.backend, options.traces / f"{stem}.{index}.trace")
        wrong_engines.append((node, kind, wrong))
    if options.only_trace:
        return {}

    graph = KernelGraph(retype(case.graph, precision).graph, precision, TENSOR_CORES)
    begun = time.monotonic()
    trials = layer_faults.Trials(graph, inputs, trace, devices.choose(graph.model, inputs))
    correct = trials.correct
    record = {"seconds to judge": time.monotonic() - begun, "kernels": len(trace.kernels), "steps": len(correct.steps)}
    by_outputs = judge(case.graph, inputs, trace.outputs, precision)
    verdict = by_outputs.with_layers(correct)
    record |= {
        "message": "" if verdict.passed and verdict.headroom >= 0 else str(verdict),
        "passed": verdict.passed,
        "output usage": min(1e9, 1 - by_outputs.headroom),
        "share": correct.share,
        "usage": min(1e9, 1 - correct.headroom),
        "wrong": correct.first_wrong is not None,
        "faults": [],
    }
    if not correct.passed:
        return record
    for node, kind, wrong in wrong_engines:
        record["faults"].append(layer_faults.record(node, kind, judge_trace(graph, inputs, wrong)) | {"built": True})
    faults = trials.drawn(draw)
    start = time.monotonic()
    for _ in range(options.faults):
        if time.monotonic() - start < options.seconds:
            record["faults"].append(next(faults))
    return record


def measure(options):
    paths = sorted(options.folder.glob("*.onnx"), key=lambda path: -path.stat().st_size)
    options.traces.mkdir(exist_ok=True)
    options.records.write_text("")
    with Runner(choice.resolve("auto"), workers=options.workers) as runner:
        executor = runner.executor(Precision.FP32)

        def one(job):
            precision, path = job
            start = time.monotonic()
            try:
                (record,) = executor.call(score, path, precision, options, timeout=3600)
            except TrtconformError as error:
                record = {"not run": str(error)[:600]}
            record |= {"model": path.stem, "precision": precision, "seconds": time.monotonic() - start}
            with options.records.open("a") as file:
                file.write(json.dumps(record) + "\n")

        executor.map(one, itertools.product(map(Precision.parse, options.precision.split(",")), paths))


def group_of(record):
    if record["model"] in TRAINED:
        return "trained"
    return "held out" if record["model"] in HELD_OUT else "calibration"


def report(records):
    ran = [record for record in records if "steps" in record]
    print("| Models | Precision | Engines | With a wrong step | Most budget used | Least share | ", end="")
    print("Faults | Caught | Located |\n" + "|---" * 9 + "|")
    for group, precision in itertools.product(("calibration", "held out", "trained"), PRECISIONS):
        own = [record for record in ran if (group_of(record), record["precision"]) == (group, precision)]
        right = [record for record in own if record["steps"] and record["usage"] <= 1]
        faults = [fault for record in own for fault in record["faults"]]
        if faults:
            cells = [group, precision, len(own), sum(record["wrong"] for record in own)]
            cells += [f"{max(record['usage'] for record in right):.0%}"]
            cells += [f"{min(record['share'] for record in right):.0%}", len(faults)]
            cells += [f"{np.mean([fault[key] for fault in faults]):.1%}" for key in ("caught", "located")]
            print("| " + " | ".join(map(str, cells)) + " |")
    for precision in PRECISIONS:
        faults = [fault for record in ran if record["precision"] == precision for fault in record["faults"]]
        if not faults:
            continue
        built = [fault for fault in faults if fault.get("built")]
        print(f"\n{precision}: {len(faults)} faults, {sum(fault['caught'] for fault in faults)} caught, ", end="")
        print(f"{sum(fault['located'] for fault in faults)} located; of the {len(built)} wrong engines, ", end="")
        print(f"{sum(fault['caught'] for fault in built)} and {sum(fault['located'] for fault in built)}")
        print("  kernels in the named step:", Counter(fault["kernels"] for fault in faults if fault["located"]))
        visible = [fault for fault in faults if fault["caught"] or kind_of_miss(fault) not in WITHOUT_EFFECT]
        located = np.mean([fault["located"] for fault in visible])
        print(f"  of the {len(visible)} that have an effect, {located:.1%} located")
        print("  misses:", Counter(kind_of_miss(fault) for fault in faults if not fault["caught"]))
    for record in records:
        for text in filter(None, (record.get("not run"), record.get("message"))):
            print(f"\n{record['model']} in {record['precision']}: {text[:900]}")


def kind_of_miss(fault):
    if fault.get("built"):
        return "wrong engine"
    if fault["roundings"] < 1:
        return WITHOUT_EFFECT[0]
    if fault["outputs"] < 1e-5:
        return WITHOUT_EFFECT[1]
    return "one changes by " + ("under 1%" if fault["change"] < 0.01 else "1% or more")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--backend", default="tensorrt")
    parser.add_argument("--precision", default="bf16,fp16,fp32")
    parser.add_argument("--traces", type=Path, default=Path("traces"), help="where the debug engines' runs are kept")
    parser.add_argument("--only-trace", action="store_true", help="do just what needs the GPU")
    parser.add_argument("--wrong-engines", type=int, default=1, help="to build for each correct one")
    parser.add_argument("--workers", type=int, default=16)
    parser.add_argument("--faults", type=int, default=20, help="in the reference, for each engine")
    parser.add_argument("--seconds", type=float, default=600, help="for the faults of one engine")
    parser.add_argument("--records", type=Path, default=Path("layer-score.jsonl"))
    parser.add_argument("--report", action="store_true", help="only sum up the records")
    arguments = parser.parse_args()
    if not arguments.report:
        measure(arguments)
    report([json.loads(line) for line in arguments.records.read_text().splitlines()])
