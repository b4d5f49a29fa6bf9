"""results.json, of which every report is a view. docs/reference/results.md gives its fields."""

import json
import re
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from trtconform._util.files import read_text
from trtconform.errors import InputError
from trtconform.reporting.migration import with_checklist

FORMAT = 1
FILE_NAME = "results.json"
REPORTS = (FILE_NAME, "report.html", "summary.md", "junit.xml")
NOT_RUN = "not run"
FAILURES = ("failed", "error")
Json = dict[str, Any]
_MOST_BYTES = 1 << 30


@dataclass
class Results:
    """One run. `tests` holds what `make_entry` returns."""

    environment: Json
    started: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    finished: bool = False
    exit_code: int | None = None
    commit: Json | None = None
    not_checked: list[str] = field(default_factory=list)
    golden_changes: list[str] = field(default_factory=list)
    orphans: list[str] = field(default_factory=list)
    unmatched_issues: list[str] = field(default_factory=list)
    tests: list[Json] = field(default_factory=list)
    gate: Json | None = None

    def as_json(self) -> Json:
        """The content of results.json."""
        return {"format": FORMAT, **vars(self)}


def make_entry(
    test_id: str, outcome: str, message: str | None, seconds: float, record: Json | None, rerun: str | None = None
) -> Json:
    """One of the ``tests`` of results.json.

    `outcome` is pytest's word, or `NOT_RUN`. `record` is what the test did, as JSON; a field that it lacks is empty.
    `rerun` is the command that runs the test again.
    """
    empty: Json = {
        "workload": None,
        "revision": None,
        "precision": None,
        "ranks": 1,
        "backend": None,
        "shared_gpu": False,
        "builds": [],
        "checklist": [],
        "checks": [],
        "layers": None,
        "decoding": [],
        "sharding": None,
        "loss": None,
        "dataset": None,
        "metrics": [],
        "timing": None,
        "notes": [],
        "oracle": None,
        "error": None,
        "conformance": None,
    }
    facts = {name: (record or {}).get(name, default) for name, default in empty.items()}
    facts = {name: list(value) if isinstance(value, tuple) else value for name, value in facts.items()}
    return {
        "id": test_id,
        "outcome": outcome,
        "message": message,
        "seconds": round(seconds, 4),
        **facts,
        "rerun": rerun,
    }


def encode(content: Json) -> bytes:
    """A line for each test, so that a pinned baseline's changes can be read."""

    def text(value: Any) -> str:
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return "[\n  " + ",\n  ".join(map(text, value)) + "\n ]"
        return json.dumps(value, allow_nan=False)

    fields = ",\n".join(f" {json.dumps(name)}: {text(value)}" for name, value in content.items())
    return f"{{\n{fields}\n}}\n".encode()


def cause(test: Json) -> str:
    """Why a test did not pass, without the traceback if it has a better text."""
    if error := test.get("error"):
        return error["text"]
    said = re.findall(r"^E +(.*)", test["message"] or "", re.MULTILINE)
    return "\n".join(said) or test["message"] or ""


def result_of(test: Json) -> str | None:
    """How its graph fared in a worker, if it had one."""
    return (test.get("conformance") or {}).get("result")


def read(path: Path) -> Json:
    """The results in a file. Anything wrong in it is an `InputError`."""
    return validated(read_json(path, "Give a run's results.json."), path)


def read_json(path: Path, remedy: str) -> Any:
    """The content of a file that a run wrote. NaN and infinity become None."""
    try:
        return json.loads(read_text(path, _MOST_BYTES), parse_constant=lambda name: None)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is truncated or is not JSON ({error}). {remedy}") from None


def require_format(content: Any, latest: int, path: Path) -> None:
    """Refuse the file of a later release."""
    if isinstance(content, dict) and isinstance(content.get("format"), int) and content["format"] > latest:
        raise InputError(f"{path} has format {content['format']}, from a later trtconform. Upgrade trtconform.")


def validated(content: Any, path: Path) -> Json:
    """A file's content as results, with the fields that an earlier release did not write."""
    from trtconform.reporting import schema  # pytest imports this module at its start, and must not need pydantic

    require_format(content, FORMAT, path)
    if isinstance(content, dict) and "benchmarks" in content:
        raise InputError(f"{path} is pytest-benchmark's. Give the results.json that the same run wrote in reports/.")
    if problem := schema.problem(content):
        raise InputError(f"{path} is not a whole results.json: {problem}. Give one as a run wrote it.")
    content["tests"] = list(map(with_checklist, content["tests"]))
    return asdict(Results({}, "")) | content
