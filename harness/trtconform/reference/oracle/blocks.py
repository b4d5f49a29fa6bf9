"""Attention that is spelled out, in blocks of queries.

A result that is far larger than what it is made from is not computed, but deferred. So is all that follows from it row
by row. The node that makes it small again, such as the product with the values, has it computed block by block.
"""

import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from trtconform._util import resources, tensors
from trtconform._util.tensors import Tensor
from trtconform.graph import walk
from trtconform.graph.signature import Shape

Index = tuple[slice, ...]
"""A block: a slice of every axis but the last."""
Compute = Callable[[Sequence[Any]], Sequence[Any]]

_POINTWISE = frozenset(
    {
        *("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Sum", "Clip", "Where", "Cast", "Identity"),
        *("Abs", "Neg", "Exp", "Log", "Sin", "Sqrt", "Tanh", "Sigmoid", "Relu", "Erf", "Reciprocal", "IsNaN", "IsInf"),
        *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "And", "Or", "Not"),
    }
)
_QUANTIZERS = frozenset({"QuantizeLinear", "DequantizeLinear"})
_ALONG_ROWS = frozenset({"Softmax", "LogSoftmax"})
_REDUCTIONS = frozenset({"ReduceSum", "ReduceMax"})
_REGROUPING = frozenset({"Reshape", "Unsqueeze"})
MATRIX_PRODUCTS = frozenset({"MatMul", "Einsum"})
_EINSUM_OF_MATRICES = re.compile(r"(?P<batch>[.\w]*)(?P<row>\w)(?P<sum>\w),(?P=batch)(\w)(\w)->(?P=batch)(?P=row)(\w)")
_GROWING = _POINTWISE | MATRIX_PRODUCTS | {"Expand"}
_LEAST_GROWTH = 2


