"""How far an honest kernel may be from each exact value.

Every tensor has a noise beside its values: for each element, the RMS of its honest error. A node passes on the noise of
its inputs, and adds that of its own rounding. So a mask of -65,504 widens no budget but its own, and a comparison may
tip just where its operands are within their noise of each other.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from trtconform import seeded
from trtconform.compare.scan import as_rows
from trtconform.graph import walk
from trtconform.model.arithmetic import Arithmetic
from trtconform.reference.kernels.arrays import DeviceArray, as_array, is_array, is_representable
from trtconform.reference.kernels.estimates import REACH, UNKNOWN, Estimate, Unrounded, is_continuous
from trtconform.reference.kernels.operators import CONTROL_FLOW, FP32_ROUNDING, Operator, storage_of, underflow_of
from trtconform.reference.oracle.quantization import grid
from trtconform.reference.oracle.reductions import PRODUCTS, reduction_length

_TF32_ROUNDING = 2.0**-11  # the operands may be truncated
_TRUNCATION_PER_TERM = 2.0**-26  # tensor cores round their fp32 running sum toward zero
_TERMS_PER_INSTRUCTION = 16
_FAST_TANH = 2.0**-18  # the hardware's, which fp32 kernels use too
_FP16_ROUNDING = 2.0**-12
_QUANTIZED_SUM = 2.0**-11  # the running sum of an fp8 product has fewer bits than fp32
_DRAWS = 4


@dataclass(frozen=True)
class _Call:
    operator: Operator
    values: list[Any]
    noises: list[Any]
    results: Sequence[Any]
    arithmetic: Arithmetic
    tf32: bool
    unrounded: Unrounded | None
    """That of the first input."""

    @property
    def result(self) -> np.ndarray:
        return self.results[0]

    @property
    def rounding(self) -> float:
        return self.operator.rounding

    @property
    def noisy(self) -> list[int]:
        return [index for index, noise in enumerate(self.noises) if noise is not None]

    def noise(self, index: int) -> Any:
        return _zeros(self.values[index]) if self.noises[index] is None else self.noises[index]

    def replacing(self, changed: dict[int, Any]) -> Sequence[Any]:
        return self.operator(*(changed.get(index, value) for index, value in enumerate(self.values)))

    def terms(self) -> int:
        if self.operator.kind in CONTROL_FLOW:
            return self.operator.inner_terms
        return reduction_length(self.operator.node, self.values, self.result)


def estimate(operator: Operator, inputs: Sequence[Estimate], arithmetic: Arithmetic, *, tf32: bool) -> list[Estimate]:
    """A node's exact results, each with its noise."""
    values = [operand.values for operand in inputs]
    noises: list[Any]
    with np.errstate(all="ignore"):
        unrounded = inputs[0].unrounded if inputs else None
        sizes = _SIZES.get(operator.kind)
        noises = [None if index == sizes else operand.noise for index, operand in enumerate(inputs)]
        call = _Call(operator, values, noises, operator(*values), arithmetic, tf32, unrounded)
        if operator.kind == "QuantizeLinear" and call.result.size and is_continuous(values[0]):
            return [_quantized(call)]
        if operator.kind in SHAPE_ONLY or not any(map(_size, call.results)):
            noises = [None] * len(call.results)
        elif operator.kind in MOVES and operator.attributes.get("reduction", "none") == "none":
            noises = _moved(call)
        elif len(call.results) == 1 and (noise := _RULES.get(operator.kind, _no_rule)(call)) is not NotImplemented:
            noises = [_cleaned(noise, call.result)]
        else:
            noises = [_cleaned(noise, result) for noise, result in zip(_sampled(call), call.results, strict=True)]
    return [Estimate(*pair) for pair in zip(call.results, noises, strict=True)]


def _no_rule(call: _Call) -> Any:
    return NotImplemented


def _size(array: Any) -> int:
    return len(array) if isinstance(array, list) else np.size(array)


def _zeros(array: Any) -> Any:
    return [_zeros(item) for item in array] if isinstance(array, list) else np.zeros_like(array, np.float64)


