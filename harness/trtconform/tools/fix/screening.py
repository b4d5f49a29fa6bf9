"""Trying cures on a few nodes that fail as a large model does, where an attempt takes seconds and not minutes."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from trtconform._util import progress
from trtconform._util.shrinking import shrink
from trtconform.case import Case
from trtconform.errors import TrtconformError
from trtconform.graph import walk
from trtconform.status import PASSED_OR_BUILT
from trtconform.tools.fix.cures import Cure, parts_of
from trtconform.tools.triage.reducing import Trials


@dataclass(frozen=True)
class SmallGraph:
    """What triage has left of the model `whole`."""

    case: Case
    whole: ir.Model
    trials: Trials
    deadline: float

    @functools.cached_property
    def nodes(self) -> list[ir.Node]:
        """Its nodes in the whole model."""
        labels = set(map(walk.label, self.case.graph.graph))
        return [node for node in self.whole.graph if walk.label(node) in labels]

    def promising(self, cures: Sequence[Cure]) -> Iterator[Cure]:
        """Those that cure it, in their order, each with as little as that takes."""
        if len(self.case.graph.graph) == len(self.whole.graph):
            return
        width = self.trials.width
        for start in range(0, len(cures), width):
            progress.report(f"{self.case.name}: trying cures on {len(self.nodes)} of its nodes")
            batch = cures[start : start + width]
            for cure, works in zip(batch, list(self.trials.in_parallel(self._is_cured_by, batch)), strict=True):
                if works:
                    yield self._lessened(cure)

    def _lessened(self, cure: Cure) -> Cure:
        parts, with_only = parts_of(cure, self.whole)

        def suffice(kept: Sequence[tuple[str, ...]]) -> bool:
            return self._is_cured_by(with_only(kept))

        return with_only(shrink(parts, suffice, self.deadline, self.trials.in_parallel, self.trials.width)[0])

    def _is_cured_by(self, cure: Cure) -> bool:
        try:
            return self.trials.run(cure.applied(self.case)[0]).status in PASSED_OR_BUILT
        except TrtconformError:
            return False
