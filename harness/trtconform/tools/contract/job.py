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
Sizes = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Trial:
    """One sample, with what is expected for it."""

    name: str
    inputs: list[np.ndarray]
    """Those on the device."""
    expectation: Expectation
    shape_inputs: tuple[tuple[int, ...], ...] = ()
    """The values of those that are shapes."""

    @property
    def sizes(self) -> Sizes:
        """All that its outputs' shapes may be computed from."""
        return (*self.shapes, *self.shape_inputs)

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
    twins: tuple[Trial, Trial] | None
    """One of `trials`, and one of its shapes with other data and other results."""


class Stop(Exception):
    """The plugin broke a rule that the later checks depend on."""


@dataclass(frozen=True)
class Begun:
    """A crash from here on is put down to `rule`."""

    rule: Rule
    doing: str
    optional: bool = False
    """Whether the plugin need not be able to do this, so that a crash only leaves the rule unchecked."""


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
class Suspected:
    """The event that the plugin is wrong on made-up data. It breaks a rule if a new process gets that data right."""

    seen: str


@dataclass(frozen=True)
class TimedOut:
    """A step did not end in time."""

    seen: str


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


Event = Begun | Kept | Broken | Suspected | TimedOut | Unchecked | Raised | Headroom | Serialized
