"""What a results.json must hold for the views and the gate to read it. Other fields are let through."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

_Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_Figure = float | Literal["inf"]


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, defer_build=True)


class _Gpu(_Strict):
    name: str


class Environment(_Strict):
    """The machine and the versions of a run."""

    model_config = ConfigDict(extra="allow")

    backend: Literal["cpu", "tensorrt"]
    tensorrt: str | None = None
    gpus: list[_Gpu]
    packages: dict


class _Timing(_Strict):
    clock: str
    median: float
    seconds: list[_Seconds] = Field(min_length=1)
    control: list[_Seconds] | None = None


class _Tolerance(_Strict):
    rtol: float
    atol: float


class _Item(_Strict):
    subject: str
    name: str
    against: str
    samples: list[str] = []
    limit: str = ""
    tokens: int = 0
    profiles: list[dict[str, Annotated[list[list[int]], Field(min_length=2, max_length=2)]]] = []

    @model_validator(mode="after")
    def _has_a_limit_of_loss(self) -> "_Item":
        if self.subject == "loss":
            float(self.limit)
        return self


class _Check(_Strict):
    subject: str = "output"
    output: str
    against: str
    sample: str | None
    passed: bool
    headroom: float | None
    error: float | None = None
    parts: dict[str, float] = {}
    tolerance: _Tolerance | None = None
    judged: bool = True

    @model_validator(mode="after")
    def _has_headroom(self) -> "_Check":
        if self.passed and self.headroom is None:
            raise ValueError("a check that passed has a headroom")
        return self


class _Build(_Strict):
    plan_bytes: int
    plugins: dict[str, str] = {}
    clamped: dict[str, int] = {}
    flushed: dict[str, int] = {}
    kept_fp32: dict[str, list[str]] = {}


class _Step(_Strict):
    status: str


class _Layers(_Strict):
    steps: list[_Step]
    share: float


class _OutputLoss(_Strict):
    output: str
    error: _Figure | None
    cosine: _Figure | None
    top1: _Figure | None
    kl: _Figure | None
    hidden: _Figure | None = None
    parts: dict[str, float] | None = None


class _LayerLoss(_Strict):
    node: str
    operator: str
    module: str
    error: _Figure


class _Loss(_Strict):
    outputs: list[_OutputLoss]
    layers: list[_LayerLoss]
    limit: float | None


class _Score(_Strict):
    name: str
    samples: int
    reference: float | None
    score: float | None
    drop: float | None
    interval: Annotated[list[float | None], Field(min_length=2, max_length=2)]
    max_drop: float | None
    higher_is_better: bool
    labelled: bool
    changed: list[Annotated[tuple[str, float | None, float | None], Field(strict=False)]]


class _Dataset(_Strict):
    name: str
    samples: int
    typical_error: float | None
    seconds: _Seconds
    device_bytes: int | None
    fell_back: list[str]
    reformats: list[str]


class _DecodedStep(_Strict):
    past: int
    top1: float
    kl: float | None
    seconds: float


class _Decoded(_Strict):
    sample: str
    batch: int
    steps: list[_DecodedStep]
    first_wrong_step: int | None


class _Conformance(_Strict):
    result: str


class _Error(_Strict):
    text: str


class Revision(_Strict):
    """Of a test's model."""

    opset: int | None
    nodes: int
    graph: str
    weights: str
    quantization: str | None = None


class Commit(_Strict):
    """Of the project in which a run was made."""

    id: str
    subject: str
    modified: bool


class _TimedTest(_Strict):
    id: str
    outcome: str
    timing: _Timing | None


class _Test(_TimedTest):
    message: str | None
    workload: str | None
    revision: Revision | None = None
    precision: str | None
    ranks: int
    backend: str | None
    shared_gpu: bool
    builds: list[_Build]
    checklist: list[_Item] = []
    checks: list[_Check]
    layers: _Layers | None = None
    decoding: list[_Decoded] = []
    sharding: str | None = None
    loss: _Loss | None = None
    dataset: _Dataset | None = None
    metrics: list[_Score] = []
    notes: list[str]
    error: _Error | None = None
    conformance: _Conformance | None = None


class _EarlierRun(_Strict):
    environment: dict
    tests: list[_TimedTest]


class _Run(_Strict):
    format: int
    environment: Environment
    finished: bool
    commit: Commit | None = None
    tests: list[_Test]
    earlier: list[_EarlierRun] = []


def problem(content: Any, kind: type[BaseModel] = _Run) -> str | None:
    """The first thing that is wrong in `content`, with its place."""
    try:
        kind.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "its content"
        if first["type"] == "missing":
            return f"{place} is missing"
        return f"{place} is {first['input']!r:.40}, which is not valid"
    return None
