"""How far a model gets with inputs of some shapes, and which sizes meet at the node that stops it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from trtconform._util import tensors
from trtconform.errors import BuildError, InputError
from trtconform.graph import walk
from trtconform.ops.families.convolution import padding
from trtconform.reference.oracle.dry_run import DryRun, NeedsValues
from trtconform.reference.oracle.kernels import Kernel

_POOLS = ("AveragePool", "LpPool", "MaxPool")
_LONGEST_SHAPE = 8


class Reached(NamedTuple):
    """Where a dry run ended."""

    position: int
    """That of the last node that it began, among all. One more if it ran to the end."""
    numbers: list[int]
    """The sizes of that node's operands, and the values of those that may be shapes."""
    misfit: str | None
    """A pool whose window is larger than its input. ONNX Runtime computes something there, and TensorRT refuses."""


def has_pools(model: ir.Model) -> bool:
    """Whether the model can have a `Reached.misfit`."""
    return any(node.op_type in _POOLS for node in walk.all_nodes(model.graph))


def probe(model: ir.Model, inputs: tensors.Tensors) -> Reached:
    """Take the inputs through the model as far as a dry run gets."""
    run = _Probe(model)
    try:
        run.shapes(run.signature.conform(inputs))
    except (NeedsValues, BuildError, InputError, ValueError, IndexError):
        return Reached(run.position, _numbers(run.operands), run.misfit)
    return Reached(len(run.positions), [], None)


class _Probe(DryRun):
    def __init__(self, model: ir.Model) -> None:
        super().__init__(model)
        self.positions = {node: at for at, node in enumerate(self.program.model.graph.all_nodes())}
        self.position = 0
        self.operands: Sequence[Any] = ()
        self.misfit: str | None = None

    def compute(self, kernel: Kernel, inputs: Sequence[Any]) -> Sequence[Any]:
        self.position = self.positions[kernel.node]
        self.operands = inputs
        if kernel.node.op_type in _POOLS and not _fits(inputs[0].shape[2:], walk.attributes(kernel.node)):
            self.misfit = f"{walk.describe(kernel.node)}: its window is larger than its input, {list(inputs[0].shape)}"
            raise BuildError(self.misfit)
        return super().compute(kernel, inputs)


def _fits(sizes: Sequence[int], attributes: dict[str, Any]) -> bool:
    window = np.array(attributes["kernel_shape"])
    reach = (window - 1) * attributes.get("dilations", 1) + 1
    overhang = np.array(attributes.get("strides", 1)) - 1 if attributes.get("ceil_mode") else 0
    before, after = padding(sizes, window.tolist(), **attributes)
    return bool((before + sizes + after + overhang >= reach).all())


def _numbers(operands: Sequence[Any]) -> list[int]:
    numbers = []
    for operand in operands:
        shape = getattr(operand, "shape", ())
        if isinstance(operand, np.ndarray) and operand.dtype == np.int64 and operand.size <= _LONGEST_SHAPE:
            sizes = [int(size) for size in operand.flat if size > 0]
            numbers += [*sizes, math.prod(sizes), math.prod(getattr(operands[0], "shape", ()))]
        else:
            numbers += shape
    return numbers or [1]
