"""Exit codes: 0 passed, 1 failed, 2 bad input or usage, 3 inconclusive."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from typing import Any

from trtconform.backends import machine
from trtconform.backends.choice import BACKENDS
from trtconform.errors import TrtconformError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="trtconform", description="Are my TensorRT engines still right and fast?")
    parser.add_argument("--version", action="version", version=f"trtconform {machine.version('trtconform')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands.add_parser("run", help="run the shipped suites; takes pytest's arguments")
    commands.add_parser("doctor", help="show what this machine has, and what to install for the rest")
    compare = commands.add_parser("compare", help="compare two .npy files by an explicit tolerance")
    compare.add_argument("actual", metavar="ACTUAL.npy")
    compare.add_argument("expected", metavar="EXPECTED.npy")
    compare.add_argument("--rtol", type=float, default=0.0, help="relative tolerance (default 0)")
    compare.add_argument("--atol", type=float, default=0.0, help="absolute tolerance (default 0)")
    _model_commands(commands)
    return parser


def _model_commands(commands: Any) -> None:
    model = argparse.ArgumentParser(add_help=False)
    model.add_argument("model", metavar="MODEL.onnx", help="or a case file; {rank} in the name stands for each rank")
    model.add_argument("--precision", metavar="LIST", help="any of fp32, tf32, fp16, bf16 (default fp32,fp16,bf16)")
    several: dict[str, Any] = {"action": "append", "default": []}
    model.add_argument(
        "--inputs", metavar="[NAME=]FILE", **several, help=".npy, .npz, Polygraphy's JSON, ONNX test data"
    )
    model.add_argument(
        "--shape", metavar="NAME=MIN,OPT,MAX", **several, help="of an axis (1,2,8) or input (1x3,2x3,8x3)"
    )
    model.add_argument("--keep-fp32", metavar="NODE", **several, help="keep these nodes in fp32; takes wildcards")
    model.add_argument("--ranks", metavar="N", help="shard it by --hints, unless it is sharded already")
    model.add_argument(
        "--hints", metavar="FILE", help="Polygraphy's (default MODEL.hints.json or hints.json beside it)"
    )
    model.add_argument(
        "--plugin", metavar="SOURCE", **several, help="MODULE[:NAME], FILE.py or LIB.so[:INIT[:NAMESPACE]]"
    )
    model.add_argument("--workspace", metavar="SIZE", help="TensorRT's workspace limit, such as 512M")
    running = argparse.ArgumentParser(add_help=False, parents=[model])
    running.add_argument("--backend", choices=BACKENDS, type=str.lower, default="auto")
    running.add_argument("--report-dir", metavar="DIR", default="reports", help="default reports/")
    running.add_argument(
        "--timeout", metavar="SECONDS", type=float, default=3600, help="for one precision (default 3600)"
    )

    check = commands.add_parser("check", parents=[running], help="build, run and judge a model of your own")
    check.add_argument("--outputs", metavar="[NAME=]FILE", **several, help="judge these, made elsewhere from --inputs")
    check.add_argument("--engine", metavar="PLAN", help="run this plan, built elsewhere")
    check.add_argument("--no-build", action="store_true", help="on the cpu backend, do not have TensorRT build it")
    check.add_argument("--triage", action="store_true", help="on a failure, find whose fault it is")
    init = commands.add_parser("init", parents=[model], help="write a case file for pytest, with its goldens")
    init.add_argument("--force", action="store_true", help="replace the case file")
    triage = commands.add_parser("triage", parents=[running], help="find whose fault a failure is, and cut it down")
    triage.add_argument("--seconds", type=float, default=100, help="when to stop searching (default 100 a precision)")


def _dispatch(arguments: Sequence[str]) -> int:
    if arguments[:1] == ["run"]:
        from trtconform.cli.run import run

        return run(arguments[1:])
    given = _parser().parse_args(arguments)
    if given.command == "doctor":
        from trtconform.cli.doctor import doctor

        return doctor()
    if given.command != "compare":
        return getattr(importlib.import_module(f"trtconform.cli.{given.command}"), given.command)(given)
    from trtconform.cli.compare import compare_files

    return compare_files(given.actual, given.expected, rtol=given.rtol, atol=given.atol)


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        return _dispatch(list(sys.argv[1:] if arguments is None else arguments))
    except TrtconformError as error:
        print(f"trtconform: {error}", file=sys.stderr)
        return 2
    except MemoryError:
        print("trtconform: there is not enough memory. Use smaller shapes.", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
