"""One test's reports, made from those of all its ranks."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Literal

import pytest

from trtconform.model.result import merge as merge_records
from trtconform.processes.channel import Message
from trtconform.processes.naming import name_ranks
from trtconform.processes.rounds import Round, without_noise
from trtconform.pytest_plugin.matrix import uses_trtconform
from trtconform.pytest_plugin.state import FAILURE_ATTRIBUTE, NOT_RUN_ATTRIBUTE, RECORD_ATTRIBUTE

When = Literal["setup", "call", "teardown"]
Said = list[tuple[int, Message]]


def report(
    item: pytest.Item, when: When, outcome: Any = "passed", longrepr: Any = None, **more: Any
) -> pytest.TestReport:
    """One that this process makes for a test that ran elsewhere."""
    return pytest.TestReport(
        item.nodeid, item.location, dict.fromkeys(item.keywords, 1), outcome, longrepr, when, **more
    )


def refused(item: pytest.Item, why: str) -> list[pytest.TestReport]:
    """The reports of a test that could not be started."""
    return [report(item, "setup", "failed", why), report(item, "teardown")]


def not_run(item: pytest.Item, why: str) -> list[pytest.TestReport]:
    """The reports of a test that an earlier fault kept from running."""
    skip = (str(item.path), (item.location[1] or 0) + 1, f"not run: {why}")
    return [report(item, "setup", "skipped", skip, **{NOT_RUN_ATTRIBUTE: True}), report(item, "teardown")]


def merge(item: pytest.Item, result: Round, size: int) -> list[pytest.TestReport]:
    """The reports of a test, from what its ranks said."""
    said = [(rank, message) for rank in range(size) for message in result.of_kind(rank, "report")]
    body = [(rank, message) for rank, message in said if message["when"] != "teardown"]
    endings = [(rank, message) for rank, message in body if message["when"] == "call" or message["outcome"] != "passed"]
    teardowns = [(rank, message) for rank, message in said if message["when"] == "teardown"]
    in_teardown = len({rank for rank, _ in endings}) == size
    ranks = set(range(size))
    if not uses_trtconform(item):  # A plain MPI test may skip on some of its ranks.
        endings = [(rank, message) for rank, message in endings if not _is_skip(message)] or endings
        ranks = {rank for rank, _ in endings}

    when, verdict = _body_verdict(endings, ranks, None if in_teardown else result.fault)
    broken = [(rank, message) for rank, message in teardowns if message["outcome"] == "failed"]
    if _primary(broken) or verdict["outcome"] != "passed":
        broken = _primary(broken)
    late = _describe(broken, result.fault if in_teardown else None)

    reports = [] if when == "setup" else [report(item, "setup")]
    reports += [report(item, when, **verdict), report(item, "teardown", "failed" if late else "passed", late)]
    last = dict(said)
    records = [message["record"] for message in last.values() if message["record"]]
    for merged in reports:
        merged.duration = max(
            (message["duration"] for _, message in said if message["when"] == merged.when), default=0.0
        )
        merged.user_properties = [tuple(pair) for pair in last[min(last)]["properties"]] if last else []
        if merged.when != "setup" or not merged.passed:
            merged.sections = sections(result, size, "call" if when == "call" else "setup")
        if result.failure:
            setattr(merged, FAILURE_ATTRIBUTE, str(result.failure))
        if records:
            setattr(merged, RECORD_ATTRIBUTE, merge_records(records))
    return reports


def _is_skip(message: Message) -> bool:
    return bool(message["skip"]) and message["wasxfail"] is None


def _primary(failures: Said) -> Said:
    """Without the ranks that failed only because they were waiting for another."""
    return [(rank, message) for rank, message in failures if not message["stopped"]]


def _body_verdict(endings: Said, ranks: set[int], fault: str | None) -> tuple[When, dict[str, Any]]:
    expected = [
        message for _, message in endings if message["outcome"] == "skipped" and message["wasxfail"] is not None
    ]
    skips = [(rank, message) for rank, message in endings if _is_skip(message)]
    failures = [(rank, message) for rank, message in endings if message["outcome"] == "failed"]
    if expected:  # an expected failure need not come on every rank
        failures = [
            (rank, message) for rank, message in _primary(failures) if not message["text"].startswith("[XPASS(strict)]")
        ]

    if causes := _primary(failures):
        in_setup = all(message["when"] == "setup" for _, message in causes)
        return "setup" if in_setup else "call", {"outcome": "failed", "longrepr": _describe(causes, fault)}
    if skips and len(skips) < len(ranks):
        skipped = [rank for rank, _ in skips]
        text = (
            f"{name_ranks(skipped)} skipped ({skips[0][1]['skip'][2].removeprefix('Skipped: ')}) while "
            f"{name_ranks(ranks - set(skipped))} went on. A test must skip on all its ranks or on none."
        )
        return "call", {"outcome": "failed", "longrepr": "\n\n".join(filter(None, [text, fault]))}
    if fault or failures:
        return "call", {"outcome": "failed", "longrepr": fault or _describe(failures, None)}
    candidates = [*expected, *(message for _, message in endings), {"when": "setup", "outcome": "passed"}]
    first = candidates[0]
    verdict = {
        "outcome": first["outcome"],
        "longrepr": tuple(first["skip"]) if first.get("skip") else first.get("text") or None,
    }
    if first.get("wasxfail") is not None:
        verdict["wasxfail"] = first["wasxfail"]
    return first["when"], verdict


def _describe(failures: Said, fault: str | None) -> str | None:
    """The causes first, for pytest's one-line summary; then each distinct traceback once."""
    groups: dict[str, Said] = defaultdict(list)
    for rank, message in failures:
        # Tracebacks show arguments, such as the world, that differ by rank even where the failure is the same.
        groups[message["cause"] + message["text"].rpartition("\n")[2]].append((rank, message))
    causes = []
    tracebacks = []
    for group in groups.values():
        who = name_ranks(rank for rank, _ in group)
        rank, message = group[0]
        cause = message["cause"].strip().partition("\n")[0].removeprefix("trtconform.errors.")
        causes.append(f"{who}: {cause}")
        tracebacks.append(f"[{who}{f', as on rank {rank}' if len(group) > 1 else ''}]\n{message['text']}")
    return "\n\n".join(filter(None, ["\n".join(causes), *tracebacks, fault])) or None


def sections(result: Round, size: int, when: str) -> list[tuple[str, str]]:
    """The ranks' captured output, under the titles that pytest and its JUnit writer look for."""
    found = []
    for stream in ("stdout", "stderr", "log"):
        texts: dict[str, list[int]] = defaultdict(list)
        for rank in range(size):
            text = _log(result.of_kind(rank, "report")) if stream == "log" else result.output(rank, stream)
            if text.strip():
                texts[without_noise(text) if stream == "stderr" else text.rstrip()].append(rank)
        if texts:
            content = "".join(f"[{name_ranks(ranks)}]\n{text}\n" for text, ranks in texts.items())
            found.append((f"Captured {stream} {when}", content))
    return found


def _log(reports: Sequence[Message]) -> str:
    return (
        "\n".join(text for title, text in reports[-1]["sections"] if title.startswith("Captured log"))
        if reports
        else ""
    )


def with_output(result: Round, size: int) -> str:
    """A fault outside any test, with what the ranks printed."""
    return "\n\n".join([str(result.fault), *(content for _, content in sections(result, size, ""))])
