"""--triage: explaining a failure from inside its test."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from trtconform.case import Case, Sample
from trtconform.compare.assess import Tolerances
from trtconform.errors import TrtconformError
from trtconform.execution.world import World
from trtconform.parallel.collectives import collectives
from trtconform.plugins.network import Network
from trtconform.precision import Precision
from trtconform.tools.triage.blame import Finding, RootCause, Triage


@dataclass(frozen=True)
class TriageHook:
    backend: str
    precision: Precision
    world: World
    folder: Path

    def __call__(self, case: Case, sample: Sample | None = None, tolerances: Tolerances | None = None) -> str:
        """All ranks call this, and rank 0 does the work."""
        return "\ntriage: " + self.world.once(lambda: self._explain(case, sample, tolerances))

    def _explain(self, case: Case, sample: Sample | None, tolerances: Tolerances | None) -> str:
        if isinstance(case.source, Network) or collectives(case.graph):
            return "only an ONNX graph without collectives can be cut down"
        if sample and sample not in case.samples:
            case = dataclasses.replace(case, samples=[sample])
        try:
            finding = Triage(case, self.precision, self.backend, self.folder, self.world.size, tolerances).run()
        except TrtconformError as error:
            return f"it could not be done: {error}"
        if finding is None and self.world.size > 1 and self.backend == "tensorrt":
            lines = [
                "one engine is right, and so is the sharded graph without TensorRT: look at its collectives and NCCL"
            ]
            finding = Finding(RootCause.TENSORRT, lines)
        return str(finding or "the failure does not come back in a new engine; look at what else the test does")
