"""Finding where a graph stops working in a precision."""

import math
from collections.abc import Collection
from typing import NamedTuple

import ml_dtypes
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

_DRIFT = 0.3
"""A smaller error, as a share of the RMS, is taken for roundings that have added up."""


class _Departure(NamedTuple):
    text: str
    error: float
    overflows: bool = False


def symptom(budget: Budget, precision: Precision) -> str | None:
    """What is wrong with the baseline itself, if its budget would be too wide to mean anything."""
    precision = precision.compute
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
    precision = precision.compute
    hint = " --keep-fp32 auto finds the nodes." if precision.dtype.itemsize == 2 else ""
    remedy = f"Keep it in fp32, or use a wider precision.{hint}"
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
    filled = _mask_fills(model, typed.clamped, exact, precision)
    wrong = {name: how for name in names if (how := _departure(rounded[name], exact[name], precision, name in filled))}

    # A departure that later heals is not the cause.
    blamed = wrong.keys() & map(walk.name_of, model.graph.outputs)
    path = []
    for node in reversed(nodes):
        if not blamed.isdisjoint(value.name for value in node.outputs):
            path.append(node)
            blamed |= wrong.keys() & map(walk.name_of, walk.reads(node))
    if not path:
        returned = (filled[name] for name in map(walk.name_of, model.graph.outputs) if name in filled)
        if constant := next(returned, None):
            return f"Constant {constant!r} is too large for {precision}, and reaches an output. {remedy}"
        return f"Keep its sensitive nodes in fp32, or use a wider precision.{hint}"

    def faulty(node: ir.Node) -> list[str]:
        return [name for name in map(walk.name_of, node.outputs) if name in wrong]

    # Roundings that have merely added up come second to an overflow.
    overflowing = [node for node in path if any(wrong[name].overflows for name in faulty(node))]
    first = path[-1]
    if overflowing and all(wrong[name].error < _DRIFT for name in faulty(first)):
        first = overflowing[-1]
    where = walk.describe(first)
    touched = [*map(walk.name_of, (*walk.reads(first), *first.outputs))]
    for name in touched:
        if name in filled:
            return f"Constant {filled[name]!r} is too large for {precision}; it is used by {where}. {remedy}"
        if name in typed.flushed and _is_lost(model, name, typed.flushed[name]):
            return f"Constant {name!r} has values too small for {precision}; it is used by {where}. {remedy}"
    largest = max((_largest(exact[name]) for name in map(walk.name_of, walk.reads(first)) if name in exact), default=0)
    source = f" It reads values of up to {largest:.3g}." if first in overflowing and largest else ""
    return f"The first to go wrong is {where}, whose result {wrong[faulty(first)[0]].text}.{source} {remedy}"


def _mask_fills(
    model: ir.Model, clamped: Collection[str], exact: tensors.Tensors, precision: Precision
) -> dict[str, str]:
    """The tensors that hold a clamped constant's huge values, each with that constant. A softmax heals them."""
    limit = float(ml_dtypes.finfo(precision.dtype).max)
    found = {name: name for name in clamped}
    for node in model.graph:
        constant = next((found[name] for name in map(walk.name_of, walk.reads(node)) if name in found), None)
        for name in map(walk.name_of, node.outputs):
            if constant and name in exact and _largest(exact[name]) > limit:
                found[name] = constant
    return found


def _largest(values: np.ndarray) -> float:
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))


def _is_lost(model: ir.Model, name: str, flushed: int) -> bool:
    """Large weights always have a few values that become zero, and lose nothing by it."""
    weight = model.graph.initializers.get(name)
    return weight is None or weight.const_value is None or 100 * flushed >= weight.const_value.size


def _error(rounded: np.ndarray, exact: np.ndarray) -> float:
    finite = np.isfinite(exact)
    wanted = exact[finite]
    return float(np.linalg.norm(tensors.wide(rounded)[finite] - wanted)) / max(float(np.linalg.norm(wanted)), 1e-150)


def _departure(rounded: np.ndarray, exact: np.ndarray, precision: Precision, filled: bool) -> _Departure | None:
    if rounded.shape != exact.shape:
        return _Departure("has another shape", math.inf)
    counted = np.isfinite(exact)
    if filled:
        counted &= np.abs(exact) <= float(ml_dtypes.finfo(precision.dtype).max)
    if not np.isfinite(rounded[counted]).all():
        text = f"is not finite where the oracle's reaches {_largest(exact[counted]):.3g}"
        return _Departure(text, math.inf, overflows=True)
    error = _error(rounded[counted], exact[counted])
    return _Departure(f"is off by {error:.2g} of its RMS", error) if error > CEILINGS[precision] else None
