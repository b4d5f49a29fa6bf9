"""What one run of a case, or one test, did. It goes into results.json."""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from trtconform._util.plurals import plural
from trtconform.errors import Nonconforming, PeerStopped, TrtconformError
from trtconform.model.arithmetic import TENSOR_CORES, Arithmetic
from trtconform.model.decoded import Decoded
from trtconform.model.kernel_verdict import LayersVerdict
from trtconform.model.loss import Loss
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
MEASURE = 2
"""The version of the error budget. Headrooms of different versions cannot be compared; release 0.1 stated none."""


class _Entry:
    """Reads like its entry in results.json too."""

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]


@dataclass(frozen=True, kw_only=True)
class Build(_Entry):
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
    copy: bool = False
    """Whether it is one of several ranks that each have the whole graph, because the case has no sharding."""
    load_seconds: float | None = None


@dataclass(frozen=True, kw_only=True)
class Check(_Entry):
    """The verdict on one output, for one sample on one rank."""

    rank: int
    sample: str | None
    output: str
    against: str
    passed: bool
    headroom: float
    """The share of the tightest limit that is left."""
    usage: Mapping[str, float]
    """By limit, the share of it that is used."""
    error: float | None = None
    """The RMS of the errors over the RMS of the expected values."""
    tolerance: Mapping[str, float] | None = None
    """``rtol`` and ``atol``, where they took the place of the error budget."""
    judged: bool = True
    """False for an output that is empty or all NaN as expected, which shows nothing."""
    failure: Status | None = None
    message: str | None = None
    heat: Json | None = None
    """Where the errors of a failed output are."""
    measure: int = MEASURE


@dataclass(frozen=True)
class Error(_Entry):
    """Why a case did not pass."""

    kind: str
    """The name of the exception's class."""
    failure: Status | None
    """None if it is no verdict on an engine, as for bad input."""
    text: str

    @classmethod
    def of(cls, error: Exception, otherwise: Status | None = None) -> "Error":
        failure = error.failure if isinstance(error, TrtconformError) else None
        return cls(type(error).__name__, failure or otherwise, str(error))


@dataclass(frozen=True, repr=False)
class Evidence:
    """The tensors of a step that failed, for a bug report."""

    outputs: Mapping[str, Any]
    expected: Mapping[str, Any]
    wrong: tuple[str, ...]
    """The names of the outputs that failed."""
    headroom: float
    deviation: float
    """The largest error of a failed output, as a share of the RMS of its values."""


