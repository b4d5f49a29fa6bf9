"""What an engine gave over the steps of one decoding, put together as the outputs of one long prefill."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from trtconform._util import tensors
from trtconform.compare.expected import ExpectedOutput
from trtconform.graph.decoder import Decoder


class _Assembled(NamedTuple):
    values: np.ndarray
    written: np.ndarray
    """For each value, the last step that changed it. It has length 1 on all axes but that of the tokens."""


class Transcript:
    """Keeps each step's logits and the last cache. A cache's entry belongs to the last step that changed its bits.

    Args:
        decoder: The graph's.
        kept: False where the sequences are padding. What an engine gives there is not judged.
        expected: The outputs of the long prefill.
    """

    def __init__(self, decoder: Decoder, kept: np.ndarray, expected: Mapping[str, ExpectedOutput]) -> None:
        self._decoder = decoder
        self._kept = kept
        self._expected = expected
        self._pasts = {present: past for past, present in decoder.cache.items()}
        self._outputs: dict[str, _Assembled] = {}
        self.steps = 0

    def is_per_token(self, name: str) -> bool:
        """Whether an output has a row for each token. Some models give logits only for the last."""
        return self._past(name) is None and self._expected[name].shape[:2] == self._kept.shape

    @property
    def covers_every_step(self) -> bool:
        """Whether the long prefill has a value for all that the steps give."""
        return all(self._past(name) or self.is_per_token(name) for name in self._expected)

    def add(self, outputs: Mapping[str, np.ndarray]) -> None:
        """Those of the next step."""
        for name, values in outputs.items():
            before = self._outputs.get(name)
            axis = self._token_axis(name)
            written = np.full([size if at == axis else 1 for at, size in enumerate(values.shape)], self.steps)
            if before and self.is_per_token(name):
                values = np.concatenate([before.values, values], 1)
                written = np.concatenate([before.written, written], 1)
            elif before and axis is not None and before.values.shape[axis] <= values.shape[axis]:
                old = (*[slice(None)] * axis, slice(before.values.shape[axis]))
                changed = tensors.bits(values[old]) != tensors.bits(before.values)
                others = tuple(at for at in range(values.ndim) if at != axis)
                written[old] = np.where(changed.any(others, keepdims=True), self.steps, before.written)
            self._outputs[name] = _Assembled(values, written)
        self.steps += 1

    def until(self, step: int) -> dict[str, np.ndarray]:
        """All outputs, with the expected values in place of padding and of what later steps wrote."""
        return {name: self._until(name, step) for name in self._outputs}

    def _until(self, name: str, step: int) -> np.ndarray:
        values, written = self._outputs[name]
        expected = tensors.convert(tensors.to_host(self._expected[name].values), values.dtype)
        if values.shape != expected.shape:
            return values if self._past(name) or self.is_per_token(name) else expected
        return np.where((written <= step) & self._not_padding(name, values.shape), values, expected)

    def _not_padding(self, name: str, shape: tuple[int, ...]) -> np.ndarray | bool:
        axis = self._token_axis(name)
        batch, length = self._kept.shape
        if not axis or shape[0] != batch or shape[axis] < length:
            return True
        kept = np.pad(self._kept, [(0, 0), (0, shape[axis] - length)], constant_values=True)
        return np.expand_dims(kept, [at for at in range(1, len(shape)) if at != axis])

    def _past(self, name: str) -> str | None:
        return self._pasts.get(name) or self._pasts.get(name.rpartition("@rank")[0])

    def _token_axis(self, name: str) -> int | None:
        if past := self._past(name):
            return self._decoder.time_axis(past)
        return 1 if self.is_per_token(name) else None
