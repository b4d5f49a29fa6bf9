"""What is known of a plan's file without TensorRT."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ..errors import InputError

ALLOW_HOST_CODE = "TRTCONFORM_ALLOW_HOST_CODE"
"""The variable that lets a plan's host code run. It is the choice of whoever runs the plan, so no case file has it."""
_SUFFIXES = (".plan", ".engine", ".trt")


def is_plan(name: str) -> bool:
    """Whether a file is named as plans are."""
    return name.lower().endswith(_SUFFIXES)


def split(content: bytes | memoryview) -> tuple[dict[str, Any], memoryview]:
    """The metadata that stands before a plan, and the plan. Ultralytics writes a length of four bytes, then JSON."""
    whole = memoryview(content)
    end = 4 + int.from_bytes(whole[:4], "little")
    if end < len(whole) and bytes(whole[4:5]) == b"{":
        try:
            return json.loads(bytes(whole[4:end])), whole[end:]
        except (ValueError, RecursionError):
            pass
    return {}, whole


def joined(metadata: dict[str, Any], plan: bytes | memoryview) -> bytes:
    """The reverse of `split`."""
    text = json.dumps(metadata).encode()
    return len(text).to_bytes(4, "little") + text + bytes(plan)


def as_parsed(by_input: Mapping[str, Any], parsed: Collection[str]) -> dict[str, Any]:
    """The same entries, under the names of the `parsed` inputs. The parser calls one that is also an output ``__x``."""
    return {
        f"__{name}" if name not in parsed and f"__{name}" in parsed else name: entry for name, entry in by_input.items()
    }


def paired(role: str, of_model: Sequence[str], of_plan: Sequence[str]) -> dict[str, str]:
    """For each input or output of the model, the plan's. Those that were renamed are paired by their order."""
    renamed = [name for name in of_model if name not in of_plan]
    spare = [name for name in of_plan if name not in of_model]
    if len(renamed) != len(spare):
        raise InputError(
            f"the plan's {role}s are {list(of_plan)}, and the model's {list(of_model)}. Give its own model."
        )
    by_order = dict(zip(renamed, spare))
    return {name: by_order.get(name, name) for name in of_model}
