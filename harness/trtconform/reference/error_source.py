"""Finding the rounding that a node magnifies. That is where an error is made, and the node only where it shows."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from trtconform import ops
from trtconform._util import tensors
from trtconform.compare.similarity import relative_error
from trtconform.graph import walk
from trtconform.graph.extract import extract, inputs_of
from trtconform.graph.types import element_types
from trtconform.model.precision import Precision
from trtconform.reference.oracle.evaluate import Oracle, evaluate

_MOST_NODES = 12
_LEAST_SHARE = 1 / 3
"""Of the error that the rounded run has there."""


def magnified_rounding(
    model: ir.Model,
    result: ir.Value,
    error: float,
    inputs: tensors.Tensors,
    precision: Precision,
    rounded: Collection[str],
) -> tuple[ir.Value, float] | None:
    """The tensor whose rounding alone explains most of the `error` of `result`, and its largest magnitude.

    `rounded` are the names of the tensors that have the precision's type. It may be `result` itself. None if no single
    one near it does: the error then comes from further back.
    """
    nodes = _shortly_before(model.graph, result)
    ports = [walk.name_of(value) for value in inputs_of(nodes) if not value.is_initializer()]
    known = {**evaluate(model, inputs, also=[name for name in ports if name not in inputs]).values, **inputs}
    feeds = {name: known[name] for name in ports}
    oracle = Oracle(extract(model, nodes, [result], element_types(model)))
    name = walk.name_of(result)
    exact = tensors.to_host(oracle.evaluate(feeds).values[name])

    found = []
    for value in dict.fromkeys(value for node in nodes for value in walk.reads(node) if value.name in rounded):
        hook = _RoundingOne(walk.name_of(value), precision)
        changed = tensors.to_host(oracle.evaluate(feeds, hook=hook).values[name])
        effect = relative_error(changed, exact) if changed.shape == exact.shape else math.inf
        if effect >= _LEAST_SHARE * error:
            found.append((value.producer() is not None, effect, value, hook.largest))
    if not found:
        own = relative_error(tensors.wide(tensors.convert(exact, precision.dtype)), exact)
        return (result, float(np.abs(exact).max())) if own >= _LEAST_SHARE * error else None
    _, _, value, largest = max(found, key=lambda entry: entry[:2])  # a node before an input or a constant
    return value, largest


def _shortly_before(graph: ir.Graph, result: ir.Value) -> list[ir.Node]:
    """In order, the nearest nodes that lead to `result`, as far as the last products."""
    nodes = [result.producer()]
    for node in nodes:
        assert node is not None
        for source in node.predecessors():
            is_cheap = not (ops.of(source).tensor_cores or ops.of(source).control_flow or ops.of(source).containers)
            if is_cheap and source not in nodes and len(nodes) < _MOST_NODES:
                nodes.append(source)
    return [node for node in graph if node in nodes]


class _RoundingOne:
    """The oracle's hook that rounds one tensor."""

    def __init__(self, name: str, precision: Precision) -> None:
        self._name = name
        self._dtype = precision.dtype
        self.largest = 0.0

    def __call__(
        self, node: ir.Node, inputs: Sequence[Any], compute: Callable[[Sequence[Any]], Sequence[Any]]
    ) -> Sequence[Any]:
        operands = list(inputs)
        for index, value in enumerate(node.inputs):
            if walk.name_of(value) == self._name:
                exact = tensors.to_host(operands[index])
                self.largest = float(np.abs(exact).max(initial=0))
                operands[index] = np.asarray(tensors.wide(tensors.convert(exact, self._dtype)))
        return compute(operands)
