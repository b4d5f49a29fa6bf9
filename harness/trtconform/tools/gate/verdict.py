"""The gate's rules."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trtconform._util.plurals import plural
from trtconform.model.result import BUILD_ONLY
from trtconform.reporting import before_after, digest, evidence, operators, results
from trtconform.reporting.environment import differences
from trtconform.reporting.results import FAILURES, Json
from trtconform.status import Status
from trtconform.target.rounds import LEAST_ROUNDS
from trtconform.tools.gate import accuracy, baselines, checklists, latency, metrics, pairing
from trtconform.tools.gate.pairing import LeftOut
from trtconform.tools.timing import kernels

FAILED = "failed"
INCONCLUSIVE = "inconclusive"
PASSED = "passed"
NOTE = "note"
EXIT_CODES = {PASSED: 0, FAILED: 1, INCONCLUSIVE: 3}
_OLD_MEASURE = "the baseline is of an earlier error budget, so no headroom is compared. Run `trtconform accept`."
_PASSES = ("passed", "xpassed")
_STRENGTH = {"tensorrt": 3, "cpu": 2, BUILD_ONLY: 1}
_LEAST_GROWTH = 1 << 16
"""Bytes. A tiny plan changes by more than any threshold from one release to the next."""


class Finding(NamedTuple):
    """One line of the gate's answer. `test` is None for what concerns the whole run."""

    level: str
    test: str | None
    text: str


@dataclass(frozen=True)
class Thresholds:
    """By what share each figure may get worse."""

    latency: float = 0.1
    memory: float = 0.1
    headroom: float = 0.5
    """The share of its headroom that an output may lose."""


def against(
    baseline: Path | Json, candidates: Sequence[Json], thresholds: Thresholds, left_out: LeftOut | None = None
) -> Json:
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
    return judge(baselines.runs_of(pinned), candidates[::-1], thresholds, left_out)


def judge(
    baseline: Sequence[Json], candidates: Sequence[Json], thresholds: Thresholds, left_out: LeftOut | None = None
) -> Json:
    """Each side has its newest run first; the others are repeats."""
    new = {test["id"]: test for test in candidates[0]["tests"]}
    pinned = pairing.by_id(baseline[0]["tests"], new)
    old = pairing.selected(pinned, new, left_out)
    was = baseline[0]["environment"]
    now = candidates[0]["environment"]
    same_backend = was["backend"] == now["backend"]
    findings = list(_unfinished(candidates))
    if _STRENGTH[now["backend"]] < _STRENGTH[was["backend"]]:
        findings.append(Finding(FAILED, None, f"the run used the {now['backend']} backend, and the baseline tensorrt"))
    if not baseline[0]["finished"] or not evidence.checked(baseline[0]["tests"]):
        findings.append(Finding(INCONCLUSIVE, None, "the baseline did not finish, or nothing passed in it"))
    findings += _not_selected(pinned, old)
    machines = list(dict.fromkeys(baselines.hardware(run["environment"]) for run in (baseline[0], *candidates)))
    if len(machines) > 1:
        findings.append(
            Finding(INCONCLUSIVE, None, f"the hardware differs, so times say nothing: {' and '.join(machines)}")
        )

    findings += _failures(candidates, old)
    old_times = _timings(baseline)
    new_times = _timings(candidates)
    among = sum(not runs[0].get("shared") for runs in new_times.values())
    timings: dict[str, Json] = {}
    for name, before in old.items():
        after = new.get(name)
        findings += _outcome(name, before, after, same_backend=same_backend)
        if not (after and before["outcome"] in _PASSES and after["outcome"] in _PASSES):
            continue
        losses = [*accuracy.lost_coverage(before, after), *accuracy.wider_tolerances(before, after)]
        losses += accuracy.grown_loss(before, after)
        losses += metrics.worse(before, after)
        losses += checklists.weaker(before, after, same_backend=same_backend)
        if same_backend:
            losses += accuracy.lost_headroom(before, after, thresholds.headroom)
            if accuracy.in_another_measure(before, after):
                findings.append(Finding(NOTE, None, _OLD_MEASURE))
        findings += [Finding(FAILED, name, loss) for loss in losses]
        if len(machines) == 1:
            findings += _memory(name, before, after, thresholds)
        if len(machines) == 1 and before["timing"] and after["timing"]:
            if excuse := _not_comparable(name, before, after):
                findings.append(excuse)
                continue
            change = latency.compare(old_times[name], new_times[name], thresholds.latency, among)
            quantiles = np.quantile(before["timing"]["seconds"], np.linspace(0, 1, 41)).tolist()
            timings[name] = dataclasses.asdict(change) | {"baseline": quantiles}
            findings += _latency(name, change, thresholds)
            if change.verdict == "slower" and after["timing"].get("kernels"):
                lines = kernels.slowdown(before["timing"].get("kernels", ()), after["timing"]["kernels"])
                findings += [Finding(FAILED, name, line) for line in lines]
    if added := new.keys() - pinned.keys():
        findings.append(Finding(NOTE, None, f"{plural(len(added), 'test')} not in the baseline"))
    pairs = [(before, new[name]) for name, before in old.items() if name in new]
    changes = [*differences(was, now), *before_after.changed_models(pairs)]
    if same_backend:
        changes += operators.changes(baseline[0]["tests"], candidates[0]["tests"])
    return _section(findings, changes, timings) | {"accuracy": before_after.accuracy(pairs)}


