"""Where in a graph a finding can show. Each condition has the name of its finding, and is asked of its operators."""

import math
from collections.abc import Callable, Iterator

import onnx_ir as ir

from trtconform.findings.catalog import Finding
from trtconform.graph import walk
from trtconform.graph.sampled_shapes import SampledShapes
from trtconform.ops.axes import operand

Condition = Callable[[ir.Node, SampledShapes], object]
CONDITIONS: dict[str, Condition] = {}


def sites(finding: Finding, shapes: SampledShapes) -> list[ir.Node]:
    """The nodes of `shapes.model` at which the finding can show."""
    condition = CONDITIONS.get(finding.name, lambda node, shapes: True)
    nodes = walk.all_nodes(shapes.model.graph)
    return [node for node in nodes if {node.op_type, node.domain} & {*finding.operators} and condition(node, shapes)]


def _condition(function: Condition, *others: str) -> Condition:
    CONDITIONS.update(dict.fromkeys([function.__name__, *others], function))
    return function


def _also(*others: str) -> Callable[[Condition], Condition]:
    return lambda function: _condition(function, *others)


def _before(node: ir.Node, steps: int) -> set[str]:
    """The operators up to so many nodes before this one."""
    found = set()
    for earlier in node.predecessors() if steps else ():
        found |= {earlier.op_type, *_before(earlier, steps - 1)}
    return found


def _after(node: ir.Node, steps: int) -> Iterator[ir.Node]:
    for later in node.successors() if steps else ():
        yield later
        yield from _after(later, steps - 1)


def _stored_type(node: ir.Node, index: int, shapes: SampledShapes) -> str:
    """The type of the quantized values that an operand comes from; empty if it comes from none."""
    source = walk.reads(node)[index].producer() if index < len(walk.reads(node)) else None
    dtype = source and source.op_type == "DequantizeLinear" and shapes.types.get(walk.reads(source)[0])
    return dtype.name if dtype else ""


@_condition
def transposed_attention(node: ir.Node, shapes: SampledShapes) -> bool:
    return shapes.rank(node.outputs[0]) == 3 and {"MatMul", "Transpose"} <= _before(node, 5)


@_condition
def convolution_after_one_pixel(node: ir.Node, shapes: SampledShapes) -> bool:
    pixels = [math.prod(shape[2:]) for shape in shapes.of(node.outputs[0])]
    return operand(node, 2) is not None and 1 in pixels and max(pixels[pixels.index(1) :]) > 1


def depthwise_filter_sides(node: ir.Node, shapes: SampledShapes) -> set[int]:
    """The sides of the filters in all depthwise Convs with this one's channels and strides. Empty for another node."""

    def kind(conv: ir.Node) -> tuple[int, list[int]] | None:
        match shapes.of(conv.inputs[1]) if conv.op_type == "Conv" else []:
            case [(channels, 1, height, width), *_] if height == width:
                given = walk.attributes(conv)
                return (channels, [*given.get("strides", [1, 1])]) if given.get("group") == channels else None
        return None

    if not (own := kind(node)):
        return set()
    return {shapes.of(other.inputs[1])[0][-1] for other in walk.all_nodes(shapes.model.graph) if kind(other) == own}


@_condition
def depthwise_filters_of_two_sizes(node: ir.Node, shapes: SampledShapes) -> bool:
    return shapes.varies(node.inputs[0]) and len(depthwise_filter_sides(node, shapes)) > 1


@_condition
def product_of_one_row(node: ir.Node, shapes: SampledShapes) -> bool:
    results = shapes.of(node.outputs[0])
    return len(set(results)) > 1 and any(len(shape) > 2 and shape[-2:] == (1, 1) for shape in results)


@_also("gated_gelu_in_fp16")
def gated_gelu(node: ir.Node, shapes: SampledShapes) -> bool:
    """Spelled out, Gelu has a Mul by its own argument. The gate is a further one, by any other tensor."""
    inner = node.inputs[0].producer() if node.op_type == "Erf" and node.inputs[0] else node
    argument = inner.inputs[0] if inner else None
    own = {node, *_after(node, 4 if node.op_type == "Erf" else 1)}
    for factor in (value for later in own if later.op_type == "Mul" for value in walk.reads(later)):
        source = factor.producer()
        is_argument = factor is argument or (source and source.op_type == "Mul" and argument in source.inputs)
        if source not in own and not is_argument and shapes.of(factor) == shapes.of(argument):
            return {"MatMul", "Add"} <= _before(node, 4)
    return False


@_condition
def transpose_after_if(node: ir.Node, shapes: SampledShapes) -> bool:
    return "If" in _before(node, 1) and shapes.varies(node.outputs[0])


@_condition
def loop_with_dynamic_shapes(node: ir.Node, shapes: SampledShapes) -> bool:
    return any(map(shapes.varies, node.inputs))


@_condition
def loop_after_transpose(node: ir.Node, shapes: SampledShapes) -> bool:
    return "Transpose" in _before(node, 1)


@_condition
def two_elus(node: ir.Node, shapes: SampledShapes) -> bool:
    return sum(reader.op_type == "Elu" for reader in walk.reads(node)[0].consumers()) > 1


