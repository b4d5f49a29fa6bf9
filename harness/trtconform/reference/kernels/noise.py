"""A node's results with their noise: by its operator's rule, by moving the noise along, or else by sampling."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from trtconform import ops, seeded
from trtconform.compare.scan import as_rows
from trtconform.graph import walk
from trtconform.model.arithmetic import Arithmetic
from trtconform.ops.arrays import DeviceArray, as_array, is_array
from trtconform.ops.estimates import UNKNOWN, Estimate, is_continuous, underflow_of
from trtconform.ops.noise import Call, in_float64, running_sum, zeros_like
from trtconform.reference.kernels.operators import Operator

_DRAWS = 4


def estimate(operator: Operator, inputs: Sequence[Estimate], arithmetic: Arithmetic, *, tf32: bool) -> list[Estimate]:
    """A node's exact results, each with its noise."""
    values = [operand.values for operand in inputs]
    noises = [operand.noise for operand in inputs]
    sizes = operator.info.size_input
    if sizes is not None and sizes < len(noises):  # with other sizes, the engine's tensor would have another shape
        noises[sizes] = None
    with np.errstate(all="ignore"):
        call = Call(
            node=operator.node,
            opset=operator.opset,
            attributes=operator.attributes,
            compute=operator,
            dtype=operator.dtypes[0],
            rounding=operator.rounding,
            input_rounding=operator.input_rounding,
            values=values,
            noises=noises,
            unrounded=inputs[0].unrounded if inputs else None,
            results=operator(*values),
            arithmetic=arithmetic,
            tf32=tf32,
        )
        return _with_noise(operator, call)


def _with_noise(operator: Operator, call: Call) -> list[Estimate]:
    info = operator.info
    if info.ignores_values or not any(map(_size, call.results)):
        return list(map(Estimate, call.results))
    if info.moves and call.attributes.get("reduction", "none") == "none":
        return list(map(Estimate, call.results, _moved(info, call)))
    if info.noise and len(call.results) == 1:
        noise = info.noise(call)
        if isinstance(noise, Estimate):
            return [noise]
        if noise is not NotImplemented:
            return [_cleaned(call.result, noise)]
    return list(map(_cleaned, call.results, _sampled(operator, call)))


def _size(array: Any) -> int:
    return len(array) if isinstance(array, list) else np.size(array)


def _cleaned(result: np.ndarray, noise: Any) -> Estimate:
    """On a GPU nothing is looked at first, as that would wait for it."""
    on_gpu = isinstance(result, DeviceArray)
    if noise is None or (not on_gpu and not np.any(noise)):
        return Estimate(result)
    noise = np.fmin(np.broadcast_to(noise, result.shape), UNKNOWN)
    if on_gpu or (is_continuous(result) and not np.isfinite(result).all()):
        return Estimate(result, as_array(np.where(np.isfinite(result), noise, 0.0)))
    return Estimate(result, np.asarray(noise))


def _moved(info: ops.OpInfo, call: Call) -> list[Any]:
    """The noise goes where the values go."""
    if not call.noisy:
        return [None] * len(call.results)
    if info.reshapes and call.noises[0] is not None:
        return [call.noises[0] if isinstance(call.result, list) else call.noises[0].reshape(call.result.shape)]
    data = [index for index in range(len(call.values)) if index in info.moves and call.has_input(index)]
    noises = list(call.replacing({index: call.noise(index) for index in data}))
    if call.attributes.get("value"):  # what an old Pad fills with
        noises[0] = noises[0] - call.replacing({0: zeros_like(call.values[0])})[0]
    if set(call.noisy) <= set(data):
        return noises
    if not (info.indexes_axis and data == [0]):
        return [noise if isinstance(noise, list) else np.full(noise.shape, UNKNOWN) for noise in noises]
    table = in_float64(call.values[0])
    in_doubt = call.noises[1] > 0
    if call.node.op_type == "Gather":
        axes_behind = table.ndim - 1 - call.attributes.get("axis", 0) % table.ndim
        in_doubt = in_doubt.reshape(in_doubt.shape + (1,) * axes_behind)
    return [_cleaned(call.result, noises[0] + in_doubt * np.ptp(table)).noise]


def _sampled(operator: Operator, call: Call) -> list[Any]:
    """For any operator: vary the inputs by their noise a few times, and see how far each row of a result moves."""
    varied = _variations(operator, call)
    if not all(is_continuous(call.values[index]) for index in varied):
        return [UNKNOWN if is_array(result) else None for result in call.results]
    draws = []
    for draw in range(_DRAWS if varied else 0):
        signs = {index: np.sign(seeded.normal(f"step/{draw}/{index}", noise.shape)) for index, noise in varied.items()}
        draws.append(call.replacing({index: call.values[index] + signs[index] * varied[index] for index in varied}))
    roundings = 4 + running_sum(call, _terms(operator, call)) / call.rounding**2 + _inner_roundings(operator, call)
    noises: list[Any] = []
    for index, result in enumerate(call.results):
        if not is_array(result) or not result.size:
            noises.append(None)
        elif not is_continuous(result) or any(draw[index].shape != result.shape for draw in draws):
            noises.append(UNKNOWN if call.noisy or operator.kind == "DynamicQuantizeLinear" else None)
        else:
            moved = sum((np.square(draw[index] - result) for draw in draws), zeros_like(result)) / _DRAWS
            variance = _at_least_its_row(moved) + roundings * call.rounding**2 * _at_least_its_row(np.square(result))
            noises.append(np.sqrt(variance) + underflow_of(operator.dtypes[index]))
    return noises


def _variations(operator: Operator, call: Call) -> dict[int, Any]:
    """By input, how far to vary it: by its noise, and by a rounding if the operator is likely to round it."""
    floats = [index for index, value in enumerate(call.values) if is_continuous(value) and np.any(value % 1)]
    rounding = call.rounding
    if not (operator.info.tensor_cores or operator.info.control_flow):
        floats = floats[:1]
    elif call.tf32:
        rounding = max(rounding, call.arithmetic.TF32_NOISE)
    if operator.info.control_flow:  # a running sum inside errs in proportion to its terms, which may cancel
        rounding = math.sqrt(rounding**2 + running_sum(call, operator.inner_terms))
    varied = {index: call.noises[index] for index in call.noisy}
    for index in floats:
        varied[index] = np.hypot(call.noise(index), rounding * call.values[index])
    return varied


def _terms(operator: Operator, call: Call) -> int:
    return operator.inner_terms if operator.info.control_flow else call.terms()


def _inner_roundings(operator: Operator, call: Call) -> float:
    """The roundings that an operator makes on its way, beyond a few."""
    if operator.info.interpolates:
        return (call.arithmetic.FP32_NOISE * max(call.values[0].shape) / call.rounding) ** 2
    if not operator.info.control_flow:
        return 0
    nodes = sum(len(list(walk.all_nodes(graph))) for graph in walk.subgraphs(call.node))
    trips = 1 if operator.kind == "If" else 64
    if operator.kind == "Loop" and call.values[0].dtype == np.int64:
        trips = min(call.values[0].item(), 1024)
    return nodes * trips + (call.arithmetic.shrinkage(operator.inner_terms) / call.rounding) ** 2


def _at_least_its_row(squares: np.ndarray) -> np.ndarray:
    rows = as_rows(np.nan_to_num(squares, posinf=0))
    return np.maximum(rows, rows.mean(1, keepdims=True)).reshape(squares.shape)
