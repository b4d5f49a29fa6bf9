"""What the checking process is told, and the events by which it answers."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from trtconform.compare.expected import Expectation
from trtconform.compare.tolerance import Tolerance
from trtconform.plugins.plugin import Identity, Library
from trtconform.tools.contract.rules import Rule

INSIDE = "TRTCONFORM_CONTRACT"
"""Set in the checking process."""


@dataclass(frozen=True)
class Trial:
    """One sample, with what is expected for it."""

    name: str
    inputs: list[np.ndarray]
    expectation: Expectation

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [array.shape for array in self.inputs]

    def __str__(self) -> str:
        return f"{self.name}, of shapes {', '.join(str(list(shape)) for shape in self.shapes)}"


@dataclass(frozen=True)
class Job:
    """All that a worker needs to check one plugin."""

    identity: Identity
    sources: list[Library | str]
    fields: dict[str, Any]
    trials: list[Trial]
    """From the smallest to the largest."""
    tolerance: Tolerance | None
    device: str


class Stop(Exception):
    """The plugin broke a rule that the later checks depend on."""


@dataclass(frozen=True)
class Begun:
    """A crash or a hang from here on is put down to `rule`."""

    rule: Rule
    doing: str


@dataclass(frozen=True)
class Kept:
    """The event that a rule was tried and held."""

    rule: Rule


@dataclass(frozen=True)
class Broken:
    """The event that a rule was broken."""

    rule: Rule
    seen: str
    see_output: bool = False
    """Whether the cause may be in what the process printed, as an exception of a Python plugin is."""


@dataclass(frozen=True)
class Unchecked:
    """The event that a rule could not be tried."""

    rule: Rule
    reason: str


@dataclass(frozen=True)
class Raised:
    """An error that no step expects has ended the check."""

    error: str


@dataclass(frozen=True)
class Headroom:
    """The event that an output was judged."""

    share: float


@dataclass(frozen=True)
class Serialized:
    """The event that the plugin gave its fields to be serialized."""

    state: bytes
    """The fields and the setup, pickled apart, since loading them loads TensorRT."""


Event = Begun | Kept | Broken | Unchecked | Raised | Headroom | Serialized
