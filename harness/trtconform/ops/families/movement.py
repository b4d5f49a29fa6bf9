"""The operators that only move values. Their noise goes where the values go."""

import functools
from typing import Any

import numpy as np
import onnx_ir as ir

from trtconform.ops.axes import Labels, Shapes, alike, all_but, axis_of
from trtconform.ops.families.arithmetic import pointwise
from trtconform.ops.operands import LARGE_FROM, Operands, Shape
from trtconform.ops.registry import EVERY, register


def _transpose_large(operands: Operands) -> list[Any] | None:
    (x,) = operands.values
    return [x.transpose(operands.attribute("perm"))] if x.size >= LARGE_FROM else None


def _reshape_rows(operands: Operands) -> Shape | None:
    """Only the axes before the last two may be regrouped."""
    sizes = [size or operands.shape[axis] for axis, size in enumerate(operands.integers())]
    shape = np.broadcast_to(False, operands.shape).reshape(sizes).shape
    return shape if shape[-2:] == operands.shape[-2:] else None


def _unsqueeze_rows(operands: Operands) -> Shape | None:
    shape = np.expand_dims(np.broadcast_to(False, operands.shape), operands.integers()).shape
    return shape if shape[-2:] == operands.shape[-2:] else None


def sliced_axes(node: ir.Node, shapes: Shapes) -> list[int]:
    """The axes that a Slice cuts."""
    axes = shapes.integers(node, 3, "axes") or range(len(shapes.integers(node, 1, "starts") or ()))
    return [axis % len(shapes[node.inputs[0]]) for axis in axes]


def _slice_axes(node: ir.Node, shapes: Shapes) -> Labels:
    return alike(node, shapes, sliced_axes(node, shapes), 1)


def _split_axes(node: ir.Node, shapes: Shapes) -> Labels:
    return alike(node, shapes, [axis_of(node, shapes, 0)], 1)


def _transpose_axes(node: ir.Node, shapes: Shapes) -> Labels:
    data = all_but(len(shapes[node.inputs[0]]))
    return Labels([data], [tuple(node.attributes.get_ints("perm") or reversed(data))])


def _tile_axes(node: ir.Node, shapes: Shapes) -> Labels:
    sizes = zip(shapes[node.inputs[0]], shapes[node.outputs[0]], strict=True)
    return alike(node, shapes, [axis for axis, (before, after) in enumerate(sizes) if before != after], 1)


def _gather_axes(node: ir.Node, shapes: Shapes) -> Labels:
    axis = axis_of(node, shapes, 0)
    data = all_but(len(shapes[node.inputs[0]]), [axis])
    indices = tuple(f"index{number}" for number in range(len(shapes[node.inputs[1]])))
    return Labels([data, indices], [data[:axis] + indices + data[axis + 1 :]])


_COPY: dict[str, Any] = {"moves": (0,), "copies": True}
_RESHAPE: dict[str, Any] = _COPY | {"rearranges": True, "reshapes": True, "monotone": True}
pointwise("Identity", **_RESHAPE, shortcut=lambda operands: operands.values, takes_any_array=True)
register("Flatten", **_RESHAPE)
register("Reshape", **_RESHAPE, indices=(1,), size_input=1, rows=_reshape_rows)
register("Squeeze", **_RESHAPE, indices=(1,))
register("Unsqueeze", **_RESHAPE, indices=(1,), rows=_unsqueeze_rows)
register("Transpose", **_COPY, rearranges=True, monotone=True, shortcut=_transpose_large, axes=_transpose_axes)
register("Slice", **_COPY, monotone=True, indices=(1, 2, 3, 4), axes=_slice_axes)
register("Split", **_COPY, indices=(1,), size_input=1, axes=_split_axes)
register("Gather", **_COPY, monotone=True, indices=(1,), indexes_axis=True, axes=_gather_axes)
register("Tile", **_COPY, grows=True, makes_data=True, indices=(1,), size_input=1, axes=_tile_axes)
register(
    "Expand",
    **_COPY,
    expands=True,
    grows=True,
    makes_data=True,
    monotone=True,
    indices=(1,),
    size_input=1,
    axes=functools.partial(alike, operands=1),
    rows=lambda operands: np.broadcast_shapes(operands.shape, operands.integers()),
)
register("Concat", moves=EVERY, copies=True, axes=lambda node, shapes: alike(node, shapes, [axis_of(node, shapes, 0)]))
register("Trilu DepthToSpace SpaceToDepth", moves=(0,))
register("GatherND ReverseSequence", moves=(0,), indices=(1,))
register("GatherElements", moves=(0,), indices=(1,), indexes_axis=True)
register("Compress", moves=(0,), selects=True)
register("Pad", moves=(0, 2), grows=True, indices=(1,))
register("ScatterND", moves=(0, 2), indices=(1,))
register("ScatterElements", moves=(0, 2), indices=(1,), indexes_axis=True)
register("CenterCropPad", indices=(1,))
register("TensorScatter", axes=lambda node, shapes: alike(node, shapes, [0, axis_of(node, shapes, -2)], 2))
