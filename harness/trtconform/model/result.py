"""What one run of a case, or one test, did. It goes into results.json."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from trtconform import errors
from trtconform._util.percent import percent
from trtconform._util.plurals import plural
from trtconform.errors import Nonconforming, PeerStopped, RunError, TrtconformError
from trtconform.model.checklist import OF_VALUES, Check, Item, combined, open_items
from trtconform.model.decoded import Decoded
from trtconform.model.kernel_verdict import LayersVerdict, worse
from trtconform.model.loss import Loss
from trtconform.model.scores import Score, Streamed
from trtconform.status import Status

Json = dict[str, Any]

BUILD_ONLY = "build only"
"""In place of a backend: TensorRT built the plan, and nothing ran it."""
BY_REFERENCE = "by its reference function"
"""Among a build's plugins: the plugin's own code did not run."""
ELSEWHERE = "outputs made elsewhere"
"""In place of a backend: the outputs were given."""
SHARDING_NOT_CHECKED = "not checked"
"""Of a model that came sharded, with no single-device model to hold it against."""
SHARDING_WRONG = "WRONG"

_NOT_STORED = ("position", "step", "all_zero", "by_rounding", "advice", "notes", "details")
"""Fields of a check."""


class Cause(StrEnum):
    """Whose fault a failure is.

    Example:
        >>> trtconform.run("model.onnx", "fp16").cause == Cause.PRECISION
    """

    EXPORT = "the export"
    CONVERSION = "the conversion from the source"
    GRAPH = "the model's graph"
    SHARDING = "the sharding"
    PRECISION = "the precision"
    QUANTIZATION = "the quantization"
    PLUGIN = "a plugin"
    TENSORRT = "TensorRT"


@dataclass(frozen=True, kw_only=True)
class Build:
    """How one rank came by its engine."""

    rank: int
    case: str
    origin: str
    """``built``, ``cache``, or ``rebuilt`` when the cached plan was damaged."""
    built_by_rank: int
    build_seconds: float
    """Building the plan, or reading it from the cache."""
    plan_bytes: int
    plan: str
    plugins: dict[str, str]
    """By name, how each plugin runs."""
    clamped: dict[str, int]
    """By constant, how many values lay beyond the precision's range."""
    flushed: dict[str, int]
    """By constant, how many values became zero."""
    kept_fp32: dict[str, list[str]] = field(default_factory=dict)
    """By reason, the nodes that stay in fp32 unasked."""
    copy: bool = False
    """Whether it is one of several ranks that each have the whole graph, because the case has no sharding."""
    load_seconds: float | None = None


@dataclass(frozen=True)
class Error:
    """Why a case did not pass."""

    kind: str
    """The name of the exception's class."""
    failure: Status | None
    """None if it is no verdict on an engine, as for bad input."""
    text: str
    cause: Cause | None = None

    @classmethod
    def of(cls, error: Exception, otherwise: Status | None = None) -> Error:
        """`otherwise` is the failure of an exception that states none."""
        if not isinstance(error, TrtconformError):
            return cls(type(error).__name__, otherwise, str(error))
        return cls(
            type(error).__name__, error.failure or otherwise, str(error), Cause(error.blamed) if error.blamed else None
        )

    def as_exception(self) -> TrtconformError:
        """The reverse of `of`. What a library raised while an engine ran becomes a `RunError`."""
        error = getattr(errors, self.kind, RunError)(self.text, failure=self.failure)
        error.blamed = self.cause
        return error

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]


@dataclass(frozen=True, repr=False)
class Evidence:
    """The tensors of a run that failed, for a diagnosis or a bug report."""

    outputs: Mapping[str, Any]
    expected: Mapping[str, Any]
    wrong: tuple[str, ...]
    """The names of the outputs that failed."""
    headroom: float
    deviation: float
    """The largest error of a failed output, as a share of the RMS of its values."""


