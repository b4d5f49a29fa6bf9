"""The terminal's view of one model's results."""

from collections import Counter
from collections.abc import Iterator

from trtconform.reporting.digest import plugin_lines
from trtconform.reporting.environment import run_headline
from trtconform.reporting.results import Json, cause
from trtconform.reporting.summary import aligned

_CONSTANT = ": constant "


def tabulate(results: Json, title: str) -> Iterator[str]:
    tests = results["tests"]
    yield from (title, run_headline(results))
    builds = {(test["precision"], test["ranks"]): test for test in tests if "::test_builds" in test["id"]}
    rows = [["precision", "ranks", "outputs", "headroom", *["TensorRT's builder"] * bool(builds)]]
    for test in (each for each in tests if "::test_builds" not in each["id"]):
        headrooms = [each["headroom"] for each in test["checks"]]
        headroom = f"{min(headrooms):.0%}" if test["outcome"] == "passed" and headrooms else "-"
        built = [_word(builds[test["precision"], test["ranks"]], "built, not run")] if builds else []
        rows.append([test["precision"], str(test["ranks"]), _word(test, "passed"), headroom, *built])
    yield from ("", *aligned(rows), "")
    problems: dict[str, list[str]] = {}
    for test in (each for each in tests if each["outcome"] != "passed"):
        problems.setdefault(cause(test), []).append(test["precision"])
    for text, precisions in problems.items():
        yield f"{', '.join(dict.fromkeys(precisions))}: {text}\n"
    yield from (f"oracle: {each}" for each in dict.fromkeys(test["oracle"] for test in tests) if each)
    yield from (f"plugins: {each}" for each in plugin_lines(tests))
    notes = list(dict.fromkeys(note for test in tests for note in test["notes"]))
    constants = Counter(each.partition(_CONSTANT)[0] for each in notes if _CONSTANT in each)
    yield from (f"note: {each}" for each in notes if constants[each.partition(_CONSTANT)[0]] <= 2)
    for subject, count in constants.items():
        if count > 2:
            yield f"note: {subject}: {count} constants have values that the type cannot hold; results.json names them"


def _word(test: Json, passed: str) -> str:
    return {"passed": passed, "failed": "FAILED", "error": "FAILED"}.get(test["outcome"]) or test["outcome"]
