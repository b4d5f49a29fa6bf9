"""The ranks' graphs as one ordinary graph, in which the collectives are spelled out."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from trtconform.errors import InputError
from trtconform.graph import walk
from trtconform.parallel.collectives import OP_TYPE, REDUCING, Collective, collectives

_OPERATORS = {"sum": "Add", "avg": "Add", "prod": "Mul", "max": "Max", "min": "Min"}


def on_rank(name: str, rank: int) -> str:
    return f"{name}@rank{rank}" if rank and name else name


def unroll(graphs: Sequence[onnx.ModelProto]) -> onnx.ModelProto:
    """All ranks take the same inputs. The outputs are those of every rank, but for what a rank does not receive."""
    cuts = [[at for at, node in enumerate(each.graph.node) if node.op_type == OP_TYPE] for each in graphs]
    if {len(collectives(each)) for each in graphs} | set(map(len, cuts)) != {len(cuts[0])}:
        raise InputError("the ranks' graphs must have the same number of collectives, all outside If, Loop and Scan.")
    first, size = graphs[0], len(graphs)
    shared = {value.name for value in walk.real_inputs(first.graph)}
    renamed = [_renamed(each.graph, rank, shared) for rank, each in enumerate(graphs)]
    nodes: list[onnx.NodeProto] = []
    unwritten: set[str] = set()
    for step in range(len(cuts[0]) + 1):
        for graph, own in zip(renamed, cuts, strict=True):
            for node in graph.node[[-1, *own][step] + 1 : [*own, None][step]]:
                nodes.append(node) if unwritten.isdisjoint(walk.reads(node)) else unwritten.update(node.output)
        if step < len(cuts[0]):
            exchanges = [graph.node[own[step]] for graph, own in zip(renamed, cuts, strict=True)]
            for rank in range(size):
                spelled = _Spelling(exchanges, rank).nodes(unwritten)
                nodes += spelled
                unwritten.update(() if spelled else exchanges[rank].output)
    graph = helper.make_graph(
        nodes,
        first.graph.name,
        walk.real_inputs(first.graph),
        [value for each in renamed for value in each.output if value.name not in unwritten],
        [tensor for each in renamed for tensor in each.initializer],
        value_info=[value for each in renamed for value in each.value_info],
    )
    return helper.make_model(graph, opset_imports=first.opset_import, ir_version=max(4, first.ir_version))


def _renamed(graph: onnx.GraphProto, rank: int, shared: set[str]) -> onnx.GraphProto:
    copy = onnx.GraphProto()
    copy.CopyFrom(graph)
    for each in walk.all_graphs(copy):
        for item in (*each.input, *each.output, *each.value_info, *each.initializer):
            item.name = item.name if item.name in shared else on_rank(item.name, rank)
        for node in each.node:
            node.name = on_rank(node.name, rank)
            for names in (node.input, node.output):
                names[:] = [name if name in shared else on_rank(name, rank) for name in names]
    return copy


class _Spelling:
    """What one rank receives from one collective."""

    def __init__(self, exchanges: Sequence[onnx.NodeProto], rank: int) -> None:
        self._exchanges, self._rank = exchanges, rank
        self._result = exchanges[rank].output[0]
        self._made: list[onnx.NodeProto] = []

    def _add(self, operator: str, inputs: Sequence[str], **attributes: Any) -> str:
        self._made.append(helper.make_node(operator, inputs, [f"{self._result}/{len(self._made)}"], **attributes))
        return self._made[-1].output[0]

    def _integers(self, values: object) -> str:
        return self._add("Constant", [], value=numpy_helper.from_array(np.array(values, np.int64)))

    def _part(self, name: str, index: int, count: int) -> str:
        """By a reshape, which fails if the rows do not divide evenly."""
        rest = self._add("Slice", [self._add("Shape", [name]), self._integers([1]), self._integers([64])])
        parts = self._add("Reshape", [name, self._add("Concat", [self._integers([count, -1]), rest], axis=0)])
        return self._add("Gather", [parts, self._integers(index)])

    def nodes(self, unwritten: set[str]) -> list[onnx.NodeProto]:
        """Empty if it receives nothing."""
        collective, rank = Collective.of(self._exchanges[self._rank]), self._rank
        operation, group = collective.operation, collective.group or tuple(range(len(self._exchanges)))
        senders = [collective.root] if operation in ("broadcast", "scatter") else group
        parts = [self._exchanges[each].input[0] for each in senders]
        elsewhere = operation in ("reduce", "gather") and rank != collective.root
        if rank not in group or elsewhere or not unwritten.isdisjoint(parts):
            return []
        if operation == "all_to_all":
            parts = [self._part(each, group.index(rank), len(group)) for each in parts]
        if operation in REDUCING:
            whole = parts[0]
            for part in parts[1:]:
                whole = self._add(_OPERATORS[collective.reduction], [whole, part])
            if collective.reduction == "avg":
                whole = self._add("Div", [whole, self._add("CastLike", [self._integers(len(group)), whole])])
        else:
            whole = parts[0] if len(parts) == 1 else self._add("Concat", parts, axis=0)
        if operation in ("reduce_scatter", "scatter"):
            whole = self._part(whole, group.index(rank), len(group))
        return [*self._made, helper.make_node("Identity", [whole], [self._result], self._exchanges[rank].name)]