def blocks(shape: Shape, limit: int, *, whole_batches: bool = False) -> Iterator[Index]:
    """Blocks of whole rows, of at most `limit` values where that can be. `whole_batches` splits only the rows."""
    size = shape[-1] * (math.prod(shape[:-2]) if whole_batches else 1)
    axes = []
    for position, length in enumerate(reversed(shape[:-1])):
        if position and whole_batches:
            axes.append([slice(None)])
            continue
        step = max(1, min(length, limit // max(1, size)))
        axes.append([slice(start, start + step) for start in range(0, length, step)])
        size *= max(1, length)
    return itertools.product(*reversed(axes))


def part_of(operand: Tensor, index: Index) -> Tensor:
    """What an operand that is broadcast gives to a block."""
    if operand is None or operand.ndim < 2:
        return operand
    return operand[_own(operand.shape, index)]


def _own(shape: Shape, index: Index) -> Index:
    padded = (slice(None),) * len(shape) + index
    return tuple(
        slice(None) if size == 1 else part for size, part in zip(shape[:-1], padded[1 - len(shape) :], strict=True)
    )


def product_shape(node: ir.Node, shapes: Sequence[Shape | None]) -> Shape | None:
    """That of a MatMul of matrices, or of an Einsum that is one, with or without a transposed second operand."""
    if len(shapes) != 2:
        return None
    first, second = (shape or () for shape in shapes)
    if min(len(first), len(second)) < 2:
        return None
    terms, columns = second[-2:]
    if node.op_type == "Einsum":
        match = _EINSUM_OF_MATRICES.fullmatch(walk.attributes(node)["equation"].replace(" ", ""))
        if not match:
            return None
        batch, row, summed, *own, column = match.groups()
        letters = batch.replace(".", "") + row + summed + column
        if len(set(letters)) < len(letters) or {*own} != {summed, column}:
            return None
        if own[0] == column:
            terms, columns = columns, terms
    return (*np.broadcast_shapes(first[:-2], second[:-2]), first[-2], columns) if first[-1] == terms else None


def keeps_rows_apart(node: ir.Node, shapes: Sequence[Shape | None]) -> bool:
    """Whether each row of the result needs only the same row of the inputs. A product needs all of its second."""
    if node.domain or not shapes or shapes[0] is None:
        return False
    if node.op_type in _QUANTIZERS:
        return all(math.prod(shape) == 1 for shape in shapes[1:] if shape is not None)
    if node.op_type in _ALONG_ROWS:
        older = node.graph is not None and node.graph.opset_imports.get("", 13) < 13
        return walk.attributes(node).get("axis", 1 if older else -1) in (-1, len(shapes[0]) - 1)
    if node.op_type in MATRIX_PRODUCTS:
        return product_shape(node, shapes) is not None
    return node.op_type in _POINTWISE


class Deferred:
    """A node's result that exists only a block at a time."""

    def __init__(self, node: ir.Node, inputs: Sequence[Any], compute: Compute, shape: Shape, limit: int) -> None:
        self.shape = shape
        self.ndim = len(shape)
        self._operator = node.op_type
        self._inputs = inputs
        self._compute = compute
        self._limit = limit
        sources = [source for source in inputs if isinstance(source, Deferred)]
        self._steps: list[Deferred] = list(dict.fromkeys(step for source in sources for step in source.steps()))

    def steps(self) -> list["Deferred"]:
        """In order, the deferred results that this one needs, and itself."""
        return [*self._steps, self]

    def indices(self) -> Iterator[Index]:
        """Its blocks."""
        regrouped = any(step._operator in _REGROUPING for step in self.steps())
        widest = max(step.shape[-1] for step in self.steps())
        return blocks((*self.shape[:-1], widest), self._limit, whole_batches=regrouped)

    def block(self, index: Index) -> Tensor:
        """One block. Each step's is dropped after its last use."""
        steps = self.steps()
        uses = Counter(source for step in steps for source in step._inputs if isinstance(source, Deferred))
        made: dict[Deferred, Tensor] = {}
        for step in steps:
            made[step] = step._one_block(index, made)
            for source in step._inputs:
                if isinstance(source, Deferred):
                    uses[source] -= 1
                    if not uses[source]:
                        del made[source]
        return made[self]

    def whole(self) -> Tensor:
        """All of it. On the host, threads share the blocks."""
        first, *others = self.indices()
        block = self.block(first)
        result = tensors.namespace(block).empty(self.shape, dtype=block.dtype, device=block.device)
        result[first] = block

        def fill(index: Index) -> None:
            with np.errstate(all="ignore"):
                result[index] = self.block(index)

        if tensors.is_torch(result):
            for index in others:
                fill(index)
        else:
            resources.in_threads(fill, others)
        return result

    def _one_block(self, index: Index, made: dict["Deferred", Tensor]) -> Tensor:
        parts = [made[source] if isinstance(source, Deferred) else part_of(source, index) for source in self._inputs]
        if self._operator in MATRIX_PRODUCTS:
            parts[1] = part_of(self._inputs[1], (*index[:-1], slice(None)))
        elif self._operator in _REGROUPING:
            return parts[0].reshape(*self.shape[:-2], *parts[0].shape[-2:])
        elif self._operator == "Expand":
            rows = [len(range(size)[part]) for size, part in zip(self.shape, _own(self.shape, index), strict=False)]
            return tensors.namespace(parts[0]).broadcast_to(parts[0], (*rows, self.shape[-1]))
        return self._compute(parts)[0]


def whole(value: Any) -> Any:
    """`value`, computed if it is deferred."""
    return value.whole() if isinstance(value, Deferred) else value


def in_blocks(node: ir.Node, inputs: Sequence[Any], compute: Compute, limit: int) -> Deferred | None:
    """The node's result, if it is to be computed in blocks. `is_worth_deferring` says whether now or later."""
    follows = any(isinstance(source, Deferred) for source in inputs)
    if not follows:
        if node.op_type not in _GROWING or len(inputs) < 2:
            return None
        if node.op_type != "Expand" and math.prod(_size(source) for source in inputs) <= limit:
            return None
    try:
        shape = _result_shape(node, inputs)
    except (ValueError, IndexError):  # computing the node says what is wrong
        return None
    if shape is None or len(shape) < 2 or not math.prod(shape):
        return None
    result = Deferred(node, inputs, compute, shape, limit)
    return result if follows or is_worth_deferring(result) else None


def is_worth_deferring(result: Deferred) -> bool:
    """Whether it is larger than a block, and much larger than all the tensors that it keeps alive."""
    if result._operator in MATRIX_PRODUCTS and result.steps()[:-1]:
        return False
    sources = [source for step in result.steps() for source in step._inputs if not isinstance(source, Deferred)]
    kept = sum({id(source): _size(source) for source in sources}.values())
    return math.prod(result.shape) > max(result._limit, _LEAST_GROWTH * kept)


def _size(value: Any) -> int:
    return math.prod(getattr(value, "shape", ()))


def _result_shape(node: ir.Node, inputs: Sequence[Any]) -> Shape | None:
    """None unless the node can be computed in blocks."""
    shapes = [tuple(source.shape) if hasattr(source, "shape") else None for source in inputs]
    first = shapes[0]
    if node.domain or first is None:
        return None
    if keeps_rows_apart(node, shapes):
        if node.op_type not in MATRIX_PRODUCTS:
            return np.broadcast_shapes(*(shape for shape in shapes if shape is not None))
        return None if isinstance(inputs[1], Deferred) else product_shape(node, shapes)
    if node.op_type not in {"Expand", *_REDUCTIONS, *_REGROUPING}:
        return None
    attributes = walk.attributes(node)
    numbers = inputs[1].tolist() if len(inputs) > 1 and inputs[1] is not None else attributes.get("axes", [])
    if node.op_type == "Expand":
        return np.broadcast_shapes(first, numbers)
    if node.op_type in _REDUCTIONS:
        return (*first[:-1], 1) if numbers in ([-1], [len(first) - 1]) and attributes.get("keepdims", 1) else None
    hollow = np.broadcast_to(False, first)
    if node.op_type == "Unsqueeze":
        shape = np.expand_dims(hollow, numbers).shape
    else:
        shape = hollow.reshape([size or first[axis] for axis, size in enumerate(numbers)]).shape
    return shape if shape[-2:] == first[-2:] else None
