"""Exit codes: 0 passed, 1 failed, 2 bad input or usage, 3 inconclusive, 128 + N ended by signal N."""

import argparse
import importlib
import io
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from trtconform._util.user_code import refusing_exit
from trtconform.backends import sessions
from trtconform.cli.arguments import parser
from trtconform.cli.termination import run_until_terminated
from trtconform.errors import TrtconformError
from trtconform.processes.launched import refuse_torchrun


def _dispatch(arguments: Sequence[str]) -> int:
    if arguments[:1] == ["run"]:
        from trtconform.cli.run import run

        return run(arguments[1:])
    options = parser().parse_args(_with_the_model_first(_with_trtexec_joined(arguments)))
    options.arguments = arguments
    with refusing_exit():
        return _carry_out(options)


def _with_trtexec_joined(arguments: Sequence[str]) -> list[str]:
    """argparse would take the line in ``--trtexec --fp16`` for an option."""
    words = list(arguments)
    while "--trtexec" in words[:-1]:
        at = words.index("--trtexec")
        words[at : at + 2] = [f"--trtexec={words[at + 1]}"]
    return words


def _with_the_model_first(words: list[str]) -> list[str]:
    """``--inputs`` takes several files, and would take a model that follows it for one more."""
    at = next((at for at, word in enumerate(words) if at > 2 and words[at - 2] == "--inputs" and word[:1] != "-"), 0)
    if not at or not words[1].startswith("-") or not re.search(r"\.(onnx|toml)$|\.py:", words[at], re.IGNORECASE):
        return words
    return [words[0], words[at], *words[1:at], *words[at + 1 :]]


def _carry_out(options: argparse.Namespace) -> int:
    if options.command == "check" and options.model and Path(options.model).is_dir():
        from trtconform.cli.check_job import check_job

        return check_job(options)
    if getattr(options, "tensorrt_python", None) is not None:
        sessions.use_python(options.tensorrt_python)
    if options.command == "check":
        from trtconform.cli.head_start import head_start

        with head_start(options) as started:
            from trtconform.cli.check import check

            return check(options, started)
    module = importlib.import_module(f"trtconform.cli.{options.module}")
    if options.command == "compare":
        return module.compare_files(options.actual, options.expected, rtol=options.rtol, atol=options.atol)
    if options.command == "doctor":
        return module.doctor()
    return getattr(module, options.command)(options)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the ``trtconform`` command, and return its exit code."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    for stream in (sys.stdout, sys.stderr):
        # An ASCII locale usually means that none is set. Names of files go out as the bytes that they came as.
        if isinstance(stream, io.TextIOWrapper) and stream.encoding == "ascii":
            stream.reconfigure(encoding="utf-8", errors="surrogateescape")
    try:
        refuse_torchrun("`trtconform` by itself, with --ranks N for several ranks")
        return run_until_terminated(lambda: _dispatch(words))
    except TrtconformError as error:
        print(f"trtconform: {error}", file=sys.stderr)
        return 2
    except MemoryError:
        print("trtconform: there is not enough memory. Use smaller shapes.", file=sys.stderr)
        return 2
