"""PyTorch modules as the source of a graph. Only this file can be imported without torch."""

import sys
from typing import TYPE_CHECKING, TypeGuard

if TYPE_CHECKING:
    import torch


def is_module(source: object) -> "TypeGuard[torch.nn.Module]":
    """Whether it is a ``torch.nn.Module``. Whoever holds one has imported torch."""
    return "torch" in sys.modules and isinstance(source, sys.modules["torch"].nn.Module)
