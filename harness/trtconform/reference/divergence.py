"""Running the oracle and the rounded run side by side, and measuring each tensor while it exists."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from trtconform._util import tensors
from trtconform._util.tensors import Tensor
from trtconform.graph.runtime import in_supported_opset
from trtconform.graph.signature import Signature
from trtconform.graph.widen import emulate, emulation_inputs
from trtconform.model.precision import Precision
from trtconform.ops.blocks import Deferred, Index, blocks, part_of
from trtconform.reference.oracle import devices
from trtconform.reference.oracle.evaluate import Oracle
from trtconform.reference.oracle.interpreter import Program, Run


@dataclass
class Difference:
    """How far the rounded run is from the oracle, over some of a tensor's finite values."""

    largest: float = 0.0
    """The oracle's largest magnitude."""
    overflows: bool = False
    _error: float = 0.0
    _energy: float = 0.0

    @property
    def error(self) -> float:
        """The RMS error, as a share of the RMS."""
        return math.sqrt(self._error) / max(math.sqrt(self._energy), 1e-150)

    def add(self, rounded: Tensor, exact: Tensor, counted: Tensor) -> None:
        """Take in a block."""
        xp = tensors.namespace(exact)
        exact = xp.where(counted, exact, 0.0)
        rounded = xp.where(counted, rounded, 0.0)
        figures = [abs(exact).max(), abs(rounded).max(), ((rounded - exact) ** 2).sum(), (exact**2).sum()]
        largest, reached, error, energy = xp.stack(figures).tolist()
        self.largest = max(self.largest, largest)
        self.overflows |= not math.isfinite(reached)
        self._error += error
        self._energy += energy


@dataclass(frozen=True)
class Comparison:
    """One tensor of the rounded run beside the oracle's."""

    same_shape: bool
    everywhere: Difference
    within_range: Difference
    """Over the values that the precision's type can hold."""


def compare_tensors(
    model: ir.Model, typed: ir.Model, inputs: tensors.Tensors, precision: Precision, names: Collection[str]
) -> dict[str, Comparison]:
    """The comparison of each tensor of these names. `typed` is `model` in the precision."""
    oracle = Oracle(model)
    program = Program(in_supported_opset(emulate(typed, tf32=precision == Precision.TF32)), wide=False)
    feeds = emulation_inputs(Signature.of(typed).conform(inputs))
    limit = float(ml_dtypes.finfo(precision.dtype).max)

    def compare_all(device: devices.Device) -> dict[str, Comparison]:
        exact = (named for named in oracle.start(device).stream(oracle.signature.conform(inputs)) if named[0] in names)
        waiting: dict[str, Any] = {}
        found = {}
        for name, rounded in Run(program, device).stream(feeds):
            if name in names:
                while name not in waiting:
                    waiting.update([next(exact)])
                found[name] = _compare(rounded, waiting.pop(name), limit, device.block)
        return found

    with np.errstate(all="ignore"):
        return devices.compute(devices.choose(model, inputs), compare_all)


def _compare(rounded: Any, exact: Any, limit: float, block: int) -> Comparison:
    if isinstance(exact, list):  # a sequence that control flow has made
        return Comparison(True, Difference(), Difference())
    same_shape = tuple(rounded.shape) == tuple(exact.shape)
    everywhere = Difference()
    within_range = Difference()
    for ours, theirs in _in_blocks(rounded if same_shape else exact, exact, block):
        theirs = tensors.wide(theirs, ours if tensors.is_torch(ours) else theirs)
        ours = tensors.wide(ours, theirs)
        everywhere.add(ours, theirs, tensors.namespace(theirs).isfinite(theirs))
        within_range.add(ours, theirs, abs(theirs) <= limit)
    return Comparison(same_shape, everywhere, within_range)


def _in_blocks(first: Any, second: Any, block: int) -> Iterator[tuple[Tensor, Tensor]]:
    def part(tensor: Any, index: Index) -> Tensor:
        return tensor.block(index) if isinstance(tensor, Deferred) else part_of(tensor, index)

    if not math.prod(first.shape):
        return
    deferred = [tensor for tensor in (first, second) if isinstance(tensor, Deferred)]
    for index in deferred[0].indices() if deferred else blocks(tuple(first.shape) or (1,), block):
        yield part(first, index), part(second, index)
