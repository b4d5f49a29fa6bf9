"""Finding the node at which a sharded model first parts from the model of one device."""

from collections.abc import Sequence

import onnx_ir as ir

from trtconform import ops
from trtconform._util import tensors
from trtconform.graph import walk
from trtconform.parallel.collectives import OP_TYPE, Collective
from trtconform.parallel.unrolling import rank_of
from trtconform.processes.naming import name_ranks
from trtconform.reference.sharding.fingerprints import Fingerprint, Index, Match, measure

_GATHERING = ("all_gather", "gather", "all_to_all")


def locate(
    graphs: Sequence[ir.Model], unrolled: ir.Model, single: ir.Model, inputs: tensors.Tensors, wrong: Sequence[str]
) -> str:
    """Where it goes wrong and, if that can be told, how. `wrong` names outputs of `unrolled`; none if it cannot run.

    A tensor is right if it is one of the single model's, a share of one, or a partial sum of one. The first wrong node
    is the first whose result is none of these, and leads to nothing that is.
    """
    index = Index(measure(single, inputs, len(graphs)))
    measured = measure(unrolled, inputs)
    ranks = [_Rank(model, number, measured) for number, model in enumerate(graphs)]
    for rank in ranks:
        rank.match(index, ranks)
    firsts = [(rank, node) for rank in ranks if (node := rank.first_wrong())]
    if not firsts:
        return _at_the_end(ranks, wrong)
    # A partial sum cannot be recognised once another rank's term of it is wrong.
    causes = [first for first in firsts if not any(other.is_later(first[1], own) for other, own in firsts)]
    rank, node = min(causes or firsts, key=lambda first: first[0].position(first[1]))
    alike = [other.number for other, own in firsts if walk.label(own) == walk.label(node)]
    what = f"the {Collective.of(node)} {walk.label(node)!r}" if node.op_type == OP_TYPE else walk.describe(node)
    lines = [f"it first goes wrong on {name_ranks(alike)}, at {what}"]
    for value in walk.reads(node):
        if (fingerprint := rank.fingerprint(walk.name_of(value))) and fingerprint.sums[0] > 1:
            match = rank.matches.get(value) or "not in the single-device model"
            lines.append(f"on rank {rank.number}, its input {value.name!r} is {match}")
    if earlier := rank.collectives_before(node):
        lines.append(f"the last collective before it is the {Collective.of(earlier[-1])} {walk.label(earlier[-1])!r}")
    return "\n  ".join([*lines, *_advice(node, rank)])


class _Rank:
    def __init__(self, model: ir.Model, number: int, measured: dict[str, Fingerprint]) -> None:
        self.graph = model.graph
        self.number = number
        self.matches: dict[ir.Value, Match] = {}
        self._measured = measured
        self._order = {node: position for position, node in enumerate(self.graph)}
        self.varying = set(walk.real_inputs(self.graph))
        for node in self.graph:
            if not ops.of(node).measures and not self.varying.isdisjoint(walk.reads(node)):
                self.varying.update(node.outputs)
        self.sent = [walk.reads(node)[0] for node in self.graph if node.op_type == OP_TYPE]

    def fingerprint(self, name: str) -> Fingerprint | None:
        shared = not self.number or any(value.name == name for value in self.graph.inputs)
        return self._measured.get(f"{name}@rank{self.number}", self._measured.get(name) if shared else None)

    def match(self, index: Index, ranks: Sequence["_Rank"]) -> None:
        """A tensor's fellows on the other ranks have its name, or go into the same collective."""
        for name, value in walk.defined(self.graph).items():
            if own := self.fingerprint(name):
                names = [name] * len(ranks)
                if value in self.sent:
                    names = [walk.name_of(rank.sent[self.sent.index(value)]) for rank in ranks]
                fellows = [
                    found for rank, theirs in zip(ranks, names, strict=True) if (found := rank.fingerprint(theirs))
                ]
                if match := index.find(own, fellows if len(fellows) == len(ranks) else (), name):
                    self.matches[value] = match

    def first_wrong(self) -> ir.Node | None:
        mended: set[ir.Value] = set()
        for node in reversed(self.graph):
            if any(value in mended or (value in self.matches and value in self.varying) for value in node.outputs):
                mended.update(node.outputs)
                if not ops.of(node).measures and not self._is_constant(node):
                    mended.update(walk.reads(node))
        for node in self.graph:
            result = node.outputs[0]
            reads_floats = any(self.fingerprint(walk.name_of(value)) for value in walk.reads(node))
            is_float = self.fingerprint(walk.name_of(result)) or (reads_floats and node.op_type == OP_TYPE)
            if is_float and result in self.varying and result not in mended:
                return node
        return None

    def _is_constant(self, node: ir.Node) -> bool:
        """Whether all values of its result are one. Such a tensor matches whatever came before it."""
        fingerprint = self.fingerprint(walk.name_of(node.outputs[0]))
        return (
            fingerprint is not None
            and fingerprint.sums[1] ** 2 >= (1 - 1e-9) * fingerprint.sums[0] * fingerprint.sums[2]
        )

    def is_later(self, foreign: ir.Node, own: ir.Node) -> bool:
        """Whether the fellow of another rank's node comes after one of this rank's."""
        return any(walk.label(node) == walk.label(foreign) for node in self.graph[self._order[own] + 1 :])

    def collectives_before(self, node: ir.Node) -> list[ir.Node]:
        return [other for other in self.graph[: self._order[node]] if other.op_type == OP_TYPE]

    def position(self, node: ir.Node) -> tuple[int, int]:
        """In the run of all ranks, in which a collective comes after the nodes before it on any rank."""
        return len(self.collectives_before(node)), node.op_type == OP_TYPE


