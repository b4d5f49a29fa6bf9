"""Remembering what was derived from an object, for as long as that object lives."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

F = TypeVar("F", bound=Callable[..., Any])

_ITSELF = object()
"""Stands for a result that is the object. Keeping that would keep the object alive."""


def per_object(function: F) -> F:
    """Cache `function` by the identity of its first argument, and by its other positional arguments."""
    known: WeakKeyDictionary[Any, dict[tuple, Any]] = WeakKeyDictionary()

    @functools.wraps(function)
    def cached(owner: Any, *arguments: Any) -> Any:
        results = known.setdefault(owner, {})
        if arguments not in results:
            result = function(owner, *arguments)
            results[arguments] = _ITSELF if result is owner else result
        return owner if results[arguments] is _ITSELF else results[arguments]

    return cast(F, cached)
