"""PyTorch modules as the source of a graph. Only this file can be imported without torch."""

import sys
from typing import TYPE_CHECKING, TypeGuard

if TYPE_CHECKING:
    import torch


def is_module(source: object) -> "TypeGuard[torch.nn.Module]":
    """Whether it is a ``torch.nn.Module``. Whoever holds one has imported torch; another thread may be doing so."""
    return isinstance(source, getattr(sys.modules.get("torch.nn"), "Module", ()))
