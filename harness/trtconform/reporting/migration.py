"""Reading the results of a release that wrote no checklists. What such a test owed is taken from what it judged."""

from collections.abc import Iterator
from typing import Any

from trtconform.model import checklist
from trtconform.model.checklist import Subject

Json = dict[str, Any]

_SUBJECTS = {
    **dict.fromkeys(("golden", "oracle", "ONNX"), Subject.OUTPUT),
    "first of its equal batch rows": Subject.EQUAL_ROWS,
    "reference's long prefill": Subject.DECODING,
    "inputs of its step": Subject.KERNELS,
    "single-device model": Subject.SHARDING,
    "module": Subject.EXPORT,
    "lifecycle": Subject.LIFECYCLE,
    "contract": Subject.CONTRACT,
}
"""By what a check was against."""


def with_checklist(test: Json) -> Json:
    """A test's entry, with a checklist and a subject for each check."""
    checks = [{"subject": str(_SUBJECTS.get(check["against"], Subject.AGREEMENT))} | check for check in test["checks"]]
    test = test | {"checks": checks}
    return test if "checklist" in test else test | {"checklist": list(_items(test))}


def _items(test: Json) -> Iterator[Json]:
    def item(subject: Subject, name: str, against: str, **more: Any) -> Json:
        return {"subject": str(subject), "name": name, "against": against, **more}

    is_held_to_a_source = (test.get("oracle") or "").startswith("the source model")
    for subject, name in dict.fromkeys((check["subject"], check["output"]) for check in test["checks"]):
        if subject == Subject.LIFECYCLE:
            yield item(Subject.LIFECYCLE, name, checklist.FIRST_ANSWERS)
        elif subject == Subject.OUTPUT and is_held_to_a_source:
            yield item(Subject.OUTPUT, name, checklist.SOURCE_MODEL)
    if (test.get("layers") or {}).get("steps"):
        yield item(Subject.KERNELS, "", checklist.OWN_INPUTS)
    if test.get("loss"):
        yield item(Subject.LOSS, "", checklist.FLOAT_MODEL, limit=str(test["loss"]["limit"] or "inf"))
    for decoded in test.get("decoding") or ():
        yield item(Subject.DECODING, checklist.TOKENS, "", tokens=len(decoded["steps"]) - 1)
