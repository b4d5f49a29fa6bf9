"""Which axes of a node's operands and results run together, written as in an einsum.

A node can be computed in parts along an axis that has a label. An operand without that label is needed whole.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import onnx_ir as ir

from trtconform.graph import walk
from trtconform.parallel.transformer.shapes import Shapes, operand

Label = int | str | None
Axes = tuple[Label, ...]

HEADS = "heads"
CONTRACTED = "contracted"

ACTIVATIONS = frozenset(
    {"Relu", "LeakyRelu", "PRelu", "Gelu", "Erf", "Tanh", "Sigmoid", "HardSigmoid", "HardSwish", "Swish", "Mish"}
    | {"Elu", "Selu", "Celu", "Softplus", "Softsign"}
)
POINTWISE = ACTIVATIONS | {
    *("Add", "Sub", "Mul", "Div", "Mod", "Pow", "Neg", "Abs", "Sqrt", "Reciprocal", "Exp", "Log", "Sin", "Cos"),
    *("Min", "Max", "Sum", "Mean", "Clip", "Floor", "Ceil", "Round", "Sign", "Where", "Cast", "Identity", "Dropout"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Not", "And", "Or", "Xor", "IsNaN", "IsInf"),
}
QUANTIZING = frozenset({"QuantizeLinear", "DequantizeLinear"})
RESHAPING = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze"})
_REDUCTIONS = ("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceL1", "ReduceL2", "ReduceSumSquare")


class Labels(NamedTuple):
    """Operands and results past the end of these lists have no labels."""

    inputs: list[Axes]
    outputs: list[Axes]


def labels_of(node: ir.Node, shapes: Shapes) -> Labels:
    """None at all for an operator that has no rule."""
    rule = _RULES.get(node.op_type) if node.domain == "" else None
    return rule(node, shapes) if rule else Labels([], [])


def axis_of(node: ir.Node, shapes: Shapes, default: int) -> int:
    """The attribute ``axis``, counted from the front of the first operand."""
    return int(node.attributes.get_int("axis", default)) % len(shapes[node.inputs[0]])


def sliced_axes(node: ir.Node, shapes: Shapes) -> list[int]:
    """Those that a Slice cuts."""
    axes = shapes.integers(node, 3, "axes") or range(len(shapes.integers(node, 1, "starts") or ()))
    return [axis % len(shapes[node.inputs[0]]) for axis in axes]


def _all_but(dims: int, excluded: Iterable[int] = ()) -> Axes:
    left_out = set(excluded)
    return tuple(None if axis in left_out else axis for axis in range(dims))


def _broadcast(result: Axes, shape: tuple[int, ...]) -> Axes:
    return result[max(0, len(result) - len(shape)) :]


def _alike(node: ir.Node, shapes: Shapes, excluded: Iterable[int] = (), operands: int | None = None) -> Labels:
    """The first so many operands are broadcast to the results."""
    result = _all_but(len(shapes[node.outputs[0]]), excluded)
    return Labels([_broadcast(result, shapes[value]) for value in node.inputs[:operands]], [result] * len(node.outputs))


def _quantize(node: ir.Node, shapes: Shapes) -> Labels:
    shape = shapes[node.inputs[0]]
    data = _all_but(len(shape))
    scale: Axes = ()
    if block := node.attributes.get_int("block_size", 0):
        axis = axis_of(node, shapes, 1)
        data = _all_but(len(shape), [axis] if shape[axis] % block else [])
        scale = data
    elif shapes[node.inputs[1]] not in ((), (1,)):
        scale = (axis_of(node, shapes, 1),)
    return Labels([data, scale, scale], [data])


def _transpose(node: ir.Node, shapes: Shapes) -> Labels:
    data = _all_but(len(shapes[node.inputs[0]]))
    return Labels([data], [tuple(node.attributes.get_ints("perm") or reversed(data))])


def _softmax(node: ir.Node, shapes: Shapes) -> Labels:
    if shapes.opset >= 13:
        return _alike(node, shapes, [axis_of(node, shapes, -1)])
    return _alike(node, shapes, range(axis_of(node, shapes, 1), len(shapes[node.inputs[0]])))


def _normalization(node: ir.Node, shapes: Shapes) -> Labels:
    return _alike(node, shapes, range(axis_of(node, shapes, -1), len(shapes[node.inputs[0]])))


def _reduction(node: ir.Node, shapes: Shapes) -> Labels:
    dims = len(shapes[node.inputs[0]])
    data = _all_but(dims, [axis % dims for axis in shapes.integers(node, 1, "axes") or range(dims)])
    if node.attributes.get_int("keepdims", 1):
        return Labels([data], [data])
    return Labels([data], [tuple(label for label in data if label is not None)])


def _tile(node: ir.Node, shapes: Shapes) -> Labels:
    sizes = zip(shapes[node.inputs[0]], shapes[node.outputs[0]], strict=True)
    return _alike(node, shapes, [axis for axis, (before, after) in enumerate(sizes) if before != after], 1)


def _gather(node: ir.Node, shapes: Shapes) -> Labels:
    axis = axis_of(node, shapes, 0)
    data = _all_but(len(shapes[node.inputs[0]]), [axis])
    indices = tuple(f"index{number}" for number in range(len(shapes[node.inputs[1]])))
    return Labels([data, indices], [data[:axis] + indices + data[axis + 1 :]])


def _tensor_scatter(node: ir.Node, shapes: Shapes) -> Labels:
    return _alike(node, shapes, [0, axis_of(node, shapes, -2)], 2)


def _matmul(node: ir.Node, shapes: Shapes) -> Labels:
    left, right = (shapes[value] for value in node.inputs)
    if len(left) < 2 or len(right) < 2:
        return Labels([], [])
    batch = _all_but(len(shapes[node.outputs[0]]) - 2)
    operands = [_broadcast((*batch, "rows", CONTRACTED), left), _broadcast((*batch, CONTRACTED, "columns"), right)]
    return Labels(operands, [(*batch, "rows", "columns")])


def _gemm(node: ir.Node, shapes: Shapes) -> Labels:
    left = (CONTRACTED, "rows") if node.attributes.get_int("transA", 0) else ("rows", CONTRACTED)
    right = ("columns", CONTRACTED) if node.attributes.get_int("transB", 0) else (CONTRACTED, "columns")
    result = ("rows", "columns")
    return Labels([left, right, _broadcast(result, shapes[operand(node, 2)])], [result])


def _einsum(node: ir.Node, shapes: Shapes) -> Labels:
    terms, result = walk.einsum_terms(node)
    if result is None or any("." in term or len(set(term)) < len(term) for term in terms):
        return Labels([], [])
    return Labels([tuple(term) for term in terms], [tuple(result)])


def _attention(node: ir.Node, shapes: Shapes) -> Labels:
    counts_positions = operand(node, 6) is not None or any(
        "window" in name and size >= 0 for name, size in walk.attributes(node).items()
    )
    tokens = None if counts_positions else "queries"
    cache = (None, HEADS, None, None)
    scores = (None, HEADS, tokens, None)
    query: Axes = scores
    key: Axes = cache
    if len(shapes[node.inputs[0]]) == 3:
        query = (None, tokens, HEADS)
        key = (None, None, HEADS) if node.attributes.get_int("kv_num_heads", 1) > 1 else ()
    mask = _broadcast(scores, shapes[operand(node, 3)])
    return Labels([query, key, key, mask, cache, cache], [query, cache, cache, scores])


def _rotary_embedding(node: ir.Node, shapes: Shapes) -> Labels:
    data = (None, HEADS, "tokens", None) if len(shapes[node.inputs[0]]) == 4 else (None, "tokens", HEADS)
    if operand(node, 3) is not None:
        return Labels([data, (), (), (None, "tokens")], [data])
    return Labels([data, (None, "tokens", None), (None, "tokens", None)], [data])


_RULES: dict[str, Callable[[ir.Node, Shapes], Labels]] = {
    **dict.fromkeys(POINTWISE, _alike),
    **dict.fromkeys(QUANTIZING, _quantize),
    **dict.fromkeys(_REDUCTIONS, _reduction),
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), _normalization),
    **dict.fromkeys(("CastLike", "Expand"), lambda node, shapes: _alike(node, shapes, operands=1)),
    "Concat": lambda node, shapes: _alike(node, shapes, [axis_of(node, shapes, 0)]),
    "Split": lambda node, shapes: _alike(node, shapes, [axis_of(node, shapes, 0)], 1),
    "Slice": lambda node, shapes: _alike(node, shapes, sliced_axes(node, shapes), 1),
    "Transpose": _transpose,
    "Tile": _tile,
    "Gather": _gather,
    "TensorScatter": _tensor_scatter,
    "MatMul": _matmul,
    "Gemm": _gemm,
    "Einsum": _einsum,
    "Attention": _attention,
    "RotaryEmbedding": _rotary_embedding,
}
