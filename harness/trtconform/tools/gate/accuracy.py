"""Whether a test shows as much as it did in the baseline."""

from collections.abc import Iterator, Sequence

from trtconform._util.plurals import first_few
from trtconform.model.checklist import OF_VALUES, Subject, describe
from trtconform.reporting import evidence, loss_views, operators
from trtconform.reporting.results import Json

_LEAST_LOST_HEADROOM = 0.1
_MOST_NAMES = 5
_LOSS_GROWTH = 1.1
_LEAST_LOSS = 1e-6
_ALL_OUTPUTS = (None, "all")
"""The sample and output of the one check that stands for all outputs of a passing ``conforms``."""


def lost_coverage(before: Json, after: Json) -> Iterator[str]:
    """The samples and outputs that are no longer judged."""
    old = {(check["sample"], check["output"]) for check in evidence.judged(before)}
    # A file without ``judged`` lists empty outputs like any other, so the candidate's are counted too.
    comparable = all("judged" in check for check in before["checks"])
    new = {
        (check["sample"], check["output"])
        for check in (evidence.judged(after) if comparable else evidence.of_values(after))
    }
    if old and not evidence.judged(after):
        yield "no longer judges any output"
    elif lost := old - new - {_ALL_OUTPUTS}:
        samples = {sample for sample, _ in lost if sample is not None} - {sample for sample, _ in new}
        if samples:
            yield f"no longer judges {_named('sample', samples)}"
        if outputs := {output for sample, output in lost if sample not in samples}:
            yield f"judges {_named('output', outputs)} in fewer samples, or in none"


def grown_loss(before: Json, after: Json) -> Iterator[str]:
    """Whether quantizing costs more than it did. No engine has a part in that, so any two backends compare."""
    old = loss_views.of(before)
    new = loss_views.of(after)
    if not (old and new):
        return
    was = {output.output: output for output in old.outputs}
    for now in (output for output in new.outputs if output.output in was):
        then = was[now.output]
        figures = {"relative error": (then.error, now.error), "KL divergence": (then.kl, now.kl)}
        figures["relative error apart from its largest values"] = (then.hidden, now.hidden)
        if now.error is None and then.top1 is not None and now.top1 is not None:
            figures = {"share of differing values": (1 - then.top1, 1 - now.top1)}
        for figure, (first, second) in figures.items():
            growth = _LOSS_GROWTH**2 if figure == "KL divergence" else _LOSS_GROWTH  # it goes with the error's square
            if first is not None and second is not None and second > growth * first + _LEAST_LOSS:
                yield f"loses more by quantizing: the {figure} of {now.output!r} grew from {first:.3g} to {second:.3g}"
                return


def newly_wrong(before: Json, after: Json) -> str | None:
    """For a test that has failed checks on both sides, the items that were right in the baseline.

    A file without ``failure`` ends at a test's first wrong sample, and so does not say which were right.
    """
    old = {_item_of(check) for check in before.get("checks", ()) if check.get("failure")}
    new = {_item_of(check) for check in after["checks"] if not check["passed"]}
    if any(subject in OF_VALUES for subject, _ in old):  # wrong outputs have had wrong kernels all along
        new.discard((Subject.KERNELS, ""))
    if not (old and new - old):
        return None
    outputs = {name for subject, name in new - old if subject == Subject.OUTPUT}
    others = [describe(subject, name, "") for subject, name in sorted(new - old) if subject != Subject.OUTPUT]
    return ", ".join([_named("output", outputs), *others] if outputs else others)


def _item_of(check: Json) -> tuple[str, str]:
    return check["subject"], "" if check["subject"] in (Subject.KERNELS, Subject.SHARDING) else check["output"]


def _named(kind: str, names: set[str]) -> str:
    shown = first_few(map(repr, sorted(names)), _MOST_NAMES)
    return f"the {kind} {shown}" if len(names) == 1 else f"the {kind}s {shown}"


def wider_tolerances(before: Json, after: Json) -> Iterator[str]:
    """The outputs that are held to less. A file without ``tolerance`` gives nothing to compare."""
    old = _by_output(before)
    new = _by_output(after)
    for output in old:
        if output not in new:
            continue
        was = _tolerances(old[output])
        now = _tolerances(new[output])
        if was and now:
            wider = not all(any(rtol <= most[0] and atol <= most[1] for most in was) for rtol, atol in now)
        elif was or now:
            # A node test is held to the budget whenever ONNX's tolerance is too tight, which is no change of the test.
            wider = not operators.operator(after) and not _no_wider(old[output], new[output])
        else:
            wider = False
        if wider:
            yield f"holds {output!r} to {_limit(now)}, and the baseline to {_limit(was)}. Undo that, or accept it."


def _by_output(test: Json) -> dict[str, list[Json]]:
    found: dict[str, list[Json]] = {}
    for check in evidence.judged(test):
        if "tolerance" in check and check["passed"]:
            found.setdefault(check["output"], []).append(check)
    return found


def _tolerances(checks: Sequence[Json]) -> set[tuple[float, float]]:
    return {(check["tolerance"]["rtol"], check["tolerance"]["atol"]) for check in checks if check["tolerance"]}


def _no_wider(old: Sequence[Json], new: Sequence[Json]) -> bool:
    """A tolerance and the budget are compared by the error that would use all of each. Exact outputs do not show it."""
    was, now = (
        [check["error"] / (1 - check["headroom"]) for check in checks if check.get("error") and check["headroom"] < 1]
        for checks in (old, new)
    )
    return _tolerances(new) == {(0, 0)} or bool(was and now and max(now) <= max(was))


def _limit(tolerances: set[tuple[float, float]]) -> str:
    if not tolerances:
        return "the error budget"
    rtol, atol = max(tolerances)
    return f"rtol={rtol:g}, atol={atol:g}"


def lost_headroom(before: Json, after: Json, share: float) -> Iterator[str]:
    """The worst of the outputs that have lost this `share` of their headroom."""
    old = _headrooms(before)
    new = _headrooms(after)
    for key in sorted(old.keys() & new.keys(), key=lambda key: (new[key], str(key))):
        if old[key] - new[key] > max(_LEAST_LOST_HEADROOM, share * old[key]):
            yield f"lost accuracy: the headroom of {key[0]!r} fell from {old[key]:.0%} to {new[key]:.0%}"
            return


def in_another_measure(before: Json, after: Json) -> bool:
    """Whether the error budget is measured in another way than in the baseline, so that no headroom is compared."""
    was, now = ({key[-1] for key in _headrooms(test)} for test in (before, after))
    return bool(was and now) and was.isdisjoint(now)


def _headrooms(test: Json) -> dict[tuple[str, ...], float]:
    """The least among the ranks, by output, sample, subject, and the version of the measure."""
    ordered = sorted(
        (check for check in evidence.judged(test) if check["passed"]), key=lambda check: -check["headroom"]
    )
    return {
        (check["output"], check["sample"], _subject(check), check.get("measure", 1)): check["headroom"]
        for check in ordered
    }


def _subject(check: Json) -> str:
    return check["against"] if check["subject"] == Subject.AGREEMENT else check["subject"]
