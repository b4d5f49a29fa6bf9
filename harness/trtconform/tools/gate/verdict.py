"""The gate's rules."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trtconform.plugins.plugin import BY_REFERENCE
from trtconform.reporting import digest, operators, results
from trtconform.reporting.environment import differences
from trtconform.reporting.results import FAILURES, Json
from trtconform.status import Status
from trtconform.tools.gate import baselines, latency

FAILED, INCONCLUSIVE, PASSED, NOTE = "failed", "inconclusive", "passed", "note"
EXIT_CODES = {PASSED: 0, FAILED: 1, INCONCLUSIVE: 3}
_PASSES = ("passed", "xpassed")
_STRENGTH = {"tensorrt": 3, "cpu": 2, "build only": 1}
_LEAST_GROWTH = 1 << 16
"""Bytes. A tiny plan changes by more than any threshold from one release to the next."""
_LEAST_LOST_HEADROOM = 0.1


class Finding(NamedTuple):
    level: str
    test: str | None
    text: str


@dataclass(frozen=True)
class Thresholds:
    latency: float = 0.1
    memory: float = 0.1
    headroom: float = 0.5
    """The share of its headroom that an output may lose."""


def against(baseline: Path | Json, candidates: Sequence[Json], thresholds: Thresholds) -> Json:
    """The ``gate`` of results.json. In a folder, the baseline is the one for the candidate's kind of machine."""
    environment = candidates[-1]["environment"]
    if isinstance(baseline, Path) and not baseline.is_file() and baseline.suffix.lower() != ".json":
        baseline = baselines.path_for(baseline, environment)
        if not baseline.exists():
            text = f"there is no baseline for {baselines.hardware(environment)}: {baseline}. Run `trtconform accept`."
            return _section(
                [*_unfinished(candidates), *_failures(candidates), Finding(INCONCLUSIVE, None, text)], [], {}
            )
    pinned = results.read(baseline) if isinstance(baseline, Path) else baseline
    return judge(baselines.runs_of(pinned), candidates[::-1], thresholds)


def judge(baseline: Sequence[Json], candidates: Sequence[Json], thresholds: Thresholds) -> Json:
    """Each side has its newest run first; the others are repeats."""
    old, new = ({test["id"]: test for test in side[0]["tests"]} for side in (baseline, candidates))
    was, now = baseline[0]["environment"], candidates[0]["environment"]
    findings, timings = list(_unfinished(candidates)), dict[str, Json]()
    if _STRENGTH[now["backend"]] < _STRENGTH[was["backend"]]:
        findings.append(Finding(FAILED, None, f"the run used the {now['backend']} backend, and the baseline tensorrt"))
    if not baseline[0]["finished"] or not any(test["outcome"] in _PASSES for test in old.values()):
        findings.append(Finding(INCONCLUSIVE, None, "the baseline did not finish, or nothing passed in it"))
    machines = list(dict.fromkeys(baselines.hardware(run["environment"]) for run in (baseline[0], *candidates)))
    if len(machines) > 1:
        findings.append(
            Finding(INCONCLUSIVE, None, f"the hardware differs, so times say nothing: {' and '.join(machines)}")
        )

    findings += _failures(candidates, old)
    times = [_timings(side) for side in (baseline, candidates)]
    among = sum(not runs[0].get("shared") for runs in times[1].values())
    for name, before in old.items():
        after = new.get(name)
        findings += _outcome(name, before, after, same_backend=was["backend"] == now["backend"])
        if not (after and before["outcome"] in _PASSES and after["outcome"] in _PASSES):
            continue
        findings += _accuracy(name, before, after, thresholds) if was["backend"] == now["backend"] else ()
        if len(machines) == 1:
            findings += _memory(name, before, after, thresholds)
        if len(machines) == 1 and before["timing"] and after["timing"]:
            if excuse := _not_comparable(name, before, after):
                findings.append(excuse)
                continue
            change = latency.compare(times[0][name], times[1][name], thresholds.latency, among)
            quantiles = np.quantile(before["timing"]["seconds"], np.linspace(0, 1, 41)).tolist()
            timings[name] = dataclasses.asdict(change) | {"baseline": quantiles}
            findings += _latency(name, change, thresholds)
    if added := new.keys() - old.keys():
        findings.append(Finding(NOTE, None, f"{len(added)} test{'s' * (len(added) != 1)} not in the baseline"))
    changed = (
        operators.changes(baseline[0]["tests"], candidates[0]["tests"]) if was["backend"] == now["backend"] else ()
    )
    return _section(findings, [*differences(was, now), *changed], timings)


def _section(findings: Sequence[Finding], changes: list[str], timings: Json) -> Json:
    order = (FAILED, INCONCLUSIVE, NOTE)
    verdict = next((level for level in order[:2] if any(each.level == level for each in findings)), PASSED)
    ranked = sorted(dict.fromkeys(findings), key=lambda each: order.index(each.level))
    return {"verdict": verdict, "findings": [each._asdict() for each in ranked], "changes": changes, "timings": timings}


def _unfinished(candidates: Sequence[Json]) -> Iterator[Finding]:
    if not all(run["finished"] for run in candidates):
        yield Finding(FAILED, None, "the run did not finish")


