"""Whether a test still owes all that it owed in the baseline."""

from collections.abc import Iterator, Sequence

from trtconform._util.plurals import plural
from trtconform.model.checklist import OF_VALUES, ORACLE, TENSORS, TOKENS, Subject, describe
from trtconform.reporting.results import Json

_MOST_ITEMS = 3
_BY_THEIR_CHECKS = (Subject.OUTPUT, Subject.DECODING, Subject.CONTRACT)
"""`accuracy.lost_coverage` names those of these that are gone."""


def weaker(before: Json, after: Json, *, same_backend: bool) -> Iterator[str]:
    """A line for each way in which a test's checklist asks for less. `accuracy` has the samples of outputs."""
    lost = []
    for old in before["checklist"]:
        if not same_backend and (old["subject"] == Subject.KERNELS or old["name"] == TENSORS):
            continue  # whether they are judged by default depends on the backend
        alike = [new for new in after["checklist"] if (new["subject"], new["name"]) == (old["subject"], old["name"])]
        is_of_values = old["subject"] in OF_VALUES and old["name"] != TOKENS
        if is_of_values and old["subject"] in _BY_THEIR_CHECKS and not alike:
            continue
        alike = [new for new in alike if new["against"] == old["against"] or _is_the_least(old["against"])]
        if not alike:
            lost.append(describe(old["subject"], old["name"], old["against"]))
        elif not is_of_values:
            yield from _narrower(old, alike)
    if lost := list(dict.fromkeys(lost)):
        more = f", and {plural(len(lost) - _MOST_ITEMS, 'more item')}" if len(lost) > _MOST_ITEMS else ""
        yield f"no longer checks: {'; '.join(lost[:_MOST_ITEMS])}{more}. Undo that, or accept it."
    yield from _smaller_profiles(before["checklist"], after["checklist"])


def _is_the_least(against: str) -> bool:
    """A case that gains a source or a reference is held to more than its own graph, or ONNX's test data."""
    return against.startswith((ORACLE, "ONNX"))


def _narrower(old: Json, alike: Sequence[Json]) -> Iterator[str]:
    item = describe(old["subject"], old["name"], old["against"])
    if samples := set(old.get("samples", ())) - {sample for new in alike for sample in new.get("samples", ())}:
        yield f"no longer checks {item} on {', '.join(map(repr, sorted(samples)))}"
    if (tokens := max(new.get("tokens", 0) for new in alike)) < old.get("tokens", 0):
        yield f"decodes {plural(tokens, 'token')}, and the baseline {old['tokens']:,}"
    limit = alike[0].get("limit", "")
    if old["subject"] == Subject.LOSS and float(limit) > float(old["limit"]):
        yield f"lets quantizing cost {limit}, and the baseline {old['limit']}"
    if old["subject"] == Subject.SOURCE and limit not in (old.get("limit", ""), "all"):
        yield f"needs {limit} of its source's outputs, and the baseline {old.get('limit')}"


def _smaller_profiles(before: Sequence[Json], after: Sequence[Json]) -> Iterator[str]:
    new = _extents(after)
    for name, (least, most) in _extents(before).items():
        if name not in new:
            if least != most:
                yield f"is no longer built for a range of {name!r}, which was {least} to {most}"
            continue
        low, high = new[name]
        if any(a > b for a, b in zip([*low, *most], [*least, *high], strict=False)):
            yield f"has a smaller profile: {name!r} runs from {low} to {high}, and ran from {least} to {most}"
            return


def _extents(checklist: Sequence[Json]) -> dict[str, tuple[list[int], list[int]]]:
    """By input, its least and its greatest shape over all profiles."""
    extents: dict[str, tuple[list[int], list[int]]] = {}
    for profile in (profile for item in checklist for profile in item.get("profiles", ())):
        for name, (low, high) in profile.items():
            least, most = extents.get(name, (low, high))
            extents[name] = list(map(min, low, least)), list(map(max, high, most))
    return extents
