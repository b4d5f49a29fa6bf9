"""Graphs with QuantizeLinear and DequantizeLinear nodes."""

import onnx_ir as ir

from trtconform.graph import walk
from trtconform.graph.editing import Names, NewNodes
from trtconform.graph.types import element_types
from trtconform.model.precision import Precision

_DITHER = 2.0**-7
_DEQUANTIZING = ("DequantizeLinear", "MatMulNBits", "MatMulInteger", "ConvInteger", "QLinearMatMul", "QLinearConv")
_PRECISIONS = {"FLOAT8": Precision.FP8, "INT8": Precision.INT8, "INT4": Precision.INT4}


def is_quantized(model: ir.Model) -> bool:
    """Whether it computes from quantized weights or activations."""
    return any(node.op_type.endswith(_DEQUANTIZING) for node in walk.all_nodes(model.graph))


def quantized_precisions(model: ir.Model) -> set[Precision]:
    """Those of the tensors that it dequantizes. Unsigned types count as the signed ones."""
    types = element_types(model)
    stored = [node.inputs[0] for node in walk.all_nodes(model.graph) if node.op_type == "DequantizeLinear"]
    names = {types[value].name for value in stored if value in types}
    return {precision for part, precision in _PRECISIONS.items() if any(part in name for name in names)}


def after_quantizers(model: ir.Model) -> set[str]:
    """The names of the tensors that depend on a quantized activation, and so have the noise of its steps."""
    sources = set(quantizers(model))
    found: set[str] = set()
    for node in model.graph if sources else ():
        inner = [child for graph in walk.subgraphs(node) for child in walk.all_nodes(graph)]
        inherits = node.op_type not in ("Shape", "Size") and not found.isdisjoint(map(walk.name_of, walk.reads(node)))
        if inherits or not sources.isdisjoint((node, *inner)):
            found.update(map(walk.name_of, node.outputs))
    return found


def quantizers(model: ir.Model) -> list[ir.Node]:
    """The nodes that quantize something other than a constant."""
    kinds = ("QuantizeLinear", "DynamicQuantizeLinear")
    return [node for node in walk.all_nodes(model.graph) if node.op_type in kinds and not _is_constant(node.inputs[0])]


def _is_constant(value: ir.Value | None) -> bool:
    return value is None or value.is_initializer() or getattr(value.producer(), "op_type", "") == "Constant"


def dither(emulation: ir.Model) -> None:
    """Move each activation a little before it is quantized, in place, by an amount that looks random.

    The least error can tip a value into the next step. A baseline in which none tips would make that look like a fault.
    """
    names = Names(emulation.graph)
    for node in quantizers(emulation):
        x = walk.reads(node)[0]
        op = NewNodes(lambda: names.fresh("dither"))
        phase = op("Mul", op("Log", op("Add", op("Abs", x), op.constant(1e-30))), op.constant(1e4))
        factor = op("Add", op("Mul", op("Sin", phase), op.constant(_DITHER)), op.constant(1.0))
        node.replace_input_with(0, op("Mul", x, factor))
        node.prepend(op)
