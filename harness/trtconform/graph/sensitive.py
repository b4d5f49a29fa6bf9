"""The nodes that a careful conversion to a half type leaves in fp32, whatever the inputs are."""

from collections.abc import Callable, Iterable, Iterator
from enum import StrEnum

import onnx_ir as ir

from trtconform import ops
from trtconform.graph import walk, weights
from trtconform.graph.types import FLOAT, Types


class Reason(StrEnum):
    """Why a node stays in fp32. It equals its name in results.json."""

    ANGLES = "angles"
    """Of positions or timesteps. At 981, fp16 is up to a quarter of a radian off."""
    POSITIONS = "sampling positions"
    """In a picture of 1,024 pixels, fp16 is up to an eighth of a pixel off."""
    STATISTICS = "batch statistics"
    """They do not fit the type. A builder would have folded them into the weights before it rounds those."""
    INTEGER_SUMS = "integer sums"
    """Of a dynamically quantized layer. They are too large for fp16, and their scale is too small."""
    SHAPES = "shapes"
    """In bf16 a length of 257 would become 256."""


def sensitive_nodes(model: ir.Model, types: Types, half: ir.DataType) -> dict[ir.Node, Reason]:
    """The nodes to keep in fp32, each with the first reason that holds for it."""
    found = {
        Reason.ANGLES: _angles(model.graph, types),
        Reason.POSITIONS: _sampling(model.graph, types),
        Reason.STATISTICS: _unfit_statistics(model.graph, half),
        Reason.INTEGER_SUMS: _integer_sums(model.graph, types),
        Reason.SHAPES: shape_arithmetic(model.graph),
    }
    return {node: reason for reason, nodes in reversed(found.items()) for node in nodes}


def shape_arithmetic(graph: ir.Graph) -> set[ir.Node]:
    """The nodes that compute from shapes and constants alone."""
    derived: set[ir.Node] = set()
    for node in walk.all_nodes(graph):
        sources = [value.producer() for value in walk.reads(node) if not value.is_initializer()]
        variable = [source for source in sources if source is None or source.op_type != "Constant"]
        from_shapes = bool(variable) and derived.issuperset(variable)
        if ops.of(node).measures or (from_shapes and not ops.of(node).makes_data):
            derived.add(node)
    return derived


def _angles(graph: ir.Graph, types: Types) -> set[ir.Node]:
    """Each Sin or Cos of what is computed from integers or single numbers, with no layer in between."""
    waves = [node for node in walk.all_nodes(graph) if ops.of(node).periodic]
    if not waves:
        return set()
    data = {value for value in walk.real_inputs(graph) if types.get(value) == FLOAT and not _is_one_number_a_row(value)}
    for node in walk.all_nodes(graph):
        if _is_layer(node) or not data.isdisjoint(walk.reads(node)):
            data.update(value for value in node.outputs if types.get(value) == FLOAT)
    waves = [node for node in waves if node.outputs[0] not in data and walk.reads(node)[0].producer()]
    return _with_sources(waves, lambda node: walk.reads(node), types)


def _is_one_number_a_row(value: ir.Value) -> bool:
    """As a diffusion model's timestep is."""
    return value.shape is not None and all(size == 1 for size in list(value.shape)[1:])


def _is_layer(node: ir.Node) -> bool:
    """Whether it applies a matrix of weights. A product with a vector of frequencies does not."""
    if ops.of(node).control_flow:
        return True
    constants = filter(None, map(ir.convenience.get_const_tensor, walk.reads(node)))
    is_matrix = any(sum(size > 1 for size in constant.shape.numpy()) > 1 for constant in constants)
    return is_matrix and (ops.of(node).tensor_cores or ops.of(node).indexes_axis)


def _sampling(graph: ir.Graph, types: Types) -> set[ir.Node]:
    """Each node that samples at computed positions, with the arithmetic that makes them from a layer's offsets."""

    def positions(node: ir.Node) -> list[ir.Value]:
        return [value for index, value in enumerate(node.inputs) if value and index in ops.of(node).positions]

    def sources(node: ir.Node) -> Iterator[ir.Value]:
        for value in positions(node) or walk.reads(node):
            info = ops.of(value.producer())
            if info.pointwise or info.moves:
                yield value

    def is_plain_input(value: ir.Value) -> bool:
        return value.is_graph_input() and types.get(value) == FLOAT

    samplers = [node for node in walk.all_nodes(graph) if not all(map(is_plain_input, positions(node)))]
    return _with_sources(samplers, sources, types)


def _unfit_statistics(graph: ir.Graph, half: ir.DataType) -> set[ir.Node]:
    """Each BatchNormalization with a constant beyond the type's range, and the layer whose large results it takes."""

    def is_unfit(node: ir.Node) -> bool:
        constants = filter(None, map(ir.convenience.get_const_tensor, walk.reads(node)))
        return any(constant.dtype == FLOAT and weights.loss(constant, half).clamped for constant in constants)

    found = set()
    for node in walk.all_nodes(graph):
        if ops.of(node).folded and is_unfit(node):
            found |= {node, *_layer_before(node)}
    return found


def _layer_before(node: ir.Node) -> list[ir.Node]:
    """The product that makes its first input, with the Add of a bias. One that is quantized has to keep its type."""
    source = walk.reads(node)[0].producer()
    if source is not None and source.op_type == "Add" and (layer := _layer_before(source)):
        return [source, *layer]
    if source is None or not ops.of(source).product:
        return []
    return [] if any(ops.of(operand).scales for operand in source.predecessors()) else [source]


def _integer_sums(graph: ir.Graph, types: Types) -> set[ir.Node]:
    """From a MatMulInteger or ConvInteger to the node that scales its sums, with the arithmetic on scale and bias."""
    unscaled: set[ir.Value] = set()
    found = set()
    for node in walk.all_nodes(graph):
        reads = set(walk.reads(node))
        if ops.of(node).quantizes:
            unscaled.update(node.outputs[1:2])  # DynamicQuantizeLinear's scale
        elif ops.of(node).reads_quantized:
            unscaled.update(value for value in node.outputs if types.get(value) == ir.DataType.INT32)
        elif reads & unscaled and all(ir.convenience.get_const_tensor(own) is not None for own in reads - unscaled):
            found.add(node)
            sources = (source for source in node.predecessors() if source in found and source.op_type == "Cast")
            if not any(types.get(source.outputs[0]) == FLOAT for source in sources):
                unscaled.update(node.outputs)
    return found


def _with_sources(
    nodes: Iterable[ir.Node], sources: Callable[[ir.Node], Iterable[ir.Value]], types: Types
) -> set[ir.Node]:
    """`nodes`, and all that make their floating-point `sources`, and the sources of those."""
    found: set[ir.Node] = set()
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if node not in found:
            found.add(node)
            floats = (value for value in sources(node) if value in types and types[value].is_floating_point())
            pending += filter(None, (value.producer() for value in floats))
    return found