def _advice(node: ir.Node, rank: _Rank) -> list[str]:
    matches = [rank.matches[value] for value in walk.reads(node) if value in rank.matches]
    shares = {match.share for match in matches if match.share is not None}
    partial = any(match.partial for match in matches)
    if node.op_type == OP_TYPE and partial:
        return ["A partial sum needs an all_reduce or a reduce_scatter, with reduce_op sum."]
    if node.op_type == OP_TYPE and matches:
        if matches[0].split:
            return ["Shares are put together by an all_gather along their axis."]
        return ["Its input is complete already, so this collective is one too many."]
    if partial and node.op_type in ("Add", "Sub", "Sum"):
        return ["An all_reduce is missing before it, or a bias is added once for every rank, and not on one only."]
    if partial:
        return ["An all_reduce is missing before it."]
    if len(shares) > 1:
        return ["Its inputs are the shares of different ranks: the shards are in the wrong order."]
    if node.op_type == "Gemm" and len(matches) == 3 and matches[1].split and not matches[2].split:
        return ["This adds the bias once for every rank. Add it after the all_reduce, or on one rank only."]
    if len(matches) > 1 and all(match.split for match in matches) and rank.varying.issuperset(walk.reads(node)):
        return ["If it needs the other ranks' shares too, as attention does of K and V, an all_gather is missing."]
    earlier = rank.collectives_before(node)
    if matches and earlier and Collective.of(earlier[-1]).operation in _GATHERING:
        return ["If its inputs are all meant, one has its values in another order: look at the order of the shards."]
    return []


def _at_the_end(ranks: Sequence[_Rank], wrong: Sequence[str]) -> str:
    """Every tensor has right values, so an output is incomplete, or its parts are in the wrong order."""
    if not wrong:
        return "every tensor before it is right, or a share of one. Look for a missing or a doubled all_gather"
    name, number = rank_of(wrong[0])
    rank = ranks[number]
    output = next(value for value in rank.graph.outputs if value.name == name)
    match = rank.matches.get(output)
    if match and match.partial:
        return f"on rank {number} it is {match}. Add an all_reduce or, if that is meant, place it as partial."
    if match and match.share not in (None, number):
        return f"on rank {number} it is {match}: the shards are in the wrong order"
    if match and match.split:
        return f"on rank {number} it is {match}. Add an all_gather or, if that is meant, place it as shard(AXIS)."
    gathers = [node for node in rank.graph if node.op_type == OP_TYPE and Collective.of(node).operation in _GATHERING]
    if match and gathers:
        return (
            f"on rank {number} it has the right values in the wrong order. The shards are in the wrong order, or on "
            f"the wrong axis, at the {Collective.of(gathers[-1])} {walk.label(gathers[-1])!r} or before it"
        )
    return f"on rank {number} it is {match}" if match else "no node could be named"
