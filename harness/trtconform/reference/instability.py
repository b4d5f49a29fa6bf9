"""Finding where a graph stops working in a precision."""

import numpy as np
import onnx_ir as ir

from trtconform import tensors
from trtconform.backends.cpu.backend import open_engine
from trtconform.compare.budget import Budget
from trtconform.compare.limits import CEILINGS
from trtconform.graph import walk
from trtconform.graph.extract import mark_outputs
from trtconform.graph.retype import retype
from trtconform.graph.types import element_types, numpy_type
from trtconform.precision import Precision
from trtconform.reference.oracle.evaluate import evaluate


def symptom(budget: Budget, precision: Precision) -> str | None:
    """What is wrong with the baseline itself, if its budget would be too wide to mean anything."""
    if budget.overflows:
        return f"the graph itself overflows in {precision}"
    error = max(budget.relative_rms, budget.noise.relative)
    if error > (ceiling := budget.ceiling or CEILINGS[precision]):
        return (
            f"the graph itself collapses in {precision}: an honest result is off by {error:.2g} of the values' RMS, "
            f"and the ceiling is {ceiling:g}"
        )
    return None


def first_cause(model: ir.Model, keep_fp32: tuple[str, ...], inputs: tensors.Tensors, precision: Precision) -> str:
    """The first input, constant or node at which the baseline leaves the oracle."""
    remedy = "Keep it in fp32, or use a wider precision."
    for name, values in inputs.items():
        if (
            tensors.is_float(values.dtype)
            and (np.isinf(tensors.convert(values, precision.dtype)) & np.isfinite(values)).any()
        ):
            return f"Input {name!r} has values that do not fit in {precision}. Scale it, or use a wider precision."
    typed = retype(model, precision, keep_fp32=keep_fp32)
    present = walk.defined(typed.graph.graph)
    floats = {value for value, dtype in element_types(model).items() if tensors.is_float(numpy_type(dtype))}
    nodes = [node for node in model.graph if node.op_type != "Constant" and "Sequence" not in node.op_type]
    names = [
        walk.name_of(value) for node in nodes for value in node.outputs if value in floats and value.name in present
    ]
    exact = evaluate(model, inputs, also=names).values
    rounded = open_engine(mark_outputs(typed.graph, names), precision).run(inputs)
    wrong = {name: how for name in names if (how := _departure(rounded[name], exact[name], precision))}

    # A departure that later heals, such as a clamped mask before a softmax, is not the cause.
    blamed = wrong.keys() & map(walk.name_of, model.graph.outputs)
    first = None
    for node in reversed(nodes):
        if not blamed.isdisjoint(value.name for value in node.outputs):
            first = node
            blamed |= wrong.keys() & map(walk.name_of, walk.reads(node))
    if first is None:
        return "Keep its sensitive nodes in fp32, or use a wider precision."
    where = walk.describe(first)
    for name in map(walk.name_of, (*walk.reads(first), *first.outputs)):
        if name in typed.clamped or name in typed.flushed:
            fate = "is too large" if name in typed.clamped else "has values too small"
            return f"Constant {name!r} {fate} for {precision}; it is used by {where}. {remedy}"
    how = next(wrong[name] for name in map(walk.name_of, first.outputs) if name in wrong)
    return f"The first to go wrong is {where}, whose result {how}. {remedy}"


def _departure(rounded: np.ndarray, exact: np.ndarray, precision: Precision) -> str | None:
    if rounded.shape != exact.shape:
        return "has another shape"
    finite = np.isfinite(exact)
    got, wanted = tensors.wide(rounded)[finite], exact[finite]
    if not np.isfinite(got).all():
        return f"is not finite where the oracle's reaches {np.abs(wanted).max():.3g}"
    error, size = float(np.linalg.norm(got - wanted)), float(np.linalg.norm(wanted))
    return f"is off by {error / max(size, 1e-300):.2g} of its RMS" if error > CEILINGS[precision] * size else None
