"""What the rewrites share. A rule replaces one node by others that compute the same."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass, RemoveUnusedOpsetsPass

from trtconform._util import tensors
from trtconform.graph import editing, walk
from trtconform.graph.sampled_shapes import SampledShapes
from trtconform.graph.types import FLOAT


class Editor:
    """Collects the nodes that take the place of one. Calling it adds a node, and returns its result.

    An operand that is a number becomes a constant of the node's float type. A list becomes one of integers.
    """

    def __init__(self, node: ir.Node, shapes: SampledShapes, names: editing.Names) -> None:
        self.shapes = shapes
        self.opset = walk.opset(shapes.model)
        self.attributes = walk.attributes(node)
        self.dtype = shapes.types.get(node.outputs[0], FLOAT)
        self.nodes: list[ir.Node] = []
        self._label = walk.label(node)
        self._names = names

    def __call__(self, operator: str, *operands: Any, **attributes: Any) -> ir.Value:
        return self.several(1, operator, *operands, **attributes)[0]

    def several(self, count: int, operator: str, *operands: Any, **attributes: Any) -> Sequence[ir.Value]:
        """For an operator with several results."""
        inputs = [own if isinstance(own, ir.Value | None) else self.constant(own) for own in operands]
        results = [ir.Value(name=self._names.fresh(f"{self._label}/{operator}")) for _ in range(count)]
        self.nodes.append(ir.node(operator, inputs, attributes, outputs=results, name=results[0].name))
        return results

    def constant(self, values: Any) -> ir.Value:
        """An array keeps its type."""
        if not isinstance(values, np.ndarray):
            values = np.array(values, np.int64 if isinstance(values, list) else self.dtype.numpy())
        return self("Constant", value=ir.tensor(values))

    def over(self, axes: Sequence[int], operator: str, x: ir.Value, **attributes: Any) -> ir.Value:
        """An operator whose axes are an attribute in some opsets, and an input in others."""
        if "axes" in onnx.defs.get_schema(operator, self.opset).attributes:
            return self(operator, x, axes=list(axes), **attributes)
        return self(operator, x, list(axes), **attributes)


Rule = Callable[[ir.Node, Editor], ir.Value | Sequence[ir.Value | None] | None]
"""Returns what takes the place of the node's results, or None to leave it as it is. It leaves its own nodes so."""


@dataclass(frozen=True)
class Rewrite:
    """A rule, and the operators that it is for. Without any, it is for those that it is asked for."""

    name: str
    rule: Rule
    operators: Collection[str]
    """Or domains."""
    does: str
    """What it does to a node, for the report."""

    def is_for(self, node: ir.Node) -> bool:
        return not self.operators or node.op_type in self.operators or node.domain in self.operators


REWRITES: dict[str, Rewrite] = {}


def rewrite(operators: str, does: str) -> Callable[[Rule], Rule]:
    """Register a rule under its function's name. The operators are separated by spaces."""

    def register(rule: Rule) -> Rule:
        REWRITES[rule.__name__] = Rewrite(rule.__name__, rule, operators.split(), does)
        return rule

    return register


def rewritten(
    model: ir.Model, samples: Sequence[tensors.Tensors], how: Rewrite, operators: Collection[str] = ()
) -> tuple[ir.Model, dict[str, list[str]]]:
    """A copy with the rule applied wherever it fits, or only to nodes of these `operators`.

    Also returns, by the label of each node that was replaced, those of the new ones.
    """
    model = model.clone()
    replaced: dict[str, list[str]] = {}
    while more := _in_one_pass(SampledShapes(model, samples), how, operators):  # a pass may make more shapes known
        replaced |= more
    RemoveUnusedNodesPass()(model)
    RemoveUnusedOpsetsPass()(model)
    return model, replaced


def _in_one_pass(shapes: SampledShapes, how: Rewrite, operators: Collection[str]) -> dict[str, list[str]]:
    names = editing.Names(shapes.model.graph)
    edits = []
    for node in walk.all_nodes(shapes.model.graph):
        if how.is_for(node) and node.op_type in (operators or [node.op_type]):
            op = Editor(node, shapes, names)
            if (results := how.rule(node, op)) is not None:
                edits.append((node, op, [results] if isinstance(results, ir.Value) else results))
    return {walk.label(node): _replace(node, op, results) for node, op, results in edits}


def _replace(node: ir.Node, op: Editor, results: Sequence[ir.Value | None]) -> list[str]:
    """The new results get the names of the old ones, so that they can be held to the source's."""
    graph = node.graph
    assert graph is not None
    pairs = [(old, new) for old, new in zip(node.outputs, results, strict=False) if old.name and new is not None]
    for old, new in pairs:
        own = (
            new if new.producer() in op.nodes and sum(new is other for _, other in pairs) == 1 else op("Identity", new)
        )
        own.name, own.type, own.shape = old.name, old.type, old.shape
        old.replace_all_uses_with(own, replace_graph_outputs=True)
    node.prepend(op.nodes)
    for inner in (inner for body in walk.subgraphs(node) for inner in body):
        inner.resize_inputs(0)  # or what it reads from outside would count as used
    graph.remove(node, safe=True)
    return [walk.label(own) for own in op.nodes]


def operands(node: ir.Node, count: int) -> list[Any]:
    """So many of a node's inputs, with None for those that are left out."""
    return [*node.inputs, *[None] * count][:count]


def is_used(node: ir.Node, index: int) -> bool:
    """Whether anything needs this result."""
    return index < len(node.outputs) and bool(node.outputs[index].uses() or node.outputs[index].is_graph_output())
