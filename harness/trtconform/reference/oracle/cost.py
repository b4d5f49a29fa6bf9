"""A rough forecast of how long a sample's reference takes: the oracle and the rounded runs together.

It decides only where the reference is computed, and whether that is worth keeping. docs/evidence/speed.md has the
measurements behind the figures.
"""

import math

import onnx_ir as ir

from trtconform._util import resources, tensors
from trtconform.graph import saving
from trtconform.graph.footprint import Work, work_of

HEAVY_FROM = 1 << 22
"""Values, of weights and inputs together."""
_LONG_FROM = 0.5

# Seconds on one core.
_HOST_PER_NODE = 2e-3
_HOST_PER_VALUE = 6e-8
_HOST_PER_MULTIPLY_ADD = 4e-10
_GPU_PER_NODE = 5e-3
GPU_START = 4.0
"""Importing torch, and its first kernels."""
_FLOAT64_PASSES = 3
"""The oracle, and a kernel's result and its noise. The rounded runs are in float32."""


def is_heavy(model: ir.Model, inputs: tensors.Tensors) -> bool:
    """Whether its weights and inputs alone make evaluating the model real work."""
    values = sum(tensor.size for _, tensor in saving.weights(model))
    values += sum(map(math.prod, _shapes(inputs).values()))
    return values >= HEAVY_FROM


def is_long(model: ir.Model, inputs: tensors.Tensors) -> bool:
    """Whether one core would take long enough for a user to wait."""
    return host_seconds(work_of(model, _shapes(inputs)), cores=1) >= _LONG_FROM


def host_seconds(work: Work, cores: int) -> float:
    """Products use all cores. The rest is bound by memory, and gains less from them."""
    products = _HOST_PER_MULTIPLY_ADD * work.multiply_adds / cores
    return _HOST_PER_NODE * work.nodes + _HOST_PER_VALUE * work.values / math.sqrt(cores) + products


def gpu_seconds(work: Work, float64_rate: float) -> float:
    """Launching the nodes from Python, and the products in float64."""
    return _GPU_PER_NODE * work.nodes + _FLOAT64_PASSES * work.multiply_adds / float64_rate


def seconds_saved(model: ir.Model, inputs: tensors.Tensors, float64_rate: float) -> float:
    """By a GPU that has been started, and does so many multiply-adds a second in float64. It may be negative.

    A heavy model always gains: the GPU keeps the weights that the host widens in each run.
    """
    cores = resources.threads()
    has_faster_products = _FLOAT64_PASSES / float64_rate < _HOST_PER_MULTIPLY_ADD / cores
    if has_faster_products and is_heavy(model, inputs):
        return math.inf
    work = work_of(model, _shapes(inputs))
    return host_seconds(work, cores) - gpu_seconds(work, float64_rate)


def _shapes(inputs: tensors.Tensors) -> dict[str, tuple[int, ...]]:
    """An input that is a sequence has none."""
    return {name: tuple(array.shape) for name, array in inputs.items() if hasattr(array, "shape")}
