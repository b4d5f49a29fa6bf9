"""Exit codes: 0 passed, 1 failed, 2 bad input or usage, 3 inconclusive."""

import argparse
import sys
from collections.abc import Sequence

from trtconform.backends import machine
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
    return parser


def _dispatch(arguments: Sequence[str]) -> int:
    if arguments[:1] == ["run"]:
        from trtconform.cli.run import run

        return run(arguments[1:])
    given = _parser().parse_args(arguments)
    if given.command == "doctor":
        from trtconform.cli.doctor import doctor

        return doctor()
    from trtconform.cli.compare import compare_files

    return compare_files(given.actual, given.expected, rtol=given.rtol, atol=given.atol)


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        return _dispatch(list(sys.argv[1:] if arguments is None else arguments))
    except TrtconformError as error:
        print(f"trtconform: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
