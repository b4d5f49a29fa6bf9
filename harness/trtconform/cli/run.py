"""``trtconform run``: the shipped suites, from wherever trtconform is installed."""

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from trtconform.errors import InputError, SetupError

_PACKAGE = Path(__file__).parents[1]
_INCONCLUSIVE = 3


def suites_root() -> Path:
    """The copy inside the wheel or, in an editable install, the checkout."""
    for root in (_PACKAGE / "bundle", _PACKAGE.parents[1]):
        if (root / "suites").is_dir():
            return root
    raise SetupError("this install of trtconform lacks its suites. Install it again.")


def run(arguments: Sequence[str]) -> int:
    """Run pytest on the shipped suites with these arguments, and return the command's exit code."""
    # The install may be read-only, or shared: write no bytecode into it, here or in the ranks.
    sys.dont_write_bytecode = True
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
    import pytest

    from trtconform.pytest_plugin.options import mentioned, values_among
    from trtconform.pytest_plugin.rerun import COMMAND

    root = suites_root()
    here = Path.cwd()
    if mentioned(arguments, "--update-golden") and not mentioned(arguments, "--golden-dir"):
        raise InputError("--update-golden would write into the installed package. Add --golden-dir DIR.")
    chosen = [word for word in arguments if _is_suite(root, word) and word not in values_among(arguments)]
    passed_on = [str(root / word) if word in chosen else word for word in arguments]
    ours = [
        *("-c", str(root / "pytest.ini"), f"--rootdir={root}", f"--confcutdir={root}"),
        *("-o", f"cache_dir={here / '.pytest_cache'}", f"--trtconform-report-dir={here / 'reports'}"),
    ]
    os.environ[COMMAND] = json.dumps(["trtconform", "run"])
    code = pytest.main([*ours, *([] if chosen else [str(root / "suites")]), *passed_on])
    if code == _INCONCLUSIVE and any(mentioned(arguments, flag) for flag in ("--gate", "--trtconform-gate")):
        return _INCONCLUSIVE
    return {pytest.ExitCode.OK: 0, pytest.ExitCode.USAGE_ERROR: 2, pytest.ExitCode.NO_TESTS_COLLECTED: 2}.get(code, 1)  # type: ignore[call-overload]


def _is_suite(root: Path, argument: str) -> bool:
    path = Path(argument.partition("::")[0])
    return path.parts[:1] == ("suites",) and (root / path).exists()