def _wide(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float64, copy=False)


def _cleaned(noise: Any, result: np.ndarray) -> np.ndarray | None:
    """On a GPU nothing is looked at first, as that would wait for it."""
    on_gpu = isinstance(result, DeviceArray)
    if noise is None or (not on_gpu and not np.any(noise)):
        return None
    noise = np.fmin(np.broadcast_to(noise, result.shape), UNKNOWN)
    if on_gpu or (is_continuous(result) and not np.isfinite(result).all()):
        return as_array(np.where(np.isfinite(result), noise, 0.0))
    return np.asarray(noise)


def _stored(call: _Call, variance: Any, roundings: Any = 1.0) -> np.ndarray:
    """The noise of a result that has this variance before it is rounded."""
    own = roundings * np.square(call.rounding * call.result) + underflow_of(call.operator.dtypes[0]) ** 2
    return np.sqrt(variance + own)


def _stored_unless_exact(call: _Call, variance: Any, roundings: Any = 1.0) -> Any:
    """Masks and positions are whole numbers in a float type, and arithmetic on them is exact."""
    if not is_continuous(call.result):
        return np.sqrt(variance)
    noise = _stored(call, variance, roundings)
    if not isinstance(variance, DeviceArray) and np.all(variance):
        return noise
    fits = is_representable(call.result, storage_of(call.operator.dtypes[0]))
    return np.where(fits & (variance == 0), 0.0, noise)


def _moved(call: _Call) -> list[Any]:
    """The noise goes where the values go."""
    data = [index for index in MOVES[call.operator.kind] or range(len(call.values)) if index < len(call.values)]
    data = [index for index in data if call.values[index] is not None]
    if not call.noisy:
        return [None] * len(call.results)
    if call.operator.kind in RESHAPES and call.noises[0] is not None:
        return [call.noises[0] if isinstance(call.result, list) else call.noises[0].reshape(call.result.shape)]
    noises = list(call.replacing({index: call.noise(index) for index in data}))
    if call.operator.kind == "Pad" and call.operator.attributes.get("value"):
        noises[0] = noises[0] - call.replacing({0: _zeros(call.values[0])})[0]
    if set(call.noisy) <= set(data):
        return noises
    if call.operator.kind not in ("Gather", "GatherElements"):
        return [noise if isinstance(noise, list) else np.full(noise.shape, UNKNOWN) for noise in noises]
    table = _wide(call.values[0])
    axis = call.operator.attributes.get("axis", 0)
    tipping = call.noises[1] > 0
    if call.operator.kind == "Gather":
        tipping = tipping.reshape(tipping.shape + (1,) * (table.ndim - 1 - axis % table.ndim))
    return [_cleaned(noises[0] + tipping * np.ptp(table), call.result)]


def _sum(call: _Call) -> Any:
    """Adding an exact zero, as most of a mask is, rounds nothing."""
    exact = [values for values, noise in zip(call.values, call.noises, strict=True) if noise is None]
    roundings = exact[0] != 0 if len(exact) == 1 else 1.0
    return _stored_unless_exact(call, sum(np.square(call.noises[index]) for index in call.noisy), roundings)


def _sum_of_many(call: _Call) -> Any:
    terms = [np.square(call.noise(index)) + np.square(call.rounding * term) for index, term in enumerate(call.values)]
    return _stored(call, sum(terms)) if is_continuous(call.result) else NotImplemented


def _multiplication(call: _Call) -> Any:
    variance = sum(np.square(call.noises[index] * call.values[1 - index]) for index in call.noisy)
    if len(call.noisy) == 2:
        variance = variance + np.square(call.noises[0] * call.noises[1])
    return _stored_unless_exact(call, variance, 0.0 if _is_power_of_two(call, 1) else 1.0)


def _is_power_of_two(call: _Call, index: int) -> bool:
    """Whether an operand is one exact number, by which scaling rounds nothing."""
    operand = call.values[index]
    return call.noises[index] is None and operand.size == 1 and abs(math.frexp(float(operand.ravel()[0]))[0]) == 0.5


