"""Barriers: changes at a tensor that leave its values as they are, and keep TensorRT from fusing across it."""

import enum
from collections.abc import Collection, Sequence

import numpy as np
import onnx_ir as ir

from trtconform._util import tensors
from trtconform.graph import editing, walk
from trtconform.graph.extract import mark_outputs
from trtconform.graph.partition import repeatable
from trtconform.graph.runtime import in_opset
from trtconform.graph.sampled_shapes import SampledShapes
from trtconform.tools.fix.patterns import occurrences
from trtconform.tools.fix.rewrites.base import Editor

_LEAST_OPSET = 11
_PADDING = 8


class Kind(enum.StrEnum):
    """What a barrier is made of. Identity, a pair of Transposes and a pool of one value are all optimized away."""

    PAD = "Pad"
    """And a Slice that takes the padding off. TensorRT fuses both into the next kernel, so they cost little."""
    OUTPUT = "output"
    CUMSUM = "CumSum"
    """Over a new axis of length 1. That gets a kernel of its own, which takes 3 ns a value on an H200."""


def places(nodes: Sequence[ir.Node], shapes: SampledShapes) -> list[tuple[str, ...]]:
    """For each float tensor at these nodes: its name, and those that have its place where their pattern recurs.

    The tensors between the nodes come first.
    """
    graph = shapes.model.graph
    constant = repeatable(graph)
    found = occurrences(nodes, graph)

    def takes_a_barrier(value: ir.Value | None) -> bool:
        dtype = shapes.types.get(value) if value and value.producer() and value not in constant else None
        return bool(value and dtype and dtype.is_floating_point() and dtype.itemsize > 1 and value.uses())

    groups: dict[ir.Value | None, tuple[str, ...]] = {}
    for node in nodes:
        for side in ("outputs", "inputs"):
            for index, value in enumerate(getattr(node, side)):
                alike = (own for each in found if node in each for own in getattr(each[node], side)[index : index + 1])
                if takes_a_barrier(value) and value not in groups:
                    groups[value] = tuple(dict.fromkeys(map(walk.name_of, filter(takes_a_barrier, alike))))
    between = [value for value in groups if value and value.producer() in nodes and set(value.consumers()) & set(nodes)]
    return [groups[value] for value in dict.fromkeys([*between, *groups])]


def with_barriers(model: ir.Model, samples: Sequence[tensors.Tensors], names: Collection[str], kind: Kind) -> ir.Model:
    """A copy with a barrier at each of these tensors. Padding leaves out those that have no known axes."""
    if kind == Kind.OUTPUT:
        return mark_outputs(model, names)
    model = in_opset(model, max(walk.opset(model), _LEAST_OPSET)).clone()
    shapes = SampledShapes(model, samples)
    fresh = editing.Names(model.graph)
    defined = walk.defined(model.graph)
    for value, rank in [(defined[name], shapes.rank(defined[name])) for name in names]:
        producer = value.producer()
        assert producer is not None
        readers = value.uses()
        op = Editor(producer, shapes, fresh)
        if kind == Kind.CUMSUM:
            copy = op.over([0], "Squeeze", op("CumSum", op.over([0], "Unsqueeze", value), np.array(0, np.int64)))
        elif rank:
            copy = op("Slice", op("Pad", value, [*[0] * (2 * rank - 1), _PADDING]), [0], [-_PADDING], [rank - 1])
        else:
            continue
        for reader, index in readers:
            reader.replace_input_with(index, copy)
        producer.append(op.nodes)
    return model
