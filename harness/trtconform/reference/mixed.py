"""What to expect of an engine whose layers each compute in the half type or in fp32, as TensorRT has chosen.

Mostly the graph that is all in the half type gives the budget: no mix is less exact. Where that graph overflows or
loses too much, a right engine has kept some layers in fp32, and the budget is that of such a mix.
"""

import dataclasses
import glob

from trtconform import ops
from trtconform._util import tensors
from trtconform._util.memo import per_object
from trtconform.case import Case
from trtconform.compare.budget import Budget
from trtconform.compare.expected import Expectation
from trtconform.graph import walk
from trtconform.graph.fp32_regions import float_ports
from trtconform.graph.sensitive import Reason, sensitive_nodes
from trtconform.graph.types import element_types, onnx_type
from trtconform.model.precision import Precision
from trtconform.reference.expectation import expect
from trtconform.reference.oracle.evaluate import evaluate
from trtconform.reference.ranges import RangeWatcher


def serves_a_mix(expectation: Expectation, case: Case) -> bool:
    """Whether what is expected of our own conversion, as in a golden, holds for every mix too."""
    precision = expectation.precision
    if precision.dtype.itemsize > 2 or case.reference:
        return True
    return not (expectation.unstable or _has_sensitive_nodes(case, precision))


def expect_mixed(case: Case, inputs: tensors.Tensors, precision: Precision, *, explain: bool = True) -> Expectation:
    """What to expect of the graph that is all in the half type, with the `mixed` expectation if that is unstable."""
    expectation = expect(case, inputs, precision, explain=explain, careful=False)
    if not expectation.unstable or precision.dtype.itemsize > 2 or case.reference:
        return expectation
    watcher = RangeWatcher()
    if precision.compute == Precision.FP16:
        evaluate(case.graph, inputs, hook=watcher)
    overflowing = frozenset(watcher.overflowing)
    ports = frozenset(float_ports(case.graph.graph))
    for kept in (overflowing, overflowing | ports) if overflowing or _has_sensitive_nodes(case, precision) else ():
        mixed = expect(_keeping(case, kept), inputs, precision, explain=False)
        if not mixed.unstable:
            return dataclasses.replace(expectation, mixed=_widened(mixed, precision.roundoff))
    nodes = list(walk.all_nodes(case.graph.graph))
    besides_products = overflowing | {walk.label(node) for node in nodes if not ops.of(node).tensor_cores}
    for kept in (besides_products, frozenset(map(walk.label, nodes))):
        mixed = expect(_keeping(case, kept | ports), inputs, precision, explain=False)
        if not mixed.unstable:  # an engine may lie anywhere between this mix and the ceiling
            return dataclasses.replace(expectation, mixed=_widened(mixed, precision.ceiling / 2))
    return expectation


@per_object
def _has_sensitive_nodes(case: Case, precision: Precision) -> bool:
    reasons = sensitive_nodes(case.graph, element_types(case.graph), onnx_type(precision.dtype)).values()
    return any(reason != Reason.SHAPES for reason in reasons)


@per_object
def _keeping(case: Case, labels: frozenset[str]) -> Case:
    return case.replace(keep_fp32=(*case.keep_fp32, *map(glob.escape, sorted(labels))))


def _widened(expectation: Expectation, relative_error: float) -> Expectation:
    outputs = {}
    for name, output in expectation.outputs.items():
        outputs[name] = dataclasses.replace(output, budget=output.budget and _scaled(output.budget, relative_error))
    return dataclasses.replace(expectation, outputs=outputs)


def _scaled(budget: Budget, relative_error: float) -> Budget:
    """With the noise of every value raised alike, until that of a typical one is `relative_error`."""
    factor = max(1.0, relative_error / budget.noise.relative)
    noise = dataclasses.replace(budget.noise, rows=budget.noise.rows * factor)
    small = budget.small and dataclasses.replace(budget.small, budget=_scaled(budget.small.budget, relative_error))
    elements = budget.elements and budget.elements.scaled(factor)
    return dataclasses.replace(budget, noise=noise, small=small, elements=elements).at_least(relative_error)
