"""The ranks' graphs as one ordinary graph, in which the collectives are spelled out."""

import re
from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from trtconform.errors import InputError
from trtconform.graph import editing, walk
from trtconform.graph.editing import NewNodes
from trtconform.parallel.collectives import OP_TYPE, REDUCING, Collective, collectives, exchanges_of, require_paired
from trtconform.parallel.placement import Placement, Placements, Shard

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


def rank_of(name: str) -> tuple[str, int]:
    """The reverse of `on_rank`."""
    match = re.fullmatch(r"(.*)@rank(\d+)", name, re.DOTALL)
    return (match[1], int(match[2])) if match else (name, 0)


def for_all_ranks(single: ir.Model, unrolled: ir.Model) -> ir.Model:
    """The single-device model with the outputs of an `unrolled` graph: a copy for each rank that has the whole."""
    model = single.clone()
    known = {value.name: value for value in model.graph.outputs}
    outputs = []
    for name in map(walk.name_of, unrolled.graph.outputs):
        if name not in known:
            original = known[rank_of(name)[0]]
            known[name] = ir.Value(name=name, type=original.type, shape=original.shape)
            model.graph.append(ir.node("Identity", [original], outputs=[known[name]]))
        outputs.append(known[name])
    model.graph.outputs[:] = outputs
    return model


def unroll(models: Sequence[ir.Model], placements: Placements | None = None) -> ir.Model:
    """It takes the whole inputs. It returns a placed output whole, and any other as each rank that receives it does."""
    placements = placements or {}
    if any(model is not models[0] for model in models):
        require_paired([exchanges_of(model) for model in models])
    graphs = [_renamed(model, rank) for rank, model in enumerate(models)]
    exchanges = [[node for node in graph if node.op_type == OP_TYPE] for graph in graphs]
    if len({len(collectives(model)) for model in models} | set(map(len, exchanges))) != 1:
        raise InputError("the ranks' graphs must have the same number of collectives, all outside If, Loop and Scan.")
    outputs = [value for graph in graphs for value in graph.outputs]
    inputs = {value.name: value for value in walk.real_inputs(graphs[0])}
    inputs.update({name: _whole(inputs[name], placements[name]) for name in placements.keys() & inputs.keys()})
    replaced: dict[ir.Value, ir.Value] = {}
    nodes: list[ir.Node] = []
    for rank, graph in enumerate(graphs):
        graph.outputs.clear()
        for value in walk.real_inputs(graph):
            replaced[value] = inputs[value.name]
            if value.name in placements:
                nodes += _part(inputs[value.name], placements[walk.name_of(value)], rank, len(graphs))
                replaced[value] = nodes[-1].outputs[0]
            value.replace_all_uses_with(replaced[value])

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

    returned = {walk.name_of(value): replaced.get(value, value) for value in outputs if value not in unwritten}
    for name in [name for name in placements if name in returned and name not in inputs]:
        parts = [value for port, value in returned.items() if rank_of(port)[0] == name]
        returned = {port: value for port, value in returned.items() if port == name or value not in parts}
        nodes += _join(name, parts, placements[name])
        returned[name] = nodes[-1].outputs[0]

    view = ir.GraphView(
        list(inputs.values()),
        list(returned.values()),
        nodes=nodes,
        initializers=[value for graph in graphs for value in graph.initializers.values()],
        opset_imports=models[0].opset_imports,
        name=graphs[0].name,
    )
    return ir.Model(view.clone(), ir_version=max(4, models[0].ir_version))


def _whole(part: ir.Value, placement: Placement) -> ir.Value:
    """The declaration of a tensor of which one rank has `part`."""
    shape = part.shape and part.shape.copy()
    if shape and isinstance(placement, Shard) and placement.sizes:
        shape[placement.axis] = sum(placement.sizes)
    return ir.Value(name=part.name, type=part.type, shape=shape)


def _part(whole: ir.Value, placement: Placement, rank: int, ranks: int) -> list[ir.Node]:
    """The nodes that make one rank's part of an input."""
    result = f"{whole.name}@rank{rank}"
    op: NewNodes = NewNodes(lambda: f"{result}/{len(op)}")

    def integer(value: int) -> ir.Value:
        return op.constant([value], np.int64)

    if not isinstance(placement, Shard):
        op("Div", whole, op("Cast", op.constant(ranks), to=whole.dtype), output=result)
        return op
    axis = integer(placement.axis)
    if placement.sizes:
        bounds = [integer(bound) for bound in placement.bounds(sum(placement.sizes), rank, ranks)]
    else:
        chunk = op("Div", op("Add", op("Gather", op("Shape", whole), axis), integer(ranks - 1)), integer(ranks))
        bounds = [op("Mul", chunk, integer(number)) for number in (rank, rank + 1)]
    op("Slice", whole, *bounds, axis, output=result)
    return op


def _join(name: str, parts: Sequence[ir.Value], placement: Placement) -> list[ir.Node]:
    """The node that makes a whole output. It takes its name from the first rank's part."""
    whole = _whole(parts[0], placement)
    parts[0].name = f"{name}@rank0"
    if isinstance(placement, Shard):
        return [ir.node("Concat", parts, {"axis": placement.axis}, outputs=[whole])]
    return [ir.node("Sum", parts, outputs=[whole])]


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
    if not collective.reaches(rank) or not unwritten.isdisjoint(parts):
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
