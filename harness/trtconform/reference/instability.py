"""Finding where a graph stops working in a precision."""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

import ml_dtypes
import numpy as np
import onnx_ir as ir

from trtconform import ops
from trtconform._util import tensors
from trtconform._util.percent import percent
from trtconform.compare.budget import Budget
from trtconform.compare.expected import ADVICE, OVERFLOWS
from trtconform.compare.limits import CEILINGS
from trtconform.graph import walk
from trtconform.graph.retype import Retyped
from trtconform.graph.signature import Signature
from trtconform.graph.types import HALF_TYPES, element_types, is_standard, numpy_type
from trtconform.model.precision import Precision
from trtconform.reference.divergence import Comparison, compare_tensors
from trtconform.reference.error_source import magnified_rounding

_DRIFT = 0.3
"""A smaller error, as a share of the RMS, is taken for roundings that have added up."""


class _Divergence(NamedTuple):
    text: str
    error: float
    overflows: bool = False


def symptom(budget: Budget, precision: Precision) -> str | None:
    """What is wrong with the rounded run itself, if its budget would be too wide to mean anything."""
    precision = precision.compute
    if budget.overflows:
        return _overflow(precision)
    error = budget.error_for_the_ceiling
    if error > (ceiling := CEILINGS[precision]) and not budget.ceiling:  # levels change in any precision
        return (
            f"the model loses too much accuracy in {precision}: rounding alone puts it {percent(error)} off, and the "
            f"limit is {percent(ceiling)}"
        )
    return None


def advice(precision: Precision) -> str:
    """The last line of the text on a model that does not work in a precision."""
    return f"{ADVICE}{remedy(precision)}"


def remedy(precision: Precision) -> str:
    """What to do about a model that does not work in a precision."""
    if precision == Precision.FP32:
        return "no precision is wider: end the graph where it is still stable, or give the output a tolerance"
    if precision == Precision.TF32:
        return "use fp32"
    if precision.quantized:
        return "name the sensitive nodes with --keep-fp32"
    return "add --keep-fp32 auto, or use a wider precision"


def explain(symptom: str, model: ir.Model, typed: Retyped, inputs: tensors.Tensors, precision: Precision) -> str:
    """A `symptom` with its `first_cause`. An overflow is named as one, also where later nodes make it finite again."""
    cause, overflows = first_cause(model, typed, inputs, precision)
    return f"{_overflow(precision) if overflows else symptom}.{cause}"


def _overflow(precision: Precision) -> str:
    return f"{OVERFLOWS} in {precision.compute}"


def first_cause(model: ir.Model, typed: Retyped, inputs: tensors.Tensors, precision: Precision) -> tuple[str, bool]:
    """The first input, constant or node at which the rounded run leaves the oracle, and what to do about it.

    Returns the text that follows a `symptom`, and whether it is of an overflow.
    """
    last_line = advice(precision)
    precision = precision.compute
    limit = float(ml_dtypes.finfo(precision.dtype).max)
    largest_value = f"{precision} ends at {_figure(limit)}"
    for name, values in Signature.of(typed.graph).conform(inputs).items():
        if tensors.is_float(values.dtype) and (np.isinf(values) & np.isfinite(inputs[name])).any():
            return f" Input {name!r} is too large: {largest_value}.{last_line}", True
    present = walk.defined(typed.graph.graph)
    floats = {value for value, dtype in element_types(model).items() if tensors.is_float(numpy_type(dtype))}
    nodes = [node for node in model.graph if node.op_type != "Constant" and not ops.of(node).containers]
    names = [
        walk.name_of(value) for node in nodes for value in node.outputs if value in floats and value.name in present
    ]
    compared = compare_tensors(model, typed.graph, inputs, precision, set(names))
    largest_of = {name: comparison.everywhere.largest for name, comparison in compared.items()}
    filled = _mask_fills(model, typed.clamped, largest_of, precision)
    wrong = {name: how for name in compared if (how := _divergence(compared[name], precision, name in filled))}

    # A divergence that later heals is not the cause.
    blamed = wrong.keys() & map(walk.name_of, model.graph.outputs)
    path = []
    for node in reversed(nodes):
        if not blamed.isdisjoint(value.name for value in node.outputs):
            path.append(node)
            blamed |= wrong.keys() & map(walk.name_of, walk.reads(node))
    if not path:
        returned = (filled[name] for name in map(walk.name_of, model.graph.outputs) if name in filled)
        if constant := next(returned, None):
            return f" Constant {constant!r} is too large for {precision}, and reaches an output.{last_line}", False
        return last_line, False

    def faulty(node: ir.Node) -> list[str]:
        return [name for name in map(walk.name_of, node.outputs) if name in wrong]

    # Roundings that have merely added up come second to an overflow.
    overflowing = [node for node in path if any(wrong[name].overflows for name in faulty(node))]
    first = path[-1]
    if overflowing and all(wrong[name].error < _DRIFT for name in faulty(first)):
        first = overflowing[-1]
    where = walk.describe(first)
    if constant := _unfit_constant(model, first, typed, filled, precision):
        return f" {constant}.{last_line}", False
    largest = max((largest_of.get(name, 0) for name in map(walk.name_of, walk.reads(first))), default=0)
    result = next(value for value in first.outputs if value.name in wrong)
    how = wrong[walk.name_of(result)]
    if first not in overflowing and (text := _earlier_source(model, typed, result, how, inputs, precision)):
        return f" {text}.{last_line}", False
    if first in overflowing and ops.of(first).pointwise and max(largest, largest_of[walk.name_of(result)]) < limit / 2:
        return f" It starts at {where}, which takes values that are too close to 0 for {precision}.{last_line}", True
    text = f" It starts at {where}, whose result {how.text}"
    if first in overflowing:
        text += f" from values of up to {_figure(largest)}" if largest else ""
        text += f", and {largest_value}"
    return f"{text}.{last_line}", first in overflowing