def _failures(candidates: Sequence[Json], old: Json | None = None) -> Iterator[Finding]:
    for test in (each for run in candidates for each in run["tests"] if each["outcome"] in FAILURES):
        before, cause = (old or {}).get(test["id"], {}), results.cause(test).partition("\n")[0]
        kinds = [(each.get("error") or {}).get("failure") for each in (before, test)]
        if before.get("outcome") in (*FAILURES, "xfailed") and all(kinds) and kinds[0] != kinds[1]:
            yield Finding(FAILED, test["id"], f"fails in another way than in the baseline: {cause}")
        elif before.get("outcome") in FAILURES or (before.get("outcome") == "xfailed" and all(kinds)):
            yield Finding(NOTE, test["id"], "fails, as in the baseline")
        else:
            yield Finding(FAILED, test["id"], f"is a new failure: {cause}")


def _outcome(name: str, before: Json, after: Json | None, *, same_backend: bool) -> Iterator[Finding]:
    if after is None:
        if before["outcome"] != "skipped":
            yield Finding(FAILED, name, "has gone missing")
    elif before["outcome"] not in _PASSES:
        if after["outcome"] in _PASSES:
            yield Finding(NOTE, name, f"now passes, and was {before['outcome']}")
        elif results.result_of(after) == Status.UNSUPPORTED:
            return  # a refusal is no worse than the failure was
        elif after["outcome"] in ("skipped", results.NOT_RUN) and before["outcome"] != after["outcome"]:
            yield Finding(FAILED, name, f"is now {after['outcome']}: {after['message']}")
    elif after["outcome"] not in (*_PASSES, *FAILURES):
        yield Finding(FAILED, name, f"is now {after['outcome']}: {after['message']}")
    elif after["outcome"] in _PASSES:
        if same_backend and _strength(after) < _strength(before):
            yield Finding(FAILED, name, f"used a lesser backend: {_how(after)}, and before {_how(before)}")
        if before["checks"] and not after["checks"]:
            yield Finding(FAILED, name, "no longer judges any output")
        if before["timing"] and not after["timing"]:
            yield Finding(FAILED, name, "is no longer timed")


def _by_reference(test: Json) -> bool:
    return any(BY_REFERENCE in build.get("plugins", {}).values() for build in test["builds"])


def _strength(test: Json) -> tuple[int, bool]:
    return _STRENGTH.get(test["backend"], 0), not _by_reference(test)


def _how(test: Json) -> str:
    return f"{test['backend'] or 'none'}{' with reference functions for plugins' * _by_reference(test)}"


def _accuracy(name: str, before: Json, after: Json, thresholds: Thresholds) -> Iterator[Finding]:
    def headrooms(test: Json) -> dict[tuple[str, ...], float]:
        ordered = sorted((each for each in test["checks"] if each["passed"]), key=lambda each: -each["headroom"])
        return {(each["output"], each["sample"], each["against"]): each["headroom"] for each in ordered}

    old, new = headrooms(before), headrooms(after)
    for key in sorted(old.keys() & new.keys(), key=lambda each: (new[each], str(each))):
        if old[key] - new[key] > max(_LEAST_LOST_HEADROOM, thresholds.headroom * old[key]):
            yield Finding(
                FAILED, name, f"lost accuracy: the headroom of {key[0]!r} fell from {old[key]:.0%} to {new[key]:.0%}"
            )
            return


def _memory(name: str, before: Json, after: Json, thresholds: Thresholds) -> Iterator[Finding]:
    def sizes(test: Json) -> dict[str, int | None]:
        plans = [each["plan_bytes"] for each in test["builds"]] if test["backend"] != "cpu" else []
        return {"device memory": (test["timing"] or {}).get("device_bytes"), "plan": max(plans, default=None)}

    for (what, old), new in zip(sizes(before).items(), sizes(after).values(), strict=True):
        if old and new and new - old > max(_LEAST_GROWTH, thresholds.memory * old):
            yield Finding(FAILED, name, f"its {what} grew from {old:,} to {new:,} bytes")


def _timings(runs: Sequence[Json]) -> dict[str, list[Json]]:
    found: dict[str, list[Json]] = {}
    for test in (each for run in runs for each in run["tests"] if each["timing"] and each["outcome"] in _PASSES):
        found.setdefault(test["id"], []).append(test["timing"])
    return found


def _not_comparable(name: str, before: Json, after: Json) -> Finding | None:
    old, new = before["timing"], after["timing"]
    if any(map(digest.is_shared, (before, after))):
        return Finding(NOTE, name, "its ranks share a GPU or CPU, so its time does not gate")
    if _by_reference(before) or _by_reference(after):
        return Finding(NOTE, name, "a reference function ran in it, so its time does not gate")
    if (old["clock"], old.get("l2")) != (new["clock"], new.get("l2")):
        return Finding(INCONCLUSIVE, name, "was timed in another way. Use the same options, or accept a new baseline.")
    return None


def _latency(name: str, change: latency.Change, thresholds: Thresholds) -> Iterator[Finding]:
    figure = f"{change.ratio - 1:+.1%} ({change.low - 1:+.1%} to {change.high - 1:+.1%})"
    if change.verdict == "slower":
        yield Finding(FAILED, name, f"is slower: {figure}")
    elif change.verdict == INCONCLUSIVE:
        machine = f", and the machine's by {change.machine - 1:+.0%}" * (abs(change.machine - 1) > thresholds.latency)
        yield Finding(
            INCONCLUSIVE, name, f"its time changed by {figure}{machine}. Repeat the runs, or time for longer."
        )
    elif change.high < 1 - thresholds.latency:
        yield Finding(NOTE, name, f"is faster: {figure}")
