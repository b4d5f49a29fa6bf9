"""Putting Q/DQ nodes before a graph's products, in the form that TensorRT fuses into quantized kernels.

That form is symmetric, with positive scales. Weights are stored quantized, and biases and results are left in float.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from trtconform import ops
from trtconform._util import tensors
from trtconform.graph import editing, walk
from trtconform.graph.types import FLOAT, element_types, onnx_type
from trtconform.model.precision import QUANTIZED_PRECISIONS, Precision
from trtconform.ops.estimates import limits_of

OPSET = 21
"""The first with int4 and with blocks."""
PRODUCTS = tuple(name for (_, name), info in ops.REGISTRY.items() if info.linear_layer)
BLOCK = 64
"""How many int4 weights share a scale, along the axis that is summed."""
STORED = {precision: precision.operand_dtype for precision in QUANTIZED_PRECISIONS}
LARGEST = {precision: int(limits_of(dtype).max) for precision, dtype in STORED.items()}

_FP8_CHANNELS = 16
"""TensorRT has fp8 convolutions only for multiples of so many channels, and without groups."""
_ACTIVATION_SCALE_BITS = 6
"""So few that another processor's last bits in the calibration hardly ever give another graph."""
_WEIGHT_SCALE_BITS = 11
"""The bits of fp16, so that retyping changes no scale."""


@dataclass(frozen=True)
class Range:
    """The largest magnitude of a tensor, or one for each slice or block along `axis`."""

    amax: np.ndarray
    axis: int = 0
    block_size: int = 0

    @property
    def attributes(self) -> dict[str, Any]:
        """The attributes of its DequantizeLinear."""
        if self.block_size:
            return {"axis": self.axis, "block_size": self.block_size}
        return {"axis": self.axis} if self.amax.ndim else {}


def fold_weights(graph: ir.Graph) -> None:
    """In place: give each product whose second operand is constant an initializer, with the summed axis first.

    Exporters also write a weight as a Constant, or as the Transpose of an embedding that it is tied to.
    """
    names = editing.Names(graph)
    editing.drop_weight_inputs(graph)
    for node in graph:
        operand = node.inputs[1] if node.op_type in PRODUCTS else None
        if operand is None or (values := _constant(operand)) is None:
            continue
        transposed = walk.attributes(node).get("transB")
        if transposed:
            values = values.T
            node.attributes.pop("transB")
        if transposed or not operand.is_initializer():
            weight = editing.weight(names.fresh(f"{operand.name}/weight"), ir.tensor(values))
            graph.register_initializer(weight)
            node.replace_input_with(1, weight)
            _drop_if_unused(graph, operand)


def _constant(value: ir.Value | None) -> np.ndarray | None:
    if value is None:
        return None
    if (tensor := ir.convenience.get_const_tensor(value)) is not None:
        return tensor.numpy()
    node = value.producer()
    if node is None or node.op_type not in ("Identity", "Transpose") or (values := _constant(node.inputs[0])) is None:
        return None
    return values if node.op_type == "Identity" else values.transpose(walk.attributes(node).get("perm"))


def _drop_if_unused(graph: ir.Graph, value: ir.Value) -> None:
    if value.uses() or value.is_graph_output():
        return
    if node := value.producer():
        sources = walk.reads(node)
        graph.remove(node, safe=True)
        for source in sources:
            _drop_if_unused(graph, source)
    else:
        graph.initializers.pop(walk.name_of(value), None)


def products(model: ir.Model, precision: Precision, spared: Collection[str]) -> list[ir.Node]:
    """The nodes to quantize, after `fold_weights`: the products with a weight or, if there is none, all of them."""
    types = element_types(model)
    found = [node for node in model.graph if node.op_type in PRODUCTS and types.get(node.outputs[0]) == FLOAT]
    weighted = [node for node in found if weight_of(node) is not None]
    return [node for node in weighted or found if walk.label(node) not in spared and _has_kernel(node, precision)]


def weight_of(node: ir.Node) -> ir.TensorProtocol | None:
    """A product's second operand, if that is an initializer."""
    operand = node.inputs[1]
    return operand.const_value if operand is not None and operand.is_initializer() else None


