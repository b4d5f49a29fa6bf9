"""Pinned baselines: one file of results for each kind of machine."""

import json
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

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


class Accepted(NamedTuple):
    """What `accept` wrote."""

    path: Path
    runs: int
    kept: int
    """How many tests stay as they were pinned."""


def accept(
    runs: Sequence[Json], folder: Path, *, add: bool = False, force: bool = False, replace: bool = False
) -> Accepted:
    """The last run becomes the baseline. The others, and with `add` the pinned ones, are kept as repeats of it.

    A pinned test of which the run shows less stays as it is, unless the run is to `replace` the baseline.
    """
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
    pinned = runs_of(results.read(path)) if path.exists() and (add or not replace) else []
    newest, *others = [*reversed(runs), *(pinned if add else [])]
    if any(run["environment"] != newest["environment"] for run in others):
        raise InputError("the runs have different hardware or versions, so they are no repeats. Accept only one.")
    kept = {} if replace or not pinned else _left_out(pinned[0], newest)
    tests = [test for test in newest["tests"] if test["id"] not in kept]
    content = {name: value for name, value in newest.items() if name != "gate"} | {"tests": [*tests, *kept.values()]}
    repeats = {json.dumps(times): times for times in map(_times, others) if times != _times(newest)}
    earlier = [_without(times, kept) for times in list(repeats.values())[: MOST_RUNS - 1]]
    count = 1 + len(earlier)
    for run in pinned[1:]:
        earlier.append(_times(run | {"tests": [test for test in run["tests"] if test["id"] in kept]}))
    write_atomically(path, results.encode(content | {"earlier": [times for times in earlier if times["tests"]]}))
    return Accepted(path, count, len(kept))


def _left_out(pinned: Json, run: Json) -> dict[str, Json]:
    """By id, the pinned tests that a run lacks, has skipped, or has passed without the timing that they have."""
    new = {test["id"]: test for test in run["tests"]}

    def shows_less(old: Json) -> bool:
        test = new.get(old["id"])
        if test is None:
            return True
        if test["outcome"] == "skipped":
            return old["outcome"] != "skipped" and not results.result_of(test)
        return test["outcome"] == "passed" and bool(old["timing"]) and not test["timing"]

    return {old["id"]: old for old in pinned["tests"] if shows_less(old)}


def _without(times: Json, ids: Collection[str]) -> Json:
    return times | {"tests": [test for test in times["tests"] if test["id"] not in ids]}


def _times(run: Json) -> Json:
    tests = [{key: test[key] for key in ("id", "outcome", "timing")} for test in run["tests"] if test["timing"]]
    return {"environment": run["environment"], "tests": tests}
