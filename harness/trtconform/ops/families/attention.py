"""Attention, a block of queries at a time in NumPy or in torch, and its kin."""

import math

import onnx_ir as ir

from trtconform._util import tensors
from trtconform._util.tensors import Tensor
from trtconform.ops.axes import HEADS, Axes, Labels, Shapes, broadcast, operand
from trtconform.ops.blocks import blocks, part_of
from trtconform.ops.operands import longest_axis
from trtconform.ops.registry import RUNTIME_DOMAIN, register


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor = None,
    past_key: Tensor = None,
    past_value: Tensor = None,
    lengths: Tensor = None,
    *,
    block: int,
    scale: float | None = None,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    softcap: float = 0.0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    softmax_precision: int = 0,
    qk_matmul_output_mode: int = 0,
) -> list[Tensor]:
    """The result, and the present keys and values. At most `block` scores exist at once, or one query's."""
    xp = tensors.namespace(query)
    packed = query.ndim == 3
    if packed:
        query = _by_head(query, q_num_heads)
        key = _by_head(key, kv_num_heads)
        value = _by_head(value, kv_num_heads)
    batch, heads, queries, width = query.shape
    first_position = xp.zeros((batch, 1, 1, 1), dtype=xp.int64, device=query.device)
    if past_key is not None:
        first_position += past_key.shape[2]
        key = xp.concatenate([past_key, key], 2)
        value = xp.concatenate([past_value, value], 2)
    elif lengths is not None:
        first_position += lengths.reshape(-1, 1, 1, 1) - queries
    keys = key.shape[2]
    if heads % key.shape[1] or len(key) != batch or value.shape[:3] != key.shape[:3] or not keys:
        raise ValueError(f"keys of shape {key.shape} do not fit queries of shape {query.shape}")
    if mask is not None and not all(
        size in (1, full) for size, full in zip(mask.shape[-2::-1], (queries, heads, batch), strict=False)
    ):
        raise ValueError(f"a mask of shape {mask.shape} does not fit queries of shape {query.shape}")
    key_head = xp.arange(heads, device=query.device) // (heads // key.shape[1])
    key_position = xp.arange(keys, device=query.device)
    query_position = first_position + xp.arange(queries, device=query.device)[:, None]
    factor = 1 / math.sqrt(width) if scale is None else scale
    result = xp.empty((batch, heads, queries, value.shape[3]), dtype=query.dtype, device=query.device)

    for index in blocks((batch, heads, queries, keys), block):
        rows, own_heads, _ = index
        scores = (query[index] * factor) @ key[rows, key_head[own_heads]].swapaxes(2, 3)
        if softcap > 0:
            scores = xp.tanh(scores / softcap) * softcap
        if mask is not None:
            scores = _masked(scores, part_of(mask, index))
        position = part_of(query_position, index)
        if is_causal:
            scores = xp.where(key_position <= position, scores, -math.inf)
        if left_window_size >= 0:
            scores = xp.where(key_position >= position - left_window_size, scores, -math.inf)
        if right_window_size >= 0:
            scores = xp.where(key_position <= position + right_window_size, scores, -math.inf)
        if lengths is not None:
            scores = xp.where(key_position < lengths.reshape(-1, 1, 1, 1)[rows], scores, -math.inf)
        result[index] = _softmax(scores) @ value[rows, key_head[own_heads]]
    if packed:
        result = result.swapaxes(1, 2).reshape(batch, queries, heads * value.shape[3])
    return [result, key, value]


def _by_head(x: Tensor, heads: int) -> Tensor:
    return x.reshape(*x.shape[:2], heads, x.shape[2] // max(1, heads)).swapaxes(1, 2)


def _masked(scores: Tensor, mask: Tensor) -> Tensor:
    """A mask that is too short hides the keys beyond it."""
    xp = tensors.namespace(scores)
    covered = scores[..., : mask.shape[-1]]
    if tensors.dtype_of(mask).kind == "b":
        covered[...] = xp.where(mask, covered, -math.inf)
    else:
        covered += mask
    scores[..., mask.shape[-1] :] = -math.inf
    return scores


def _softmax(scores: Tensor) -> Tensor:
    """A query that sees no key gets zeros."""
    xp = tensors.namespace(scores)
    largest = xp.amax(scores, -1)[..., None]
    shares = xp.exp(scores - xp.where(largest == -math.inf, 0, largest))
    total = shares.sum(-1)[..., None]
    shares /= xp.where(total == 0, 1, total)
    return shares


def count_scores(query: Tensor, key: Tensor, _value: Tensor, _mask: Tensor = None, past_key: Tensor = None) -> int:
    """About how many scores an Attention has. Heads that are packed into the last axis are taken to be 64 wide."""
    keys = key.shape[-2] + (0 if past_key is None else past_key.shape[-2])
    return keys * query.size // (64 if query.ndim == 3 else max(1, query.shape[-1]))


def _attention_axes(node: ir.Node, shapes: Shapes) -> Labels:
    has_window = any(node.attributes.get_int(f"{side}_window_size", -1) >= 0 for side in ("left", "right"))
    counts_positions = has_window or operand(node, 6) is not None
    tokens = None if counts_positions else "queries"
    cache = (None, HEADS, None, None)
    scores = (None, HEADS, tokens, None)
    query: Axes = scores
    key: Axes = cache
    if len(shapes[node.inputs[0]]) == 3:
        query = (None, tokens, HEADS)
        key = (None, None, HEADS) if node.attributes.get_int("kv_num_heads", 1) > 1 else ()
    mask = broadcast(scores, shapes[operand(node, 3)])
    return Labels([query, key, key, mask, cache, cache], [query, cache, cache, scores])


def _rotary_axes(node: ir.Node, shapes: Shapes) -> Labels:
    data = (None, HEADS, "tokens", None) if len(shapes[node.inputs[0]]) == 4 else (None, "tokens", HEADS)
    if operand(node, 3) is not None:
        return Labels([data, (), (), (None, "tokens")], [data])
    return Labels([data, (None, "tokens", None), (None, "tokens", None)], [data])


register(
    "Attention",
    couples=True,
    tensor_cores=True,
    inexact_in_runtime=True,
    perturbed=(0, 2),
    terms=longest_axis,
    axes=_attention_axes,
)
register("Attention", domain=RUNTIME_DOMAIN, tensor_cores=True, terms=longest_axis)
register("RotaryEmbedding", indices=(3,), axes=_rotary_axes)
register("LinearAttention", couples=True, float32_inside=True)
register("CausalConvWithState", float32_inside=True)
