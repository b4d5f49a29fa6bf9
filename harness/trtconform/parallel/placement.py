"""How the inputs and outputs of a sharded model lie on its ranks, in the words of PyTorch's DTensor."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from trtconform._util import tensors
from trtconform.errors import InputError, Mismatch
from trtconform.graph import walk
from trtconform.graph.signature import Profile, ShapeRange
from trtconform.status import Status


@dataclass(frozen=True)
class Replicate:
    """A placement: every rank has the whole tensor.

    Example:
        >>> Case("tp", "model{rank}.onnx", samples, against="single.onnx", placements={"y": Replicate()})
    """

    def __str__(self) -> str:
        return "replicate"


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

    def __str__(self) -> str:
        sizes = f", [{', '.join(map(str, self.sizes))}]" if self.sizes else ""
        return f"shard({self.axis}{sizes})"

    def bounds(self, length: int, rank: int, ranks: int) -> tuple[int, int]:
        """Where a rank's part of an axis of this length starts, and where it ends."""
        if self.sizes:
            return sum(self.sizes[:rank]), sum(self.sizes[: rank + 1])
        chunk = -(-length // ranks)
        return min(length, chunk * rank), min(length, chunk * (rank + 1))


@dataclass(frozen=True)
class Partial:
    """A placement: the tensor is the sum of what the ranks have. Of an input, each gets an equal share.

    Example:
        >>> Case("tp", "model{rank}.onnx", samples, against="single.onnx", placements={"y": Partial()})
    """

    def __str__(self) -> str:
        return "partial"


Placement = Replicate | Shard | Partial
Placements = Mapping[str, Placement]


@dataclass(frozen=True)
class RankGraphs:
    """What a sharder makes of a model. The graphs keep the model's names for its inputs and outputs."""

    graphs: Sequence[ir.Model]
    """One for each rank."""
    placements: Placements = field(default_factory=dict)
    """The placements of the inputs and outputs that are not replicated."""
    split_axes: Mapping[str, int] = field(default_factory=dict)
    """By input, the axis whose length must be a multiple of the rank count."""
    summary: str = ""
    """What was sharded, as in "12 of 12 attention layers, 12 of 12 MLPs"."""


def parse_placement(text: str) -> Placement:
    """From ``replicate``, ``partial``, ``shard(AXIS)`` or ``shard(AXIS, [SIZE, ...])``, also as DTensor prints them."""
    plain = re.sub(r"\s|dim=|axis=|sizes=", "", str(text).lower())
    if plain in ("replicate", "replicate()"):
        return Replicate()
    if plain in ("partial", "partial()", "partial(sum)"):
        return Partial()
    if match := re.fullmatch(r"shard\((-?\d{1,3})(?:,\[(\d{1,18}(?:,\d{1,18})*)\])?\)", plain):
        return Shard(int(match[1]), tuple(int(size) for size in re.findall(r"\d+", match[2] or "")))
    raise InputError(f"{text!r} is no placement. Write replicate, partial, shard(AXIS) or shard(AXIS, [SIZE, ...]).")


def resolve(stated: Placements, graphs: Sequence[ir.Model], single: ir.Model | None) -> dict[str, Shard | Partial]:
    """The placements of all inputs and outputs that are not replicated, with the sizes that the graphs declare.

    One that is not `stated` is taken as a shard if the ranks' declared lengths add up to that in the `single` model.
    """
    ports = [_ports(graph) for graph in graphs]
    for rank, own in enumerate(ports):
        if own.keys() != ports[0].keys():
            raise InputError(
                f"rank {rank}'s inputs and outputs are {list(own)}, and rank 0's {list(ports[0])}. "
                "Give them the same names."
            )
    if unknown := stated.keys() - ports[0].keys():
        raise InputError(f"{min(unknown)!r} has a placement, and the inputs and outputs are {list(ports[0])}.")
    whole = _ports(single) if single else {}
    found: dict[str, Shard | Partial] = {}
    for name in ports[0]:
        shapes = [own[name].shape for own in ports]
        placement = stated.get(name) or _declared(shapes, whole[name].shape if name in whole else None)
        if isinstance(placement, Shard):
            found[name] = _fitted(name, placement, shapes)
        elif isinstance(placement, Partial):
            found[name] = placement
        elif not isinstance(placement, Replicate):
            raise InputError(f"the placement of {name!r} is {placement!r}. Give Replicate(), Shard(axis) or Partial().")
    return found


def _ports(model: ir.Model) -> dict[str, ir.Value]:
    return {walk.name_of(value): value for value in (*walk.real_inputs(model.graph), *model.graph.outputs)}


def _lengths(shapes: Sequence[ir.Shape | None], axis: int) -> tuple[int, ...]:
    """What each rank declares for an axis; empty unless all declare a number."""
    dims = [shape[axis] if shape is not None and axis < len(shape) else None for shape in shapes]
    lengths = tuple(dim for dim in dims if isinstance(dim, int) and dim >= 0)
    return lengths if len(lengths) == len(shapes) else ()


def _declared(shapes: Sequence[ir.Shape | None], whole: ir.Shape | None) -> Placement:
    for axis, length in enumerate(whole or ()):
        lengths = _lengths(shapes, axis)
        if lengths and sum(lengths) == length and len(lengths) > 1 and max(lengths) < sum(lengths):
            return Shard(axis)
    return Replicate()


def _fitted(name: str, shard: Shard, shapes: Sequence[ir.Shape | None]) -> Shard:
    axis = shard.axis
    if shapes[0] is not None:
        if not -len(shapes[0]) <= axis < len(shapes[0]):
            raise InputError(f"{name!r} is placed as {shard}, but has {len(shapes[0])} axes. Name one of them.")
        axis %= len(shapes[0])
    declared = _lengths(shapes, axis)
    sizes = tuple(shard.sizes)
    if sizes and (len(sizes) != len(shapes) or declared not in ((), sizes)):
        parts = f"parts of {list(declared)}" if declared else f"{len(shapes)} parts"
        raise InputError(f"{name!r} is placed as {shard}, but the ranks have {parts}. Correct the sizes, or drop them.")
    return Shard(axis, sizes or declared)


def part_of(name: str, whole: np.ndarray, placement: Placement, rank: int, ranks: int) -> np.ndarray:
    """What one rank gets of an input."""
    if isinstance(placement, Replicate):
        return whole
    if isinstance(placement, Partial):
        return np.asarray(whole / whole.dtype.type(ranks))
    if placement.axis >= whole.ndim or (placement.sizes and sum(placement.sizes) != whole.shape[placement.axis]):
        raise InputError(
            f"input {name!r} has shape {whole.shape}, which cannot be placed as {placement}. Give the whole tensor."
        )
    return whole.take(range(*placement.bounds(whole.shape[placement.axis], rank, ranks)), placement.axis)


def joined(name: str, parts: Sequence[np.ndarray], placement: Shard | Partial) -> np.ndarray:
    """The whole output, from every rank's part."""
    try:
        if isinstance(placement, Shard):
            return np.concatenate(parts, placement.axis)
        return tensors.convert(np.asarray(tensors.wide(np.stack(parts)).sum(axis=0)), parts[0].dtype)
    except ValueError:
        shapes = ", ".join(str(part.shape) for part in parts)
        problem = f"output {name!r} is placed as {placement}, but the ranks give it the shapes {shapes}"
        raise Mismatch(problem, failure=Status.WRONG_SHAPE) from None


def profile_on_rank(profile: Profile, placements: Placements, rank: int, ranks: int) -> Profile:
    """The range of one rank's parts, for a profile of the whole inputs."""
    own = dict(profile)
    for name, span in profile.items():
        if not isinstance(shard := placements.get(name), Shard):
            continue
        low, best, high = list(span.min), list(span.opt), list(span.max)
        axis = shard.axis
        # A longer axis can give the last ranks a shorter part, but only within one length for each rank.
        ends = [*range(low[axis], high[axis] + 1)[:ranks], *range(low[axis], high[axis] + 1)[-ranks:], best[axis]]
        sizes = [len(range(*shard.bounds(length, rank, ranks))) for length in ends]
        low[axis] = min(sizes)
        best[axis] = sizes[-1]
        high[axis] = max(sizes)
        own[name] = ShapeRange(tuple(low), tuple(best), tuple(high))
    return own
