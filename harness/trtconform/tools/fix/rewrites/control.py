"""Rewrites that take an If or a Loop out of a graph."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from trtconform.graph import walk
from trtconform.tools.fix.rewrites.base import Editor, operands, rewrite

_MOST_TRIPS = 64


@rewrite("If", "both branches are computed, and Where takes one")
def both_branches(node: ir.Node, op: Editor) -> Sequence[ir.Value] | None:
    """Only where the branches give the same shapes, whichever is taken."""
    branches = [op.attributes["then_branch"], op.attributes["else_branch"]]
    pairs = zip(*(branch.outputs for branch in branches), strict=True)
    if not all(map(_is_plain, branches)) or not all(
        op.shapes.of(one) == op.shapes.of(other) != [] for one, other in pairs
    ):
        return None
    condition = op("Reshape", node.inputs[0], np.zeros(0, np.int64))
    return [op("Where", condition, *pair) for pair in zip(*(_inlined(own, [], op) for own in branches), strict=True)]


@rewrite("Loop", "unrolled")
def unrolled(node: ir.Node, op: Editor) -> Sequence[ir.Value] | None:
    """For a constant count of trips, with no early end and nothing collected."""
    body = op.attributes["body"]
    (trips,) = op.shapes.integers(node, 0) or [0]
    state = list(node.inputs[2:])
    starts = operands(node, 2)[1] is None or op.shapes.integers(node, 1) == [1]
    going = body.outputs[0]
    while (source := going.producer()) and source.op_type == "Identity":
        going = source.inputs[0]
    is_counted = starts and going is body.inputs[1] and 0 < trips <= _MOST_TRIPS
    if not is_counted or len(node.outputs) != len(state) or not _is_plain(body):
        return None
    for trip in range(trips):
        _, *state = _inlined(body, [np.array(trip, np.int64), np.array(True), *state], op)
    return [value for value in state if value is not None]


def _is_plain(body: ir.Graph) -> bool:
    return not any(node.domain or any(walk.subgraphs(node)) for node in body)


def _inlined(body: ir.Graph, arguments: Sequence[Any], op: Editor) -> list[Any]:
    """The body's results, from copies of its nodes."""
    known: dict[Any, Any] = dict(zip(body.inputs, arguments, strict=False))
    known |= {value: op("Constant", value=value.const_value) for value in body.initializers.values()}
    for inner in body:
        inputs = [known.get(value, value) for value in inner.inputs]
        results = op.several(len(inner.outputs), inner.op_type, *inputs, **inner.attributes)
        known |= dict(zip(inner.outputs, results, strict=True))
    return [known.get(value, value) for value in body.outputs]
