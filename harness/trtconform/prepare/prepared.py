"""A case that is ready to run, in one precision and on one rank count."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from trtconform.case import Case
from trtconform.graph.signature import Profile
from trtconform.model.checklist import Item, Subject
from trtconform.model.precision import Precision
from trtconform.model.samples import Step
from trtconform.prepare.build import PreparedBuild


@dataclass(frozen=True, eq=False, kw_only=True)
class PreparedCase:
    """All that `execute` and `judge` need. Each rank has one, and they differ only in `build`."""

    case: Case
    """Exported, quantized, and with its prompts continued."""
    whole: Case
    """The case whose graph gives the expected values: `case`, or the unrolled graphs of its ranks."""
    precision: Precision
    ranks: int
    steps: tuple[Step, ...]
    profiles: Sequence[Profile]
    """For the whole inputs."""
    build: PreparedBuild | None
    """None for a plan or outputs that were made elsewhere."""
    checklist: tuple[Item, ...] = ()
    float_model: PreparedCase | None = None
    """For a case that was quantized here: that of its float model, whose items are on this checklist too."""
    sharding: str | None = None
    """What the reports say of it."""
    sharding_faults: Mapping[str, str | None] = field(default_factory=dict)
    """For graphs that came sharded, by sample: how they differ from the single-device model in float64."""
    notes: tuple[str, ...] = ()
    calibrated: bool = False
    """Whether it is in int8 by TensorRT's own calibration, so that its outputs are held to the float model."""
    calibration_cache: str = ""
    """The text of the one that the case names."""

    def items(self, subject: Subject) -> list[Item]:
        """The items that have this subject."""
        return [item for item in self.checklist if item.subject == subject]

    def item(self, subject: Subject, name: str = "") -> Item | None:
        """The item of this subject and name, if the checklist has it."""
        return next((item for item in self.items(subject) if item.name == name), None)