def _has_kernel(node: ir.Node, precision: Precision) -> bool:
    weight = weight_of(node)
    if weight is None:
        return precision != Precision.INT4 and node.op_type != "Conv"
    shape = weight.shape.numpy()
    if node.op_type != "Conv":
        return len(shape) == 2 and (precision != Precision.INT4 or shape[0] % BLOCK == 0)
    if precision == Precision.FP8:
        return walk.attributes(node).get("group", 1) == 1 and not any(size % _FP8_CHANNELS for size in shape[:2])
    return precision == Precision.INT8


def insert(graph: ir.Graph, nodes: Sequence[ir.Node], ranges: Mapping[str, Range], precision: Precision) -> None:
    """In place: quantize those operands of `nodes` that have a range. Their other readers keep the float values."""
    names = editing.Names(graph)
    dequantized: dict[ir.Value, ir.Value] = {}
    for node in nodes:
        for index, value in enumerate(node.inputs[:2]):
            if value is None or value.name not in ranges:
                continue
            if value not in dequantized:
                dequantized[value] = _dequantized(node, value, ranges[walk.name_of(value)], precision, names)
            node.replace_input_with(index, dequantized[value])
    for value in dequantized:
        _drop_if_unused(graph, value)


def _dequantized(reader: ir.Node, value: ir.Value, span: Range, precision: Precision, names: editing.Names) -> ir.Value:
    """Put a pair, or for a weight a DequantizeLinear alone, before `reader`."""
    op = editing.NewNodes(lambda: names.fresh(walk.name_of(value)))

    def constant(role: str, values: np.ndarray) -> ir.Value:
        weight = editing.weight(names.fresh(f"{value.name}/{role}"), ir.Tensor(values, onnx_type(values.dtype)))
        assert reader.graph is not None
        reader.graph.register_initializer(weight)
        return weight

    def add(operator: str, role: str, *inputs: ir.Value, **attributes: int) -> ir.Value:
        name = names.fresh(f"{value.name}/{role}")
        return op(operator, *inputs, output=name, name=name, **attributes)

    weight = value.const_value if value.is_initializer() else None
    scale = scale_for(span, precision, _ACTIVATION_SCALE_BITS if weight is None else _WEIGHT_SCALE_BITS)
    if weight is None:
        parameters = [constant("scale", scale), constant("zero", np.zeros((), STORED[precision]))]
        result = add(
            "DequantizeLinear", "dequantized", add("QuantizeLinear", "quantized", value, *parameters), *parameters
        )
    else:
        stored = constant("quantized", levels(weight.numpy(), scale, span, precision))
        result = add("DequantizeLinear", "dequantized", stored, constant("scale", scale), **span.attributes)
    reader.prepend(op)
    return result


def weight_range(weight: np.ndarray, precision: Precision, channels: int | None = None) -> Range:
    """The range of each slice along the axis `channels`, or of the whole weight. In int4, that of each block."""
    magnitudes = np.abs(weight)
    if precision == Precision.INT4:
        return Range(magnitudes.reshape(-1, BLOCK, weight.shape[1]).max(1), 0, BLOCK)
    if channels is None or weight.shape[channels] == 1:
        return Range(np.asarray(magnitudes.max()))
    return Range(magnitudes.max(tuple(axis for axis in range(weight.ndim) if axis != channels)), channels)


def scale_for(span: Range, precision: Precision, bits: int = _WEIGHT_SCALE_BITS) -> np.ndarray:
    """The scale, rounded up to so many bits, and to a normal number of fp16, whose reciprocal is one too."""
    exact = span.amax.astype(np.float64) / LARGEST[precision]
    fraction, exponent = np.frexp(np.maximum(exact, float(np.finfo(np.float16).smallest_normal)))
    return np.asarray(np.ldexp(np.ceil(fraction * 2**bits), exponent - bits), np.float32)


def levels(weight: np.ndarray, scale: np.ndarray, span: Range, precision: Precision) -> np.ndarray:
    """A weight as it is stored."""
    if span.block_size:
        scale = np.repeat(scale, span.block_size, span.axis)
    elif scale.ndim:
        scale = scale.reshape(-1, *[1] * (weight.ndim - 1 - span.axis))
    counts = np.clip(weight / scale, -LARGEST[precision], LARGEST[precision])
    if not tensors.is_float(STORED[precision]):
        counts = np.rint(counts).astype(np.int32)
    return np.ascontiguousarray(counts).astype(STORED[precision])
