"""Normalizations, softmax and reductions."""

from trtconform.tools.fuzz.patterns.base import Context
from trtconform.tools.fuzz.sampled_graph import Value, fixed


def normalization(c: Context, x: Value | None) -> Value:
    """A normalization, as an operator or spelled out."""
    g = c.g
    pick = c.pick
    kind = pick("kind", "layer", "rms", "group", "instance", "batch", "unit length")
    x = c.tokens(x) if kind in ("layer", "rms", "unit length") else c.image(x)
    if pick("residual", False, True):
        x = g("Add", x, g.input(*x.dims))
    values = pick("values", "usual", "large", "off centre", "small")
    if values != "usual":
        x = g("Add", x, 8.0) if values == "off centre" else g("Mul", x, 300.0 if values == "large" else 0.004)
    if kind == "unit length":
        return g("LpNormalization", x, axis=-1, p=pick("p", 2, 1))
    channels = fixed(x.dims[2 if len(x.dims) == 3 else 1])
    scale = g.weights(channels, terms=16, offset=1)
    bias = g.weights(channels, terms=4)
    groups = pick("groups", *(n for n in (2, 1, 8) if channels % n == 0)) if kind == "group" else channels
    if kind == "batch":
        return g("BatchNormalization", x, scale, bias, g.weights(channels), g.weights(channels, terms=64, offset=1))
    form = pick("form", "fused", "spelled out", "spelled out in fp32")
    if form == "fused":
        if kind == "group":
            return c.activation(g("GroupNormalization", x, scale, bias, num_groups=groups))
        operator = {"layer": "LayerNormalization", "rms": "RMSNormalization", "instance": "InstanceNormalization"}[kind]
        weights = [scale] if kind == "rms" else [scale, bias]
        return c.activation(g(operator, x, *weights))
    with g.in_fp32(form.endswith("fp32")):
        y = _standardized(c, x, kind, groups)
    if len(x.dims) == 4:
        scale, bias = (g.reshape(each, channels, 1, 1) for each in (scale, bias))
    return c.activation(g("Add", g("Mul", y, scale), bias))


def _standardized(c: Context, x: Value, kind: str, groups: int) -> Value:
    g = c.g
    axes = [-1] if len(x.dims) == 3 else [2, 3]
    y = x
    if kind == "group":
        y = g("Reshape", x, [0, groups, -1])
        axes = [2]
    if kind != "rms":
        y = g("Sub", y, g("ReduceMean", y, axes))
    square = g("Pow", y, 2.0) if c.pick("square", "Pow", "Mul") == "Pow" else g("Mul", y, y)
    deviation = g("Sqrt", g("Add", g("ReduceMean", square, axes), 1e-5))
    y = (
        g("Div", y, deviation)
        if c.pick("division", "Div", "Reciprocal") == "Div"
        else g("Mul", y, g("Reciprocal", deviation))
    )
    return g("Reshape", y, g("Shape", x), dims=x.dims) if kind == "group" else y


def softmax(c: Context, x: Value | None) -> Value:
    """A softmax or one of its relatives."""
    g = c.g
    x = c.any_form(x)
    axis = c.axis(x)
    kind = c.pick("kind", "Softmax", "LogSoftmax", "spelled out")
    if c.pick("sharp", False, True):
        x = g("Mul", x, 6.0)
    if kind != "spelled out":
        return g(kind, x, axis=axis)
    powers = g("Exp", g("Sub", x, g("ReduceMax", x, [axis])))
    return g("Div", powers, g("ReduceSum", powers, [axis]))


def reduction(c: Context, x: Value | None) -> Value:
    """A reduction over some axes."""
    g = c.g
    pick = c.pick
    terms = pick("terms", "few", 4099, 70000) if x is None else "few"
    x = (
        c.any_form(x)
        if terms == "few"
        else g.input(*((terms, 3) if pick("along", "rows", "columns") == "columns" else (3, terms)))
    )
    kind = pick("kind", "Mean", "Sum", "Max", "Min", "L1", "L2", "LogSumExp", "SumSquare", "cumulative")
    axis = c.axis(x) if terms == "few" else x.dims.index(terms)
    if kind == "cumulative":
        return g(
            "CumSum", x, axis, reverse=int(pick("reverse", False, True)), exclusive=int(pick("exclusive", False, True))
        )
    axes = sorted({axis % len(x.dims), *([c.axis(x, "second axis") % len(x.dims)] if pick("axes", 1, 2) == 2 else [])})
    if pick("of", "values", "products") == "products":
        x = g("Mul", x, g.input(*x.dims))
    use = pick("result", "kept", "dropped", "subtracted")
    y = g(f"Reduce{kind}", x, axes, keepdims=int(use != "dropped"))
    return g("Sub", x, y) if use == "subtracted" else y