@dataclass
class CaseResult:
    """How a case fared: its builds, and a check for each step, rank and output.

    `trtconform.run` returns one, and the ``trtconform_record`` fixture is that of the running test. It is true if the
    case passed, and ``str()`` says why or why not.

    Example:
        >>> result = trtconform.run("model.onnx", "fp16")
        >>> assert result.passed, str(result)
        >>> max(check.error or 0 for check in result.checks)
        0.00052
    """

    rank: int = 0
    ranks: int = 1
    workload: str | None = None
    """The case's name."""
    precision: str | None = None
    backend: str | None = None
    """What ran the engine, or `BUILD_ONLY` or `ELSEWHERE`."""
    shared_gpu: bool = False
    builds: list[Build] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    layers: LayersVerdict | None = None
    """The verdict kernel by kernel, on the first sample that failed so, or else on the closest call."""
    decoding: list[Decoded] = field(default_factory=list)
    """For each prompt that was decoded, the figures of its steps."""
    sharding: str | None = None
    """What was sharded, or what became of a sharding that came with the model."""
    loss: Loss | None = None
    """What quantizing cost, for a quantized case that has a float model."""
    timing: Json | None = None
    notes: list[str] = field(default_factory=list)
    oracle: str | None = None
    """What computed the expected values."""
    error: Error | None = None
    conformance: Json | None = None
    """For ``conforms``: the ``result`` and, for a node test, its ``operator`` and ``constants``."""
    golden_changes: list[str] = field(default_factory=list)
    golden_folder: str | None = None
    samples: dict[str, list[str]] = field(default_factory=dict)
    """By case, the samples that it has. With `golden_folder`, this is how orphans are found."""
    seconds: float = 0.0
    failed_step: int = 0
    """If it failed in a step, the position of that."""
    evidence: Evidence | None = None
    """Kept only where a failure is going to be cut down."""
    arithmetic: Arithmetic = TENSOR_CORES
    """That of the backend. Outputs made elsewhere may be TensorRT's, and get its allowances."""

    @classmethod
    def ended(cls, status: Status, text: str) -> "CaseResult":
        """The result of a case that got no further than this."""
        return cls(error=Error(Nonconforming.__name__, status, text))

    @property
    def status(self) -> Status:
        """Passed only if something was judged, and all of that is right."""
        if self.error:
            return self.error.failure or Status.NOT_JUDGED
        for check in self.checks:
            if not check.passed:
                return check.failure or Status.WRONG_VALUES
        if any(check.judged for check in self.checks):
            return Status.PASSED
        return Status.BUILT if self.backend == BUILD_ONLY and self.builds else Status.NOT_JUDGED

    @property
    def passed(self) -> bool:
        """Whether the engine ran, and every output was judged and is right."""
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
    def headroom(self) -> float | None:
        """That of the check with the least; None if nothing was judged."""
        return min((check.headroom for check in self.checks if check.judged), default=None)

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        ranks = plural(self.ranks, "rank")
        lines = [f"{self.workload} in {self.precision} on {ranks} ({self.backend}): {self.status}"]
        if self.error:
            lines.append(self.error.text)
        elif self.passed:
            judged = [check for check in self.checks if check.judged]
            error = max(check.error or 0.0 for check in judged)
            lines.append(f"checks: {len(judged)}; largest error: {error:.2g} of the values' RMS")
            if self.layers and self.layers.steps:
                lines.append(str(self.layers))
            lines += map(str, self.decoding)
        if self.sharding:
            lines.append(f"sharding: {self.sharding}")
        if self.loss:
            lines.append(str(self.loss))
        if self.backend == "cpu":
            lines.append("note: the cpu backend says nothing of TensorRT's numbers")
        return "\n".join([*lines, *(f"note: {note}" for note in self.notes)])

    def note(self, text: str) -> None:
        """Add a line to the reports, once."""
        if text not in self.notes:
            self.notes.append(text)

    def add_check(
        self,
        sample: str | None,
        output: str,
        against: str,
        passed: bool,
        headroom: float,
        usage: Mapping[str, float],
        heat: Json | None = None,
        **more: Any,
    ) -> None:
        """Add a `Check` of this rank. `more` are its further fields."""
        facts: Json = {"sample": sample, "output": output, "against": against, "passed": passed, "headroom": headroom}
        self.checks.append(Check(rank=self.rank, **facts, usage=usage, heat=heat, **more))

    def as_json(self) -> Json:
        """Of plain types only, as pytest-xdist needs."""
        content = dataclasses.asdict(dataclasses.replace(self, evidence=None))
        content["loss"] = self.loss and self.loss.as_json()
        for check in content["checks"]:
            check["headroom"] = _number(check["headroom"])
            check["error"] = _number(check["error"])
            check["usage"] = {limit: _number(share) for limit, share in check["usage"].items()}
            if not check["heat"]:
                del check["heat"]
        for step in content["layers"]["steps"] if self.layers else ():
            step.update({key: _number(step[key]) for key in ("usage", "error", "limit")})
        return json.loads(json.dumps(content))


def merge(results: Sequence[Json]) -> Json:
    """One result from those of all ranks, the lowest first. Each is a `CaseResult`'s fields, or its JSON."""
    failed = [result for result in results if result["error"]]
    causes = [result for result in failed if result["error"]["kind"] != PeerStopped.__name__]
    merged = dict((causes or failed or results)[0])
    merged["rank"] = results[0]["rank"]
    for key in ("builds", "checks", "golden_changes"):
        merged[key] = [entry for result in results for entry in result[key]]
    merged["notes"] = list(dict.fromkeys(note for result in results for note in result["notes"]))
    return merged


def _number(value: float | None) -> float | None:
    return float(f"{value:.4g}") if value is not None and math.isfinite(value) else None
