"""Attention, in the ways that exporters write it."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from trtconform.tools.fuzz.patterns.base import Context
from trtconform.tools.fuzz.sampled_graph import Dim, InvalidGraph, Value, fixed, product

_LAYOUTS = {"heads first": "bhls", "length first": "blhs", "batch inside": "lbhs", "size first": "bhsl"}
"""The order in which an input stores batch, heads, length and head size."""
_BATCHES = ("own", "own", "none", "none", "none", "with the heads")


def attention(c: Context, x: Value | None) -> Value:
    """Attention in one of the ways that exporters write it."""
    g = c.g
    pick = c.pick
    heads = pick("heads", 4, 1, 2, 8)
    size = pick("size", 32, 8, 16, 40, 64, 128)
    shared = {"all": heads, "grouped": max(1, heads // 2), "one": 1}[pick("kv_heads", "all", "all", "grouped", "one")]
    fused = pick("form", *["spelled out"] * 3, "Attention") == "Attention"
    batched = fused or pick("batch_axis", *_BATCHES) != "none"
    orders = ["bhls"[not batched :], ("bhls" if fused else "bhsl")[not batched :], "bhls"[not batched :]]
    if x is None and pick("operands", "inputs", "inputs", "projected") == "inputs":
        own = {"b": c.batch() if batched else 1, "h": heads, "l": c.length(), "s": size}
        theirs = own | {"h": shared}
        if (keys := pick("keys", "as many", "as many", 1, 77)) != "as many":
            theirs["l"] = keys
        if batched and not fused and pick("kv_batch", "own", "own", "broadcast") == "broadcast":
            theirs["b"] = 1
        q, k, v = map(functools.partial(_input, c), "qkv", (own, theirs, theirs), orders)
    else:
        x = c.tokens(x)
        x = x if batched else g.reshape(x, product(*x.dims[:2]), x.dims[2])
        parts = _projected(c, x, (heads, shared, shared), size)
        q, k, v = (
            g.transpose(each, *map("blhs"[not batched :].index, order))
            for each, order in zip(parts, orders, strict=True)
        )
    y = _fused(c, q, k, v) if fused else _spelled_out(c, q, _repeated(c, k, heads), _repeated(c, v, heads))
    if pick("result", "by head", "merged") == "by head":
        return y
    y = g.transpose(y, *map(orders[0].index, "blhs"[not batched :]))
    return g.reshape(y, *y.dims[:-2], heads * size)


def _input(c: Context, name: str, sizes: Mapping[str, Dim], wanted: str) -> Value:
    layouts = {"".join(axis for axis in order if axis in wanted): each for each, order in reversed(_LAYOUTS.items())}
    others = {each: order for order, each in layouts.items() if order != wanted}
    stored = others.get(c.pick(f"{name}_layout", "as used", *sorted(others)), wanted)
    return c.g.transpose(c.g.input(*(sizes[axis] for axis in stored)), *map(stored.index, wanted))


def _projected(c: Context, x: Value, counts: tuple[int, ...], size: int) -> list[Value]:
    g = c.g
    width = fixed(x.dims[-1])
    if c.pick("projection", "separate", "packed") == "packed":
        packed = g("MatMul", x, g.weights(width, sum(counts) * size, terms=width))
        parts = g.several(3, "Split", packed, [count * size for count in counts], axis=-1)
    else:
        parts = [g("MatMul", x, g.weights(width, count * size, terms=width)) for count in counts]
    return [g.reshape(part, *x.dims[:-1], count, size) for part, count in zip(parts, counts, strict=True)]


def _repeated(c: Context, x: Value, heads: int) -> Value:
    """One head is left to the product's broadcast."""
    if (own := fixed(x.dims[-3])) in (1, heads):
        return x
    wide = c.g("Expand", c.g("Unsqueeze", x, [-3]), [heads // own, 1, 1])
    return c.g.reshape(wide, *x.dims[:-3], heads, *x.dims[-2:])


def _fused(c: Context, q: Value, k: Value, v: Value) -> Value:
    mask = c.pick("mask", "none", "causal", "added", "boolean")
    sizes = (q.dims[2], k.dims[2])
    operands = [c.g.input(*sizes)] if mask == "added" else [_visible(c, *sizes)] if mask == "boolean" else []
    scale: dict[str, Any] = {"scale": 0.125} if c.pick("scale", "usual", "given") == "given" else {}
    return c.g("Attention", q, k, v, *operands, is_causal=int(mask == "causal"), **scale)


def _visible(c: Context, *dims: Dim) -> Value:
    """A mask that shows each row its first key, and two in three of the others."""
    count = max((len(each) for each in dims if isinstance(each, tuple)), default=1)
    shapes = [Value("", dims).shape(sample) for sample in range(count)]
    places = [np.indices(shape) for shape in shapes]
    return c.g.given(*((each.sum(0) % 3 != 1) | (each[-1] == 0) for each in places), dtype=bool)


def _spelled_out(c: Context, q: Value, k: Value, v: Value) -> Value:
    g = c.g
    root = fixed(q.dims[-1]) ** 0.5
    if c.pick("batch_axis", *_BATCHES) == "with the heads" and q.dims[:2] == k.dims[:2]:
        flat = [g.reshape(each, product(*each.dims[:2]), *each.dims[2:]) for each in (q, k, v)]
    else:
        flat = [q, k, v]
    scale = c.pick("scale", "scores times", "scores over", "queries", "both", "none", "none")
    queries = (
        g("Mul", flat[0], root ** (-1 if scale == "queries" else -0.5)) if scale in ("queries", "both") else flat[0]
    )
    scores = g("MatMul", queries, g("Mul", flat[1], root**-0.5) if scale == "both" else flat[1])
    if scale.startswith("scores"):
        scores = g("Mul", scores, 1 / root) if scale == "scores times" else g("Div", scores, root)
    y = g("MatMul", g("Softmax", _masked(c, scores), axis=-1), flat[2])
    return y if len(y.dims) == len(q.dims) else g.reshape(y, *q.dims[:2], *y.dims[1:])


def _masked(c: Context, scores: Value) -> Value:
    g = c.g
    sizes = scores.dims[-2:]
    mask = c.pick("mask", *["none"] * 4, "added", "by head", "padding", "boolean", "causal", "capped")
    if mask in ("added", "by head"):
        return g("Add", scores, g.input(*scores.dims[-2 if mask == "added" else -3 :]))
    if mask == "padding":
        shown = g("Cast", _visible(c, scores.dims[0], *[1] * (len(scores.dims) - 2), sizes[1]), to=1)
        return g("Add", scores, g("Mul", g("Sub", 1.0, shown), -10000.0))
    if mask == "boolean":
        return g("Where", _visible(c, *sizes), scores, -np.inf)
    if mask == "causal":
        hidden = g("Expand", -np.inf, g("Shape", scores, start=-2), dims=sizes)
        return g("Add", scores, g("Trilu", hidden, 1, upper=1))
    return g("Mul", g("Tanh", g("Div", scores, 5.0)), 5.0) if mask == "capped" else scores


def rotary(c: Context, x: Value | None) -> Value:
    """A rotary position embedding."""
    g = c.g
    x = c.tokens(x)
    if (width := fixed(x.dims[2])) % 2:
        raise InvalidGraph("the width is odd")
    cos, sin = (g.input(x.dims[1], width // 2) for _ in range(2))
    if c.pick("pairs", "halves", "interleaved") == "halves":
        first, second = g.several(2, "Split", x, axis=2, num_outputs=2)
        join = lambda *parts: g("Concat", *parts, axis=2)  # noqa: E731
    else:
        first, second = (g("Slice", x, [start], [width], [2], [2]) for start in (0, 1))
        join = lambda *parts: g.reshape(g("Concat", *(g("Unsqueeze", each, [3]) for each in parts), axis=3), *x.dims)  # noqa: E731
    return join(
        g("Sub", g("Mul", first, cos), g("Mul", second, sin)), g("Add", g("Mul", second, cos), g("Mul", first, sin))
    )