def _division(call: _Call) -> Any:
    if not is_continuous(call.result):
        return _discrete(call)
    divisor = np.abs(call.values[1])
    least = np.maximum(divisor - call.noise(1), 0)
    variance = (np.square(call.noise(0)) + np.square(call.noise(1) * call.result)) / np.square(least)
    return _stored(call, variance, 0 if _is_power_of_two(call, 1) else 2)


def _swings(call: _Call) -> list[np.ndarray]:
    """For each noisy input, how far the result moves when that input is off by as much as it may be."""
    exact = _wide(call.result)
    swings = []
    for index in call.noisy:
        if not is_continuous(call.values[index]):
            tips = call.noises[index] > 0
            if call.operator.kind.startswith(("Reduce", "Quantize")):
                tips = tips.any()
            swings.append(tips * (1.0 if call.result.dtype == bool else UNKNOWN))
            continue
        reach = REACH * call.noises[index]
        low, high = (_wide(call.replacing({index: call.values[index] + sign * reach})[0]) for sign in (-1, 1))
        swings.append(np.fmax(np.abs(low - exact), np.abs(high - exact)))
    return swings


def _passed_on(call: _Call) -> Any:
    return sum(np.square(swing / REACH) for swing in _swings(call))


def _selection(call: _Call) -> Any:
    """The result is one of the operands."""
    return np.sqrt(_passed_on(call)) if is_continuous(call.result) else _discrete(call)


def _discrete(call: _Call) -> Any:
    return sum(_swings(call))


def _function(call: _Call) -> Any:
    return _stored(call, _passed_on(call), 2) if is_continuous(call.result) else _discrete(call)


def _saturating(call: _Call) -> Any:
    """These are computed as a difference from 1, or from a fast tanh, so their error does not shrink with them."""
    return _stored(call, _passed_on(call) + max(call.rounding, _FAST_TANH) ** 2)


def _odd(call: _Call) -> Any:
    """These saturate too, but are small only near 0, where no kernel is coarser than fp16's own instruction."""
    return _stored(call, _passed_on(call) + max(min(call.rounding, _FP16_ROUNDING), _FAST_TANH) ** 2, 2)


def _gated(call: _Call) -> Any:
    """The input times a saturating function of it, which may be half of one plus a rounded erf or tanh."""
    return _stored(call, _passed_on(call) + np.square(max(call.rounding / 2, _FAST_TANH) * call.values[0]), 2)


def _wave(call: _Call) -> Any:
    reduction = FP32_ROUNDING * (4 + np.abs(call.values[0]))
    return _stored(call, np.square(np.minimum(call.noise(0), 1)) + np.square(reduction))


def _exponential(call: _Call) -> Any:
    exponent = np.nan_to_num(np.log(np.abs(call.result)), posinf=0, neginf=0)
    rounding = call.rounding if call.operator.kind == "Exp" else FP32_ROUNDING
    if not is_continuous(call.result):
        return _discrete(call)
    return _stored(call, _passed_on(call) + np.square(rounding * exponent * call.result), 2)


def _comparison(call: _Call) -> Any:
    if not call.noisy:
        return None
    reach = sum(call.noises[index] * (REACH if is_continuous(call.values[index]) else 1) for index in call.noisy)
    return ((reach > 0) & (np.abs(_wide(call.values[0]) - _wide(call.values[1])) <= reach)) * 1.0


def _cast(call: _Call) -> Any:
    if is_continuous(call.result):
        is_same = is_continuous(call.values[0]) and call.operator.input_rounding == call.rounding
        return _stored_unless_exact(call, np.square(call.noise(0)), 0.0 if is_same and call.noisy else 1.0)
    if call.noises[0] is None or not is_continuous(call.values[0]):
        return call.noises[0]
    if call.result.dtype == bool:
        return ((call.noises[0] > 0) & (np.abs(call.values[0]) <= REACH * call.noises[0])) * 1.0
    return _discrete(call)


