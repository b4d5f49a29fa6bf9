"""Finding a transformer's attention layers and MLPs, whichever exporter wrote them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from trtconform import ops
from trtconform._util.plurals import plural
from trtconform.errors import ShardingError
from trtconform.graph import walk
from trtconform.graph.shapes import Shapes
from trtconform.ops.axes import CONTRACTED, labels_of


@dataclass(frozen=True)
class AttentionLayer:
    """`core` is its Softmax or its Attention node."""

    core: ir.Node
    values: ir.Value | None
    projection: ir.Node | None
    """The linear layer that takes its result."""


class Layers:
    """What a graph is made of."""

    def __init__(self, graph: ir.Graph, shapes: Shapes) -> None:
        self._graph = graph
        self._shapes = shapes
        self._variable = self.made_from(set(walk.real_inputs(graph)))
        self.linears = [node for node in graph if self._is_linear(node)]
        self.attentions = list(self._attentions())
        self.mlps = list(self._mlps())
        """The second linear layer of each."""

    def made_from(self, sources: set[ir.Value]) -> set[ir.Value]:
        """`sources`, and all that is computed from their values, and not just from their shapes or types."""
        found = set(sources)
        for node in self._graph:
            read = node.inputs[:1] if node.op_type == "CastLike" else walk.reads(node)
            if not ops.of(node).measures and not found.isdisjoint(read):
                found.update(node.outputs)
        return found

    def width(self, linear: ir.Node) -> int:
        """How many input features it has."""
        axes = labels_of(linear, self._shapes).inputs[1]
        return self._shapes[linear.inputs[1]][axes.index(CONTRACTED)]

    def unseen(self) -> str:
        """A clause on the products that could not be looked at, and so are in no count."""
        products = [node for node in walk.all_nodes(self._graph) if "MatMul" in node.op_type or node.op_type == "Gemm"]
        if any(node.graph is not self._graph for node in products):
            return "; the products inside If, Loop and Scan were not looked at"
        if other := next((node for node in products if node.op_type not in ("MatMul", "Gemm")), None):
            return f"; products that are no MatMul or Gemm, such as {walk.describe(other)}, were not looked at"
        if not all(map(self._shapes.covers, products)):
            first = next(node for node in self._graph if not self._shapes.covers(node))
            return f"; products whose shapes cannot be inferred, as at {walk.describe(first)}, were not looked at"
        return ""

    def refusal(self, finding: str) -> ShardingError:
        """The error for a model of which nothing can be split."""
        return ShardingError(f"{finding}{self.unseen()}. Shard the model yourself, and give --against.")

    def _is_linear(self, node: ir.Node) -> bool:
        if node.op_type not in ("MatMul", "Gemm") or not self._shapes.covers(node):
            return False
        data, weight = node.inputs[:2]
        is_matrix = len(self._shapes[weight]) == 2 and len(self._shapes[data]) >= 2
        return is_matrix and data in self._variable and weight not in self._variable

    def _is_mixing(self, node: ir.Node) -> bool:
        return node.op_type in ("MatMul", "Einsum") and self._variable.issuperset(node.inputs)

    def _attentions(self) -> Iterator[AttentionLayer]:
        for node in self._graph:
            mixing = None
            if node.op_type == "Attention":
                mixing = node
            elif node.op_type == "Softmax":
                mixing = _next(node, self._is_mixing)
            if mixing is not None:
                yield AttentionLayer(node, mixing.inputs[2 if mixing is node else 1], _next(mixing, self._is_linear))

    def _mlps(self) -> Iterator[ir.Node]:
        """Two linear layers with an activation between them, of which the second restores the width."""
        source = {node.outputs[0]: node for node in self.linears}
        activated: set[ir.Value | None] = set()
        for node in self._graph:
            operands = [value for value in node.inputs if value in source]
            if _is_between_products(node) and operands:
                source |= dict.fromkeys(node.outputs, source[operands[0]])
                if ops.of(node).activation or not activated.isdisjoint(operands):
                    activated.update(node.outputs)
        projections = {layer.projection for layer in self.attentions}
        for node in self.linears:
            data = walk.reads(node)[0]
            outputs = self._shapes[node.outputs[0]][-1]
            if data in activated and node not in projections and self.width(source[data]) == outputs:
                yield node


def _is_between_products(node: ir.Node) -> bool:
    """Whether a layer may have it between its products: to cut a fused one, or as a depthwise convolution too."""
    info = ops.of(node)
    by_element = info.pointwise or info.activation or info.casts or info.scales
    return by_element or info.rearranges or node.op_type in ("Slice", "Split", "Conv")


def _next(start: ir.Node, is_wanted: Callable[[ir.Node], bool]) -> ir.Node | None:
    """The nearest such node that the first result of `start` reaches with no other product between."""
    reached = list(start.outputs[0].consumers())
    for node in reached:
        if is_wanted(node):
            return node
        if _is_between_products(node):
            reached += [successor for successor in node.successors() if successor not in reached]
    return None


def tally(noun: str, total: int, causes: Sequence[str]) -> str:
    """As in "11 of 12 MLPs (the cause)", given the cause for each that is left whole."""
    counted = f"{total - len(causes)} of {plural(total, noun)}"
    return f"{counted} ({causes[0]})" if causes else counted
