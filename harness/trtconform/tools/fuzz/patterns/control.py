"""Control flow, and collectives."""

import numpy as np

from trtconform.parallel.collectives import REDUCING, Collective
from trtconform.tools.fuzz.patterns.base import Context
from trtconform.tools.fuzz.sampled_graph import Value, fixed


def control(c: Context, x: Value | None) -> Value:
    """An If, a Loop or a Scan."""
    g = c.g
    pick = c.pick
    start = c.any_form(x)
    kind = pick("kind", "If", "Loop", "Scan")
    inside = pick("inside", "Add", "product", "transposes", "flip")

    def swapped(y: Value) -> Value:
        return g.transpose(y, *range(len(y.dims) - 2), len(y.dims) - 1, len(y.dims) - 2)

    def step(y: Value, amount: float = 1.0) -> Value:
        if inside == "product":
            return g("Tanh", g("MatMul", y, g.weights(y.dims[-1], y.dims[-1], terms=fixed(y.dims[-1]))))
        if inside == "transposes" and len(y.dims) > 1:
            return swapped(g("Softmax", g("Mul", swapped(y), amount), axis=-1))
        return g("Add", g("Slice", y, [-1], [-(2**62)], [-1], [-1]) if inside == "flip" else y, amount)

    if pick("transposed before", False, True):
        start = swapped(start)
    if kind == "If":
        y = g.branch(g.given(True, False, True, dtype=bool), lambda: step(start, 2.0), lambda: step(start))
    elif kind == "Loop":
        y = g.loop(
            g.constant(3) if pick("trips", "constant", "input") == "constant" else g.given(2, 1, 3, dtype=np.int64),
            start,
            step,
        )
    else:
        y = g.scan(g("ReduceMean", start, [0], keepdims=0), start, lambda state, item: g("Add", step(state), item))
    return swapped(y) if len(y.dims) > 1 and pick("transposed after", False, True) else y


def collective(c: Context, x: Value | None) -> Value:
    """On one rank it is nothing."""
    g = c.g
    x = c.any_form(x)
    if c.ranks == 1:
        return x
    operation = c.pick("operation", "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast")
    reduction = c.pick("reduction", "sum", "max", "avg") if operation in REDUCING else "none"
    order = [1, 0, *range(2, len(x.dims))] if c.pick("axis", 0, 1) else range(len(x.dims))
    exchange = Collective(operation, c.ranks, reduction, 0 if operation == "broadcast" else -1)
    return g.transpose(g.exchange(g.transpose(x, *order), exchange), *order)
