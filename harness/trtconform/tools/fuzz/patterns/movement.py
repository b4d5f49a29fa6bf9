"""Patterns that move values and compute nothing."""

import numpy as np

from trtconform import seeded
from trtconform.tools.fuzz.patterns.base import Context, smallest
from trtconform.tools.fuzz.sampled_graph import InvalidGraph, Value, fixed, product

_END = 2**62


def layout(c: Context, x: Value | None) -> Value:
    """A rearrangement of the values."""
    g = c.g
    pick = c.pick
    x = c.any_form(x)
    kind = pick("kind", "transpose", "slice", "pad", "concatenate", "merge", "shuffle", "roll", "tile", "expand")
    axis = c.axis(x) % len(x.dims)
    if kind == "transpose":
        order = list(range(len(x.dims)))
        order.insert((axis - pick("by", 1, 2)) % len(order), order.pop(axis))
        return g.transpose(x, *order)
    if kind == "slice":
        step = pick("step", 1, 2, -1, -2, 3)
        start = min(pick("start", 1, 0), smallest(x.dims[axis]) - 1)
        return g("Slice", x, [start if step > 0 else -1 - start], [_END if step > 0 else -_END], [axis], [step])
    if kind == "pad":
        mode = pick("mode", "constant", "edge", "reflect", "wrap")
        pads = [pick("before", 1, 0, 2), pick("after", 1, 0, 3)]
        if mode in ("reflect", "wrap") and max(pads) >= smallest(x.dims[axis]):
            raise InvalidGraph("the padding is longer than the axis")
        return g("Pad", x, pads, pick("value", 0.0, 1.5) if mode == "constant" else None, [axis], mode=mode)
    if kind == "concatenate":
        other = pick("with", "itself", "an input", "its negative")
        return g(
            "Concat",
            x,
            x if other == "itself" else g("Neg", x) if other == "its negative" else g.input(*x.dims),
            axis=axis,
        )
    if kind == "merge":
        axis = max(axis, 1)
        return g.reshape(x, *x.dims[: axis - 1], product(*x.dims[axis - 1 : axis + 1]), *x.dims[axis + 1 :])
    if kind == "shuffle":
        split = g.reshape(x, *x.dims[:axis], 2, fixed(x.dims[axis]) // 2, *x.dims[axis + 1 :])
        return g.reshape(g.transpose(split, *range(axis), axis + 1, axis, *range(axis + 2, len(split.dims))), *x.dims)
    if kind == "roll":
        return g("Concat", g("Slice", x, [-1], [_END], [axis]), g("Slice", x, [0], [-1], [axis]), axis=axis)
    if kind == "tile":
        return g("Tile", x, [3 if at == axis else 1 for at in range(len(x.dims))])
    return g("Expand", g("Unsqueeze", x, [axis]), [2 if at == axis else 1 for at in range(len(x.dims) + 1)])


def indexing(c: Context, x: Value | None) -> Value:
    """A gather or a scatter."""
    g = c.g
    pick = c.pick
    x = c.any_form(x)
    kind = pick("kind", "Gather", "one item", "GatherElements", "ScatterElements", "ScatterND", "TopK", "Trilu")
    if kind == "Trilu":
        return g("Trilu", x, pick("diagonal", 0, 1, -2), upper=pick("upper", 0, 1, None))
    axis = 0 if kind == "ScatterND" else c.axis(x) % len(x.dims)
    size = smallest(x.dims[axis])
    if kind == "TopK":
        return g.several(
            2, "TopK", x, [min(size, pick("k", 1, 3, 40))], axis=axis, largest=int(pick("largest", True, False))
        )[0]

    def indices(values: np.ndarray) -> Value:
        values = values - size * pick("negative", False, True)
        return (
            g.constant(values)
            if pick("indices", "constant", "input") == "constant"
            else g.given(values, dtype=np.int64)
        )

    if kind in ("Gather", "one item"):
        return g("Gather", x, indices(seeded.integers("indices", (5,) * (kind == "Gather"), size)), axis=axis)
    if kind == "ScatterND":
        return g("ScatterND", x, indices(np.array([[size - 1]])), g.input(1, *x.dims[1:]))
    shape = tuple(1 if at == axis else fixed(each) for at, each in enumerate(x.dims))
    updates = [g.input(*shape)] if kind == "ScatterElements" else []
    return g(kind, x, indices(seeded.integers("indices", shape, size)), *updates, axis=axis)


def empty(c: Context, x: Value | None) -> Value:
    """A tensor without elements, such as a cache before the first step, meets one that has some."""
    g = c.g
    pick = c.pick
    x = c.tokens(x)
    batch, _, width = x.dims
    origin = pick("origin", "input", "slice", "input that grows")
    if origin == "slice":
        nothing = g("Slice", x, [0], [0], [1])
    else:
        nothing = g.input(batch, 0 if origin == "input" else c.varying(0, 3, 5), width)
    use = pick("use", "concatenated", "projected", "summed", "contracted", "padded")
    if use == "summed":
        return g("Add", x, g("ReduceSum", nothing, [1]))
    if use == "contracted":
        return g("Add", x, g("MatMul", x, g("MatMul", g.transpose(nothing, 0, 2, 1), nothing)))
    if use == "projected":
        nothing = g("Relu", g("MatMul", nothing, g.weights(width, width, terms=fixed(width))))
    elif use == "padded":
        nothing = g("Pad", nothing, [1, 1], 0.5, [1])
    return g("Concat", nothing, x, axis=1)
