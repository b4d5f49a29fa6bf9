"""Convolution, pooling and resizing."""

from typing import Any

from trtconform.tools.fuzz.patterns.base import Context, smallest
from trtconform.tools.fuzz.sampled_graph import InvalidGraph, Value, fixed


def convolution(c: Context, x: Value | None) -> Value:
    """A convolution with what is usually fused into it."""
    g = c.g
    pick = c.pick
    x = whole = c.image(x)
    joined = pick("joined", "no", "no", "residual", "concatenated", "split, residual and concatenated")
    if joined.startswith("split") and fixed(x.dims[1]) % 2 == 0:
        x = g.several(2, "Split", x, axis=1, num_outputs=2)[1]
    y = x
    for _ in range(pick("count", 1, 1, 2)):
        y = _convolved(c, y)
        if pick("normalized", False, False, True):
            scale, bias, mean = (g.weights(y.dims[1]) for _ in range(3))
            y = g("BatchNormalization", y, scale, bias, mean, g.weights(y.dims[1], terms=64, offset=1))
        y = c.activation(y)
    if "residual" in joined and y.dims == x.dims:
        y = g("Add", y, x)
    return g("Concat", whole, y, axis=1) if "concatenated" in joined and y.dims[2:] == x.dims[2:] else y


def _convolved(c: Context, x: Value) -> Value:
    g = c.g
    pick = c.pick
    channels = fixed(x.dims[1])
    kernel = [int(each) for each in pick("kernel", "3x3", "1x1", "2x2", "5x5", "1x7").split("x")]
    stride = pick("stride", 1, 2, 3)
    dilation = pick("dilation", 1, 1, 2)
    groups = {"one": 1, "two": 2 - channels % 2, "depthwise": channels}[pick("groups", "one", "two", "depthwise")]
    made = {"same": channels, "twice": 2 * channels, "few": 3 * groups}[pick("channels", "same", "twice", "few")]
    reach = [dilation * (size - 1) for size in kernel]
    padding = pick("padding", "same", "at the end", "none")
    before = [each // 2 if padding == "same" else 0 for each in reach]
    pads = before + [0 if padding == "none" else each - first for each, first in zip(reach, before, strict=True)]
    terms = channels // groups * kernel[0] * kernel[1]
    bias = [g.weights(made)] if pick("bias", False, True) else []
    if pick("operator", "Conv", "Conv", "ConvTranspose") == "Conv":
        if padding == "none" and any(smallest(size) <= each for size, each in zip(x.dims[2:], reach, strict=True)):
            raise InvalidGraph("the kernel is larger than the image")
        operator = "Conv"
        weights = g.weights(made, channels // groups, *kernel, terms=terms)
    else:
        operator = "ConvTranspose"
        weights = g.weights(channels, made // groups, *kernel, terms=terms)
    return g(operator, x, weights, *bias, strides=[stride] * 2, dilations=[dilation] * 2, group=groups, pads=pads)


def pooling(c: Context, x: Value | None) -> Value:
    """A pooling of an image."""
    g = c.g
    pick = c.pick
    x = c.image(x)
    kind = pick("kind", "MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "squeeze and excite")
    if kind == "squeeze and excite":
        return g("Mul", x, g("Sigmoid", g("GlobalAveragePool", x)))
    if kind.startswith("Global"):
        return g(kind, x)
    kernel = pick("kernel", 3, 2)
    stride = pick("stride", 1, 2)
    pads = {"around": [1] * 4, "at the end": [0, 0, 1, 1], "none": [0] * 4}[
        pick("padding", "around", "at the end", "none")
    ]
    if min(map(smallest, x.dims[2:])) + pads[0] + pads[2] < kernel:
        raise InvalidGraph("the window is larger than the image")
    more: dict[str, Any] = (
        {"count_include_pad": int(pick("counts padding", False, True))} if kind == "AveragePool" else {}
    )
    ceil = int(pick("ceil", False, False, True))
    return g(kind, x, kernel_shape=[kernel] * 2, strides=[stride] * 2, pads=pads, ceil_mode=ceil, **more)


def resize(c: Context, x: Value | None) -> Value:
    """A resizing of an image."""
    g = c.g
    pick = c.pick
    x = c.image(x)
    mode = pick("mode", "nearest", "linear", "cubic", "DCR", "CRD", "to depth")
    if mode in ("DCR", "CRD", "to depth"):
        if any(
            fixed(size) % each
            for size, each in zip(x.dims[1:], (1, 2, 2) if mode == "to depth" else (4,), strict=False)
        ):
            raise InvalidGraph("the sizes do not divide into blocks")
        return g("SpaceToDepth", x, blocksize=2) if mode == "to depth" else g("DepthToSpace", x, blocksize=2, mode=mode)
    factor = pick("factor", 2.0, 4.0, 0.5)
    if factor < 1 and min(map(smallest, x.dims[2:])) < 2:
        raise InvalidGraph("the image would vanish")
    # With nearest, other coordinates can fall on a border between pixels, where a rounding decides.
    others = () if mode == "nearest" else ("half_pixel", "align_corners", "pytorch_half_pixel")
    coordinates = pick("coordinates", "asymmetric", *others)
    if factor < 1 and coordinates != "asymmetric" and any(fixed(size) % 2 or size == 2 for size in x.dims[2:]):
        raise InvalidGraph("implementations differ where the scaled size is not whole, or is 1")
    scales = [1.0, 1.0, factor, factor]
    return g("Resize", x, None, scales, mode=mode, coordinate_transformation_mode=coordinates, nearest_mode="floor")
