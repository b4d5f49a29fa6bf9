"""Which revision of a model this is, in a form that tells a retraining from another export."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from trtconform._util.memo import per_object
from trtconform.graph import walk
from trtconform.graph.weights import origin

Revision = Mapping[str, Any]
"""The ``opset``, the number of ``nodes``, and a hash each of the ``graph`` and the ``weights``.

A float model that was quantized also has a hash of that ``quantization``."""

OTHER_WEIGHTS = "the weights changed"
_PIECES = 64
_PIECE = 1 << 14
"""Of a larger weight, so many pieces of so many values are read."""


@per_object
def revision_of(model: ir.Model) -> Revision:
    """Names of nodes and tensors have no part in it. Weights are the float constants that have several values."""
    nodes = [node for node in walk.all_nodes(model.graph) if node.op_type != "Constant"]
    numbers: dict[ir.Value | None, int] = {}
    parts: list[object] = []
    for node in nodes:
        wiring = [numbers.setdefault(value, len(numbers)) for value in (*node.inputs, *node.outputs)]
        parts.append((node.op_type, wiring, list(_settings(node))))
    weights = set()
    small = []
    for tensor in _constants(model):
        if tensor.size > 1 and (tensor.dtype.is_floating_point() or tensor.dtype.bitwidth <= 8):
            weights.add(_hash_of_values(tensor))
        else:
            small.append(_hash_of_values(tensor))
    return {
        "opset": model.opset_imports.get(""),
        "nodes": len(nodes),
        "graph": _hash(repr((parts, sorted(small))).encode()),
        "weights": _hash(repr(sorted(weights)).encode()),
    }


def changes(before: Revision | None, after: Revision | None) -> list[str]:
    """What differs between two revisions, a phrase each. Nothing if either is not known."""
    if not (before and after):
        return []
    found = []
    if before["weights"] != after["weights"]:
        found.append(OTHER_WEIGHTS)
    if before["nodes"] != after["nodes"]:
        found.append(f"the nodes went from {before['nodes']:,} to {after['nodes']:,}")
    elif before["graph"] != after["graph"]:
        found.append("some nodes changed")
    if before["opset"] != after["opset"]:
        found.append(f"the opset went from {before['opset']} to {after['opset']}")
    if not found and len({before.get("quantization"), after.get("quantization")} - {None}) > 1:
        found.append("it was calibrated or quantized otherwise")
    return found


def _settings(node: ir.Node) -> Iterator[tuple[str, str]]:
    of_other_kinds = (ir.AttributeType.TENSOR, ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)
    for name, attribute in sorted(node.attributes.items()):
        if attribute.type not in of_other_kinds:
            yield name, repr(attribute.value)


def _constants(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    values = [value for graph in walk.all_graphs(model.graph) for value in graph.initializers.values()]
    tensors = [value.const_value for value in values]
    for node in walk.all_nodes(model.graph):
        tensors += [each.as_tensor() for each in node.attributes.values() if each.type == ir.AttributeType.TENSOR]
    for tensor in tensors:
        if tensor is not None and tensor.dtype != ir.DataType.STRING:
            yield origin(tensor)[0]


def _hash_of_values(tensor: ir.TensorProtocol) -> str:
    values = tensor.numpy().reshape(-1)
    if values.size > _PIECES * _PIECE:
        starts = np.linspace(0, values.size - _PIECE, _PIECES).astype(int)
        values = np.concatenate([values[start : start + _PIECE] for start in starts])
    return _hash(values.tobytes())


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]
