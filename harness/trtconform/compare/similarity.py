"""How close two sets of values are, in the measures that are usual for models. All of them compute in float64."""

import math

import numpy as np

from trtconform._util import tensors


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """The RMS of the errors over the RMS of `expected`, where that is finite. Infinite if `actual` is not."""
    actual, expected = _where_finite(actual, expected)
    error = float(np.linalg.norm(actual - expected))
    size = float(np.linalg.norm(expected))
    if error == 0:
        return 0.0
    return error / size if size and math.isfinite(error) else math.inf


def cosine(actual: np.ndarray, expected: np.ndarray) -> float:
    """The cosine of the angle between all of `actual` and all of `expected`, where that is finite."""
    actual, expected = _where_finite(actual, expected)
    sizes = float(np.linalg.norm(actual)) * float(np.linalg.norm(expected))
    if not 0 < sizes < math.inf:
        return float(np.array_equal(actual, expected))
    return float(actual @ expected) / sizes


def same_top1(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """For each row of logits, whether `actual` picks one that is the largest in `expected`. A NaN picks none."""
    actual = tensors.wide(actual)
    expected = tensors.wide(expected)
    picked = np.take_along_axis(expected, actual.argmax(-1)[..., None], -1)[..., 0]
    return (picked == expected.max(-1)) & ~np.isnan(actual).any(-1)


def kl_divergence(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """For each row of logits, KL(softmax(expected) || softmax(actual)) in nats. Infinite for a row with a NaN."""
    with np.errstate(invalid="ignore"):
        wanted = _log_softmax(tensors.wide(expected))
        probabilities = np.exp(wanted)
        terms = probabilities * (wanted - _log_softmax(tensors.wide(actual)))
    divergence = np.where(probabilities == 0, 0.0, terms).sum(-1)
    return np.where(np.isnan(divergence), math.inf, np.maximum(divergence, 0.0))


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _where_finite(actual: np.ndarray, expected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    expected = tensors.wide(expected)
    finite = np.isfinite(expected)
    return tensors.wide(actual)[finite], expected[finite]
