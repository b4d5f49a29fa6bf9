"""What exporters say of a model's inputs in its metadata."""

import re
from collections.abc import Mapping
from typing import NamedTuple

_PICTURE_KEYS = ("imgsz", "img_size", "image_size", "input_size", "input_shape")
_RATE_KEYS = ("sample_rate", "sampling_rate")
_SIDES = range(8, 8193)
_RATES = range(1000, 384_001)


class Metadata(NamedTuple):
    """Each is None if the model does not say, or says what cannot be meant."""

    picture: tuple[int, int] | None
    """Its height and width."""
    stride: int | None
    """What a picture's sides are multiples of."""
    sample_rate: int | None

    @classmethod
    def of(cls, properties: Mapping[str, str]) -> "Metadata":
        """From a model's ``metadata_props``."""
        texts = {key.lower(): text for key, text in properties.items()}

        def numbers(keys: tuple[str, ...], allowed: range) -> list[int]:
            text = next((texts[key] for key in keys if key in texts), "")
            return [int(digits) for digits in re.findall(r"\d{1,9}", text) if int(digits) in allowed]

        sides = numbers(_PICTURE_KEYS, _SIDES)[-2:]
        return cls(
            picture=(sides[0], sides[-1]) if sides else None,
            stride=max(numbers(("stride",), range(1, 257)), default=None),
            sample_rate=max(numbers(_RATE_KEYS, _RATES), default=None),
        )
