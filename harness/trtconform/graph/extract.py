"""Some of a graph's nodes as a model of their own, and inner tensors as outputs."""

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from trtconform.graph import editing, walk
from trtconform.graph.types import Types, element_types


def inputs_of(nodes: Sequence[ir.Node]) -> list[ir.Value]:
    """What `nodes` read and do not make, weights included."""
    own = set(nodes)
    read = dict.fromkeys(value for node in nodes for value in walk.reads(node))
    return [value for value in read if value.producer() not in own]


def extract(model: ir.Model, nodes: Sequence[ir.Node], outputs: Sequence[ir.Value], types: Types) -> ir.Model:
    """A model of `nodes`, which must be in order. It has the weights that they read, and takes the rest as inputs.

    Its tensors keep their names. An input that comes from inside the graph has its type from `types`, and no shape.
    """
    needed = inputs_of(nodes)
    inputs = [value for value in needed if not value.is_initializer()]
    weights = [value for value in needed if value.is_initializer()]
    view = ir.GraphView(
        inputs, outputs, nodes=nodes, initializers=weights, opset_imports=model.opset_imports, name=model.graph.name
    )
    graph = view.clone()
    editing.forget_inner_shapes(graph)
    for copy, original in zip((*graph.inputs, *graph.outputs), (*inputs, *outputs), strict=True):
        if not original.is_graph_input():
            copy.shape = None
            if original in types:
                editing.declare(copy, types[original])
    return ir.Model(graph, ir_version=max(4, model.ir_version))


def mark_outputs(model: ir.Model, names: Iterable[str]) -> ir.Model:
    """A model that also returns the tensors of these names."""
    returned = {value.name for value in model.graph.outputs}
    extra = [name for name in dict.fromkeys(names) if name not in returned]
    if not extra:
        return model
    copy = model.clone()
    types = element_types(copy)
    known = walk.defined(copy.graph)
    for value in (known[name] for name in extra):
        editing.declare(value, types[value])
        copy.graph.outputs.append(value)
        if value.producer():
            value.shape = None
    return copy
