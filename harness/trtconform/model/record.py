"""The result of a test that is still running."""

from collections.abc import Iterable, Sequence
from typing import Any

from trtconform.model.arithmetic import TENSOR_CORES
from trtconform.model.checklist import Check, Item, combined
from trtconform.model.kernel_verdict import worse
from trtconform.model.result import CaseResult, Error

_APPENDED = ("builds", "checks", "decoding", "metrics", "golden_changes")
_REPLACED = ("revision", "precision", "backend", "sharding", "loss", "dataset", "oracle")


class Record:
    """The type of the ``trtconform_record`` fixture: gathers what a test's fixtures do, as one `result`."""

    def __init__(self, rank: int = 0, ranks: int = 1) -> None:
        self.result = CaseResult(rank=rank, ranks=ranks)
        self.arithmetic = TENSOR_CORES
        """That of the engines which the test has built. Outputs from elsewhere may be TensorRT's."""

    def update(self, **fields: Any) -> None:
        """Set fields of the result."""
        self.result = self.result.replace(**fields)

    def name(self, workload: str) -> None:
        """Give the test its row in the reports, unless it has one."""
        self.update(workload=self.result.workload or workload)

    def note(self, *lines: str) -> None:
        """Add lines to the reports, each once."""
        self.result = self.result.with_notes(*lines)

    def fail(self, error: Exception) -> None:
        """Keep the first error that ends the test."""
        self.update(error=self.result.error or Error.of(error))

    def add_checks(self, items: Iterable[Item], checks: Sequence[Check]) -> None:
        """Add items to the checklist, and the checks that answer them."""
        self.result = self.result.with_checks(items, checks)

    def add_check(self, check: Check, limit: str = "") -> None:
        """Add a check that the test has made itself, with an item for it."""
        samples = (check.sample,) if check.sample else ()
        item = Item(check.subject, check.output, check.against, samples=samples, ranks=self.result.ranks, limit=limit)
        self.add_checks([item], [check])

    def add(self, part: CaseResult) -> None:
        """Add all that a run has found, but its error: the test may expect that."""
        own = self.result
        fields = {name: (*getattr(own, name), *getattr(part, name)) for name in _APPENDED}
        fields |= {name: getattr(part, name) or getattr(own, name) for name in _REPLACED}
        self.update(
            **fields,
            checklist=combined((*own.checklist, *part.checklist)),
            layers=worse(own.layers, part.layers) if part.layers else own.layers,
            samples=tuple(dict.fromkeys((*own.samples, *part.samples))),
        )
        self.note(*part.notes)
