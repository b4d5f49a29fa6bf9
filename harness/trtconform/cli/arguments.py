"""The command line. Each command names the module and function that carry it out."""

import argparse
import functools
from typing import Any

from trtconform._util.parsing import for_argparse, list_of, parse_count, parse_ranks, parse_time
from trtconform.backends import machine
from trtconform.backends.choice import BACKENDS
from trtconform.model.precision import DEFAULT_PRECISIONS, Precision

_SEVERAL: dict[str, Any] = {"action": "append", "default": []}
_HOST_CODE = "run the host code in a plan that you trust, such as a version-compatible one"
_FILES = ".npy, .npz, JSON, raw .bin, or ONNX's test data"
_seconds = for_argparse(parse_time)


class _Once(argparse.Action):
    """For an option that names one thing. A second would otherwise take the place of the first in silence."""

    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, value: Any, flag: str | None = None) -> None:
        if getattr(namespace, self.dest) not in (self.default, value):
            parser.error(f"{flag} is given twice, and takes one value. Drop one.")
        setattr(namespace, self.dest, value)


class _Listed(argparse.Action):
    """For a list with commas, which may be given in several parts."""

    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, value: Any, flag: str | None = None) -> None:
        earlier = getattr(namespace, self.dest)
        setattr(namespace, self.dest, value if earlier is None else f"{earlier},{value}")


def parser() -> argparse.ArgumentParser:
    """That of all commands."""
    top = argparse.ArgumentParser(prog="trtconform", description="Are my TensorRT engines still right and fast?")
    top.add_argument("--version", action="version", version=f"trtconform {machine.version('trtconform')}")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, help: str, module: str = "") -> argparse.ArgumentParser:
        own = commands.add_parser(name, help=help, description=f"{help[0].upper()}{help[1:]}.")
        own.set_defaults(module=module or name)
        return own

    command("run", "run the shipped suites; takes pytest's arguments")
    _check(command("check", "build, run and judge a model of your own, or judge a job"))
    _pack(command("pack", "write a job that another machine runs with only TensorRT and NumPy"))
    init = _one_model(command("init", "write a case file and goldens for a model, or for a Triton repository"))
    init.add_argument("--force", action="store_true", help="replace the case file")
    triage = _running(_one_model(command("triage", "find whose fault a failure is, and cut it down")), timeout=120)
    triage.add_argument(
        "--seconds", type=_seconds, default=100, help="when to stop searching (default 100 a precision)"
    )
    _fix(command("fix", "write a model that this TensorRT gets right"))
    _hunt(command("hunt", "search generated graphs for faults of TensorRT"))
    _ab(command("ab", "time two models, plans or Python environments in turns"))
    _gate(command("gate", "hold a run's results against a baseline"))
    _accept(command("accept", "pin results as the baseline for their kind of machine", "gate"))
    report = command("report", "write the HTML, Markdown and JUnit reports from results", "gate")
    report.add_argument("results", metavar="RESULTS.json")
    report.add_argument("--report-dir", metavar="DIR", default="reports", help="default reports/")
    _history(command("history", "print and plot the runs so far, with their steps and creeps"))
    compare = command("compare", "compare two .npy files by an explicit tolerance")
    compare.add_argument("actual", metavar="ACTUAL.npy")
    compare.add_argument("expected", metavar="EXPECTED.npy")
    compare.add_argument("--rtol", type=float, default=0.0, help="relative tolerance (default 0)")
    compare.add_argument("--atol", type=float, default=0.0, help="absolute tolerance (default 0)")
    _tensorrt_python(command("doctor", "show what this machine has, and what to install for the rest"))
    return top


def _tensorrt_python(own: argparse.ArgumentParser) -> None:
    help = "the Python whose TensorRT builds and runs the engines (default: this one)"
    own.add_argument("--tensorrt-python", metavar="PATH", action=_Once, help=help)


def _backend(own: argparse.ArgumentParser) -> None:
    own.add_argument("--backend", choices=BACKENDS, type=str.lower, default="auto")
    _tensorrt_python(own)


def _layers(own: argparse.ArgumentParser) -> None:
    help = "judge kernel by kernel too (default: on TensorRT)"
    own.add_argument("--layers", action=argparse.BooleanOptionalAction, help=help)


def _building(own: argparse.ArgumentParser) -> None:
    add = own.add_argument
    add("--shape", metavar="NAME=MIN,OPT,MAX", **_SEVERAL, help="of an axis (batch=1,2,8) or an input (x=1x3,2x3,8x3)")
    add("--keep-fp32", metavar="NODE", **_SEVERAL, help="auto, or nodes by name, operator or module; takes wildcards")
    add("--plugin", metavar="SOURCE", **_SEVERAL, help="MODULE[:NAME], FILE.py[:NAME] or LIB.so[:INIT[:NAMESPACE]]")
    add("--workspace", metavar="SIZE", action=_Once, help="TensorRT's workspace limit, such as 512M")


