"""The error budget of an int8 engine, from the scales of its calibration cache.

The float model is computed with each int8 tensor rounded to its levels, and each weight that meets one to the levels
of its channel. An engine that leaves some of them in float is more exact, and so is within the budget too.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from trtconform import ops, seeded
from trtconform._util import tensors
from trtconform.compare.budget import measure_budget
from trtconform.compare.expected import ExpectedOutput
from trtconform.compare.limits import QUANTIZED_CEILING
from trtconform.graph import walk
from trtconform.model.precision import Precision
from trtconform.model.summation import Summation
from trtconform.reference.oracle.evaluate import Evaluation, Oracle
from trtconform.target import inspector

_LEVELS = 127
_RUNS = 4
_JITTER = 0.01
"""In all runs but the first the scales differ by up to this share, so that the roundings fall otherwise."""
_BITS = 11
"""Those of fp16, in which the other layers may compute."""
_NOISE_OF_LEVELS = 1e-2
"""From this relative error on, the levels make the noise, and running sums in fp16 add nothing to speak of."""


def int8_tensors(model: ir.Model, scales: Mapping[str, float], layers: Sequence[inspector.Layer]) -> set[str]:
    """The tensors that may be in int8: those of the int8 `layers` or, if the inspector does not tell, all."""
    graph = model.graph
    known = scales.keys() & walk.defined(graph).keys()
    if not layers:
        return known - {walk.name_of(node.inputs[0]) for node in graph if node.op_type == "BatchNormalization"}
    found = set()
    for layer in layers:
        ports = (*layer.inputs, *layer.outputs)
        if any(port.precision == "int8" for port in ports):
            found |= {port.name for port in ports}
            if layer.computes and any(port.name not in known for port in ports):
                found |= _around(graph, layer)
    return found & known


def operands_of_products(model: ir.Model) -> set[str]:
    """The fewest tensors that are in int8 if all linear layers are."""
    return {walk.name_of(walk.reads(node)[0]) for node in model.graph if ops.of(node).linear_layer}


def _around(graph: ir.Graph, layer: inspector.Layer) -> set[str]:
    """What goes into and comes out of a layer's nodes, for tensors to which TensorRT has given names of its own."""
    nodes = [node for node in graph if node.name and (node.name in layer.nodes or node.name in layer.name)]
    read = {walk.name_of(value) for node in nodes for value in walk.reads(node)}
    return read ^ {walk.name_of(value) for node in nodes for value in walk.results(node)}


def expect_calibrated(
    model: ir.Model, inputs: tensors.Tensors, exact: Evaluation, scales: Mapping[str, float]
) -> dict[str, ExpectedOutput]:
    """The float outputs with their budgets. `scales` are those of the int8 tensors.

    An output is left out if the levels change its shape, or swamp it.
    """
    oracle = Oracle(model)
    runs = [oracle.evaluate(inputs, hook=_Rounding(scales, run)).values for run in range(_RUNS)]
    outputs = {}
    for value in model.graph.outputs:
        name = walk.name_of(value)
        values = tensors.to_host(exact.values[name])
        if not (tensors.is_float(values.dtype) and values.size) or any(run[name].shape != values.shape for run in runs):
            continue
        first, *repeats = (run[name] for run in runs)
        dtype = Precision.INT8.dtype
        budget = measure_budget(values, first, dtype, exact.summation, repeats=repeats, ceiling=QUANTIZED_CEILING)
        if budget.noise.relative > _NOISE_OF_LEVELS:
            budget = dataclasses.replace(budget, summation=Summation(), small=None, proportional=None)
        if not (budget.overflows or budget.chaotic):
            axes = walk.axis_names(value)
            outputs[name] = ExpectedOutput(shape=values.shape, dtype=dtype, axes=axes, values=values, budget=budget)
    return outputs


class _Rounding:
    """The oracle's hook for one run."""

    def __init__(self, scales: Mapping[str, float], run: int) -> None:
        draws = seeded.integers(f"calibrated/{run}", (len(scales) + 1,), 1 << 16) / (1 << 15) - 1
        *factors, self._weight_factor = 1 + _JITTER * draws * bool(run)
        self._scales = {name: scales[name] * factor for name, factor in zip(sorted(scales), factors, strict=True)}

    def __call__(
        self, node: ir.Node, inputs: Sequence[Any], compute: Callable[[Sequence[Any]], Sequence[Any]]
    ) -> Sequence[Any]:
        operands = list(inputs)
        for index, value in enumerate(node.inputs):
            if value is not None and value.is_graph_input():
                operands[index] = self._stored(value, operands[index])
        is_int8 = ops.of(node).product and _comes_from(node.inputs[0], self._scales)
        if is_int8 and node.inputs[1] is not None and ir.convenience.get_const_tensor(node.inputs[1]) is not None:
            operands[1] = self._weight(node, operands[1])
        results = compute(operands)
        if node.op_type == "Constant" or ops.of(node).measures:
            return results
        return [self._stored(value, result) for value, result in zip(walk.results(node), results, strict=False)]

    def _stored(self, value: ir.Value, array: Any) -> Any:
        if not isinstance(array, np.ndarray) or array.dtype != np.float64:
            return array
        if scale := self._scales.get(value.name or ""):
            return np.asarray(np.clip(np.rint(array / scale), -_LEVELS - 1, _LEVELS) * scale)
        fraction, exponent = np.frexp(array)
        rounded = np.ldexp(np.rint(fraction * 2**_BITS), exponent - _BITS)
        return np.asarray(np.where(array == np.rint(array), array, rounded))  # whole numbers may be sizes

    def _weight(self, node: ir.Node, weight: np.ndarray) -> np.ndarray:
        """A convolution has a scale for each filter. For a product this allows one scale for all."""
        axes = tuple(range(1, weight.ndim)) if node.op_type == "Conv" else None
        scale = np.abs(weight).max(axes, keepdims=True) / _LEVELS * self._weight_factor
        return np.rint(weight / np.where(scale > 0, scale, 1)) * scale


def _comes_from(value: ir.Value | None, names: Collection[str]) -> bool:
    node = value.producer() if value is not None else None
    if value is None or value.name in names:
        return value is not None
    return node is not None and ops.of(node).rearranges and _comes_from(node.inputs[0], names)
