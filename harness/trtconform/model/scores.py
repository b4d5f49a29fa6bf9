"""The answer to "is this precision good enough on my data, by my metric?"."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple


class Change(NamedTuple):
    """A sample whose own score differs."""

    sample: str
    reference: float
    score: float


@dataclass(frozen=True, kw_only=True)
class Score:
    """A task metric of an engine, beside that of its float model on the same samples.

    Example:
        >>> trtconform.run(Case("net", "net.onnx", load_pictures, metrics=["top1"]), "int8").metrics[0].drop
        0.004
    """

    name: str
    samples: int
    reference: float
    """The float model's score."""
    score: float
    drop: float
    """How much worse the engine's is. Negative if it is better."""
    interval: tuple[float, float]
    """The 95% interval of the drop."""
    max_drop: float
    higher_is_better: bool
    labelled: bool
    """False if the float model's answers were the labels."""
    changed: tuple[Change, ...] = ()
    """The samples that changed most."""

    @property
    def is_within(self) -> bool:
        """Whether the whole interval is within the limit."""
        return self.interval[1] <= self.max_drop

    @property
    def is_beyond(self) -> bool:
        """Whether the whole interval is beyond it, or only the engine has no score."""
        return self.interval[0] > self.max_drop or (math.isnan(self.score) and not math.isnan(self.reference))

    def describe_drop(self) -> str:
        """The difference of the scores, as in ``-0.0120 (-0.0210 to -0.0030)``."""
        sign = -1 if self.higher_is_better else 1
        low, high = sorted(sign * end for end in self.interval)
        interval = f" ({low:+.4f} to {high:+.4f})" if math.isfinite(low) else ""
        return f"{sign * self.drop + 0:+.4f}{interval}"

    def __str__(self) -> str:
        against = "the float model has" if self.labelled else "agreeing with the float model gives"
        scores = f"{self.name} is {self.score:.4f}, and {against} {self.reference:.4f}"
        return f"{scores}: a change of {self.describe_drop()}"

    def as_json(self) -> dict[str, Any]:
        """Its entry in results.json, where a figure that is not finite is null."""
        return _plain(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> "Score":
        """The reverse of `as_json`."""
        low, high = entry["interval"]
        figures: Any = {key: math.nan if entry[key] is None else entry[key] for key in ("reference", "score", "drop")}
        return cls(
            **{key: entry[key] for key in ("name", "samples", "higher_is_better", "labelled")},
            **figures,
            max_drop=math.inf if entry["max_drop"] is None else entry["max_drop"],
            interval=(-math.inf if low is None else low, math.inf if high is None else high),
            changed=tuple(Change(*change) for change in entry["changed"]),
        )


@dataclass(frozen=True, kw_only=True)
class Streamed:
    """How an engine fared on a dataset, and what it costs to run."""

    name: str
    samples: int
    typical_error: float
    """The median over the samples of the largest relative error of an output, against the float model."""
    largest_error: float
    worst: tuple[str, ...]
    """The samples that got the full check for their errors."""
    seconds: float | None = None
    """The median time of a run of the first sample."""
    device_bytes: int | None = None
    fell_back: tuple[str, ...] = ()
    """In int8 or fp8, the engine's layers that have no tensor in it, the slowest first."""
    reformats: tuple[str, ...] = ()

    def as_json(self) -> dict[str, Any]:
        """Its entry in results.json."""
        return _plain(dataclasses.asdict(self))


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.6g}") if math.isfinite(value) else None
    return value