def _one_model(own: argparse.ArgumentParser) -> argparse.ArgumentParser:
    add = own.add_argument
    once: dict[str, Any] = {"action": _Once}
    add("model", metavar="MODEL.onnx", help="or a case file, or FILE.py:FUNCTION; {rank} is each rank")
    add("--precision", metavar="LIST", action=_Listed, help="fp32,fp16,bf16 (the default), tf32, fp8, int8 or int4")
    add("--ranks", metavar="N", action=_Listed, help="shard it by --shard or --hints, unless it is sharded already")
    add("--shard", choices=("tensor", "context"), type=str.lower, **once, help="how to shard a transformer")
    add("--hints", metavar="FILE", **once, help="Polygraphy's (default MODEL.hints.json or hints.json beside it)")
    add("--against", metavar="SOURCE.onnx", **once, help="the model that it was made from, and must agree with")
    add("--dropped-output", metavar="NAME", **_SEVERAL, help="an output of that source which it lacks on purpose")
    add("--placement", metavar="NAME=HOW", **_SEVERAL, help="on the ranks: shard(AXIS), partial, replicate")
    add("--max-loss", metavar="X", type=float, **once, help="the error that quantizing may cost (with --against: 0.25)")
    add("--decode", metavar="N", type=for_argparse(parse_count), **once, help="a prefill, then N tokens on the cache")
    add("--cache", metavar="PAST=PRESENT", **_SEVERAL, help="an input, and the output that it gets next")
    add("--skip", metavar="SAMPLE", type=str.lower, **_SEVERAL, help="a generated sample to leave out, such as largest")
    weak = "let TensorRT choose each layer's precision, as trtexec --fp16 does (default: before TensorRT 10)"
    add("--weakly-typed", action=argparse.BooleanOptionalAction, help=weak)
    add("--calibration-cache", metavar="FILE", **once, help="the scales of int8 for a model without Q/DQ nodes")
    add("--trtexec", metavar='"ARGS"', **once, help="build as this line does: its precisions, shapes and settings")
    data: dict[str, Any] = {**_SEVERAL, "nargs": "+"}
    add("--inputs", metavar="[NAME=]FILE", **data, help=f"{_FILES}; a dataset: a folder, a glob, FILE.py:FUNCTION")
    add("--calibration", metavar="DATA", **data, help="the dataset on which to calibrate int8 and fp8")
    add(
        "--metric",
        metavar="NAME",
        **_SEVERAL,
        help="top1, top5, map, iou, wer, cer, psnr, ssim, cosine, recall, or FILE.py:FUNCTION",
    )
    add("--max-drop", metavar="[NAME=]X", **_SEVERAL, help="how much worse than the float model's a score may be")
    add("--postprocess", metavar="FILE.py:FUNCTION", **once, help="from the outputs to what the metrics take")
    _building(own)
    return own


def _running(own: argparse.ArgumentParser, timeout: int = 3600) -> argparse.ArgumentParser:
    _backend(own)
    _layers(own)
    own.add_argument("--report-dir", metavar="DIR", default="reports", help="default reports/")
    hung = f"for a build or a sample (default {timeout})"
    own.add_argument("--timeout", metavar="SECONDS", type=_seconds, default=timeout, help=hung)
    return own


def _check(own: argparse.ArgumentParser) -> None:
    add = _running(_one_model(own)).add_argument
    add("-v", "--verbose", action="store_true", help="also print the checklist, and each limit of a failed output")
    add("--only", metavar="ID", action=_Once, help="run just this one of the runs asked for, as in fp16-2ranks")
    add("--outputs", metavar="[NAME=]FILE", **_SEVERAL, help="judge these, made elsewhere from --inputs")
    add("--engine", metavar="PLAN", action=_Once, help="run this plan, built elsewhere")
    add("--save-model", metavar="DIR", action=_Once, help="write the ONNX graphs that are checked, one for each rank")
    add("--allow-host-code", action="store_true", help=_HOST_CODE)
    add("--lifecycle", action="store_true", help="also rebuild it, reload it, and run it on threads and in CUDA graphs")
    add("--no-gpu-sharing", action="store_true", help="refuse to put several ranks on one GPU")
    add("--no-build", action="store_true", help="on the cpu backend, do not have TensorRT build it")
    add("--triage", action="store_true", help="on a failure, find whose fault it is")


