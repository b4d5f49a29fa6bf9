"""Narrower profiles, which leave out the smallest sizes of a model's dynamic axes."""

import dataclasses
from collections.abc import Iterator

from trtconform.errors import InputError
from trtconform.sources.loaded_model import LoadedModel
from trtconform.sources.validation import validate_model
from trtconform.tools.fix.cures import NarrowerProfile


def narrower_profiles(model: LoadedModel) -> Iterator[NarrowerProfile]:
    """Each smallest size doubled, and then raised to the optimal one. Axes that may be 1, as a batch may, come last.

    Samples that the user gave are never left out.
    """
    spec = model.spec
    if len(model.ranges) != 1 or spec.samples or spec.decode:
        return
    (ranges,) = model.ranges
    tried: list[dict[str, list[int]]] = [{}]
    for least in (2, 1):
        for factor in (2, 1 << 30):
            raised = {
                name: [min(factor * low, optimal), optimal, high]
                for name, (low, optimal, high) in ranges.items()
                if least <= low < optimal
            }
            if raised in tried:
                continue
            tried.append(raised)
            profile = {name: list(own) for name, own in ranges.items()} | raised
            try:
                other = validate_model(dataclasses.replace(spec, profiles=(profile,), tokens=None))
            except InputError:  # the model does not run such sizes
                continue
            yield NarrowerProfile(other.case(), raised)