def _section(findings: Sequence[Finding], changes: list[str], timings: Json) -> Json:
    order = (FAILED, INCONCLUSIVE, NOTE)
    ranked = sorted(dict.fromkeys(findings), key=lambda finding: order.index(finding.level))
    verdict = ranked[0].level if ranked and ranked[0].level != NOTE else PASSED
    listed = [finding._asdict() for finding in ranked]
    return {"verdict": verdict, "findings": listed, "changes": changes, "timings": timings}


def _not_selected(pinned: Json, selected: Json) -> Iterator[Finding]:
    if count := len(pinned) - len(selected):
        yield Finding(NOTE, None, f"not selected, so not gated: {count:,} of {plural(len(pinned), 'pinned test')}")
        if not any(map(evidence.uses_trtconform, selected.values())):
            yield Finding(INCONCLUSIVE, None, "no selected test is in the baseline. Run `trtconform accept`.")


def _unfinished(candidates: Sequence[Json]) -> Iterator[Finding]:
    if not all(run["finished"] for run in candidates):
        yield Finding(FAILED, None, "the run did not finish")


def _failures(candidates: Sequence[Json], old: Json | None = None) -> Iterator[Finding]:
    for test in (test for run in candidates for test in run["tests"] if test["outcome"] in FAILURES):
        before = (old or {}).get(test["id"], {})
        cause = results.cause(test).partition("\n")[0]
        kinds = [(side.get("error") or {}).get("failure") for side in (before, test)]
        if before.get("outcome") in (*FAILURES, "xfailed") and all(kinds) and kinds[0] != kinds[1]:
            yield Finding(FAILED, test["id"], f"fails in another way than in the baseline: {cause}")
        elif outputs := accuracy.newly_wrong(before, test):
            yield Finding(FAILED, test["id"], f"fails in more than in the baseline: {outputs}")
        elif before.get("outcome") in FAILURES or (before.get("outcome") == "xfailed" and all(kinds)):
            yield Finding(NOTE, test["id"], "fails, as in the baseline")
        else:
            yield Finding(FAILED, test["id"], f"is a new failure: {cause}")


def _outcome(name: str, before: Json, after: Json | None, *, same_backend: bool) -> Iterator[Finding]:
    if after is None:
        if before["outcome"] != "skipped":
            yield Finding(FAILED, name, "has gone missing. If that is on purpose, run `trtconform accept --replace`.")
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
        if before["timing"] and not after["timing"]:
            yield Finding(FAILED, name, "is no longer timed")


def _strength(test: Json) -> tuple[int, bool]:
    return _STRENGTH.get(test["backend"], 0), not evidence.by_reference(test)


def _how(test: Json) -> str:
    backend = test["backend"] or "none"
    return f"{backend} with reference functions for plugins" if evidence.by_reference(test) else backend


def _memory(name: str, before: Json, after: Json, thresholds: Thresholds) -> Iterator[Finding]:
    def sizes(test: Json) -> dict[str, int | None]:
        plans = [build["plan_bytes"] for build in test["builds"]] if test["backend"] != "cpu" else []
        return {"device memory": (test["timing"] or {}).get("device_bytes"), "plan": max(plans, default=None)}

    for (what, old), new in zip(sizes(before).items(), sizes(after).values(), strict=True):
        if old and new and new - old > max(_LEAST_GROWTH, thresholds.memory * old):
            yield Finding(FAILED, name, f"its {what} grew from {old:,} to {new:,} bytes")


def _timings(runs: Sequence[Json]) -> dict[str, list[Json]]:
    found: dict[str, list[Json]] = {}
    for test in (test for run in runs for test in run["tests"] if test["timing"] and test["outcome"] in _PASSES):
        found.setdefault(test["id"], []).append(test["timing"])
    return found


def _not_comparable(name: str, before: Json, after: Json) -> Finding | None:
    old = before["timing"]
    new = after["timing"]
    if any(map(digest.is_shared, (before, after))):
        return Finding(NOTE, name, "its ranks share a GPU or CPU, so its time does not gate")
    if evidence.by_reference(before) or evidence.by_reference(after):
        return Finding(NOTE, name, "a reference function ran in it, so its time does not gate")
    if (old["clock"], old.get("l2")) != (new["clock"], new.get("l2")):
        return Finding(INCONCLUSIVE, name, "was timed in another way. Use the same options, or accept a new baseline.")
    return None


def _latency(name: str, change: latency.Change, thresholds: Thresholds) -> Iterator[Finding]:
    figure = f"{change.ratio - 1:+.1%} ({change.low - 1:+.1%} to {change.high - 1:+.1%})"
    if change.verdict == "slower":
        yield Finding(FAILED, name, f"is slower: {figure}")
    elif change.verdict == INCONCLUSIVE:
        text = f"its time changed by {figure}"
        if abs(change.machine - 1) > thresholds.latency:
            text += f", and the machine's by {change.machine - 1:+.0%}"
        if change.rounds < LEAST_ROUNDS:
            text += f", in only {change.rounds} rounds. Time both sides with --benchmark-min-rounds={LEAST_ROUNDS}."
        else:
            text += ". Repeat the runs, or time for longer."
        yield Finding(INCONCLUSIVE, name, text)
    elif change.high < 1 - thresholds.latency:
        yield Finding(NOTE, name, f"is faster: {figure}")
