"""How TensorRT lays a tensor out in memory: padded, with vectors of channels, or with the channels last."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .tensors import Tensor, bits_of

_WIDTHS = {"two": 2, "four": 4, "eight": 8, "sixteen": 16, "thirty-two": 32}
_LINEAR = re.compile(r"row major linear|^row major \w+ format$|^\w*$", re.IGNORECASE)
_VECTORIZED = re.compile(r"([a-z-]+) wide channel vectorized row major", re.IGNORECASE)
_CHANNELS_LAST = re.compile(r"channel major|channel-last|\(kD?HWC", re.IGNORECASE)
_MULTIPLE = re.compile(r"(?:(?:channel|c) %|multiple of) (\d+)", re.IGNORECASE)


class Format(NamedTuple):
    """One of ``trt.TensorFormat``. The default is LINEAR."""

    width: int = 1
    """The channels are padded to a multiple of this."""
    channels_last: bool = False
    """True for HWC and its kin. Otherwise each pixel has a vector of `width` channels, as in CHW32."""
    spatial_axes: int = 2

    @classmethod
    def described_as(cls, text: str) -> Format | None:
        """From the words of the inspector or of ``get_tensor_format_desc``. None for DLA's, whose rows are padded."""
        axes = 3 if "3 spatial" in text else 2
        if "stride" in text.lower():
            return None
        if _LINEAR.search(text):
            return cls()
        vectorized = _VECTORIZED.match(text)
        if vectorized and vectorized[1].lower() in _WIDTHS:
            return cls(_WIDTHS[vectorized[1].lower()], False, axes)
        if not _CHANNELS_LAST.search(text):
            return None
        multiple = _MULTIPLE.search(text)
        return cls(int(multiple[1]) if multiple else 1, True, axes)

    @property
    def is_linear(self) -> bool:
        return self.width == 1 and not self.channels_last

    @property
    def name(self) -> str:
        """Its name in ``trt.TensorFormat``, if it has one: some formats exist only inside engines."""
        if self.is_linear:
            return "LINEAR"
        depth = "D" if self.spatial_axes == 3 else ""
        width = str(self.width) if self.width > 1 else ""
        return f"{depth}HWC{width}" if self.channels_last else f"C{depth}HW{width}"

    def stored_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of the memory of such a tensor, with its padding."""
        if self.is_linear:
            return tuple(shape)
        outer, channels, pixels = self._sizes(shape)
        vectors = -(-channels // self.width)
        if self.channels_last:
            return (outer, 1, pixels, vectors * self.width)
        return (outer, vectors, pixels, self.width)

    def pack(self, tensor: Tensor) -> np.ndarray:
        """The bytes of its memory. The padding is zero, as TensorRT requires."""
        if self.is_linear:
            return tensor.data
        outer, channels, pixels = self._sizes(tensor.shape)
        _, vectors, _, width = self.stored_shape(tensor.shape)
        values = tensor.data.view(_unsigned(tensor.kind)).reshape(outer, channels, pixels)
        padded = np.pad(values, ((0, 0), (0, vectors * width - channels), (0, 0)))
        return Tensor.of(padded.reshape(outer, vectors, width, pixels).swapaxes(2, 3)).data

    def unpack(self, kind: str, shape: Sequence[int], memory: np.ndarray) -> Tensor:
        """The reverse of `pack`."""
        if not self.is_linear:
            outer, vectors, pixels, width = stored = self.stored_shape(shape)
            values = memory.view(_unsigned(kind)).reshape(stored).swapaxes(2, 3).reshape(outer, vectors * width, pixels)
            memory = Tensor.of(values[:, : self._sizes(shape)[1]]).data
        return Tensor(kind, tuple(shape), memory)

    def _sizes(self, shape: Sequence[int]) -> tuple[int, int, int]:
        """The product of the axes before the channels, the channels, and the product of those after them."""
        sizes = [1] * (self.spatial_axes + 1 - len(shape)) + list(shape)
        at = len(sizes) - self.spatial_axes - 1
        return int(np.prod(sizes[:at])), sizes[at], int(np.prod(sizes[at + 1 :]))


LINEAR = Format()


def _unsigned(kind: str) -> str:
    return f"uint{bits_of(kind)}"