@dataclass(frozen=True, kw_only=True)
class CaseResult:
    """How a case fared: its checklist, and the checks that answer it.

    It is true if the case passed, and ``str()`` says why or why not.

    Example:
        >>> result = trtconform.run("model.onnx", "fp16")
        >>> assert result.passed, str(result)
        >>> max(check.error or 0 for check in result.checks)
        0.00052
    """

    rank: int | None = None
    """None once the results of all ranks are merged."""
    ranks: int = 1
    workload: str | None = None
    """The case's name."""
    revision: Json | None = None
    """The model's opset, node count, and hashes of its graph and weights."""
    precision: str | None = None
    backend: str | None = None
    """What ran the engine, or `BUILD_ONLY` or `ELSEWHERE`."""
    shared_gpu: bool = False
    builds: tuple[Build, ...] = ()
    checklist: tuple[Item, ...] = ()
    """What a pass must show."""
    checks: tuple[Check, ...] = ()
    layers: LayersVerdict | None = None
    """The verdict kernel by kernel, on the first sample that failed so, or else on the closest call."""
    decoding: tuple[Decoded, ...] = ()
    """For each prompt that was decoded, the figures of its tokens."""
    sharding: str | None = None
    """What was sharded, or what became of a sharding that came with the model."""
    loss: Loss | None = None
    """What quantizing cost, for a quantized case that has a float model."""
    dataset: Streamed | None = None
    """How it fared on its dataset."""
    metrics: tuple[Score, ...] = ()
    timing: Json | None = None
    notes: tuple[str, ...] = ()
    oracle: str | None = None
    """What computed the expected values."""
    error: Error | None = None
    conformance: Json | None = None
    """For ``conforms``: the ``result`` and, for a node test, its ``operator`` and ``constants``."""
    golden_changes: tuple[str, ...] = ()
    golden_folder: str | None = None
    samples: tuple[tuple[str, str], ...] = ()
    """Each case with each of its samples. With `golden_folder`, this is how orphans are found."""
    seconds: float = 0.0
    failed_step: int = 0
    """If it failed in a step, the position of that."""
    evidence: Evidence | None = None
    """Kept only where a failure is going to be cut down."""

    @classmethod
    def ended(cls, status: Status, text: str) -> CaseResult:
        """The result of a case that got no further than this."""
        return cls(error=Error(Nonconforming.__name__, status, text))

    @property
    def open_items(self) -> list[Item]:
        """The items of the checklist that no passing check has answered."""
        return open_items(self.checklist, self.checks, self.rank)

    @property
    def status(self) -> Status:
        """Passed only if every item of the checklist was judged, and passed."""
        if self.error:
            return self.error.failure or Status.NOT_JUDGED
        for check in self.checks:
            if check.failed:
                return check.failure or Status.WRONG_VALUES
        if not self.checklist or self.open_items or not all(check.passed for check in self.checks):
            return Status.NOT_JUDGED
        if self.backend == BUILD_ONLY:
            return Status.BUILT
        return Status.PASSED if self._judged_values else Status.NOT_JUDGED

    @property
    def passed(self) -> bool:
        """Whether the engine ran, and all that was asked for was judged and is right."""
        return self.status == Status.PASSED

    @property
    def failed(self) -> bool:
        """Whether something is wrong. A case that was only built, or not judged, has neither passed nor failed."""
        return self.status.failed

    @property
    def message(self) -> str:
        """Why it did not pass; empty if it did."""
        return self.error.text if self.error else ""

    @property
    def cause(self) -> Cause | None:
        """Whose fault its failure is, where that is known."""
        return self.error.cause if self.error else None

    @property
    def headroom(self) -> float | None:
        """That of the output with the least; None if none was judged."""
        return min((check.headroom for check in self._judged_values), default=None)

    @property
    def _judged_values(self) -> list[Check]:
        return [check for check in self.checks if check.judged and check.subject in OF_VALUES]

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        lines = [f"{self.workload} in {self.precision} on {plural(self.ranks, 'rank')} ({self.backend}): {self.status}"]
        if self.error:
            lines.append(self.error.text)
        elif self.passed:
            error = max(check.error or 0.0 for check in self._judged_values)
            subjects = ", ".join(dict.fromkeys(item.subject for item in self.checklist))
            lines.append(f"checked: {subjects}; largest error: {percent(error)} of the values' RMS")
            if self.layers and self.layers.steps:
                lines.append(str(self.layers))
            lines += map(str, self.decoding)
        lines += [str(score) for score in self.metrics if score.is_within]
        if self.sharding:
            lines.append(f"sharding: {self.sharding}")
        if self.loss:
            lines.append(str(self.loss))
        if self.backend == "cpu":
            lines.append("note: the cpu backend says nothing of TensorRT's numbers")
        return "\n".join([*lines, *(f"note: {note}" for note in self.notes)])

    def replace(self, **changes: Any) -> CaseResult:
        """A result with other values of some fields."""
        return dataclasses.replace(self, **changes)

    def with_notes(self, *notes: str) -> CaseResult:
        """With these lines for the reports too, each once."""
        return self.replace(notes=tuple(dict.fromkeys((*self.notes, *notes))))

    def with_checks(self, items: Iterable[Item], checks: Sequence[Check]) -> CaseResult:
        """With these items and checks too. The checks' notes and details become those of the result."""
        result = self.with_notes(*(note for check in checks for note in check.notes))
        for check in checks:
            result = result._with_details(check.details)
        own = (dataclasses.replace(check, rank=self.rank or 0, notes=(), details=None) for check in checks)
        return result.replace(checklist=combined((*self.checklist, *items)), checks=(*self.checks, *own))

    def _with_details(self, details: object) -> CaseResult:
        match details:
            case LayersVerdict():
                return self.replace(layers=worse(self.layers, details))
            case Decoded():
                return self.replace(decoding=(*self.decoding, details))
            case Loss():
                losses = filter(None, (self.loss, details))
                return self.replace(loss=max(losses, key=lambda loss: (loss.excessive, loss.error)))
            case Score():
                return self.replace(metrics=(*self.metrics, details))
            case Streamed():
                return self.replace(dataset=details)
            case Evidence():
                return self.replace(evidence=self.evidence or details)
        return self

    def as_json(self) -> Json:
        """Of plain types only, as pytest-xdist needs."""
        checks = tuple(dataclasses.replace(check, step=None) for check in self.checks)
        content = dataclasses.asdict(self.replace(evidence=None, checks=checks))
        content["dataset"] = self.dataset and self.dataset.as_json()
        content["metrics"] = [score.as_json() for score in self.metrics]
        content["loss"] = self.loss and self.loss.as_json()
        content["checklist"] = [_without_defaults(item) for item in content["checklist"]]
        content["checks"] = [_stored_check(check) for check in content["checks"]]
        for step in content["layers"]["steps"] if self.layers else ():
            step.update({key: _number(step[key]) for key in ("usage", "error", "limit")})
        return json.loads(json.dumps(content))


def merge(results: Sequence[Json]) -> Json:
    """One result from those of all ranks, the lowest first. Each is a `CaseResult`'s fields, or its JSON."""
    failed = [result for result in results if result["error"]]
    causes = [result for result in failed if result["error"]["kind"] != PeerStopped.__name__]
    merged = dict((causes or failed or results)[0], rank=None)
    for key in ("builds", "checks", "golden_changes"):
        merged[key] = tuple(entry for result in results for entry in result[key])
    merged["notes"] = tuple(dict.fromkeys(note for result in results for note in result["notes"]))
    return merged


def _without_defaults(item: Json) -> Json:
    return {key: value for key, value in item.items() if value or key in ("name", "against")}


def _stored_check(check: Json) -> Json:
    stored = {key: value for key, value in check.items() if key not in _NOT_STORED}
    stored["headroom"] = _number(check["headroom"])
    stored["error"] = _number(check["error"])
    stored["usage"] = {limit: _number(share) for limit, share in check["usage"].items()}
    for key in ("heat", "parts"):
        if not check[key]:
            del stored[key]
    return stored


def _number(value: float | None) -> float | None:
    return float(f"{value:.4g}") if value is not None and math.isfinite(value) else None
