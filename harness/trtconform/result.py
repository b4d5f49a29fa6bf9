"""What one test did, as it goes into results.json."""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]


@dataclass
class Record:
    rank: int = 0
    ranks: int = 1
    workload: str | None = None
    precision: str | None = None
    backend: str | None = None
    """What ran an engine; ``build only`` if a plan was built and not run."""
    shared_gpu: bool = False
    builds: list[Json] = field(default_factory=list)
    checks: list[Json] = field(default_factory=list)
    timing: Json | None = None
    notes: list[str] = field(default_factory=list)
    oracle: str | None = None
    error: Json | None = None
    """The ``kind``, ``failure`` and ``text`` of the error that trtconform raised."""
    conformance: Json | None = None
    """How a graph fared in a worker: its ``result`` and, for a node test, its ``operator`` and ``constants``."""
    golden_changes: list[str] = field(default_factory=list)
    golden_folder: str | None = None
    samples: dict[str, list[str]] = field(default_factory=dict)
    """By case, the samples that it has. With `golden_folder`, this is how orphans are found."""

    def note(self, text: str) -> None:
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
    ) -> None:
        self.checks.append(
            {
                "rank": self.rank,
                "sample": sample,
                "output": output,
                "against": against,
                "passed": passed,
                "headroom": _number(headroom),
                "usage": {check: _number(share) for check, share in usage.items()},
            }
            | ({"heat": heat} if heat else {})
        )

    def as_json(self) -> Json:
        return json.loads(json.dumps(dataclasses.asdict(self)))  # pytest-xdist takes no enum


def merge(records: Sequence[Json]) -> Json:
    """One record from those of all ranks, the lowest first."""
    merged = dict(records[0])
    for key in ("builds", "checks", "golden_changes"):
        merged[key] = [entry for record in records for entry in record[key]]
    merged["notes"] = list(dict.fromkeys(note for record in records for note in record["notes"]))
    merged["error"] = next((each for record in records if (each := record["error"])), None)
    return merged


def _number(value: float) -> float | None:
    return float(f"{value:.4g}") if math.isfinite(value) else None