def _unfit_constant(
    model: ir.Model, node: ir.Node, typed: Retyped, filled: Mapping[str, str], precision: Precision
) -> str | None:
    """In words, a constant that the type cannot hold, and that `node` or a node of its subgraphs uses."""
    inner = [each for graph in walk.subgraphs(node) for each in walk.all_nodes(graph) if each.op_type != "Constant"]
    for user in (*inner, node):
        where = walk.describe(user)
        for name in map(walk.name_of, (*user.inputs, *user.outputs)):
            if name in filled:
                return f"Constant {filled[name]!r} is too large for {precision}; it is used by {where}"
            if name in typed.flushed and _is_lost(model, name, typed.flushed[name]):
                return f"Constant {name!r} has values too small for {precision}; it is used by {where}"
    return None


def _earlier_source(
    model: ir.Model, typed: Retyped, result: ir.Value, how: _Divergence, inputs: tensors.Tensors, precision: Precision
) -> str | None:
    """In words, the rounding that puts `result` so far off. None if its own node may make the error.

    Control flow and plugins have roundings of their own. The former may also take as long as the model for each tensor.
    """
    rounded = {value.name or "" for value, dtype in element_types(typed.graph).items() if dtype in HALF_TYPES}
    last = result.producer()
    if last is None or not rounded or ops.of(last).control_flow:
        return None
    found = magnified_rounding(model, result, how.error, inputs, precision, rounded)
    if found is None:
        grows = f"Earlier nodes make the error, and it grows until the result of {walk.describe(last)} {how.text}"
        return grows if is_standard(last) else None
    value, largest = found
    if value is result:
        return None
    node = value.producer()
    if node is not None and node.op_type != "Constant":
        subject = f"{walk.describe(node)}, whose result"
    else:
        subject = f"the {'input' if value.name in inputs else 'constant'} {value.name!r}, which"
    step = 2 ** math.floor(math.log2(largest)) * 2 * precision.roundoff
    return (
        f"It starts at {subject} reaches {_figure(largest)}, where the values of {precision} are {_figure(step)} "
        f"apart. The result of {walk.describe(last)} then {how.text}"
    )


def _figure(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= value < 1e9 else f"{value:.3g}"


def _mask_fills(
    model: ir.Model, clamped: Collection[str], largest_of: Mapping[str, float], precision: Precision
) -> dict[str, str]:
    """The tensors that hold a clamped constant's huge values, each with that constant. A softmax heals them."""
    limit = float(ml_dtypes.finfo(precision.dtype).max)
    found = {name: name for name in clamped}
    for node in model.graph:
        constant = next((found[name] for name in map(walk.name_of, walk.reads(node)) if name in found), None)
        for name in map(walk.name_of, node.outputs):
            if constant and largest_of.get(name, 0) > limit:
                found[name] = constant
    return found


def _is_lost(model: ir.Model, name: str, flushed: int) -> bool:
    """Large weights always have a few values that become zero, and lose nothing by it."""
    weight = model.graph.initializers.get(name)
    return weight is None or weight.const_value is None or 100 * flushed >= weight.const_value.size


def _divergence(comparison: Comparison, precision: Precision, filled: bool) -> _Divergence | None:
    if not comparison.same_shape:
        return _Divergence("has another shape", math.inf)
    difference = comparison.within_range if filled else comparison.everywhere
    if difference.overflows:
        return _Divergence(f"should reach {_figure(difference.largest)}", math.inf, overflows=True)
    error = difference.error
    return _Divergence(f"is {percent(error)} off", error) if error > CEILINGS[precision] else None
