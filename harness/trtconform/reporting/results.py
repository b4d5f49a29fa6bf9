"""results.json, of which every report is a view. docs/results.md gives its fields."""

import json
import math
import re
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from trtconform._util.files import read_text
from trtconform.errors import InputError

FORMAT = 1
NOT_RUN = "not run"
FAILURES = ("failed", "error")
Json = dict[str, Any]
_MOST_BYTES = 1 << 30
_NONE = type(None)
_RUN = {"environment": dict, "finished": bool, "tests": list}
_TEST = {"id": str, "outcome": str, "message": (str, _NONE), "ranks": int, "shared_gpu": bool, "timing": (dict, _NONE)}
_TEST |= dict.fromkeys(("workload", "precision", "backend"), (str, _NONE)) | dict.fromkeys(
    ("builds", "checks", "notes"), list
)
_CHECK = {"output": str, "against": str, "sample": (str, _NONE), "passed": bool, "headroom": (int, float, _NONE)}


@dataclass
class Results:
    environment: Json
    started: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    finished: bool = False
    exit_code: int | None = None
    not_checked: list[str] = field(default_factory=list)
    golden_changes: list[str] = field(default_factory=list)
    orphans: list[str] = field(default_factory=list)
    unmatched_issues: list[str] = field(default_factory=list)
    tests: list[Json] = field(default_factory=list)
    gate: Json | None = None

    def as_json(self) -> Json:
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
        "precision": None,
        "ranks": 1,
        "backend": None,
        "shared_gpu": False,
        "builds": [],
        "checks": [],
        "timing": None,
        "notes": [],
        "oracle": None,
        "error": None,
        "conformance": None,
    }
    facts = {name: (record or {}).get(name, default) for name, default in empty.items()}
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
        lines = isinstance(value, list) and value and isinstance(value[0], dict)
        return "[\n  " + ",\n  ".join(map(text, value)) + "\n ]" if lines else json.dumps(value, allow_nan=False)

    return (
        "{\n" + ",\n".join(f" {json.dumps(name)}: {text(value)}" for name, value in content.items()) + "\n}\n"
    ).encode()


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
    try:
        content = json.loads(read_text(path, _MOST_BYTES), parse_constant=lambda name: None)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is truncated or is not JSON ({error}). Give a run's results.json.") from None
    if isinstance(content, dict) and isinstance(content.get("format"), int) and content["format"] > FORMAT:
        raise InputError(f"{path} has format {content['format']}, from a later trtconform. Upgrade trtconform.")
    if isinstance(content, dict) and "benchmarks" in content:
        raise InputError(f"{path} is pytest-benchmark's. Give the results.json that the same run wrote in reports/.")
    try:
        _validate(content)
    except ValueError as error:
        raise InputError(f"{path} is not a whole results.json: {error}. Give one as a run wrote it.") from None
    return asdict(Results({}, "")) | content


def _require(entry: Any, kinds: dict[str, Any], where: str) -> None:
    for name, kind in kinds.items():
        if not isinstance(entry, dict) or name not in entry or not isinstance(entry[name], kind):
            raise ValueError(f"{where} has no valid {name!r}")


def _validate(content: Any) -> None:
    _require(content, {"format": int, **_RUN}, "it")
    _require(content["environment"], {"backend": str, "gpus": list, "packages": dict}, "its environment")
    if content["environment"]["backend"] not in ("cpu", "tensorrt"):
        raise ValueError("its backend is unknown")
    for gpu in content["environment"]["gpus"]:
        _require(gpu, {"name": str}, "a GPU")
    for test in content["tests"]:
        _require(test, _TEST, "a test")
        for check in test["checks"]:
            _require(
                check,
                _CHECK | ({"headroom": (int, float)} if isinstance(check, dict) and check.get("passed") else {}),
                test["id"],
            )
        if test.get("conformance") is not None:
            _require(test["conformance"], {"result": str}, test["id"])
        for build in test["builds"]:
            _require(build, {"plan_bytes": int}, test["id"])
    for run in (content, *content.get("earlier", ())):
        _require(run, {"environment": dict, "tests": list}, "an earlier run")
        for test in run["tests"]:
            _require(test, {key: _TEST[key] for key in ("id", "outcome", "timing")}, "a test")
            if timing := test["timing"]:
                _require(timing, {"clock": str, "median": (int, float), "seconds": list}, test["id"])
                times = [*timing["seconds"], *(timing.get("control") or ())]
                if not timing["seconds"] or not all(
                    isinstance(each, int | float) and 0 < each < math.inf for each in times
                ):
                    raise ValueError(f"{test['id']} has times that are not positive numbers")
