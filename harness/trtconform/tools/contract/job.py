"""What the checking process is told, and the journal in which it answers."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trtconform.compare.expected import Expectation
from trtconform.compare.tolerance import Tolerance
from trtconform.plugins.plugin import Identity, Library

INSIDE = "TRTCONFORM_CONTRACT"
"""Set in the checking process."""


@dataclass(frozen=True)
class Trial:
    name: str
    inputs: list[np.ndarray]
    expectation: Expectation

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [each.shape for each in self.inputs]

    def __str__(self) -> str:
        return f"{self.name}, of shapes {', '.join(str(list(shape)) for shape in self.shapes)}"


@dataclass(frozen=True)
class Job:
    identity: Identity
    sources: list[Library | str]
    fields: dict[str, Any]
    trials: list[Trial]
    """From the smallest to the largest."""
    tolerance: Tolerance | None
    device: str


class Journal:
    """Each entry is on disk at once, so that a crash loses nothing."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def write(self, kind: str, rule: str = "", text: Any = "") -> None:
        with self.path.open("a") as file:
            file.write(json.dumps([kind, rule, text]) + "\n")

    def read(self) -> list[list[Any]]:
        return [json.loads(line) for line in self.path.read_text().split("\n")[:-1]] if self.path.exists() else []
