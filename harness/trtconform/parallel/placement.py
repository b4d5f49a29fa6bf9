"""How the inputs and outputs of a sharded model lie on its ranks, in the words of PyTorch's DTensor."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir


@dataclass(frozen=True)
class Replicate:
    """A placement: every rank has the whole tensor.

    Example:
        >>> Case("tp", "model{rank}.onnx", samples, against="single.onnx", placements={"y": Replicate()})
    """


@dataclass(frozen=True)
class Shard:
    """A placement: each rank has a part along one axis, in rank order.

    Args:
        axis: The axis that is split.
        sizes: The length of each rank's part. By default, those of ``torch.chunk``: the last may be short.

    Example:
        >>> Case("cp", "sharded.onnx", samples, against="single.onnx", placements={"x": Shard(1), "y": Shard(1)})
    """

    axis: int
    sizes: tuple[int, ...] = ()


@dataclass(frozen=True)
class Partial:
    """A placement: the tensor is the sum of what the ranks have.

    Example:
        >>> Case("tp", "model{rank}.onnx", samples, against="single.onnx", placements={"y": Partial()})
    """


Placement = Replicate | Shard | Partial


@dataclass(frozen=True)
class RankGraphs:
    """What a sharder makes of a model. The graphs keep the model's names for its inputs and outputs."""

    graphs: Sequence[ir.Model]
    """One for each rank."""
    placements: Mapping[str, Placement] = field(default_factory=dict)
    """Of the inputs and outputs that are not replicated."""
    split_axes: Mapping[str, int] = field(default_factory=dict)
    """By input, the axis whose length must be a multiple of the rank count."""
    summary: str = ""
    """What was sharded, as in "12 of 12 attention layers, 12 of 12 MLPs"."""