def _where(call: _Call) -> Any:
    if not call.noisy:
        return None
    noise = np.where(call.values[0], call.noise(1), call.noise(2))
    if call.noises[0] is None:
        return noise
    other = np.abs(_wide(call.values[1]) - _wide(call.values[2])) + call.noise(1) + call.noise(2)
    return np.where(call.noises[0] > 0, other, noise)


def _dequantization(call: _Call) -> Any:
    if call.unrounded is None and call.noises[0] is None:
        return _stored(call, 0.0)
    tips = call.noises[0] if call.unrounded is None else _tips(call.unrounded)
    return _stored(call, np.square(call.replacing({0: tips} | _no_zero_point(call))[0]))


def _no_zero_point(call: _Call) -> dict[int, Any]:
    return {2: np.zeros(call.values[2].shape)} if len(call.values) > 2 and call.values[2] is not None else {}


def _tips(unrounded: Unrounded) -> Any:
    """The RMS by which a rounded value is off: its step times the root of its chance to tip, or more if it may skip."""
    distance = unrounded.margin() / np.maximum(unrounded.noise, 1e-30)
    chance = np.maximum(np.exp(-np.square(distance) / 2) / 2, (distance < REACH) * (1.1 / REACH) ** 2)
    skips = REACH * unrounded.noise > unrounded.step
    return np.sqrt(chance * np.square(unrounded.step) + skips * np.square(unrounded.noise))


def _quantized(call: _Call) -> Estimate:
    """The division by the scale is rounded, so even an exact input may tip."""
    x, scale = call.values[:2]
    zero = call.values[2] if len(call.values) > 2 else None
    attributes = call.operator.attributes
    scale, zero = grid(x.shape, scale, zero, attributes.get("axis", 1), attributes.get("block_size", 0))
    quotient = x / scale
    noise = np.hypot(call.noise(0) / scale, call.operator.input_rounding * quotient)
    unrounded = Unrounded.of(quotient + zero, np.fmin(np.abs(noise), UNKNOWN), call.result.dtype)
    reach = REACH * unrounded.noise
    tips = (reach >= unrounded.margin()) * unrounded.step * np.maximum(np.ceil(reach / unrounded.step), 1)
    return Estimate(call.result, tips, unrounded if attributes.get("saturate", 1) else None)


def _accumulation(call: _Call, terms: int) -> float:
    """The variance that the roundings of a running sum add, as a share of the sum of its terms' squares."""
    variance = FP32_ROUNDING**2 * terms / 2
    if call.arithmetic.fp16_accumulator and storage_of(call.operator.dtypes[0]) == np.float16:
        variance += call.rounding**2 * terms / _TERMS_PER_INSTRUCTION / 2
    return variance


def _shared_error(call: _Call) -> Any:
    """The relative error that all terms of a sum may have in common, which does not average out."""
    if call.noises[0] is None:
        return 0.0
    noise, size = (np.square(values).reshape(1, -1).sum(1).reshape(()) for values in (call.noises[0], call.values[0]))
    return np.fmin(np.sqrt(noise / size), 8 * call.rounding) / 2


def dequantizer_of(value: ir.Value | None) -> ir.Node | None:
    """The DequantizeLinear that makes a tensor, which may have been reshaped or transposed since."""
    node = value.producer() if value else None
    if node is not None and node.op_type in (*RESHAPES, "Transpose"):
        return dequantizer_of(node.inputs[0])
    return node if node is not None and node.op_type == "DequantizeLinear" else None


def _is_softmax(value: ir.Value | None) -> bool:
    node = value.producer() if value else None
    if node is not None and node.op_type in (*RESHAPES, "Cast", "Dropout", "Where"):
        return _is_softmax(node.inputs[2 if node.op_type == "Where" else 0])
    return node is not None and node.op_type == "Softmax"


