"""One rank's engine as if it were the whole model's: inputs are split, and outputs joined, by their placements."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from trtconform._util import tensors
from trtconform.backends.base import Bindings, Engine
from trtconform.parallel.placement import Placements, Replicate, joined, part_of
from trtconform.target.rounds import Stopwatch


class PlacedEngine(Engine):
    """All ranks give it the whole inputs, and all get the whole outputs."""

    def __init__(self, local: Engine, placements: Placements) -> None:
        super().__init__(local.signature, local.world)
        self.clock = local.clock
        self.local = local
        """The engine of this rank's own graph."""
        self.placements = placements
        local.placed = frozenset(placements)

    @classmethod
    def of(cls, engine: Engine) -> "PlacedEngine":
        """The engine itself, or one that replicates everything."""
        return engine if isinstance(engine, cls) else cls(engine, {})

    def split(self, inputs: tensors.Tensors) -> dict[str, tensors.Tensor]:
        """This rank's parts of some or all inputs."""
        parts = dict(inputs)
        for name in parts.keys() & self.placements.keys():
            whole = tensors.to_host(inputs[name])
            parts[name] = part_of(name, whole, self.placements[name], self.world.rank, self.world.size)
        return parts

    def join(self, outputs: tensors.Tensors) -> dict[str, tensors.Tensor]:
        """The whole of some or all outputs, from this rank's parts. All ranks call this."""
        whole = dict(outputs)
        for name, placement in self.placements.items():
            if name in outputs and not isinstance(placement, Replicate):
                whole[name] = joined(name, self.world.allgather(tensors.to_host(outputs[name])), placement)
        return whole

    def prepare(self, inputs: tensors.Tensors, *, profile: int = 0) -> Bindings:
        return _Joining(self, self.local.prepare(self.split(inputs), profile=profile))

    def _prepare(self, inputs: Mapping[str, np.ndarray], profile: int) -> Bindings:
        return self.prepare(inputs, profile=profile)

    def layers(self) -> str:
        return self.local.layers()

    def close(self) -> None:
        self.local.close()


@dataclass
class _Joining:
    engine: PlacedEngine
    local: Bindings

    def run(self) -> float:
        return self.local.run()

    def stopwatch(self, *, flush_l2: bool = False) -> Stopwatch:
        return self.local.stopwatch(flush_l2=flush_l2)

    def blank(self) -> None:
        self.local.blank()

    def outputs(self, on_device: bool) -> dict[str, tensors.Tensor]:
        return self.engine.join(self.local.outputs(on_device))
