"""The command that runs one test again."""

import json
import os
import shlex
from pathlib import Path

import pytest

from trtconform.reporting.results import Json

COMMAND = "TRTCONFORM_COMMAND"
"""Set by ``trtconform run``: its own words, as JSON."""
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
    "rank_timeout",
    "no_gpu_sharing",
)


def rerun(config: pytest.Config, test: Json) -> str:
    """From the folder in which the run was started."""
    path, separator, name = test["id"].partition("::")
    if COMMAND in os.environ:
        words = json.loads(os.environ[COMMAND])
    else:
        words = ["pytest"]
        path = os.path.relpath(Path(config.rootpath, path), config.invocation_params.dir)
    words.append(f"{path}{separator}{name}")
    if test["precision"]:
        words.append(f"--precision={test['precision']}")
    if test["ranks"] > 1 and not test["conformance"]:
        words.append(f"--ranks={test['ranks']}")
    for option in _KEPT:
        flag = f"--{option.replace('_', '-')}"
        value = getattr(config.option, f"trtconform_{option}", None)
        if value is True:
            words.append(flag)
        elif isinstance(value, list):
            words += [f"{flag}={item}" for item in value]
        elif value is not None:
            words.append(f"{flag}={value}")
    return shlex.join(words)