def _product(call: _Call) -> Any:
    if not is_continuous(call.result) or (call.operator.kind == "Einsum" and len(call.values) != 2):
        return NotImplemented
    terms = call.terms()
    if call.operator.kind == "Conv":  # at each position of the filter, the channels are padded to whole instructions
        channels = call.values[1].shape[1]
        terms += terms // channels * (-channels % _TERMS_PER_INSTRUCTION)
    accumulation = _accumulation(call, terms)
    if call.tf32 and call.rounding == FP32_ROUNDING:
        accumulation += _TF32_ROUNDING**2
    if any(dequantizer_of(operand) is not None for operand in call.operator.inputs[:2]):
        accumulation += _QUANTIZED_SUM**2
    folding = call.rounding**2 if len(call.noisy) < 2 else 0  # a scale may be folded into the weights
    has_bias = len(call.values) > 2 and call.values[2] is not None

    def product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        no_bias = {2: _zeros(call.values[2])} if has_bias else {}
        return call.replacing({0: left, 1: right} | no_bias)[0] * call.operator.attributes.get("alpha", 1.0)

    left, right = np.square(call.values[0]), np.square(call.values[1])
    variance = product(np.square(call.noise(0)) + (folding + accumulation) * left, right)
    if call.noises[1] is not None:
        variance = variance + product(left + np.square(call.noise(0)), np.square(call.noises[1]))
    summed = call.result
    if _is_softmax(call.operator.inputs[0]):  # neighbouring values are alike, so a running sum can far exceed the last
        summed = np.abs(summed) + np.abs(product(call.values[0], np.abs(call.values[1]))) / 4
    if has_bias:
        bias = np.abs(call.values[2]) * abs(call.operator.attributes.get("beta", 1.0))
        axes = (1,) * (call.result.ndim - 2)
        variance = variance + np.square(call.noise(2)).reshape(bias.shape + axes)
        summed = np.abs(summed) + bias.reshape(bias.shape + axes)
    in_proportion = accumulation + _shared_error(call) ** 2
    if call.arithmetic.truncating_accumulator:
        in_proportion = in_proportion + (_TRUNCATION_PER_TERM * terms) ** 2
    return _stored(call, np.abs(variance) + in_proportion * np.square(summed))


def _reduction(call: _Call) -> Any:
    if not is_continuous(call.result):
        return NotImplemented
    terms = call.terms()
    accumulation = _accumulation(call, terms) + call.rounding**2
    variance = call.replacing({0: np.square(call.noise(0)) + accumulation * np.square(call.values[0])})[0]
    if call.operator.kind not in ("ReduceSum", "CumSum"):
        variance = variance / terms
    return _stored(call, variance + (accumulation + _shared_error(call) ** 2) * np.square(call.result))


def _softmax(call: _Call) -> Any:
    x = call.values[0]
    axis = call.operator.attributes.get("axis", -1 if call.operator.opset >= 13 else 1)
    if call.operator.opset < 13 and axis % x.ndim != x.ndim - 1:
        return NotImplemented
    distance = x - x.max(axis, keepdims=True)
    logarithm = distance - np.log(np.exp(distance).sum(axis, keepdims=True))
    own = np.sqrt(np.square(call.noise(0)) + np.square(call.rounding * np.nan_to_num(distance, neginf=0)))
    probability = np.exp(logarithm)

    def swing(noise: np.ndarray) -> np.ndarray:
        """That of a probability whose logarithm has this noise."""
        highest = np.exp(np.minimum(logarithm + REACH * noise, 0))
        return np.maximum(np.minimum(probability * noise, 1), (highest - probability) / REACH)

    numerator = swing(own)
    denominator = np.square(numerator).sum(axis, keepdims=True) + FP32_ROUNDING**2 * x.shape[axis] / 2
    if call.operator.kind == "LogSoftmax":
        return _stored(call, np.square(own) + denominator + call.rounding**2)
    return _stored(call, np.square(numerator) + np.square(probability) * denominator, 3)


