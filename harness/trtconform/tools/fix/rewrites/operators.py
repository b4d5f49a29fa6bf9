"""Rewrites of single ONNX operators. findings.toml says which finding each is for."""

import functools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from trtconform.graph import walk
from trtconform.tools.fix.rewrites.base import Editor, operands, rewrite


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
    x, _, _, axes = operands(node, 4)
    pads = op.shapes.integers(node, 1)
    if op.attributes.get("mode") != "wrap" or not pads or min(pads) >= 0:
        return None
    cropped = op("Pad", x, [min(0, pad) for pad in pads], None, axes)
    return op("Pad", cropped, [max(0, pad) for pad in pads], None, axes, mode="wrap")


@rewrite("Conv", "the bias is added in a node of its own")
def separate_bias(node: ir.Node, op: Editor) -> ir.Value | None:
    x, weights, bias = operands(node, 3)
    rank = op.shapes.rank(weights)
    if bias is None or rank is None:
        return None
    return op("Add", op("Conv", x, weights, **op.attributes), op("Reshape", bias, [1, -1, *[1] * (rank - 2)]))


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
