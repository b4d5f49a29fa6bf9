"""Reductions and running sums."""

import functools

import onnx_ir as ir

from trtconform.ops.axes import Labels, Shapes, all_but
from trtconform.ops.noise import of_average, of_selection
from trtconform.ops.operands import Operands, Shape, terms_per_result
from trtconform.ops.registry import register


def _axes(node: ir.Node, shapes: Shapes) -> Labels:
    dims = len(shapes[node.inputs[0]])
    data = all_but(dims, [axis % dims for axis in shapes.integers(node, 1, "axes") or range(dims)])
    if node.attributes.get_int("keepdims", 1):
        return Labels([data], [data])
    return Labels([data], [tuple(label for label in data if label is not None)])


def _rows(operands: Operands) -> Shape | None:
    """As in a softmax that is spelled out: along the last axis, which it keeps."""
    along_rows = operands.integers() in ([-1], [len(operands.shape) - 1])
    return (*operands.shape[:-1], 1) if along_rows and operands.attribute("keepdims", 1) else None


_of_sum = functools.partial(of_average, divides=False)
_reduction = functools.partial(register, couples=True, terms=terms_per_result, axes=_axes, rows=_rows)
_reduction("ReduceSum", proportional=True, noise=_of_sum)
_reduction("ReduceMean", proportional=True, noise=of_average)
_reduction("ReduceMax ReduceMin", exact=True, terms=None, noise=of_selection)
_reduction("ReduceProd", plain_arithmetic=True)
_reduction("ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSum ReduceLogSumExp")
register(
    "CumSum",
    couples=True,
    plain_arithmetic=True,
    indices=(1,),
    terms=lambda operands: operands.shape[int(operands.values[1].item())],
    noise=_of_sum,
)
register("LogCumSumExp", couples=True)
