"""A node with its inputs, as the rules for terms, rows and shortcuts see it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from trtconform._util import tensors
from trtconform.model.arithmetic import Arithmetic
from trtconform.ops.registry import of

Shape = tuple[int, ...]

LARGE_FROM = 1 << 16
"""Values. A product or a transposition of so many is faster in NumPy than in ONNX Runtime."""


class Operands(NamedTuple):
    """Of an input that is data, only a shortcut may read more than the shape."""

    node: ir.Node
    opset: int
    values: Sequence[Any]
    """None for an input that is left out."""
    result: Any = None
    """The first, for the rule of the terms."""

    @property
    def shape(self) -> Shape:
        """The shape of the first input."""
        return tuple(self.values[0].shape)

    @property
    def shapes(self) -> list[Shape]:
        """The shapes of the inputs that are given."""
        return [tuple(value.shape) for value in self.values if value is not None]

    def attribute(self, name: str, default: Any = None) -> Any:
        """The value of an attribute."""
        found = self.node.attributes.get(name)
        return default if found is None else found.value

    def integers(self) -> list[int]:
        """The axes or sizes in the second input. Older opsets have axes as an attribute."""
        if len(self.values) > 1 and self.values[1] is not None:
            return self.values[1].tolist()
        return list(self.attribute("axes", ()))

    def terms(self) -> int:
        """How many terms the node adds up for one result. Sums of integers do not count."""
        rule = of(self.node).terms
        if rule is None or not self.shape or not math.prod(self.shape):
            return 1
        first = self.values[0]
        if hasattr(first, "dtype") and tensors.dtype_of(first) != np.float64:  # deferred scores have no type
            return 1
        return rule(self)

    def padded_terms(self) -> int:
        """As `terms`, with each group of channels padded to whole instructions of the tensor cores."""
        terms = self.terms()
        rule = of(self.node).channels
        channels = rule(self) if rule else 0
        return terms + terms // channels * (-channels % Arithmetic.TERMS_PER_INSTRUCTION) if channels else terms


def broadcast_rows(operands: Operands) -> Shape:
    """The rule for the rows of a pointwise operator."""
    return np.broadcast_shapes(*operands.shapes)


def longest_axis(operands: Operands) -> int:
    """A bound on the terms of an operator that has several products inside."""
    return max(max(shape, default=1) for shape in operands.shapes)


def terms_per_result(operands: Operands) -> int:
    """The terms of an operator that sums each value into one result."""
    return math.prod(operands.shape) // max(1, math.prod(operands.result.shape))
