"""Graphs with QuantizeLinear and DequantizeLinear nodes."""

import numpy as np
import onnx_ir as ir

from trtconform import ops
from trtconform.graph import modelopt, walk
from trtconform.graph.editing import Names, NewNodes
from trtconform.graph.types import element_types, numpy_type
from trtconform.model.precision import QUANTIZED_PRECISIONS, Precision

_DITHER = 2.0**-7


def is_quantized(model: ir.Model) -> bool:
    """Whether a model computes from quantized weights or activations."""
    return any(ops.of(node).reads_quantized or modelopt.is_quantization(node) for node in walk.all_nodes(model.graph))


def quantized_precisions(model: ir.Model) -> set[Precision]:
    """The precisions of the tensors that a model dequantizes. Unsigned types count as the signed ones."""
    types = element_types(model)
    stored = [node.inputs[0] for node in walk.all_nodes(model.graph) if node.op_type == "DequantizeLinear"]
    kinds = {_kind(numpy_type(types[value])) for value in stored if value in types}
    return {precision for precision in QUANTIZED_PRECISIONS if _kind(precision.operand_dtype) in kinds}


def _kind(dtype: np.dtype) -> str:
    """What ``uint8`` and ``int8`` share, or ``float8_e5m2`` and ``float8_e4m3fn``."""
    return dtype.name.removeprefix("u").partition("_")[0]


def after_quantizers(model: ir.Model) -> set[str]:
    """The names of the tensors that depend on a quantized activation, and so have the noise of its levels."""
    sources = set(quantizers(model))
    found: set[str] = set()
    for node in model.graph if sources else ():
        inner = [child for graph in walk.subgraphs(node) for child in walk.all_nodes(graph)]
        inherits = not ops.of(node).measures and not found.isdisjoint(map(walk.name_of, walk.reads(node)))
        if inherits or not sources.isdisjoint((node, *inner)):
            found.update(map(walk.name_of, node.outputs))
    return found


def quantizers(model: ir.Model) -> list[ir.Node]:
    """The nodes that quantize something other than a constant."""
    return [node for node in walk.all_nodes(model.graph) if ops.of(node).quantizes and not _is_constant(node.inputs[0])]


def _is_constant(value: ir.Value | None) -> bool:
    return value is None or value.is_initializer() or getattr(value.producer(), "op_type", "") == "Constant"


def dither(emulation: ir.Model) -> None:
    """Move each activation a little before it is quantized, in place, by an amount that looks random.

    The least error can move a value to the next level. A rounded run in which none moves would take that for a fault.
    """
    names = Names(emulation.graph)
    for node in quantizers(emulation):
        x = walk.reads(node)[0]
        op = NewNodes(lambda: names.fresh("dither"))
        phase = op("Mul", op("Log", op("Add", op("Abs", x), op.constant(1e-30))), op.constant(1e4))
        factor = op("Add", op("Mul", op("Sin", phase), op.constant(_DITHER)), op.constant(1.0))
        node.replace_input_with(0, op("Mul", x, factor))
        node.prepend(op)
