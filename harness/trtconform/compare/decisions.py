"""Outputs that follow from discrete decisions: of the results that rounding allows, the one that the engine took."""

import dataclasses
from collections.abc import Mapping

import numpy as np
import scipy

from trtconform._util import tensors
from trtconform.compare.expected import ExpectedOutput, Pool, Records, Ties
from trtconform.compare.scan import Noise, as_rows

_COMPARED_FIELDS = 32
_UNEQUAL = 20.0
"""The cost of an integer that differs. A float costs the logarithm of its squared error, in units of the noise."""
_FORBIDDEN = 1e9


def resolve(expected: Mapping[str, ExpectedOutput], outputs: tensors.Tensors) -> dict[str, ExpectedOutput]:
    """The expected outputs that a decision can change, each with the allowed values that are nearest to `outputs`."""
    open_outputs = {
        name: tensors.to_host(outputs[name])
        for name, output in expected.items()
        if name in outputs and (output.ties or output.alternatives or output.records)
    }
    numeric = {name: array for name, array in open_outputs.items() if array.dtype.kind not in "OSUMmc"}
    resolved = _match_records({name: expected[name] for name in numeric if expected[name].records}, numeric)
    for name, actual in numeric.items():
        output = expected[name]
        if actual.shape != output.shape or not actual.size:
            continue
        if output.ties:
            resolved[name] = dataclasses.replace(output, values=_forgive_ties(actual, output.values, output.ties))
        elif output.alternatives:
            allowed = np.concatenate([output.values[None], output.alternatives.values])
            values = _nearest(actual, allowed)
            if output.alternatives.between:
                values = np.where((allowed.min(0) <= actual) & (actual <= allowed.max(0)), actual, values)
            resolved[name] = dataclasses.replace(output, values=values.astype(allowed.dtype))
    return resolved


def _distances(actual: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        distances = np.abs(tensors.wide(actual) - tensors.wide(allowed))
    same = (actual == allowed) | ((actual != actual) & (allowed != allowed))
    return np.where(same, 0.0, np.nan_to_num(distances, nan=np.inf))


def _nearest(actual: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    """For each element, the nearest along the first axis of `allowed`."""
    return np.take_along_axis(allowed, _distances(actual, allowed).argmin(0)[None], 0)[0, ...]


def _forgive_ties(actual: np.ndarray, expected: np.ndarray, ties: Ties) -> np.ndarray:
    """`expected`, with the indices of `actual` wherever those are as good."""
    layout = list(ties.scores.shape)
    layout[ties.axis] = -1
    got, wanted = (tensors.convert(indices.reshape(layout), np.dtype(np.int64)) for indices in (actual, expected))
    valid = (got >= 0) & (got < ties.scores.shape[ties.axis])
    distinct = (np.diff(np.sort(got, ties.axis), axis=ties.axis) != 0).all(ties.axis, keepdims=True)
    both = np.where(valid, got, 0), wanted
    chosen, best = (np.take_along_axis(ties.scores, indices, ties.axis) for indices in both)
    margin = np.maximum(*(np.take_along_axis(ties.margins, indices, ties.axis) for indices in both))
    tied = (margin > 0) & (_distances(chosen, best) <= margin)
    return np.where(valid & distinct & tied, got, wanted).astype(expected.dtype).reshape(expected.shape)


def _match_records(expected: Mapping[str, ExpectedOutput], outputs: Mapping[str, np.ndarray]) -> dict:
    """All outputs get the same candidate in a slot, so a box cannot come with another's score."""
    records = {name: output.records for name, output in expected.items() if output.records}
    fitting = [name for name in records if records[name].fits(outputs[name].shape, expected[name].shape)]
    if not fitting:
        return {}
    pool = records[fitting[0]].pool
    actual = {name: records[name].split(outputs[name]) for name in fitting}
    slots = actual[fitting[0]].shape[1]
    actual = {name: array for name, array in actual.items() if array.shape[1] == slots}
    if not pool.required.sum(1).max() <= slots <= pool.required.shape[1]:
        return {}
    groups = np.arange(len(pool.required))
    chosen = np.array([_assign(pool, group, slots, actual, records) for group in groups.tolist()])
    resolved = {}
    for name, array in actual.items():
        shape = outputs[name].shape
        values = _nearest(array, records[name].values[:, groups[:, None], chosen])
        budget = expected[name].budget
        if budget and values.size:
            noise = noise_by_field(records[name], shape, budget.noise.relative)
            budget = dataclasses.replace(budget, noise=noise)
        resolved[name] = dataclasses.replace(
            expected[name],
            shape=shape,
            values=records[name].join(values, shape),
            budget=budget if values.size else None,
        )
    return resolved


def _assign(
    pool: Pool, group: int, slots: int, actual: Mapping[str, np.ndarray], records: Mapping[str, Records]
) -> np.ndarray:
    """For each slot of one group, a candidate of its own."""
    positions = np.arange(slots)[:, None]
    slot, candidate = np.nonzero((pool.earliest[group] <= positions) & (positions <= pool.latest[group]))
    misfit = 1e-6 * np.abs(slot - candidate)
    for name, array in actual.items():
        noise = records[name].noise
        for field in range(0, array.shape[2], max(1, array.shape[2] // _COMPARED_FIELDS)):
            distances = _distances(array[group, slot, field], records[name].values[:, group, candidate, field]).min(0)
            if noise is None:
                misfit += _UNEQUAL * (distances > 0)
            else:
                misfit += np.log1p((np.minimum(distances, 1e9 * noise[field]) / noise[field]) ** 2)
    cost = np.full((slots, pool.required.shape[1]), _FORBIDDEN)
    cost[slot, candidate] = misfit - 1e-3 * _FORBIDDEN * pool.required[group, candidate]
    chosen = scipy.optimize.linear_sum_assignment(cost)[1]
    return np.sort(chosen) if pool.in_order else chosen


def noise_by_field(records: Records, shape: tuple[int, ...], relative: float) -> Noise:
    """Noise that stays right however the records are ordered, for an output of this shape."""
    assert records.noise is not None
    fields = np.broadcast_to(records.noise, (len(records.pool.required), shape[records.axis], records.noise.size))
    elements = as_rows(records.join(fields, shape))
    rows = np.sqrt(np.mean(elements**2, 1))
    return Noise(rows, (elements / rows[:, None]).max(0), relative)
