"""The memory that judging a sample takes, found before anything is run."""

import contextlib
import math
from collections.abc import Mapping
from weakref import WeakKeyDictionary

import onnx_ir as ir

from trtconform.backends import machine
from trtconform.errors import BuildError, InputError
from trtconform.graph import saving
from trtconform.graph.footprint import least_bytes
from trtconform.graph.signature import Shape
from trtconform.reference.oracle import cost, devices
from trtconform.reference.oracle.dry_run import DryRun, MetaTensor, NeedsValues

_SMALL_BELOW = 256 << 20
_BYTES_PER_VALUE = 8
_BYTES_PER_INPUT = 12
"""As it was given, and in float64."""
_BYTES_PER_OUTPUT = 24
"""The oracle's, and those of the fewest rounded runs."""
_BYTES_IN_THE_CPU_BACKEND = 8
"""A value in float32, and its rounded copy."""

_known: WeakKeyDictionary[ir.Model, dict[object, int]] = WeakKeyDictionary()


def is_small(model: ir.Model, shapes: Mapping[str, Shape]) -> bool:
    """Whether the whole model runs at these shapes in little time and memory."""
    return not cost.is_heavy(model, {}) and least_bytes(model, shapes) < _SMALL_BELOW


def needed(model: ir.Model, shapes: Mapping[str, Shape], *, builds: bool) -> int:
    """A lower estimate of the host's bytes. Without `builds`, the outputs were made elsewhere."""
    key = (tuple(shapes.items()), builds)
    known = _known.setdefault(model, {})
    if key not in known:
        known[key] = 0 if is_small(model, shapes) else _estimate(model, shapes, builds)
    return known[key]


def _estimate(model: ir.Model, shapes: Mapping[str, Shape], builds: bool) -> int:
    total = _BYTES_PER_INPUT * sum(map(math.prod, shapes.values()))
    if total >= 2**44:
        return total
    run = DryRun(model)
    inputs = {name: MetaTensor(tuple(shapes[name]), port.dtype) for name, port in run.signature.inputs.items()}
    with contextlib.suppress(NeedsValues, BuildError, InputError):  # what it has seen so far is still needed
        total += _BYTES_PER_OUTPUT * sum(map(math.prod, run.shapes(inputs).values()))
    oracle = _BYTES_PER_VALUE * run.most_alive
    if devices.uses_gpu() and oracle <= machine.gpu_memory():
        oracle = 0
    if not builds:
        return total + oracle
    if machine.gpus():  # the builder's copy of the weights, and the plan, in a half type
        return max(total + oracle, 4 * sum(tensor.size for _, tensor in saving.weights(model)))
    return total + max(oracle, _BYTES_IN_THE_CPU_BACKEND * run.largest_node)
