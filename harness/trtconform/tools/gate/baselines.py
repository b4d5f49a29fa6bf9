"""Pinned baselines: one file of results for each kind of machine."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from trtconform._util.files import file_name, write_atomically
from trtconform._util.plurals import plural
from trtconform.errors import InputError
from trtconform.reporting import evidence, results
from trtconform.reporting.environment import counted_gpus
from trtconform.reporting.results import Json

MOST_RUNS = 10


def hardware(environment: Json) -> str:
    """What has to be the same for times to be compared."""
    if environment["backend"] == "cpu":
        return environment.get("cpu") or "an unknown processor"
    return counted_gpus(environment, "x")


def path_for(folder: Path, environment: Json) -> Path:
    """The baseline of this kind of machine."""
    words = re.findall(r"[A-Za-z0-9]+", hardware(environment))
    return folder / f"{file_name('-'.join([environment['backend'], *words]).lower())}.json"


def runs_of(content: Json) -> list[Json]:
    """A baseline's newest run, and then those that were kept for their times."""
    return [content, *content.get("earlier", ())]


def accept(runs: Sequence[Json], folder: Path, *, add: bool = False, force: bool = False) -> tuple[Path, int]:
    """The last run becomes the baseline. The others, and with `add` the pinned ones, are kept as repeats of it."""
    path = path_for(folder, runs[-1]["environment"])
    for run in runs:
        failures = sum(test["outcome"] in results.FAILURES for test in run["tests"])
        if not run["finished"]:
            raise InputError("a run that did not finish cannot be a baseline. Run it again.")
        if not evidence.checked(run["tests"], ("passed", "xpassed", "xfailed", *results.FAILURES)):
            raise InputError(
                "the run checked nothing: no test of trtconform's ran. See its summary.md for the reasons."
            )
        if failures and not force:
            raise InputError(f"the run has {plural(failures, 'failure')}. Fix them, or pass --force.")
    pinned = runs_of(results.read(path)) if add and path.exists() else []
    newest, *others = [*reversed(runs), *pinned]
    if any(run["environment"] != newest["environment"] for run in others):
        raise InputError("the runs have different hardware or versions, so they are no repeats. Accept only one.")
    distinct = {json.dumps(times): times for times in map(_times, (newest, *others))}
    earlier = list(distinct.values())[1:MOST_RUNS]
    content = {name: value for name, value in newest.items() if name != "gate"} | {"earlier": earlier}
    write_atomically(path, results.encode(content))
    return path, 1 + len(earlier)


def _times(run: Json) -> Json:
    tests = [{key: test[key] for key in ("id", "outcome", "timing")} for test in run["tests"] if test["timing"]]
    return {"environment": run["environment"], "tests": tests}
