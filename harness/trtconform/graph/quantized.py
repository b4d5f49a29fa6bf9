"""Graphs that quantize their activations."""

import onnx_ir as ir

from trtconform.graph import walk
from trtconform.graph.editing import Names, NewNodes

_DITHER = 2.0**-7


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
