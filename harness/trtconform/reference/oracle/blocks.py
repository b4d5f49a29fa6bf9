"""Which results the oracle computes in blocks.

A result that is far larger than what it is made from is not computed, but deferred. So is all that follows from it row
by row. The node that makes it small again, such as the product with the values, has it computed block by block.
"""

import math
from typing import Any

import numpy as np

from trtconform import ops
from trtconform._util import resources, tensors
from trtconform.ops.blocks import Compute, Deferred, Index, shape_in_blocks
from trtconform.ops.operands import Operands

_LEAST_GROWTH = 2


def in_blocks(operands: Operands, compute: Compute, limit: int) -> Deferred | None:
    """The node's result, if it is to be computed in blocks. `is_worth_deferring` says whether now or later."""
    info = ops.of(operands.node)
    inputs = operands.values
    follows = any(isinstance(source, Deferred) for source in inputs)
    if not follows and not info.expands:
        may_grow = (info.pointwise or info.product) and len(inputs) > 1
        if not may_grow or math.prod(map(_size, inputs)) <= limit:
            return None
    shape = shape_in_blocks(operands)
    if shape is None:
        return None
    result = Deferred(info, inputs, compute, shape, limit)
    return result if follows or is_worth_deferring(result) else None


def is_worth_deferring(result: Deferred) -> bool:
    """Whether a result is larger than a block, and much larger than all the tensors that it keeps alive."""
    if result.info.product and len(result.chain()) > 1:
        return False
    sources = [source for link in result.chain() for source in link.inputs if not isinstance(source, Deferred)]
    kept = sum({id(source): _size(source) for source in sources}.values())
    return result.size > max(result.limit, _LEAST_GROWTH * kept)


def whole(value: Any) -> Any:
    """`value`, computed if it is deferred. On the host, threads share the blocks."""
    if not isinstance(value, Deferred):
        return value
    first, *others = value.indices()
    block = value.block(first)
    xp = tensors.namespace(block)
    result = xp.empty(value.shape, dtype=block.dtype, device=block.device)
    result[first] = block

    def fill(index: Index) -> None:
        with np.errstate(all="ignore"):
            part = value.block(index)
        if tensors.is_torch(result) and not tensors.is_torch(part):  # a short last block may stay on the host
            part = xp.from_numpy(np.array(part))
        result[index] = part

    if tensors.is_torch(result):
        for index in others:
            fill(index)
    else:
        resources.in_threads(fill, others)
    return result


def _size(value: Any) -> int:
    return math.prod(getattr(value, "shape", ()))
