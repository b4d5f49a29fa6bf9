"""results.json, of which every report is a view. docs/results.md gives its fields."""

import json
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from trtconform.files import write_atomically

FORMAT = 1
NOT_RUN = "not run"
Json = dict[str, Any]


@dataclass
class Results:
    environment: Json
    started: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    finished: bool = False
    exit_code: int | None = None
    not_checked: list[str] = field(default_factory=list)
    golden_changes: list[str] = field(default_factory=list)
    orphans: list[str] = field(default_factory=list)
    tests: list[Json] = field(default_factory=list)

    def write(self, folder: Path) -> Path:
        path = folder / "results.json"
        write_atomically(path, json.dumps({"format": FORMAT, **asdict(self)}, indent=1, allow_nan=False).encode())
        return path
