"""The ranks' graphs as one ordinary graph, in which the collectives are spelled out."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from trtconform.errors import InputError
from trtconform.graph import editing, walk
from trtconform.graph.editing import NewNodes
from trtconform.parallel.collectives import OP_TYPE, REDUCING, Collective, collectives

T = TypeVar("T")
_OPERATORS = {"sum": "Add", "avg": "Add", "prod": "Mul", "max": "Max", "min": "Min"}


def on_rank(name: str, rank: int) -> str:
    """What a tensor or node of one rank is called in the unrolled graph."""
    return f"{name}@rank{rank}" if rank and name else name


def by_rank(ranks: Sequence[Mapping[str, T]], unrolled: ir.Model) -> dict[str, T]:
    """What each rank has for its outputs, by the outputs of the `unrolled` graph."""
    named = {on_rank(name, rank): item for rank, own in enumerate(ranks) for name, item in own.items()}
    outputs = {value.name for value in unrolled.graph.outputs}
    return {name: item for name, item in named.items() if name in outputs}


def unroll(models: Sequence[ir.Model]) -> ir.Model:
    """All ranks take the same inputs. The outputs are those of every rank, but for what a rank does not receive."""
    graphs = [_renamed(model, rank) for rank, model in enumerate(models)]
    exchanges = [[node for node in graph if node.op_type == OP_TYPE] for graph in graphs]
    if len({len(collectives(model)) for model in models} | set(map(len, exchanges))) != 1:
        raise InputError("the ranks' graphs must have the same number of collectives, all outside If, Loop and Scan.")
    outputs = [value for graph in graphs for value in graph.outputs]
    inputs = {value.name: value for value in walk.real_inputs(graphs[0])}
    replaced: dict[ir.Value, ir.Value] = {}
    for graph in graphs:
        graph.outputs.clear()
        for value in walk.real_inputs(graph):
            replaced[value] = inputs[value.name]
            value.replace_all_uses_with(replaced[value])

    nodes: list[ir.Node] = []
    unwritten: set[ir.Value] = set()
    remaining = [iter(list(graph)) for graph in graphs]
    for step in [*zip(*exchanges, strict=True), ()]:
        for own in remaining:
            for node in own:
                if node in step:
                    break
                if unwritten.isdisjoint(walk.reads(node)):
                    nodes.append(node)
                else:
                    unwritten.update(node.outputs)
        for rank, exchange in enumerate(step):
            result = exchange.outputs[0]
            if spelled := _spell_out(step, rank, unwritten):
                nodes += spelled
                replaced[result] = received = spelled[-1].outputs[0]
                received.type = result.type
                received.shape = result.shape
                result.replace_all_uses_with(received)
            else:
                unwritten.add(result)

    view = ir.GraphView(
        list(inputs.values()),
        [replaced.get(value, value) for value in outputs if value not in unwritten],
        nodes=nodes,
        initializers=[value for graph in graphs for value in graph.initializers.values()],
        opset_imports=models[0].opset_imports,
        name=graphs[0].name,
    )
    return ir.Model(view.clone(), ir_version=max(4, models[0].ir_version))


def _renamed(model: ir.Model, rank: int) -> ir.Graph:
    copy = model.graph.clone()
    shared = {value.name for value in walk.real_inputs(copy)}
    for graph in walk.all_graphs(copy):
        for name, value in walk.defined(graph).items():
            if value.const_value is not None:
                value.const_value = editing.unshared(value.const_value)
            if name not in shared:
                value.name = on_rank(name, rank)
        for node in graph:
            node.name = on_rank(node.name or "", rank)
    return copy


def _spell_out(exchanges: Sequence[ir.Node], rank: int, unwritten: set[ir.Value]) -> list[ir.Node]:
    """The nodes that compute what one rank receives from one collective; none if it receives nothing."""
    collective = Collective.of(exchanges[rank])
    operation = collective.operation
    group = collective.group or tuple(range(len(exchanges)))
    senders = [collective.root] if operation in ("broadcast", "scatter") else group
    parts = [walk.reads(exchanges[sender])[0] for sender in senders]
    only_for_the_root = operation in ("reduce", "gather") and rank != collective.root
    if rank not in group or only_for_the_root or not unwritten.isdisjoint(parts):
        return []
    result = walk.name_of(exchanges[rank].outputs[0])
    op: NewNodes = NewNodes(lambda: f"{result}/{len(op)}")

    def integers(values: object) -> ir.Value:
        return op.constant(values, np.int64)

    def own_share(whole: ir.Value) -> ir.Value:
        """By a reshape, which fails if the rows do not divide evenly."""
        rest = op("Slice", op("Shape", whole), integers([1]), integers([64]))
        shares = op("Reshape", whole, op("Concat", integers([len(group), -1]), rest, axis=0))
        return op("Gather", shares, integers(group.index(rank)))

    if operation == "all_to_all":
        parts = [own_share(part) for part in parts]
    whole = parts[0]
    if operation in REDUCING:
        for part in parts[1:]:
            whole = op(_OPERATORS[collective.reduction], whole, part)
        if collective.reduction == "avg":
            whole = op("Div", whole, op("CastLike", integers(len(group)), whole))
    elif len(parts) > 1:
        whole = op("Concat", *parts, axis=0)
    if operation in ("reduce_scatter", "scatter"):
        whole = own_share(whole)
    op("Identity", whole, output=result, name=exchanges[rank].name or "")
    return op
