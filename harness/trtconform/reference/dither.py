"""More samples of the baseline's error, for outputs too small to supply them."""

import math

import numpy as np

from trtconform import seeded, tensors
from trtconform.backends.base import Engine
from trtconform.precision import Precision

_SMALL_BELOW = 64
_RUNS = 7


def noise_of_small_outputs(
    baseline: Engine, inputs: tensors.Tensors, oracle: tensors.Tensors, precision: Precision
) -> dict[str, float]:
    """The baseline's error on a single number can be tiny by luck. Nudging the inputs makes the roundings fall anew."""
    small = [
        name
        for name, port in baseline.signature.outputs.items()
        if tensors.is_float(port.dtype) and 0 < math.prod(oracle[name].shape) < _SMALL_BELOW
    ]
    errors: dict[str, list[float]] = {name: [] for name in small}
    for run in range(_RUNS if small else 0):
        outputs = baseline.run(
            {name: _nudged(values, f"dither/{name}/{run}", precision) for name, values in inputs.items()}
        )
        for name in small:
            if outputs[name].shape == oracle[name].shape:
                with np.errstate(invalid="ignore"):
                    error = tensors.wide(outputs[name]) - tensors.to_host(oracle[name])
                errors[name].append(float(np.sqrt(np.mean(np.where(np.isfinite(error), error, 0) ** 2))))
    # The median, because a nudge may tip a comparison or a Floor; twice it, because it comes from so few runs.
    return {name: 2 * float(np.median(each)) for name, each in errors.items() if each}


def _nudged(values: np.ndarray, seed: str, precision: Precision) -> np.ndarray:
    """Whole numbers stay: they may be masks, counts or indices."""
    if not tensors.is_float(values.dtype):
        return values
    exact = tensors.wide(values)
    factor = 1 + seeded.normal(seed, values.shape).astype(np.float64) * precision.roundoff / 2
    return np.where(exact == np.round(exact), exact, exact * factor)
