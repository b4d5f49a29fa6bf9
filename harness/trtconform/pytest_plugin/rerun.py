"""The command that runs one test again."""

import json
import os
import shlex
from pathlib import Path

import pytest

from trtconform.reporting.results import Json

COMMAND = "TRTCONFORM_COMMAND"
"""Set by a command that runs pytest: its own words, as JSON."""
_KEPT = (
    "backend",
    "size",
    "sequence",
    "batch",
    "workspace",
    "flush_l2",
    "golden_dir",
    "node_features",
    "edges",
    "plugin",
    "known_issues",
    "case_timeout",
)


def rerun(config: pytest.Config, test: Json) -> str:
    """From the folder in which the run was started."""
    words = json.loads(os.environ.get(COMMAND, '["pytest"]'))
    chosen = [f"--precision={test['precision']}"] * bool(test["precision"]) + [f"--ranks={test['ranks']}"] * (
        test["ranks"] > 1 and not test["conformance"]
    )
    if words[1:2] not in ([], ["run"]):
        return shlex.join([*words, *chosen])
    for name in _KEPT:
        given, flag = getattr(config.option, f"trtconform_{name}", None), f"--{name.replace('_', '-')}"
        values = [] if given is None else given if isinstance(given, list) else [given]
        chosen += [flag if value is True else f"{flag}={value}" for value in values]
    path, separator, name = test["id"].partition("::")
    path = path if words[1:] else os.path.relpath(Path(config.rootpath, path), config.invocation_params.dir)
    return shlex.join([*words, f"{path}{separator}{name}", *chosen])
