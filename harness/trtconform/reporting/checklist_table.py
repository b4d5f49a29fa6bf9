"""What the reports say of a test's checklist."""

from collections.abc import Iterator, Sequence

from trtconform._util.plurals import plural
from trtconform.model.checklist import Subject, describe
from trtconform.reporting.results import Json
from trtconform.reporting.tables import aligned


def rows(test: Json) -> list[list[str]]:
    """For each item: what it is, on how many runs, its limit, and its answer."""
    answers: dict[tuple[str, str], list[Json]] = {}
    for check in test["checks"]:
        answers.setdefault((check["subject"], check["output"]), []).append(check)
    found = []
    for item in test["checklist"]:
        extent = [plural(len(item["samples"]), "run")] if item.get("samples") else []
        extent += [plural(item["tokens"], "token")] if item.get("tokens") else []
        extent += [plural(len(item["profiles"]), "profile")] if item.get("profiles") else []
        answer = _answer(item, answers.get((item["subject"], item["name"]), []))
        title = describe(item["subject"], item["name"], item["against"])
        limit = item.get("limit", "")
        found.append([title, ", ".join(extent), "none" if limit == "inf" else limit, answer])
    return found


def _answer(item: Json, checks: Sequence[Json]) -> str:
    if any(not check["passed"] and check.get("judged", True) for check in checks):
        return "FAILED"
    is_whole = set(item.get("samples", ())) <= {check["sample"] for check in checks}
    shows_something = any(check.get("judged", True) for check in checks)
    return "passed" if is_whole and shows_something and all(check["passed"] for check in checks) else "not judged"


def details(test: Json) -> Iterator[str]:
    """What a failure's message leaves out: each limit of an output's budget, and the log of a known finding."""
    said = (test.get("error") or {}).get("text", "")
    engines = (check for check in test["checks"] if check["subject"] == Subject.ENGINE and not check["passed"])
    yield from dict.fromkeys(check["message"] for check in engines if said and (check["message"] or "") not in said)
    firsts: dict[str, Json] = {}
    for check in test["checks"]:
        if not check["passed"] and check.get("usage"):
            firsts.setdefault(check["output"], check)
    for name, check in firsts.items():
        shares = [
            f"{limit} {'infinite' if share is None else f'{share:.3g}×'}" for limit, share in check["usage"].items()
        ]
        yield f"the limits of {name!r} on {check['sample']}: {', '.join(shares)}"


def lines(tests: Sequence[Json]) -> Iterator[str]:
    """What ``trtconform check -v`` adds."""
    for test in tests:
        if table := rows(test):
            yield from aligned([[f"checklist of {test['id'].rpartition('::')[2]}", "on", "limit", "answer"], *table])
            yield from (*details(test), "")
