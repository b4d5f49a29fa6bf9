"""Rewrites of single ONNX operators. findings.toml says which finding each is for."""

import functools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from trtconform.findings.conditions import depthwise_filter_sides
from trtconform.graph import walk
from trtconform.ops.families.convolution import padding
from trtconform.ops.families.resize import passes
from trtconform.tools.fix.rewrites.base import Editor, is_used, operands, rewrite


@rewrite("Squeeze", "given the axes that are 1 in every sample")
def squeeze(node: ir.Node, op: Editor) -> ir.Value | None:
    x, axes = operands(node, 2)
    rank = op.shapes.rank(x)
    if axes is not None or "axes" in op.attributes or rank is None:
        return None
    ones = [axis for axis in range(rank) if all(shape[axis] == 1 for shape in op.shapes.of(x))]
    return op.over(ones, "Squeeze", x) if ones else op("Identity", x)


@rewrite("Trilu", "given upper=1, which is ONNX's default")
def trilu(node: ir.Node, op: Editor) -> ir.Value | None:
    return None if "upper" in op.attributes else op("Trilu", *node.inputs, upper=1)


@rewrite("Clip", "Max or Min in place of a Clip with one bound")
def clip(node: ir.Node, op: Editor) -> ir.Value | None:
    x, low, high = operands(node, 3)
    if op.attributes or (low is not None and high is not None):
        return None
    if low is not None:
        return op("Max", x, low)
    return op("Identity", x) if high is None else op("Min", x, high)


@rewrite("DequantizeLinear", "given a zero point of 0, which is ONNX's default")
def zero_point(node: ir.Node, op: Editor) -> ir.Value | None:
    x, scale, zero = operands(node, 3)
    shapes = op.shapes.of(scale)
    if zero is not None or not shapes or op.shapes.types.get(x) not in (ir.DataType.INT8, ir.DataType.UINT8):
        return None
    return op("DequantizeLinear", x, scale, np.zeros(shapes[0], op.shapes.types[x].numpy()), **op.attributes)


@rewrite("Mean", "spelled out")
def mean(node: ir.Node, op: Editor) -> ir.Value:
    """Each term is divided first, so that the sum overflows only where the mean does."""
    shares = [op("Div", value, len(node.inputs)) for value in node.inputs]
    return functools.reduce(lambda total, share: op("Add", total, share), shares)


@rewrite("LogSoftmax", "spelled out, with no logarithm of a probability")
def log_softmax(node: ir.Node, op: Editor) -> ir.Value | None:
    (x,) = operands(node, 1)
    axis = op.attributes.get("axis", -1 if op.opset >= 13 else 1)
    axes = [axis]
    if op.opset < 13 and axis != -1:  # all axes from that one on
        if (rank := op.shapes.rank(x)) is None:
            return None
        axes = list(range(axis % rank, rank))
    shifted = op("Sub", x, op.over(axes, "ReduceMax", x))
    return op("Sub", shifted, op("Log", op.over(axes, "ReduceSum", op("Exp", shifted))))


@rewrite("ReduceLogSumExp", "the largest value is subtracted first")
def log_sum_exp(node: ir.Node, op: Editor) -> ir.Value | None:
    x, given = operands(node, 2)
    axes = op.shapes.integers(node, 1, "axes") if given is not None or "axes" in op.attributes else []
    rank = op.shapes.rank(x)
    if axes is None or rank is None or (not axes and op.attributes.get("noop_with_empty_axes")):
        return None
    axes = axes or list(range(rank))
    largest = op.over(axes, "ReduceMax", x)
    shift = op("Where", op("Less", op("Abs", largest), np.inf), largest, 0.0)
    result = op("Add", op("Log", op.over(axes, "ReduceSum", op("Exp", op("Sub", x, shift)))), shift)
    return result if op.attributes.get("keepdims", 1) else op.over(axes, "Squeeze", result)


@rewrite("Elu", "spelled out")
def elu(node: ir.Node, op: Editor) -> ir.Value:
    """For x < 0, exp(x) - 1 is tanh(x / 2) (exp(x) + 1), which does not cancel near 0."""
    (x,) = operands(node, 1)
    negative = op("Min", x, 0.0)
    less_one = op("Mul", op("Tanh", op("Mul", negative, 0.5)), op("Add", op("Exp", negative), 1.0))
    return op("Add", op("Relu", x), op("Mul", less_one, op.attributes.get("alpha", 1.0)))


@rewrite("HardSwish", "spelled out")
def hard_swish(node: ir.Node, op: Editor) -> ir.Value:
    (x,) = operands(node, 1)
    return op("Mul", x, op("Div", op("Clip", op("Add", x, 3.0), 0.0, 6.0), 6.0))


@rewrite("GlobalLpPool", "given absolute values")
def lp_pool(node: ir.Node, op: Editor) -> ir.Value | None:
    (x,) = operands(node, 1)
    if op.attributes.get("p", 2) % 2 == 0 or getattr(x.producer(), "op_type", "") == "Abs":
        return None
    return op("GlobalLpPool", op("Abs", x), **op.attributes)


