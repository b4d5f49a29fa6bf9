"""Matrix products, and what convolutions share with them."""

import functools
import math
import re
from typing import Any

import numpy as np
import onnx_ir as ir

from trtconform.ops.axes import CONTRACTED, Labels, Shapes, all_but, broadcast, operand
from trtconform.ops.estimates import is_continuous
from trtconform.ops.noise import Call, running_sum, shared_error, stored, zeros_like
from trtconform.ops.operands import LARGE_FROM, Operands, Shape
from trtconform.ops.registry import of, register

_EINSUM_OF_MATRICES = re.compile(r"(?P<batch>[.\w]*)(?P<row>\w)(?P<sum>\w),(?P=batch)(\w)(\w)->(?P=batch)(?P=row)(\w)")


def dequantizer_of(value: ir.Value | None) -> ir.Node | None:
    """The DequantizeLinear that makes a tensor, which may have been reshaped or transposed since."""
    node = value.producer() if value else None
    if node is not None and of(node).rearranges:
        return dequantizer_of(node.inputs[0])
    return node if node is not None and node.op_type == "DequantizeLinear" else None


def _is_softmax(value: ir.Value | None) -> bool:
    node = value.producer() if value else None
    if node is None:
        return False
    if node.op_type == "Where":
        return _is_softmax(node.inputs[2])
    if of(node).reshapes or of(node).casts or node.op_type == "Dropout":
        return _is_softmax(node.inputs[0])
    return node.op_type == "Softmax"


def of_product(call: Call) -> Any:
    """The rule for the noise of a product."""
    if not is_continuous(call.result):
        return NotImplemented
    terms = call.terms()
    arithmetic = call.arithmetic
    accumulation = running_sum(call, terms)
    if call.tf32 and call.rounding == arithmetic.FP32_NOISE:
        accumulation += arithmetic.TF32_NOISE**2
    if any(dequantizer_of(value) is not None for value in call.node.inputs[:2]):
        accumulation += arithmetic.quantized_sum_noise**2
    folding = call.rounding**2 if len(call.noisy) < 2 else 0  # a scale may be folded into the weights

    def product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        no_bias = {2: zeros_like(call.values[2])} if call.has_input(2) else {}
        return call.replacing({0: left, 1: right} | no_bias)[0] * call.attributes.get("alpha", 1.0)

    left, right = np.square(call.values[0]), np.square(call.values[1])
    variance = product(np.square(call.noise(0)) + (folding + accumulation) * left, right)
    if call.noises[1] is not None:
        variance = variance + product(left + np.square(call.noise(0)), np.square(call.noises[1]))
    summed = call.result
    if _is_softmax(call.node.inputs[0]):  # neighbouring values are alike, so a running sum can far exceed the last
        summed = np.abs(summed) + np.abs(product(call.values[0], np.abs(call.values[1]))) / 4
    if call.has_input(2):
        bias = np.abs(call.values[2]) * abs(call.attributes.get("beta", 1.0))
        axes = (1,) * (call.values[1].ndim - 2)  # those of a filter
        variance = variance + np.square(call.noise(2)).reshape(bias.shape + axes)
        summed = np.abs(summed) + bias.reshape(bias.shape + axes)
    in_proportion = accumulation + shared_error(call) ** 2 + arithmetic.shrinkage(terms) ** 2
    return stored(call, np.abs(variance) + in_proportion * np.square(summed))


def _matmul_large(operands: Operands) -> list[np.ndarray] | None:
    left, right = operands.values
    return [np.matmul(left, right)] if left.dtype.kind == "f" and left.size + right.size >= LARGE_FROM else None


def _matmul_rows(operands: Operands, *, transposed: bool = False) -> Shape | None:
    """Each row needs all of the second operand."""
    left, right = operands.shapes
    if min(len(left), len(right)) < 2:
        return None
    terms, columns = right[-2:]
    if transposed:
        terms, columns = columns, terms
    if left[-1] != terms:
        return None
    return (*np.broadcast_shapes(left[:-2], right[:-2]), left[-2], columns)


def _matmul_axes(node: ir.Node, shapes: Shapes) -> Labels:
    left, right = (shapes[value] for value in node.inputs)
    if len(left) < 2 or len(right) < 2:
        return Labels([], [])
    batch = all_but(len(shapes[node.outputs[0]]) - 2)
    operands = [broadcast((*batch, "rows", CONTRACTED), left), broadcast((*batch, CONTRACTED, "columns"), right)]
    return Labels(operands, [(*batch, "rows", "columns")])


def _gemm_terms(operands: Operands) -> int:
    return operands.shapes[1][-1 if operands.attribute("transB") else 0]


def _gemm_axes(node: ir.Node, shapes: Shapes) -> Labels:
    """From opset 29 on, the first operand may have any number of axes."""
    dims = len(shapes[node.inputs[0]])
    if dims < 2:
        return Labels([], [])
    batch = all_but(dims - 2)
    left = (CONTRACTED, "rows") if node.attributes.get_int("transA", 0) else ("rows", CONTRACTED)
    right = ("columns", CONTRACTED) if node.attributes.get_int("transB", 0) else (CONTRACTED, "columns")
    result = (*batch, "rows", "columns")
    return Labels([(*batch, *left), right, broadcast(result, shapes[operand(node, 2)])], [result])


def _equation(einsum: ir.Node) -> str:
    return einsum.attributes["equation"].as_string().replace(" ", "")


def _einsum_terms(operands: Operands) -> int:
    """Without an arrow, the labels that come more than once are summed."""
    given, arrow, kept = _equation(operands.node).partition("->")
    sizes: dict[str, int] = {}
    for labels, shape in zip(given.split(","), operands.shapes, strict=True):
        front, _, back = labels.partition("...")
        for label, size in (*zip(front, shape, strict=False), *zip(back[::-1], shape[::-1], strict=False)):
            sizes[label] = max(size, sizes.get(label, 1))
    if arrow:
        return math.prod(size for label, size in sizes.items() if label not in kept)
    return math.prod(size for label, size in sizes.items() if given.count(label) > 1)


def _einsum_rows(operands: Operands) -> Shape | None:
    """Only if it is a product of matrices, with or without a transposed second operand."""
    match = _EINSUM_OF_MATRICES.fullmatch(_equation(operands.node))
    if not match:
        return None
    batch, row, summed, *own, column = match.groups()
    letters = batch.replace(".", "") + row + summed + column
    if len(set(letters)) < len(letters) or {*own} != {summed, column}:
        return None
    return _matmul_rows(operands, transposed=own[0] == column)


def _einsum_axes(node: ir.Node, shapes: Shapes) -> Labels:
    given, arrow, result = _equation(node).partition("->")
    terms = given.split(",")
    if not arrow or any("." in term or len(set(term)) < len(term) for term in terms):
        return Labels([], [])
    return Labels([tuple(term) for term in terms], [tuple(result)])


product = functools.partial(register, product=True, tensor_cores=True, perturbed=(0,), noise=of_product)
product(
    "MatMul",
    linear_layer=True,
    proportional=True,
    shortcut=_matmul_large,
    terms=lambda operands: operands.shape[-1],
    axes=_matmul_axes,
    rows=_matmul_rows,
)
product("Gemm", linear_layer=True, terms=_gemm_terms, axes=_gemm_axes)
product(
    "Einsum",
    terms=_einsum_terms,
    noise=lambda call: of_product(call) if len(call.values) == 2 else NotImplemented,
    axes=_einsum_axes,
    rows=_einsum_rows,
)
