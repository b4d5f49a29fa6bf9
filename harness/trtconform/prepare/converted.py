"""A case on its way to being built."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Self

from trtconform.case import Case
from trtconform.compare.verdict import Verdict
from trtconform.model.precision import Precision

if TYPE_CHECKING:
    from trtconform.graph.pytorch.export import Export


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ConvertedCase(Case):
    """A case whose `source` trtconform has made from the user's, with what a pass has to show of that."""

    export: Export | None = None
    """The module that it was exported from. It stays in this process."""
    export_verdicts: Mapping[str, Verdict] = field(default_factory=dict)
    """By sample, how the graph agrees with that module."""
    float_case: Case | None = None
    """The case before it was quantized."""
    precision: Precision | None = None
    """The one that its graph is ready for."""

    @classmethod
    def made_from(cls, case: Case, **changes: Any) -> Self:
        """`case` with these changes."""
        if isinstance(case, cls):
            return case.replace(**changes)
        made = cls(**{entry.name: getattr(case, entry.name) for entry in fields(case)} | changes)
        if "source" not in changes:
            vars(made)["graphs"] = case.graphs
        return made

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"export": None}


def trial_of(case: Case, **changes: Any) -> ConvertedCase:
    """For a search: the case's graph as it is, which is built and judged afresh, and leaves no files."""
    afresh: dict[str, Any] = {"goldens": None, "engine": None, "outputs": (), "save_model": None, "lifecycle": False}
    derived: dict[str, Any] = {"export": None, "export_verdicts": {}, "float_case": None}
    return ConvertedCase.made_from(case, **afresh | WITHOUT_DATASET | derived | changes)


WITHOUT_DATASET: dict[str, Any] = {"dataset": None, "metrics": (), "postprocess": None, "max_drop": None}
WITHOUT_SOURCE: dict[str, Any] = {"against": None, "dropped_outputs": (), "max_loss": None}
"""The changes after which a case is held to its own graph."""
ON_ONE_DEVICE: dict[str, Any] = {"shard": None, "sharding": None}