@rewrite("RNN LSTM GRU", "given the default layout, between Transposes")
def recurrent_layout(node: ir.Node, op: Editor) -> Sequence[ir.Value] | None:
    if not op.attributes.get("layout"):
        return None
    sequence_and_states = (0, 5, 6)
    inputs = [
        op("Transpose", value, perm=[1, 0, 2]) if value is not None and index in sequence_and_states else value
        for index, value in enumerate(node.inputs)
    ]
    sequence, *states = op.several(len(node.outputs), node.op_type, *inputs, **op.attributes | {"layout": 0})
    return [op("Transpose", sequence, perm=[2, 0, 1, 3]), *(op("Transpose", own, perm=[1, 0, 2]) for own in states)]


@rewrite("Pad", "split into cropping and wrapping")
def wrap(node: ir.Node, op: Editor) -> ir.Value | None:
    x, pads, _, axes = operands(node, 4)
    may_crop = min(op.shapes.integers(node, 1) or [-1]) < 0 and getattr(pads.producer(), "op_type", "") != "Max"
    if op.attributes.get("mode") != "wrap" or not may_crop:
        return None
    return op("Pad", op("Pad", x, op("Min", pads, [0]), None, axes), op("Max", pads, [0]), None, axes, mode="wrap")


@rewrite("MaxPool AveragePool", "given padding in place of ceil_mode")
def padded_pool(node: ir.Node, op: Editor) -> ir.Value | None:
    """No window starts in the padding at the end."""
    given = op.attributes
    shapes = op.shapes.of(node.inputs[0])
    if not given.get("ceil_mode") or not shapes or not _is_fixed(op) or is_used(node, 1):
        return None
    sizes = np.array(shapes[0][2:])
    before, after = padding(tuple(sizes), given["kernel_shape"], **given)
    steps = np.array(given.get("strides", 1))
    spans = (np.array(given["kernel_shape"]) - 1) * given.get("dilations", 1) + 1
    last = np.minimum(-((spans - before - sizes - after) // steps), (before + sizes - 1) // steps) * steps
    needed = np.maximum(last + spans - before - sizes, 0)
    if given.get("count_include_pad") and (needed > after).any():
        return None
    changed = {"ceil_mode": 0, "auto_pad": "NOTSET", "pads": [*before.tolist(), *needed.tolist()]}
    return op(node.op_type, node.inputs[0], **given | changed)


@rewrite("Resize", "a Gather for each axis")
def gathered(node: ir.Node, op: Editor) -> ir.Value | None:
    x, *others = operands(node, 4)
    shapes = op.shapes.of(x)
    constants = [own and ir.convenience.get_const_tensor(own) for own in others]
    arrays = [own.numpy() if own else None for own in constants]
    sizes = op.shapes.integers(node, 3) if others[-1] else None
    arrays[-1] = np.array(sizes) if sizes else None
    is_known = all(array is not None for array, own in zip(arrays, others, strict=True) if own)
    if op.opset < 11 or not (shapes and is_known and _is_fixed(op)):
        return None
    steps = list(passes(shapes[0], *arrays, **op.attributes))
    if any(step.weights is not None or step.outside is not None for step in steps):
        return None
    return functools.reduce(lambda y, step: op("Gather", y, step.taps[0], axis=step.axis), steps, x)


@rewrite("Conv", "the bias is added in a node of its own")
def separate_bias(node: ir.Node, op: Editor) -> ir.Value | None:
    x, weights, bias = operands(node, 3)
    rank = op.shapes.rank(weights)
    if bias is None or rank is None:
        return None
    return op("Add", op("Conv", x, weights, **op.attributes), op("Reshape", bias, [1, -1, *[1] * (rank - 2)]))


@rewrite("Conv", "a depthwise filter is padded with zeros to the largest with the same channels")
def one_filter_size(node: ir.Node, op: Editor) -> ir.Value | None:
    x, weights, *bias = operands(node, len(node.inputs))
    stored = ir.convenience.get_const_tensor(weights)
    if stored is None or not (sides := depthwise_filter_sides(node, op.shapes)):
        return None
    margin, is_uneven = divmod(max(sides) - stored.numpy().shape[-1], 2)
    if is_uneven or not margin:
        return None
    given = op.attributes | {"kernel_shape": [max(sides)] * 2}
    if not op.attributes.get("auto_pad", "").startswith("SAME"):
        pads = np.add(given.get("pads", 0), margin * np.tile(given.get("dilations", [1, 1]), 2))
        given |= {"auto_pad": "NOTSET", "pads": pads.tolist()}
    return op("Conv", x, np.pad(stored.numpy(), [(0, 0)] * 2 + [(margin, margin)] * 2), *bias, **given)


@rewrite("Transpose", "a Reshape where only axes of size 1 move")
def transpose_as_reshape(node: ir.Node, op: Editor) -> ir.Value | None:
    (x,) = operands(node, 1)
    if (rank := op.shapes.rank(x)) is None or op.shapes.varies(x) or not _is_fixed(op):
        return None
    (shape, *_) = op.shapes.of(x)
    order = op.attributes.get("perm", range(rank)[::-1])
    moved = [axis for axis in order if shape[axis] != 1]
    return op("Reshape", x, [shape[axis] for axis in order]) if moved == sorted(moved) and all(shape) else None


def _is_fixed(op: Editor) -> bool:
    """Whether the model has one size, and not just its samples."""
    inputs = walk.real_inputs(op.shapes.model.graph)
    return all(value.shape is not None and value.shape.is_static() for value in inputs)
