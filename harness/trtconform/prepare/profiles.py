"""The shapes and values that a case's engine is built for."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np

from trtconform._util import tensors
from trtconform.case import Case
from trtconform.errors import InputError
from trtconform.graph.input_axes import InputAxes
from trtconform.graph.signature import Profile, Shape, ShapeRange, Signature, ValueRange
from trtconform.prepare.sharding import interface

_LONGEST_SHAPE_INPUT = 64


def profiles_of(case: Case) -> Sequence[Profile]:
    """The case's own, or else those that span its samples."""
    if case.profiles or not case.samples:
        return case.profiles
    signature = Signature.of(interface(case))
    if not any(port.dynamic for port in signature.inputs.values()):
        return ()
    inputs = [signature.conform(sample.inputs) for sample in case.samples]
    return spanning(case, [tensors.shapes(arrays) for arrays in inputs])


def spanning(case: Case, runs: Sequence[Mapping[str, Shape]]) -> Sequence[Profile]:
    """One profile that covers the shapes of these runs; for a decoder, one for prefills and one for single tokens."""
    graph = interface(case)
    if of_decoder := InputAxes(graph).spanning(runs):
        return of_decoder
    dynamic = [name for name, port in Signature.of(graph).inputs.items() if port.dynamic]
    for name in dynamic:
        if len({len(shapes[name]) for shapes in runs}) > 1:
            raise InputError(
                f"the samples give input {name!r} different numbers of axes, and an engine takes one. Check them apart."
            )
    seen = {name: np.array([shapes[name] for shapes in runs]) for name in dynamic}
    return [{name: ShapeRange(shapes.min(0), shapes.max(0), shapes.max(0)) for name, shapes in seen.items()}]


def covers(profiles: Sequence[Profile], shapes: Mapping[str, Shape]) -> bool:
    """Whether an engine with these profiles takes these shapes."""
    return any(all(span.covers(shapes[name]) for name, span in profile.items()) for profile in profiles or [{}])


def value_ranges(case: Case) -> dict[str, ValueRange]:
    """For the small integer inputs, any of which TensorRT may take as a shape: the values that the samples span."""
    ranges = {}
    for name, port in Signature.of(case.graph).inputs.items():
        if port.dtype.kind != "i" or port.dynamic or math.prod(filter(None, port.shape or ())) > _LONGEST_SHAPE_INPUT:
            continue
        seen = [np.ravel(sample.inputs[name]) for sample in case.samples if name in sample.inputs]
        if len({values.shape for values in seen}) == 1:
            ranges[name] = (np.min(seen, 0).tolist(), seen[-1].tolist(), np.max(seen, 0).tolist())
    return ranges


def divisible(profile: Profile, split_axes: Mapping[str, int], ranks: int) -> Profile:
    """The part of a profile that can be split evenly over the ranks."""
    narrowed = dict(profile)
    for name in split_axes.keys() & profile.keys():
        axis = split_axes[name]
        low, best, high = (list(shape) for shape in dataclasses.astuple(profile[name]))
        low[axis] += -low[axis] % ranks
        high[axis] -= high[axis] % ranks
        if low[axis] > high[axis]:
            raise InputError(
                f"input {name!r} has no length from {profile[name].min[axis]} to {profile[name].max[axis]} that can "
                f"be split evenly over {ranks} ranks. Include a multiple of {ranks}."
            )
        best[axis] = max(low[axis], best[axis] - best[axis] % ranks)
        narrowed[name] = ShapeRange(tuple(low), tuple(best), tuple(high))
    return narrowed
