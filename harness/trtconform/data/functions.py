"""Functions that a user names as ``FILE.py:FUNCTION``."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trtconform.errors import InputError
from trtconform.graph.pytorch import is_module
from trtconform.plugins.sources import resolve


def names_function(text: str) -> bool:
    """Whether a text is ``FILE.py:FUNCTION``, or a file of Python that lacks the name."""
    return bool(re.fullmatch(r".*\.py(:[\w.]*)?", text, re.IGNORECASE))


def find_function(text: str, purpose: str, folder: Path | None = None) -> Callable[..., Any]:
    """`purpose` says what it has to do, as in ``yields the inputs``."""
    found = resolve(text, folder)
    if not callable(found) or is_module(found):
        raise InputError(f"{text} is no function. Write FILE.py:FUNCTION, for one that {purpose}.")
    return found
