"""The fused operators of ONNX Runtime's optimizer, in ONNX's own. Their rules follow its ContribOperators.md."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from trtconform.ops.registry import RUNTIME_DOMAIN
from trtconform.tools.fix.rewrites.base import Editor, Rule, is_used, operands, rewrite

_LAYER_NORMALIZATION_FROM = 17
_PARAMETERS = {"LeakyRelu": ["alpha"], "HardSigmoid": ["alpha", "beta"], "Elu": ["alpha"], "Selu": ["alpha", "gamma"]}
RULES: dict[str, Rule] = {}


@rewrite(
    f"{RUNTIME_DOMAIN} LayerNormalization SimplifiedLayerNormalization",
    "ONNX Runtime's fused operators, spelled out in ONNX's own",
)
def runtime_operators(node: ir.Node, op: Editor) -> ir.Value | Sequence[ir.Value | None] | None:
    rule = RULES.get(node.op_type)
    return rule(node, op) if rule else None


def _rule(operators: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(operators.split(), rule))
        return rule

    return register


def _plus(op: Editor, x: ir.Value, *terms: ir.Value | None) -> ir.Value:
    for term in terms:
        x = x if term is None else op("Add", x, term)
    return x


def _activated(op: Editor, x: ir.Value, kind: str | None, parameters: Sequence[float]) -> ir.Value:
    if kind == "Clip":
        return op("Min", op("Max", x, parameters[0]), parameters[1])
    return op(kind, x, **dict(zip(_PARAMETERS.get(kind, ()), parameters, strict=False))) if kind else x


@_rule("FusedConv")
def _convolution(node: ir.Node, op: Editor) -> ir.Value:
    own = {name: value for name, value in op.attributes.items() if not name.startswith("activation")}
    summed = _plus(op, op("Conv", *node.inputs[:3], **own), operands(node, 4)[3])
    return _activated(op, summed, op.attributes.get("activation"), op.attributes.get("activation_params", ()))


@_rule("FusedGemm")
def _gemm(node: ir.Node, op: Editor) -> ir.Value:
    own = {name: value for name, value in op.attributes.items() if not name.startswith("activation")}
    names = (f"activation_{name}" for name in _PARAMETERS.get(op.attributes.get("activation", ""), ()))
    parameters = [op.attributes[name] for name in names if name in op.attributes]
    return _activated(op, op("Gemm", *node.inputs, **own), op.attributes.get("activation"), parameters)


@_rule("FusedMatMul")
def _product(node: ir.Node, op: Editor) -> ir.Value | None:
    factors: list[Any] = []
    for side, value in zip("AB", node.inputs, strict=True):
        has_batch_inside, is_transposed = (op.attributes.get(f"trans{kind}{side}") for kind in ("Batch", ""))
        rank = op.shapes.rank(value) if has_batch_inside or is_transposed else 0
        if rank is None:
            return None
        order = [*range(1, rank - 1), 0, rank - 1] if has_batch_inside else list(range(rank))
        if is_transposed:
            order[-2:] = order[-2:][::-1]
        factors.append(value if order == sorted(order) else op("Transpose", value, perm=order))
    alpha = op.attributes.get("alpha", 1.0)
    return op("MatMul", *factors) if alpha == 1 else op("Mul", op("MatMul", *factors), alpha)


@_rule("Gelu BiasGelu FastGelu")
def _gelu(node: ir.Node, op: Editor) -> ir.Value:
    x = _plus(op, *operands(node, 2))
    if node.op_type == "FastGelu":
        inner = op("Mul", x, op("Add", op("Mul", op("Mul", x, x), 0.044715), 1.0))
        switch = op("Tanh", op("Mul", inner, math.sqrt(2 / math.pi)))
    else:
        switch = op("Erf", op("Div", x, math.sqrt(2)))
    return op("Mul", op("Mul", x, op("Add", switch, 1.0)), 0.5)


@_rule("QuickGelu")
def _quick_gelu(node: ir.Node, op: Editor) -> ir.Value:
    (x,) = operands(node, 1)
    alpha = op.attributes.get("alpha", 1.702)
    return op("Mul", x, op("Sigmoid", x if alpha == 1 else op("Mul", x, alpha)))


def _normalized(op: Editor, x: ir.Value, scale: ir.Value, shift: Any, epsilon: float, *, centered: bool) -> ir.Value:
    """Over the last axis."""
    epsilon = op.attributes.get("epsilon", epsilon)
    if centered and op.opset >= _LAYER_NORMALIZATION_FROM:
        return op("LayerNormalization", x, scale, shift, epsilon=epsilon)
    if centered:
        x = op("Sub", x, op.over([-1], "ReduceMean", x))
    spread = op("Sqrt", op("Add", op.over([-1], "ReduceMean", op("Pow", x, 2.0)), epsilon))
    return _plus(op, op("Mul", op("Div", x, spread), scale), shift)


@_rule("LayerNormalization SimplifiedLayerNormalization")
def _normalization(node: ir.Node, op: Editor) -> ir.Value | None:
    x, scale, shift = operands(node, 3)
    centered = node.op_type == "LayerNormalization"
    is_of_the_last_axis = op.attributes.get("axis", -1) in (-1, (op.shapes.rank(x) or 0) - 1)
    if (centered and op.opset >= _LAYER_NORMALIZATION_FROM) or not is_of_the_last_axis or _has_statistics(node):
        return None
    return _normalized(op, x, scale, shift, 1e-5, centered=centered)


@_rule("SkipLayerNormalization SkipSimplifiedLayerNormalization")
def _skip_normalization(node: ir.Node, op: Editor) -> Sequence[ir.Value | None] | None:
    x, skip, scale, shift, bias = operands(node, 5)
    centered = node.op_type == "SkipLayerNormalization"
    if not centered:
        shift, bias = None, shift
    total = _plus(op, x, bias, skip)
    return (
        None
        if _has_statistics(node)
        else [_normalized(op, total, scale, shift, 1e-12, centered=centered), None, None, total]
    )


def _has_statistics(node: ir.Node) -> bool:
    return is_used(node, 1) or is_used(node, 2)


@_rule("EmbedLayerNormalization")
def _embedding(node: ir.Node, op: Editor) -> Sequence[ir.Value | None]:
    tokens, segments, words, places, kinds, scale, shift, mask, positions = operands(node, 9)
    if positions is None:
        place = op("Slice", places, [0], op("Slice", op("Shape", tokens), [1], [2]), [0])
    else:
        place = op("Gather", places, positions)
    total = _plus(op, op("Gather", words, tokens), place, None if segments is None else op("Gather", kinds, segments))
    lengths = op.over([1], "ReduceSum", op("Sub", tokens, tokens) if mask is None else mask, keepdims=0)
    return [_normalized(op, total, scale, shift, 1e-12, centered=True), lengths, total]


@_rule("Attention")
def _attention(node: ir.Node, op: Editor) -> ir.Value | None:
    x, weights, bias, mask, past, added = operands(node, 6)
    shapes = op.shapes.of(weights)
    if not node.domain or past is not None or is_used(node, 1) or op.attributes.get("do_rotary") or not shapes:
        return None
    sizes = op.attributes.get("qkv_hidden_sizes") or [shapes[0][1] // 3] * 3
    packed = _plus(op, op("MatMul", x, weights), bias)
    return _attend(op, _cut(op, packed, sizes), sizes[0], mask, added)


@_rule("MultiHeadAttention")
def _multi_head_attention(node: ir.Node, op: Editor) -> ir.Value | None:
    *parts, bias, mask, added, past = operands(node, 7)
    shapes = [op.shapes.of(part) for part in parts]
    if past is not None or is_used(node, 1) or not all(own and len(own[0]) == 3 for own in shapes):
        return None
    sizes = [own[0][2] for own in shapes]
    if bias is not None:
        parts = [op("Add", part, own) for part, own in zip(parts, _cut(op, bias, sizes), strict=True)]
    return _attend(op, parts, sizes[0], mask, added)


def _cut(op: Editor, packed: ir.Value, sizes: Sequence[int]) -> list[ir.Value]:
    ends = np.cumsum(sizes).tolist()
    return [op("Slice", packed, [end - size], [end], [-1]) for end, size in zip(ends, sizes, strict=True)]


def _attend(op: Editor, parts: Sequence[ir.Value], width: int, mask: Any, added: ir.Value | None) -> ir.Value | None:
    """Q, K and V are [batch, tokens, width]. A `mask` has each row's length, or a 1 for each key that counts."""
    heads = op.attributes["num_heads"]
    mask_rank = _rank_of_a_mask(op, mask)
    if mask_rank not in (0, 1, 2):
        return None
    query, key, value = (op("Reshape", part, [0, 0, heads, -1]) for part in parts)
    scores = op("MatMul", op("Transpose", query, perm=[0, 2, 1, 3]), op("Transpose", key, perm=[0, 2, 3, 1]))
    scores = _plus(op, op("Mul", scores, op.attributes.get("scale") or (width // heads) ** -0.5), added)
    zero, one = np.array(0, np.int64), np.array(1, np.int64)
    places = op("Range", zero, op("Gather", op("Shape", key), one), one)
    fill = op.attributes.get("mask_filter_value", -10000.0)
    if mask_rank:
        mask = op("Cast", mask, to=int(ir.DataType.INT64))
        counts = op("Less", places, op.over([1], "Unsqueeze", mask)) if mask_rank == 1 else op("Less", zero, mask)
        scores = op("Add", scores, op("Where", op.over([1, 2], "Unsqueeze", counts), 0.0, fill))
    if op.attributes.get("unidirectional"):
        scores = op("Where", op("Less", op.over([1], "Unsqueeze", places), places), fill, scores)
    attended = op("MatMul", op("Softmax", scores, axis=3), op("Transpose", value, perm=[0, 2, 1, 3]))
    return op("Reshape", op("Transpose", attended, perm=[0, 2, 1, 3]), [0, 0, -1])


def _rank_of_a_mask(op: Editor, mask: ir.Value | None) -> int | None:
    if mask is None:
        return 0
    return 1 if getattr(mask.producer(), "op_type", "") == "EmbedLayerNormalization" else op.shapes.rank(mask)
