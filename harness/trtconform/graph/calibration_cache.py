"""TensorRT's calibration cache: a line that names the algorithm, then one scale for each tensor."""

import math
import struct
from pathlib import Path

from trtconform._util.files import read_text
from trtconform.errors import InputError

_MOST_BYTES = 64 << 20


def read(path: Path) -> str:
    """Its text, as TensorRT writes it."""
    lines = [line.strip() for line in read_text(path, _MOST_BYTES).splitlines() if line.strip()]
    text = "".join(f"{line}\n" for line in lines)
    try:
        if not (text.startswith("TRT-") and scales(text)):
            raise ValueError("it does not begin with TRT- and a version, or has no scales")
    except (ValueError, struct.error) as error:
        raise InputError(f"{path} is no calibration cache: {error}. Give the file of trtexec's --calib.") from None
    return text


def scales(text: str) -> dict[str, float]:
    """By tensor, the value of one int8 level. A scale is the bits of a float, in hexadecimal."""
    found = {}
    for line in text.splitlines()[1:]:
        name, _, bits = line.rpartition(":")
        (found[name],) = struct.unpack(">f", struct.pack(">I", int(bits, 16)))
    return {name: scale for name, scale in found.items() if 0 < scale < math.inf}
