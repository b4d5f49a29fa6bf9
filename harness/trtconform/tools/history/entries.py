"""A run's entry in the history. docs/reference/history.md gives its fields."""

import hashlib
import json
import math
from datetime import UTC
from pathlib import Path

from pydantic import AwareDatetime, BaseModel, ConfigDict, NonNegativeFloat, NonNegativeInt, PositiveFloat

from trtconform._util.files import CASE_FILE_SUFFIX, write_atomically
from trtconform.errors import InputError
from trtconform.model.result import ELSEWHERE
from trtconform.reporting import digest, evidence, loss_views, model_names, schema
from trtconform.reporting.results import FAILURES, Json
from trtconform.tools.timing.statistics import undisturbed

FORMAT = 1
FOLDER = "history"
"""In the folder of the reports."""


class _Data(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)


class Timed(_Data):
    """A test's time, and that of the control workload beside it. Both are tenth percentiles."""

    seconds: PositiveFloat
    clock: str
    flushed: bool = False
    control: PositiveFloat | None = None
    control_workload: str | None = None


class Figures(_Data):
    """What one test measured."""

    failed: bool = False
    samples: str = ""
    """A hash of the names of its samples, and of its profiles."""
    quantization: str | None = None
    latency: Timed | None = None
    device_bytes: NonNegativeInt | None = None
    plan_bytes: NonNegativeInt | None = None
    error: NonNegativeFloat | None = None
    loss: NonNegativeFloat | None = None
    metrics: dict[str, float] = {}
    lower_is_better: list[str] = []
    """Among the metrics."""


class Model(_Data):
    """One workload in one run."""

    revision: schema.Revision | None = None
    tests: dict[str, Figures] = {}


class Entry(_Data):
    """One finished run."""

    format: int
    id: str
    started: AwareDatetime
    verdict: str
    commit: schema.Commit | None = None
    environment: schema.Environment
    models: dict[str, Model]


def entry_of(results: Json) -> Entry:
    """The same for a run's results and for any copy of its results.json, so that a run is never counted twice."""
    models: dict[str, Model] = {}
    for test in results["tests"]:
        if test["workload"] and (figures := _figures(test)):
            name = model_names.in_folder(test["workload"], model_names.folder_of(test))
            model = models.setdefault(name, Model())
            if test.get("revision") and not model.revision:
                model.revision = schema.Revision(**test["revision"] | {"quantization": None})
            model.tests[_short_name(test)] = figures
    return Entry(
        format=FORMAT,
        id=_hash([results["started"], [(test["id"], test.get("seconds")) for test in results["tests"]]], 12),
        started=results["started"],
        verdict=digest.verdict(results),
        commit=results.get("commit"),
        environment=results["environment"],
        models=models,
    )


def append(results: Json, reports: Path) -> list[str]:
    """Add a run, if it has finished. It gets a file of its own, so runs and branches never touch the same one.

    Returns the lines of a warning: a history that cannot be written does not change the run's verdict.
    """
    if not results["finished"]:
        return []
    entry = entry_of(results)
    started = entry.started.astimezone(UTC)
    text = json.dumps(entry.model_dump(mode="json", exclude_defaults=True), separators=(",", ":"))
    try:
        write_atomically(reports / FOLDER / f"{started:%Y%m%dT%H%M%SZ}-{entry.id}.json", f"{text}\n".encode())
    except InputError as error:
        return [f"warning: this run is not in the history: {error}"]
    return []


def _short_name(test: Json) -> str:
    """Its id without the folder, and without the name of a case file."""
    file, _, rest = test["id"].partition("::")
    if file.lower().endswith(CASE_FILE_SUFFIX):
        return rest.removeprefix("test_")
    return f"{Path(file).stem}::{rest}"


def _figures(test: Json) -> Figures | None:
    """None for a test that has measured nothing, and has not failed either."""
    plans = [build["plan_bytes"] for build in test["builds"] if test["backend"] not in ("cpu", ELSEWHERE)]
    figures = Figures(failed=test["outcome"] in (*FAILURES, "xfailed"))
    if digest.timed([test]):
        figures.latency = _latency(test)
        figures.device_bytes = test["timing"].get("device_bytes")
    if not _short_name(test).startswith(("latency[", "decode_latency[")):  # a case file's outputs test has these too
        figures.plan_bytes = max(plans, default=None)
        figures.error = evidence.error(test)
        loss = loss_views.finite_error(test)
        figures.loss = loss and _rounded(loss)
        for metric in test.get("metrics") or ():
            if isinstance(score := metric.get("score"), int | float) and math.isfinite(score):
                figures.metrics[metric["name"]] = score
                figures.lower_is_better += [] if metric.get("higher_is_better", True) else [metric["name"]]
    if figures == Figures():
        return None
    figures.quantization = (test.get("revision") or {}).get("quantization")
    if test["checklist"]:
        samples = {sample for item in test["checklist"] for sample in item.get("samples", ())}
        profiles = [profile for item in test["checklist"] for profile in item.get("profiles", ())]
        figures.samples = _hash([sorted(samples), profiles], 6)
    return figures


def _latency(test: Json) -> Timed | None:
    """None for a time that says nothing of the engine, as for the gate."""
    timing = test["timing"]
    if digest.is_shared(test) or evidence.by_reference(test):
        return None
    return Timed(
        seconds=_rounded(undisturbed(timing["seconds"])),
        clock=timing["clock"],
        flushed=timing.get("l2") == "flushed",
        control=_rounded(undisturbed(timing["control"])) if timing.get("control") else None,
        control_workload=timing.get("control_workload"),
    )


def _rounded(value: float) -> float:
    return float(f"{value:.5g}")


def _hash(content: object, digits: int) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:digits]
