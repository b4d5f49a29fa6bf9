"""TensorRT's DistCollective node."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from trtconform.errors import InputError, RankError, ShardingError
from trtconform.graph import walk
from trtconform.graph.types import element_types

OP_TYPE = "DistCollective"
REDUCING = ("all_reduce", "reduce_scatter", "reduce")
ROOTED = ("broadcast", "reduce", "gather", "scatter")
OPERATIONS = ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce", "all_to_all", "gather", "scatter")
REDUCTIONS = ("sum", "prod", "max", "min", "avg")


@dataclass(frozen=True)
class Collective:
    """What a DistCollective node does. It acts on axis 0."""

    operation: str
    ranks: int
    reduction: str = "none"
    root: int = -1
    group: tuple[int, ...] = ()
    """The ranks that take part, in their order within the group; all if empty. `root` is one of these numbers."""

    def __post_init__(self) -> None:
        if self.operation not in OPERATIONS:
            raise InputError(f"unknown collective {self.operation!r}. Use one of {', '.join(OPERATIONS)}.")
        if self.operation in REDUCING and self.reduction not in REDUCTIONS:
            raise InputError(f"{self.operation} has reduce_op {self.reduction!r}. Use one of {', '.join(REDUCTIONS)}.")
        if self.operation in ROOTED and not 0 <= self.root < self.ranks:
            raise InputError(f"{self.operation} has root {self.root}. Use a rank from 0 to {self.ranks - 1}.")
        if len(set(self.group)) != len(self.group) or not set(self.group) <= set(range(self.ranks)):
            raise InputError(f"{self.operation} has groups {list(self.group)}. List distinct ranks below {self.ranks}.")
        if self.group and self.operation in ROOTED and self.root not in self.group:
            raise InputError(f"{self.operation} has root {self.root}, which is not in groups {list(self.group)}.")

    @classmethod
    def of(cls, node: ir.Node) -> "Collective":
        given = walk.attributes(node)
        return cls(
            str(given.get("collective_operation")).lower(),
            given.get("nb_rank", 1),
            given.get("reduce_op", "none").lower(),
            given.get("root", -1),
            tuple(given.get("groups", ())),
        )

    def __str__(self) -> str:
        details = [self.reduction] if self.operation in REDUCING else []
        if self.operation in ROOTED:
            details.append(f"root {self.root}")
        if self.group:
            details.append(f"groups {list(self.group)}")
        return f"{self.operation} ({', '.join(details)})" if details else self.operation

    def reaches(self, rank: int) -> bool:
        """Whether that rank receives anything."""
        only_for_the_root = self.operation in ("reduce", "gather")
        return rank in (self.group or (rank,)) and (rank == self.root or not only_for_the_root)

    def result_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        operation = self.operation
        size = len(self.group) or self.ranks
        if operation in ("all_reduce", "reduce", "broadcast"):
            return shape
        if not shape:
            raise InputError(f"{operation} acts on axis 0, and a scalar has none. Give it a tensor.")
        if operation in ("all_gather", "gather"):
            return (shape[0] * size, *shape[1:])
        if shape[0] % size:
            raise InputError(f"{operation} cannot split {shape[0]} rows over {size} ranks. Use a multiple of {size}.")
        return shape if operation == "all_to_all" else (shape[0] // size, *shape[1:])

    def node(self, source: str, result: str) -> onnx.NodeProto:
        node = onnx.helper.make_node(
            OP_TYPE,
            [source],
            [result],
            result,
            collective_operation=self.operation,
            reduce_op=self.reduction,
            root=self.root,
            nb_rank=self.ranks,
            group_size=len(self.group),
        )
        node.attribute.append(onnx.helper.make_attribute("groups", self.group, attr_type=onnx.AttributeProto.INTS))
        return node


@dataclass(frozen=True)
class Exchange:
    """One collective node of one rank."""

    node: str
    collective: Collective
    dtype: ir.DataType | None

    def __str__(self) -> str:
        dtype = f" of {self.dtype.name.lower()}" if self.dtype else ""
        return f"the {self.collective}{dtype} {self.node!r}"

    def pairs_with(self, other: "Exchange") -> bool:
        """Whether NCCL gets the same call from both."""
        same_type = self.dtype == other.dtype or not (self.dtype and other.dtype)
        return same_type and str(self.collective) == str(other.collective)


def collectives(model: ir.Model) -> list[Collective]:
    """All the collectives of a graph, in order."""
    return [Collective.of(node) for node in walk.all_nodes(model.graph) if node.op_type == OP_TYPE]


def rank_count(model: ir.Model) -> int:
    """How many ranks the graph's collectives are made for; 1 without any."""
    return max((collective.ranks for collective in collectives(model)), default=1)


def require_rank_count(model: ir.Model, ranks: int) -> None:
    """Refuse a graph whose collectives are made for another number of ranks."""
    for collective in collectives(model):
        if collective.ranks != ranks:
            raise RankError(
                f"the graph's {collective.operation} is made for {collective.ranks} ranks, but this test runs on "
                f"{ranks}. Mark it @pytest.mark.ranks({collective.ranks}), or shard the graph again."
            )


def exchanges_of(model: ir.Model) -> list[Exchange]:
    """A graph's collectives in order, as `require_paired` takes them."""
    nodes = [node for node in walk.all_nodes(model.graph) if node.op_type == OP_TYPE]
    types = element_types(model) if nodes else {}
    return [Exchange(walk.label(node), Collective.of(node), types.get(walk.reads(node)[0])) for node in nodes]


def require_paired(ranks: Sequence[Sequence[Exchange]]) -> None:
    """Refuse graphs in which two ranks do not call the same collectives in the same order. They would hang."""

    def shared(rank: int, peer: int) -> list[Exchange]:
        groups = [(exchange, exchange.collective.group or (rank, peer)) for exchange in ranks[rank]]
        return [exchange for exchange, group in groups if rank in group and peer in group]

    for rank, peer in itertools.combinations(range(len(ranks)), 2):
        for number, (ours, theirs) in enumerate(itertools.zip_longest(shared(rank, peer), shared(peer, rank)), 1):
            if not (ours and theirs and ours.pairs_with(theirs)):
                raise ShardingError(
                    f"the ranks' collectives do not pair up, so they would hang or mix up their data: number {number} "
                    f"is {ours or 'missing'} on rank {rank}, and {theirs or 'missing'} on rank {peer}. "
                    "Give every rank the same collectives, in the same order."
                )
