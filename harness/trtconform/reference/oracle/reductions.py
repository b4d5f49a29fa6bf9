"""How many terms a node adds up for one result. Rounding error grows with it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from trtconform._util import tensors
from trtconform.graph import walk
from trtconform.graph.widen import TENSOR_CORE_OPERATORS

_ALONG_ONE_AXIS = {"Softmax", "LogSoftmax", "LpNormalization"}
_FROM_AN_AXIS_ON = {"LayerNormalization", "RMSNormalization"}
PRODUCTS = {*TENSOR_CORE_OPERATORS, "Attention", "LSTM", "GRU", "RNN"}
_EXACT = {"ReduceMax", "ReduceMin", "GlobalMaxPool"}


def reduction_length(node: ir.Node, inputs: Sequence[Any], result: Any) -> int:
    """How many terms a node adds up for one result."""
    first: Any = inputs[0] if inputs else None
    kind = node.op_type
    if not getattr(first, "ndim", 0) or not (size := math.prod(first.shape)):
        return 1
    if hasattr(first, "dtype") and tensors.dtype_of(first) != np.float64:  # deferred scores have no type
        return 1
    attributes = walk.attributes(node)
    if kind == "MatMul":
        return first.shape[-1]
    if kind == "Gemm":
        return first.shape[0 if attributes.get("transA") else -1]
    if kind == "Conv":
        return math.prod(inputs[1].shape[1:])
    if kind == "ConvTranspose":
        return math.prod(inputs[1].shape) // inputs[1].shape[1]
    if kind == "AveragePool":
        return math.prod(attributes["kernel_shape"])
    if kind in _ALONG_ONE_AXIS:
        return first.shape[attributes.get("axis", -1)]
    if kind in _FROM_AN_AXIS_ON:
        return math.prod(first.shape[attributes.get("axis", -1) :])
    if kind in ("InstanceNormalization", "GroupNormalization"):
        return size // (first.shape[0] * attributes.get("num_groups", first.shape[1]))
    if kind == "CumSum":
        return first.shape[int(inputs[1].item())]
    if kind.startswith(("Reduce", "Global")) and kind not in _EXACT:
        return size // max(1, math.prod(result.shape))
    if kind == "Einsum":
        return _summed_by_einsum(node, [array.shape for array in inputs])
    if kind in ("Attention", "LSTM", "GRU", "RNN"):
        return max(max(array.shape, default=1) for array in inputs if array is not None)
    return 1


def _summed_by_einsum(node: ir.Node, shapes: Sequence[Sequence[int]]) -> int:
    """Without an arrow, the labels that come more than once are summed."""
    terms, kept = walk.einsum_terms(node)
    sizes: dict[str, int] = {}
    for labels, shape in zip(terms, shapes, strict=True):
        front, _, back = labels.partition("...")
        for label, size in (*zip(front, shape, strict=False), *zip(back[::-1], shape[::-1], strict=False)):
            sizes[label] = max(size, sizes.get(label, 1))
    summed = [label for label in sizes if ("".join(terms).count(label) > 1 if kept is None else label not in kept)]
    return math.prod(sizes[label] for label in summed)
