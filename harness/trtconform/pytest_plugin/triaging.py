"""--triage: explaining a failure from inside its test."""

from dataclasses import dataclass
from pathlib import Path

from trtconform.case import Case
from trtconform.compare.assess import Tolerances
from trtconform.model.precision import Precision
from trtconform.model.samples import Sample
from trtconform.parallel.collectives import collectives
from trtconform.plugins.network import Network
from trtconform.prepare.conversion import resolved
from trtconform.processes.world import World
from trtconform.tools.triage.triage import Triage


@dataclass(frozen=True)
class TriageHook:
    """Gives the lines that triage adds to a failure's message."""

    backend: str
    precision: Precision
    world: World
    folder: Path

    def __call__(self, case: Case, sample: Sample | None = None, tolerances: Tolerances | None = None) -> str:
        """All ranks call this, and rank 0 does the work."""
        return "\ntriage: " + self.world.once(lambda: self._explain(case, sample, tolerances))

    def _explain(self, case: Case, sample: Sample | None, tolerances: Tolerances | None) -> str:
        case = resolved(case)
        if isinstance(case.source, Network) or collectives(case.graph):
            return "only an ONNX graph without collectives can be cut down"
        if sample and sample not in case.samples:
            case = case.replace(samples=[sample], steps=())
        if tolerances is not None:
            case = case.replace(tolerances=tolerances)
        return Triage(case, self.precision, self.backend, self.folder, self.world.size).explain()