def _normalization(call: _Call) -> Any:
    x, scale = call.values[:2]
    attributes = call.operator.attributes
    if call.operator.kind in ("LayerNormalization", "RMSNormalization"):
        groups = (-1, math.prod(x.shape[attributes.get("axis", -1) :]))
    else:
        groups = (len(x) * attributes.get("num_groups", x.shape[1]), -1)
        if scale.size != x.shape[1]:
            return NotImplemented
    per_channel = (-1, *[1] * (x.ndim - 2)) if groups[1] == -1 else scale.shape
    rows = x.reshape(groups)
    incoming = np.square(call.noise(0)).reshape(groups)
    width = rows.shape[1]
    mean = rows.mean(1, keepdims=True) * (call.operator.kind != "RMSNormalization")
    variance = np.square(rows - mean).mean(1, keepdims=True) + attributes.get("epsilon", 1e-5)
    squares = np.square(rows - mean) / variance
    summing = FP32_ROUNDING**2 * (1 + width / 32)
    shift = incoming.mean(1, keepdims=True) / width + (call.rounding**2 + summing) * np.square(mean)
    stretch = (squares * incoming).mean(1, keepdims=True) / width / variance
    stretch = stretch + summing * np.square(1 + np.square(mean) / variance)  # mean square less squared mean
    normalized = (incoming + shift) / variance + summing + squares * (stretch + 2 * call.rounding**2)
    total = normalized.reshape(x.shape) * np.square(scale).reshape(per_channel)
    total = total + squares.reshape(x.shape) * np.square(call.noise(1)).reshape(per_channel)
    if len(call.values) > 2 and call.noises[2] is not None:
        total = total + np.square(call.noises[2]).reshape(per_channel)
    return _stored(call, total)


def _batch_normalization(call: _Call) -> Any:
    if call.noisy not in ([], [0]):
        return NotImplemented
    x = call.values[0]
    scale, bias, mean, variance = (value.reshape(-1, *[1] * (x.ndim - 2)) for value in call.values[1:])
    gain = np.square(scale) / (variance + call.operator.attributes.get("epsilon", 1e-5))
    terms = 2 * gain * (np.square(x) + np.square(mean)) + np.square(bias)
    return _stored(call, gain * np.square(call.noise(0)) + call.rounding**2 * terms)


def _sampled(call: _Call) -> list[Any]:
    """For any operator: vary the inputs by their noise a few times, and see how far each row of a result moves."""
    floats = [index for index, value in enumerate(call.values) if is_continuous(value) and np.any(value % 1)]
    varied = {index: np.hypot(call.noise(index), call.rounding * call.values[index]) for index in floats[:1]}
    if call.operator.kind in PRODUCTS | CONTROL_FLOW:
        rounding = max(call.rounding, _TF32_ROUNDING * call.tf32)
        if call.operator.kind in CONTROL_FLOW:  # a running sum inside errs in proportion to its terms, which may cancel
            rounding = math.sqrt(rounding**2 + _accumulation(call, call.terms()))
        varied = {index: np.hypot(call.noise(index), rounding * call.values[index]) for index in floats}
    varied = {index: call.noises[index] for index in call.noisy} | varied
    if not all(is_continuous(call.values[index]) for index in varied):
        return [UNKNOWN if is_array(result) else None for result in call.results]
    draws = []
    for draw in range(_DRAWS if varied else 0):
        signs = {index: np.sign(seeded.normal(f"step/{draw}/{index}", noise.shape)) for index, noise in varied.items()}
        draws.append(call.replacing({index: call.values[index] + signs[index] * varied[index] for index in varied}))
    roundings = 4 + _accumulation(call, call.terms()) / call.rounding**2 + _inner_roundings(call)
    noises: list[Any] = []
    for index, result in enumerate(call.results):
        if not is_array(result) or not result.size:
            noises.append(None)
        elif not is_continuous(result) or any(draw[index].shape != result.shape for draw in draws):
            noises.append(UNKNOWN if call.noisy or call.operator.kind == "DynamicQuantizeLinear" else None)
        else:
            moved = sum((np.square(draw[index] - result) for draw in draws), _zeros(result)) / _DRAWS
            variance = _at_least_its_row(moved) + roundings * call.rounding**2 * _at_least_its_row(np.square(result))
            noises.append(np.sqrt(variance) + underflow_of(call.operator.dtypes[index]))
    return noises


