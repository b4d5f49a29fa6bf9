"""A rank's graph as its own steps see it: what a collective sends is an output, and what it delivers is an input."""

import onnx_ir as ir

from trtconform.graph import walk
from trtconform.graph.extract import extract, mark_outputs
from trtconform.graph.types import element_types
from trtconform.parallel.collectives import OP_TYPE


def with_exchanges(model: ir.Model) -> ir.Model:
    """A model that also returns both ends of each collective. They are in memory anyway, so no fusion is lost."""
    ends = [value for node in model.graph if node.op_type == OP_TYPE for value in (*walk.reads(node), *node.outputs)]
    return mark_outputs(model, [walk.name_of(value) for value in ends if value.producer()])


def between_exchanges(model: ir.Model) -> ir.Model:
    """A model that `with_exchanges` made, without its collectives."""
    nodes = [node for node in model.graph if node.op_type != OP_TYPE]
    if len(nodes) == len(model.graph):
        return model
    own = set(nodes)
    return extract(
        model, nodes, [value for value in model.graph.outputs if value.producer() in own], element_types(model)
    )
