"""Index outputs, which may differ where the ranked values tie."""

import numpy as np
import onnx

from trtconform.compare.expected import Ties
from trtconform.graph import walk

_KEEP_ORDER = {"Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze", "Flatten"}


def ranked_tensors(graph: onnx.GraphProto) -> dict[str, tuple[str, int]]:
    """For each output that comes from ArgMax, ArgMin or TopK: the tensor that was ranked, and the axis."""
    producers = {name: node for node in graph.node for name in node.output}
    found = {}
    for output in graph.output:
        name = output.name
        while name in producers and producers[name].op_type in _KEEP_ORDER:
            name = producers[name].input[0]
        node = producers.get(name)
        if node and (node.op_type in ("ArgMax", "ArgMin") or (node.op_type == "TopK" and name == node.output[1])):
            found[output.name] = node.input[0], walk.attributes(node).get("axis", -1 if node.op_type == "TopK" else 0)
    return found


def forgive(actual: np.ndarray, expected: np.ndarray, ties: Ties) -> np.ndarray:
    """`expected`, with the indices of `actual` wherever those are as good."""
    layout = list(ties.scores.shape)
    layout[ties.axis] = -1
    got, wanted = (each.reshape(layout).astype(np.int64) for each in (actual, expected))
    valid = (got >= 0) & (got < ties.scores.shape[ties.axis])
    distinct = (np.diff(np.sort(got, ties.axis), axis=ties.axis) != 0).all(ties.axis, keepdims=True)
    indices = np.where(valid, got, 0), wanted
    chosen, best = (np.take_along_axis(ties.scores, each, ties.axis) for each in indices)
    margin = np.minimum(*(np.take_along_axis(ties.margins, each, ties.axis) for each in indices))
    with np.errstate(invalid="ignore"):
        tied = (chosen == best) | (np.abs(chosen - best) <= margin)
    return np.where(valid & distinct & tied, got, wanted).astype(expected.dtype).reshape(expected.shape)
