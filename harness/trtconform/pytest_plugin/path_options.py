"""Making ``--report-dir DIR`` mean what ``--report-dir=DIR`` means.

pytest looks for its rootdir and its configuration file before it knows any plugin's options, and takes each argument
that names an existing path for a test. So when a value of ours has misled it, it is started again with the two joined.
"""

import os
import shlex
from collections.abc import Collection, Sequence

import pytest

from trtconform.pytest_plugin.options import PATH_FLAGS

_RESTART = pytest.StashKey[list[str]]()


def _joined(arguments: Sequence[str]) -> list[str]:
    result: list[str] = []
    for argument in arguments:
        if result and result[-1] in PATH_FLAGS and os.path.exists(argument):  # noqa: PTH110 (takes a name of any length)
            result[-1] += f"={argument}"
        else:
            result.append(argument)
    return result


def plan_restart(config: pytest.Config, args: list[str]) -> bool:
    """Whether pytest has to start again. If so, this start is left with nothing to load, capture or parse."""
    arguments = [str(argument) for argument in config.invocation_params.args]
    from_environment = shlex.split(os.environ.get("PYTEST_ADDOPTS", ""))
    if _joined(from_environment) != from_environment:
        os.environ["PYTEST_ADDOPTS"] = shlex.join(_joined(from_environment))
    elif _joined(arguments) == arguments:
        return False
    config.stash[_RESTART] = _joined(arguments)
    vars(config.known_args_namespace).update(noconftest=True, capture="no", cov_source=[])
    args.clear()
    return True


def restart(config: pytest.Config) -> int | None:
    """The exit code of the second start, if one was planned."""
    if _RESTART not in config.stash:
        return None
    return pytest.main(config.stash[_RESTART], plugins=config.invocation_params.plugins)


def split_again(args: list[str], foreign_flags: Collection[str]) -> None:
    """Undo the joining for the options that turn out to be the project's own, which may take no value, or several."""
    result = []
    for argument in args:
        flag, _, value = str(argument).partition("=")
        if flag in foreign_flags and flag in PATH_FLAGS and os.path.exists(value):  # noqa: PTH110
            result += [flag, value]
        else:
            result.append(argument)
    args[:] = result
