"""What all parts of judging one recording share."""

from dataclasses import dataclass, replace

from trtconform._util.tensors import Tensors
from trtconform.judging.references import References
from trtconform.model.arithmetic import TENSOR_CORES, Arithmetic
from trtconform.model.recording import Started
from trtconform.model.samples import Step
from trtconform.parallel.unrolling import by_rank
from trtconform.prepare.prepared import PreparedCase
from trtconform.processes.world import World

_NOT_STARTED = Started("", TENSOR_CORES)


@dataclass(frozen=True)
class Context:
    """A prepared case, its expected values, and the arithmetic of the engine that ran it."""

    prepared: PreparedCase
    references: References
    arithmetic: Arithmetic
    started: Started = _NOT_STARTED
    tensorrt: str | None = None
    """The release that built the engine."""

    @property
    def world(self) -> World:
        """Each rank judges its own recording, and all make the same calls."""
        return self.references.world

    @property
    def made_elsewhere(self) -> bool:
        """Whether the outputs or the plan are the user's."""
        return bool(self.prepared.case.outputs or self.prepared.case.engine)

    def only(self, step: Step) -> "Context":
        """As if the case had just this step."""
        return replace(self, prepared=replace(self.prepared, steps=(step,)))

    def of_all_ranks(self, outputs: Tensors) -> Tensors:
        """This rank's outputs or, for graphs that came sharded, those of every rank."""
        whole = self.prepared.whole
        return outputs if whole is self.prepared.case else by_rank(self.world.allgather(outputs), whole.graph)