@_condition
def product_between_transposes(node: ir.Node, shapes: SampledShapes) -> bool:
    is_transposed = any(walk.attributes(later).get("perm") in ([0, 2, 1], (0, 2, 1)) for later in _after(node, 2))
    return is_transposed and {"Transpose", "Reshape", "MatMul"} <= _before(node, 7)


@_condition
def group_norm_of_96_channels(node: ir.Node, shapes: SampledShapes) -> bool:
    reshape = walk.reads(node)[0].producer()
    return bool(reshape and any(shape[1:2] == (96,) for shape in shapes.of(reshape.inputs[0])))


@_condition
def fp8_convolution(node: ir.Node, shapes: SampledShapes) -> bool:
    return _stored_type(node, 0, shapes).startswith("FLOAT8")


@_condition
def fp8_sum_in_fp16(node: ir.Node, shapes: SampledShapes) -> bool:
    return _stored_type(node, 1, shapes).startswith("FLOAT8")


@_also("int8_sum_in_fp16")
def int8_convolution(node: ir.Node, shapes: SampledShapes) -> bool:
    return _stored_type(node, 0, shapes) == _stored_type(node, 1, shapes) == "INT8"


@_condition
def size_cast_to_half(node: ir.Node, shapes: SampledShapes) -> bool:
    source = walk.reads(node)[0]
    return source.is_graph_input() and shapes.rank(source) == 0 and bool(source.dtype and source.dtype.is_integer())


@_condition
def one_group(node: ir.Node, shapes: SampledShapes) -> bool:
    return walk.attributes(node).get("num_groups") == 1


@_condition
def trilu_without_upper(node: ir.Node, shapes: SampledShapes) -> bool:
    return "upper" not in node.attributes


@_condition
def clip_without_a_bound(node: ir.Node, shapes: SampledShapes) -> bool:
    return not node.attributes and None in (operand(node, 1), operand(node, 2))


@_condition
def lp_pool_without_abs(node: ir.Node, shapes: SampledShapes) -> bool:
    return bool(walk.attributes(node).get("p", 2) % 2)


@_condition
def ceil_mode_window_in_padding(node: ir.Node, shapes: SampledShapes) -> bool:
    return bool(walk.attributes(node).get("ceil_mode"))


@_condition
def recurrent_layout(node: ir.Node, shapes: SampledShapes) -> bool:
    return bool(walk.attributes(node).get("layout"))


@_condition
def wrap_after_cropping(node: ir.Node, shapes: SampledShapes) -> bool:
    return walk.attributes(node).get("mode") == "wrap" and min(shapes.integers(node, 1) or [-1]) < 0


@_condition
def causal_mask_with_lengths(node: ir.Node, shapes: SampledShapes) -> bool:
    return operand(node, 6) is not None


@_condition
def newer_opset(node: ir.Node, shapes: SampledShapes) -> bool:
    return walk.opset(shapes.model) >= 28


@_condition
def reverse_gru_hangs(node: ir.Node, shapes: SampledShapes) -> bool:
    attributes = walk.attributes(node)
    return attributes.get("direction", "forward") != "forward" or bool(attributes.get("layout"))


@_also("masked_attention_before_loop")
def attention_before_loop(node: ir.Node, shapes: SampledShapes) -> bool:
    return any(other.op_type == "Loop" for other in shapes.model.graph)


@_condition
def attentions_with_one_mask(node: ir.Node, shapes: SampledShapes) -> bool:
    mask = operand(node, 3)
    return mask is not None and shapes.types.get(mask) == ir.DataType.BOOL and len(mask.consumers()) > 1


@_condition
def elu_after_if(node: ir.Node, shapes: SampledShapes) -> bool:
    return any(other.op_type == "If" for other in shapes.model.graph)


@_condition
def elus_after_lstm(node: ir.Node, shapes: SampledShapes) -> bool:
    return any(other.op_type == "LSTM" for other in shapes.model.graph)


@_condition
def cubic_resize_after_if(node: ir.Node, shapes: SampledShapes) -> bool:
    return walk.attributes(node).get("mode") == "cubic"


@_condition
def transposed_convolution_of_one_column(node: ir.Node, shapes: SampledShapes) -> bool:
    return any(1 in shape[2:] for shape in shapes.of(node.inputs[0]))


@_condition
def groups_are_ignored(node: ir.Node, shapes: SampledShapes) -> bool:
    return bool(walk.attributes(node).get("groups"))


@_condition
def broadcast_from_rank_1(node: ir.Node, shapes: SampledShapes) -> bool:
    return walk.attributes(node).get("root", 0) > 0


@_condition
def nearest_resize_at_a_tie(node: ir.Node, shapes: SampledShapes) -> bool:
    pairs = zip(shapes.of(node.inputs[0]), shapes.of(node.outputs[0]), strict=False)
    is_uneven = any(new % max(1, old) for pair in pairs for old, new in zip(*pair, strict=True))
    return is_uneven and walk.attributes(node).get("mode", "nearest") == "nearest"


@_condition
def reduction_with_axes_as_input(node: ir.Node, shapes: SampledShapes) -> bool:
    return operand(node, 1) is not None