def _inner_roundings(call: _Call) -> float:
    """Those that an operator makes on its way, beyond a few."""
    if call.operator.kind in CONTROL_FLOW:
        nodes = sum(len(list(walk.all_nodes(graph))) for graph in walk.subgraphs(call.operator.node))
        truncation = (_TRUNCATION_PER_TERM * call.terms() / call.rounding) ** 2 * call.arithmetic.truncating_accumulator
        if call.operator.kind == "If":
            return nodes + truncation
        first = call.values[0]
        trips = first.item() if call.operator.kind == "Loop" and first.dtype == np.int64 else 64
        return nodes * min(trips, 1024) + truncation
    if call.operator.kind in ("Resize", "GridSample", "RoiAlign", "DFT", "STFT"):  # positions are floats
        return (FP32_ROUNDING * max(call.values[0].shape) / call.rounding) ** 2
    return 0


def _at_least_its_row(squares: np.ndarray) -> np.ndarray:
    rows = as_rows(np.nan_to_num(squares, posinf=0))
    return np.maximum(rows, rows.mean(1, keepdims=True)).reshape(squares.shape)


SHAPE_ONLY = frozenset({"Shape", "Size", "Constant", "ConstantOfShape", "EyeLike", "SequenceLength"})
"""Their results do not depend on the values of a tensor."""
_SIZES = {"Reshape": 1, "Expand": 1, "Tile": 1, "Split": 1, "Resize": 3}
"""The input that gives only the shape of the result. If that tipped, the engine's tensor would have another shape."""
RESHAPES = frozenset({"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"})
MOVES: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(RESHAPES, (0,)),
    **dict.fromkeys(("Transpose", "Expand", "Tile", "Slice", "Split", "Trilu", "DepthToSpace", "SpaceToDepth"), (0,)),
    **dict.fromkeys(("Gather", "GatherElements", "GatherND", "Compress", "ReverseSequence"), (0,)),
    **dict.fromkeys(("SplitToSequence", "SequenceAt", "ConcatFromSequence"), (0,)),
    **dict.fromkeys(("Pad", "ScatterND", "ScatterElements"), (0, 2)),
    **dict.fromkeys(("Concat", "SequenceConstruct"), ()),
    "SequenceInsert": (0, 1),
}
"""The operators that only move values, and which inputs hold those. With none listed, all do."""

_RULES: dict[str, Callable[[_Call], Any]] = {
    kind: rule
    for rule, kinds in (
        (_sum, "Add Sub"),
        (_sum_of_many, "Sum Mean"),
        (_multiplication, "Mul"),
        (_division, "Div"),
        (_selection, "Neg Abs Relu Clip Max Min MaxPool GlobalMaxPool ReduceMax ReduceMin Dropout"),
        (_discrete, "Floor Ceil Round Sign ThresholdedRelu Not And Or Xor IsNaN IsInf"),
        (_function, "Sqrt Reciprocal LeakyRelu PRelu Tan Atan Asin Acos Sinh Cosh Asinh Acosh Atanh Softsign"),
        (_odd, "Tanh Erf"),
        (_saturating, "Sigmoid Log Softplus Elu Selu Celu HardSigmoid"),
        (_gated, "Gelu Swish Mish HardSwish"),
        (_wave, "Sin Cos"),
        (_exponential, "Exp Pow"),
        (_comparison, "Equal Less LessOrEqual Greater GreaterOrEqual"),
        (_cast, "Cast CastLike"),
        (_where, "Where"),
        (_dequantization, "DequantizeLinear"),
        (_product, "MatMul Gemm Conv ConvTranspose Einsum"),
        (_reduction, "ReduceSum ReduceMean CumSum AveragePool GlobalAveragePool"),
        (_softmax, "Softmax LogSoftmax"),
        (_normalization, "LayerNormalization RMSNormalization InstanceNormalization GroupNormalization"),
        (_batch_normalization, "BatchNormalization"),
    )
    for kind in kinds.split()
}
