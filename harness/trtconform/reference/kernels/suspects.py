"""Whether a tensor that is outside its budget may be passed over, when a later one fits both with it and without."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from trtconform import seeded
from trtconform.reference.kernels.fit import RMS_LIMIT, Fit
from trtconform.reference.kernels.observed import Entry, ObservedTensors
from trtconform.reference.kernels.probes import Projection, project

_CORRECT = 1.4
"""A suspect's deviation is cancelled if it has no more effect than random errors of so many times its noise."""
_NEGLIGIBLE = 0.6
"""In units of the later tensor's noise, the effect up to which that tensor's fit does not bear it out."""
_DECISIVE = 6.0
"""In standard errors, the effect from which the later tensor shows all the same whether it was made from it."""
_MARGINAL = 1.5
"""The share of its budget up to which a suspect without effect is taken for rounding."""


@dataclass
class Suspect:
    """A tensor that was entered although it is outside its budget."""

    alike: bool
    """Whether it is too like the graph's tensor to be another."""
    begins: bool
    """Whether its kernel has a part in later nodes too."""
    support: int = 0
    """The number of right steps that followed from it."""


def are_harmless(
    suspects: Mapping[ir.Value, tuple[Suspect, Entry]], value: ir.Value, found: Fit, observed: ObservedTensors
) -> bool:
    """`observed` is without the suspects, and `found` is how the later tensor `value` fits there."""
    fits = {tensor: observed.fit(tensor, entry.array) for tensor, (_, entry) in suspects.items()}
    if not all(np.isfinite(own.usage) for own in fits.values()):
        return True
    undisturbed = _floats(observed, value)

    def effect(deviation_of: Callable[[Fit], Any]) -> Projection:
        trial = observed.without(list(suspects))
        for tensor, (_, entry) in suspects.items():
            array = np.asarray(observed.expect(tensor).values + deviation_of(fits[tensor]))
            trial.assume(tensor, dataclasses.replace(entry, array=array, noise=None))
        with np.errstate(all="ignore"):
            return project(found, _floats(trial, value) - undisturbed)

    actual = effect(lambda own: own.deviation)
    of_rounding = effect(lambda own: _CORRECT * own.noise * np.sign(seeded.normal("", own.noise.shape)))
    cancelled = actual.effect <= of_rounding.effect
    borne_out = [tensor for tensor, (suspect, _) in suspects.items() if suspect.support]
    is_float = observed.expect(value).unrounded is None
    is_shown = not cancelled and is_float and actual.effect * undisturbed.size**0.5 >= _DECISIVE
    if is_shown and not borne_out and abs(actual.share - 1) > 0.5:  # the later tensor was not made from them
        return True
    if not cancelled and (actual.effect > _NEGLIGIBLE or borne_out):
        return False
    return all(
        _is_explained(suspect, entry, fits[tensor], is_shown=is_shown)
        for tensor, (suspect, entry) in suspects.items()
        if suspect.alike
    )


def _is_explained(suspect: Suspect, entry: Entry, found: Fit, *, is_shown: bool) -> bool:
    """Whether a correct kernel may write this look-alike. One that a step has followed from was only diluted since."""
    if found.usage <= _MARGINAL:
        return not suspect.support
    return not is_shown and _is_a_stage(suspect, entry, found)


def _floats(observed: ObservedTensors, value: ir.Value) -> Any:
    expected = observed.expect(value)
    return expected.unrounded.values if expected.unrounded else expected.values.astype(np.float64)


def _is_a_stage(suspect: Suspect, entry: Entry, found: Fit) -> bool:
    """Whether a correct kernel has a reason to write it so: less its mean, without its bias, or normalized."""
    values = entry.array.astype(np.float64)
    is_normalized = suspect.begins and abs(np.square(values).mean() - 1) < 0.02
    return is_normalized or _is_an_offset(values, found)


def _is_an_offset(values: np.ndarray, found: Fit) -> bool:
    """Whether the deviation is the same along some axis, and no gain explains it better."""
    deviation = found.deviation
    with np.errstate(all="ignore"):
        gain = (deviation * values).sum() / np.square(values).sum()
        but_for_a_gain = np.linalg.norm((deviation - gain * values).ravel())
    allowed = np.fmin(_MARGINAL * RMS_LIMIT * np.linalg.norm(found.noise.ravel()), but_for_a_gain)
    return any(
        np.linalg.norm((deviation - deviation.mean(axis, keepdims=True)).ravel()) <= allowed * (1 - 1 / length) ** 0.5
        for axis, length in enumerate(deviation.shape)
        if length > 1
    )
