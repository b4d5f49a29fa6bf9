"""Exit codes: 0 passed, 1 failed, 2 bad input or usage, 3 inconclusive."""

import importlib
import sys
from collections.abc import Sequence

from trtconform.cli.arguments import parser
from trtconform.errors import TrtconformError


def _dispatch(arguments: Sequence[str]) -> int:
    if arguments[:1] == ["run"]:
        from trtconform.cli.run import run

        return run(arguments[1:])
    given = parser().parse_args(arguments)
    given.arguments = arguments
    module = importlib.import_module(f"trtconform.cli.{given.module}")
    if given.command == "compare":
        return module.compare_files(given.actual, given.expected, rtol=given.rtol, atol=given.atol)
    return module.doctor() if given.command == "doctor" else getattr(module, given.command)(given)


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
