"""Recognising a tensor of the single-device model, or a part of it, by a few sums. Names and layouts may differ."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from trtconform._util import tensors
from trtconform.errors import BuildError, InputError, RunError
from trtconform.graph import walk
from trtconform.parallel.placement import Shard
from trtconform.reference.oracle.evaluate import evaluate

_CLOSE = 1e-6
"""The share of a tensor's norm by which its sums may differ."""


@dataclass(frozen=True)
class Fingerprint:
    """A few sums of one tensor."""

    shape: tuple[int, ...]
    sums: np.ndarray
    """The number of its values, their sum and the sum of their squares. Those of parts add up, in any layout."""
    projection: float
    """A sum with a weight for each position. It depends on the order, and those of partial sums add up."""
    extremes: tuple[float, float]
    """Its least and its greatest value, which padding seldom changes."""
    chunks: list[np.ndarray]
    """For each axis, the `sums` of each rank's chunk."""


def measure(model: ir.Model, inputs: tensors.Tensors, ranks: int = 0) -> dict[str, Fingerprint]:
    """By name, the fingerprints of all floating-point tensors and weights, as far as the graph can run."""
    found: dict[str, Fingerprint] = {}

    def note(values: Sequence[ir.Value | None], arrays: Sequence[Any]) -> None:
        for value, array in zip(values, arrays, strict=False):
            if value and value.name not in found and hasattr(array, "shape"):
                array = tensors.to_host(array)
                if tensors.is_float(array.dtype) and array.size:
                    found[walk.name_of(value)] = _fingerprint(array, ranks)

    def hook(node: ir.Node, read: Sequence[Any], run: Callable[[Sequence[Any]], Sequence[Any]]) -> Sequence[Any]:
        note(node.inputs, read)
        results = run(read)
        note(walk.results(node), results)
        return results

    with contextlib.suppress(BuildError, InputError, RunError):
        evaluate(model, inputs, hook=hook)
    return found


def _fingerprint(array: np.ndarray, ranks: int) -> Fingerprint:
    values = np.nan_to_num(np.atleast_1d(array).astype(np.float64))
    values[np.abs(values) > 1e30] = 0  # a mask's fill would drown all else
    squares = np.square(values)
    chunks = []
    for axis, length in enumerate(array.shape if ranks else ()):
        others = tuple(other for other in range(array.ndim) if other != axis)
        rows = np.stack([np.full(length, values.size // length), values.sum(others), squares.sum(others)], axis=1)
        chunks.append(np.array([rows[slice(*Shard(axis).bounds(length, rank, ranks))].sum(0) for rank in range(ranks)]))
    projection = float(values.ravel() @ np.sin(np.arange(values.size, dtype=np.float64) ** 1.5 + 1))
    sums = np.array([values.size, values.sum(), squares.sum()])
    return Fingerprint(array.shape, sums, projection, (values.min(), values.max()), chunks)


@dataclass(frozen=True)
class Match:
    """What a rank's tensor is, in terms of the single-device model."""

    name: str
    """The name of that model's tensor."""
    share: int | None = None
    """Which of its equal chunks, if it is one."""
    split: bool = False
    partial: bool = False

    def __str__(self) -> str:
        if self.partial:
            return f"a partial sum of the model's {self.name!r}"
        if self.share is not None:
            return f"rank {self.share}'s share of the model's {self.name!r}"
        return f"a share of the model's {self.name!r}" if self.split else f"the whole of the model's {self.name!r}"


class Index:
    """The tensors of the single-device model, to be found by their sums."""

    def __init__(self, known: dict[str, Fingerprint]) -> None:
        self.known = known
        self._names = list(known)
        self._sums = np.array([fingerprint.sums for fingerprint in known.values()]).reshape(-1, 3)
        self._projections = np.array([fingerprint.projection for fingerprint in known.values()])
        self._extremes = np.array([fingerprint.extremes for fingerprint in known.values()]).reshape(-1, 2)
        chunks = [
            (Match(name, share, split=True), sums)
            for name, fingerprint in known.items()
            for along in fingerprint.chunks
            for share, sums in enumerate(along)
        ]
        self._chunks = [match for match, _ in chunks]
        self._chunk_sums = np.array([sums for _, sums in chunks]).reshape(-1, 3)

    def find(self, own: Fingerprint, on_all_ranks: Sequence[Fingerprint], name: str) -> Match | None:
        """A tensor of the same `name` is preferred. `on_all_ranks` is empty unless every rank has this tensor."""
        matches = [Match(self._names[at]) for at in _equal(self._sums, own.sums)]
        if not matches and on_all_ranks and all(other.shape == own.shape for other in on_all_ranks):
            total = sum(other.projection for other in on_all_ranks)
            close = np.abs(self._projections - total) <= _CLOSE * np.sqrt(self._sums[:, 2])
            names = [self._names[at] for at in np.flatnonzero(close)]
            matches = [Match(found, partial=True) for found in names if self.known[found].shape == own.shape]
        matches = matches or [self._chunks[at] for at in _equal(self._chunk_sums, own.sums)]
        if not matches and on_all_ranks:
            total_sums = np.sum([other.sums for other in on_all_ranks], axis=0)
            matches = [Match(self._names[at], split=True) for at in _equal(self._sums, total_sums)]
        matches = matches or [Match(found) for found in self._padded([own])]
        if not matches and on_all_ranks:
            matches = [Match(found, split=True) for found in self._padded(on_all_ranks)]
        return min(matches, key=lambda match: match.name != name, default=None)

    def _padded(self, parts: Sequence[Fingerprint]) -> list[str]:
        """The tensors that `parts` may make up together with some padding."""
        extremes = np.array([min(part.extremes[0] for part in parts), max(part.extremes[1] for part in parts)])
        excess = sum(part.sums[0] for part in parts) / self._sums[:, 0]
        same = np.isclose(self._extremes, extremes, _CLOSE, 0).all(axis=1)
        return [self._names[at] for at in np.flatnonzero(same & (excess > 1) & (excess < 2))]


def _equal(table: np.ndarray, sums: np.ndarray) -> np.ndarray:
    """The rows that have these sums."""
    limits = _CLOSE * np.array([0, np.sqrt(sums[2]), sums[2]])
    return np.flatnonzero((np.abs(table - sums) <= limits).all(axis=1))
