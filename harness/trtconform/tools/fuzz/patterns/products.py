"""Matrix products, and what is fused around them."""

from collections.abc import Callable
from typing import Any

from trtconform.tools.fuzz.patterns.base import Context
from trtconform.tools.fuzz.sampled_graph import Dim, SampledGraph, Value, fixed, product


def products(c: Context, x: Value | None) -> Value:
    """Matrix products with what is usually fused into them."""
    g = c.g
    pick = c.pick
    x = start = c.tokens(x)
    operator = pick("operator", "MatMul", "Gemm", "Einsum", "from the left", "batched", "with itself")
    if operator == "Gemm":
        x = g.reshape(x, product(*x.dims[:2]), x.dims[2])
    elif operator == "with itself":
        return g("Mul", g("MatMul", x, g.transpose(x, 0, 2, 1)), 1 / fixed(x.dims[2]))
    for _ in range(pick("count", 1, 2, 3)):
        y = c.activation(_product(c, x, operator))
        x = g("Mul", y, _product(c, x, operator)) if pick("gated", False, False, True) else y
    return g("Add", x, start) if x.dims == start.dims and pick("residual", False, True) else x


def _product(c: Context, x: Value, operator: str) -> Value:
    g = c.g
    pick = c.pick
    terms = fixed(x.dims[-1])
    width = terms if (chosen := pick("width", "same", 1, 5, 48, 256)) == "same" else chosen
    flipped = pick("transposed", False, True) or operator == "from the left"
    shape: tuple[Dim, ...] = (width, terms) if flipped else (terms, width)
    if operator == "batched":
        shape = (*x.dims[:1], *shape)
    fed = operator == "batched" or pick("weights", "constant", "input") == "input"
    weights = g.input(*shape, scale=terms**-0.5) if fed else g.weights(*shape, terms=terms)
    bias = [g.weights(width)] if pick("bias", False, True) else []
    if operator == "Gemm":
        alpha, beta = (pick(name, 1.0, 0.5) for name in ("alpha", "beta"))
        return g("Gemm", x, weights, *bias, transB=int(flipped), alpha=alpha, beta=beta)
    if operator == "Einsum":
        y = g("Einsum", x, weights, equation=f"blk,{'nk' if flipped else 'kn'}->bln", dims=(*x.dims[:2], width))
    elif operator == "from the left":
        y = g.transpose(g("MatMul", weights, g.transpose(x, 0, 2, 1)), 0, 2, 1)
    else:
        y = g("MatMul", x, g.transpose(weights, *((0, 2, 1) if len(shape) == 3 else (1, 0))) if flipped else weights)
    return g("Add", y, *bias) if bias else y


def pointwise(c: Context, x: Value | None) -> Value:
    """Operators that work element by element."""
    g = c.g
    pick = c.pick
    x = c.any_form(x)
    kind = pick("kind", "one operand", "two operands", "two operands", "selected")
    if kind == "one operand":
        functions = (
            "Relu",
            "Sigmoid",
            "Softplus",
            "Elu",
            "Selu",
            "Mish",
            "HardSigmoid",
            "Softsign",
            "Abs",
            "Neg",
            "Erf",
            "Atan",
        )
        return g(pick("function", *functions), x)
    spread = pick("broadcast", "none", "along one axis", "along all but one", "scalar")
    axis = c.axis(x) % len(x.dims)
    ones = {"none": [], "along one axis": [axis], "along all but one": set(range(len(x.dims))) - {axis}}.get(spread)
    dims = [1 if at in ones else each for at, each in enumerate(x.dims)] if ones is not None else []
    other = g.input(*dims) if pick("other", "input", "constant") == "input" else g.weights(*dims)
    first, second = (other, x) if pick("swapped", False, True) else (x, other)
    if kind == "selected":
        return g("Where", g.whole_numbers(*dims, below=2, dtype=bool), first, second)
    operator = pick("operator", "Add", "Mul", "Sub", "Max", "Min", "Div", "Mean", "PRelu")
    if operator == "Div":
        second = g("Add", g("Abs", second), 1.0)
    return c.activation(g("PRelu", x, other) if operator == "PRelu" else g(operator, first, second))


_ALIKE: dict[str, Callable[[SampledGraph, Value, bool], Any]] = {
    "LeakyRelu alpha": lambda g, x, other: g("LeakyRelu", x, alpha=0.5 if other else 0.1),
    "Elu alpha": lambda g, x, other: g("Elu", x, alpha=2.0 if other else 1.0),
    "HardSigmoid beta": lambda g, x, other: g("HardSigmoid", x, beta=0.2 if other else 0.5),
    "Clip bounds": lambda g, x, other: g("Clip", x, -1.0, 0.5 if other else 1.0),
    "Softmax axis": lambda g, x, other: g("Softmax", x, axis=-1 - other),
    "CumSum axis": lambda g, x, other: g("CumSum", x, -1 - other),
    "CumSum reverse": lambda g, x, other: g("CumSum", x, -1, reverse=int(other)),
    "CumSum exclusive": lambda g, x, other: g("CumSum", x, -1, exclusive=int(other)),
    "Trilu upper": lambda g, x, other: g("Trilu", x, upper=int(other)),
    "Pad value": lambda g, x, other: g("Pad", x, [1, 2], float(other), [-1]),
    "Pad mode": lambda g, x, other: g("Pad", x, [1, 1], None, [-1], mode="wrap" if other else "edge"),
    "Reduce kind": lambda g, x, other: g("ReduceMax" if other else "ReduceMin", x, [-1]),
    "TopK largest": lambda g, x, other: g.several(2, "TopK", x, [1], largest=int(other))[0],
    "LayerNormalization epsilon": lambda g, x, other: g(
        "LayerNormalization", x, [1.0] * fixed(x.dims[-1]), epsilon=1.0 if other else 0.01
    ),
    "Resize mode": lambda g, x, other: g(
        "Resize", x, None, [1.0] * (len(x.dims) - 1) + [2.0], mode="linear" if other else "nearest"
    ),
}


def siblings(c: Context, x: Value | None) -> Value:
    """Two nodes on one tensor that differ in a single setting, which an optimizer may take for the same."""
    x = c.any_form(x)
    make = _ALIKE[c.pick("differing", *_ALIKE)]
    return c.g("Concat", make(c.g, x, False), make(c.g, x, True), axis=-1)
