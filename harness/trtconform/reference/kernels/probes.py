"""Finding a node that is a little off, in a step whose noise is as large as the effect of that.

Rounding errors point in all directions, and a wrong scale in one. So each node of a step is given that fault in turn,
and the step's errors are projected on what this does to its result. The same finds a Q/DQ pair that was left out.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from trtconform import ops
from trtconform.compare.scan import as_rows
from trtconform.graph import walk
from trtconform.ops.arrays import fetched
from trtconform.ops.blocks import Compute
from trtconform.ops.estimates import Estimate, is_continuous
from trtconform.reference.kernels import blocks
from trtconform.reference.kernels.fit import Fit
from trtconform.reference.kernels.graph import KernelGraph
from trtconform.reference.kernels.operators import Operator

_GAIN = 0.05
"""By how much a node is scaled. A fault is reported from half of a probe's size on."""
_SYSTEMATIC = 0.25
"""In units of the noise, the RMS of the rounding errors that may all point one way, as a rounded scale's do."""
_STANDARD_ERRORS = 4.0
_DRAWS_IN_A_ROW = 8
_SAFE = 2.0
"""A value that is so many times its noise from the edge between two levels is all but sure of its level."""
_MOST_PROBED = 48
_NARROW = 1e-4
"""Nothing hides within a narrower relative limit."""

Lookup = Callable[[ir.Value | None], Estimate]


class Projection(NamedTuple):
    """How much of a change lies in a tensor's errors."""

    share: float
    """1 if the errors are that change and noise, and 0 if they have nothing to do with it."""
    effect: float
    """The RMS of the change, in units of the noise."""
    rest: float
    """The RMS of the other errors, in the same units."""
    rows: float
    """How many rows the change is spread over."""
    elements: float
    """And how many elements."""

    def usage(self, *, random: bool, by_row: bool) -> float:
        """Above 1 if the change is both too large for rounding and too clear for chance.

        No error of rounding can point the way of a `random` change. With `by_row`, a row's errors may share one cause.
        """
        draws = self.rows if by_row and not random else min(self.rows * _DRAWS_IN_A_ROW, self.elements)
        chance = _STANDARD_ERRORS * max(self.rest, _SYSTEMATIC) / math.sqrt(draws)
        limit = chance + _SYSTEMATIC / (4 if random else 1)
        return abs(self.share) * min(2.0, self.effect / limit)


class _Probe(NamedTuple):
    node: ir.Node
    result: Estimate
    """The node's result with the fault."""
    skipped: bool
    """Whether the fault is that a quantization is left out, and not a gain."""

    def describe(self, share: float) -> str:
        if self.skipped:
            return f"{walk.describe(self.node)} had other levels, or had been left out"
        return f"the result of {walk.describe(self.node)} were {1 + share * _GAIN:.3g} times what it should be"


def project(found: Fit, change: Any) -> Projection:
    """`change` is how the expected values of `found` would differ if some node were at fault."""
    with np.errstate(all="ignore"):
        direction = np.nan_to_num(change / found.noise, posinf=0, neginf=0)
        errors = np.nan_to_num(found.deviation / found.noise, posinf=0, neginf=0)
        products = (np.square(direction), direction * errors, np.square(errors), np.square(np.square(direction)))
        sums = [as_rows(product).sum(1) for product in products]
        energies, overlaps, squares, fourths = fetched(sums)
    energy = float(energies.sum())
    if not 1e-12 < energy < 1e100:
        return Projection(0.0, 0.0, 0.0, 1.0, 1.0)
    share = float(overlaps.sum()) / energy
    rest = math.sqrt(max(0.0, squares.sum() - share**2 * energy) / direction.size)
    rows = energy**2 / float(np.square(energies).sum())
    return Projection(share, math.sqrt(energy / direction.size), rest, rows, energy**2 / float(fourths.sum()))


def worst(
    graph: KernelGraph, nodes: Sequence[ir.Node], value: ir.Value, found: Fit, lookup: Lookup
) -> tuple[float, str]:
    """The usage of the probe that best fits the errors of `value`, which `nodes` make, and what that probe says.

    `lookup` gives the estimate of any tensor in the step.
    """
    infos = [ops.of(node) for node in nodes]
    branches = any(info.control_flow for info in infos)
    too_long = len(graph.arithmetic_nodes.intersection(nodes)) > _MOST_PROBED
    if too_long or branches or graph.selects or found.width < _NARROW or found.level <= _SYSTEMATIC:
        return 0.0, ""
    exact = blocks.whole(lookup(value)).values
    by_row = exact.size < 2 * _DRAWS_IN_A_ROW or any(info.couples for info in infos)
    usages = [(0.0, "")]
    for probe in _probes(graph, nodes, lookup):
        if probe.node is value.producer() and not probe.skipped and found.width < _GAIN / 4:
            continue  # the step's own limit is tighter
        changed = _propagated(graph, nodes, {probe.node.outputs[0]: probe.result}, lookup)
        if value in changed:
            with np.errstate(all="ignore"):
                projection = project(found, blocks.whole(changed[value]).values - exact)
            usages.append((projection.usage(random=probe.skipped, by_row=by_row), probe.describe(projection.share)))
    return max(usages)


def _probes(graph: KernelGraph, nodes: Sequence[ir.Node], lookup: Lookup) -> Iterator[_Probe]:
    for node in nodes:
        operator = graph.operators[node]
        if node in graph.arithmetic_nodes and operator.kind != "QuantizeLinear" and not _passes_on(node, nodes):
            yield _Probe(node, blocks.changed(lookup(node.outputs[0]), _scaled), skipped=False)
        if operator.kind == "DequantizeLinear" and (unrounded := (source := lookup(node.inputs[0])).unrounded):
            safe = unrounded.margin() > _SAFE * unrounded.noise
            levels = np.where(safe, unrounded.values, source.values.astype(np.float64))
            result = operator(levels, *(lookup(read).values for read in node.inputs[1:]))[0]
            yield _Probe(node, Estimate(result), skipped=True)


def _passes_on(node: ir.Node, step: Sequence[ir.Node]) -> bool:
    """Whether a gain in this node is the same as one in a later node, which is probed in its place."""
    users = [user for user, _ in node.outputs[0].uses() if user in step and user.op_type != "Shape"]
    if len(users) != 1:
        return False
    if ops.of(users[0]).rearranges:
        return _passes_on(users[0], step)
    return ops.of(users[0]).proportional


def _scaled(estimate: Estimate) -> Estimate:
    return Estimate(estimate.values * (1 + _GAIN)) if is_continuous(estimate.values) else estimate


def _propagated(
    graph: KernelGraph, nodes: Sequence[ir.Node], changed: dict[ir.Value, Estimate], lookup: Lookup
) -> dict[ir.Value, Estimate]:
    """Add the floats that follow from those which are `changed`. Indices and decisions stay as they were."""
    for node in nodes:
        operator = graph.operators[node]
        follows = not changed.keys().isdisjoint(graph.sources[node])
        if follows and (node in graph.float_nodes or operator.kind == "QuantizeLinear"):
            operands = [changed[read] if read in changed else lookup(read) for read in operator.inputs]
            changed.update(zip(operator.outputs, blocks.in_blocks(operator, operands, _values(operator)), strict=False))
    return changed


def _values(operator: Operator) -> Compute:
    def compute(inputs: Sequence[Estimate]) -> list[Estimate]:
        with np.errstate(all="ignore"):
            return [Estimate(result) for result in operator(*(operand.values for operand in inputs))]

    return compute