def _fix(own: argparse.ArgumentParser) -> None:
    add = _one_model(own).add_argument
    _backend(own)
    _layers(own)
    add("--out", metavar="FIXED.onnx", action=_Once, required=True, help="the file to write")
    add("--force", action="store_true", help="replace that file")
    add("--lifecycle", action="store_true", help="also take the fixed model through an engine's life cycle")
    add("--seconds", type=_seconds, default=900, help="when to stop searching (default 900)")
    add("--timeout", metavar="SECONDS", type=_seconds, default=600, help="for a build or a sample (default 600)")


def _pack(own: argparse.ArgumentParser) -> None:
    add = _one_model(own).add_argument
    _layers(own)
    add("--engine", metavar="PLAN", action=_Once, help="run this plan, built for the device")
    add("--out", metavar="JOB", action=_Once, required=True, help="the folder to write")
    add("--force", action="store_true", help="replace that job, and its recordings")


def _hunt(own: argparse.ArgumentParser) -> None:
    def add(flag: str, metavar: str, parse: Any, help: str, default: Any = None) -> None:
        own.add_argument(flag, metavar=metavar, type=for_argparse(parse), action=_Once, default=default, help=help)

    number = functools.partial(parse_count, least=0)
    add("--minutes", "N", functools.partial(parse_time, unit="minutes"), "default 5, or as long as --trials takes")
    add("--seed", "S", number, "decides the graphs (default: a new one)")
    add("--trials", "N", functools.partial(parse_count, most=10**9), "stop after so many graphs")
    add("--only", "LIST", list_of(number), "replay just these trials of the seed")
    add("--precision", "LIST", list_of(Precision.parse), "default fp32,fp16,bf16", DEFAULT_PRECISIONS)
    add("--ranks", "LIST", parse_ranks, "default 1,2")
    add("--workers", "N", parse_count, "the most processes (default: one a core up to 16; 1 on full TensorRT)")
    add("--timeout", "SECONDS", parse_time, "after which a graph counts as hung (default 60; 0: never)", 60)
    _backend(own)
    own.add_argument("--report-dir", metavar="DIR", default="reports", help="default reports/")


def _ab(own: argparse.ArgumentParser) -> None:
    add = own.add_argument
    add("a", metavar="A", help="a model, a case file, or a plan (.plan, .engine, .trt)")
    add("b", metavar="B", nargs="?", help="by default A again, for two environments")
    add("--threshold", metavar="SHARE", default="5%", help="how much slower B may be (default 5%%)")
    add("--seconds", type=_seconds, default=20, help="how long to go on while the answer is not clear (default 20)")
    add("--python-a", metavar="PYTHON", help="run A in this environment")
    add("--python-b", metavar="PYTHON", help="run B in this environment")
    add("--precision", action=_Once, help="fp32, tf32, fp16 or bf16 (default: each model's own)")
    _backend(own)
    add("--flush-l2", action="store_true", help="flush the GPU's L2 cache before each round")
    add("--allow-host-code", action="store_true", help=_HOST_CODE)
    add("--inputs", metavar="[NAME=]FILE", **_SEVERAL, help=_FILES)
    _building(own)


def _gate(own: argparse.ArgumentParser) -> None:
    add = own.add_argument
    add("baseline", metavar="BASELINE.json", help="or a folder of pinned baselines")
    add("candidates", metavar="CANDIDATE.json", nargs="+", help="several are repeats of one run")
    add("--threshold", metavar="SHARE", default="10%", help="for latency (default 10%%)")
    add("--memory-threshold", metavar="SHARE", default="10%", help="for device memory and plan size (default 10%%)")
    add("--headroom-threshold", metavar="SHARE", default="50%", help="of an output's headroom (default 50%%)")
    add("--report-dir", metavar="DIR", help="write the reports there, with the comparison")


def _history(own: argparse.ArgumentParser) -> None:
    add = own.add_argument
    add("sources", metavar="RESULTS", nargs="*", help="more runs: results.json files, or folders such as CI artifacts")
    add("--model", metavar="NAME", **_SEVERAL, help="only this model; takes wildcards")
    add("--last", metavar="N", type=for_argparse(parse_count), default=200, help="runs of a machine (default 200)")
    add("--report-dir", metavar="DIR", default="reports", help="has history/, and gets the page (default reports/)")
    add("-v", "--verbose", action="store_true", help="print every figure, step and creep")


def _accept(own: argparse.ArgumentParser) -> None:
    add = own.add_argument
    add("results", metavar="RESULTS.json", nargs="*", help="default reports/results.json; several are repeats")
    add("--baselines", metavar="DIR", default="reports/baselines", help="default reports/baselines/")
    add("--add", action="store_true", help="keep the pinned runs' times as repeats")
    add("--replace", action="store_true", help="drop the pinned tests that the run lacks, skipped or did not time")
    add("--force", action="store_true", help="accept a run that has failures")
