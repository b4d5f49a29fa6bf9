"""Computing a plugin's node by its reference function."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from trtconform._util import tensors
from trtconform.errors import InputError, TrtconformError
from trtconform.plugins.plugin import Plugin


def compute(
    plugin: Plugin,
    inputs: Sequence[Any],
    fields: Mapping[str, Any],
    rounding: np.dtype | None = None,
    *,
    count: int | None = None,
) -> list[np.ndarray]:
    """A function that has a parameter ``rounded`` is given one that rounds a step's result to `rounding`."""

    def rounded(values: np.ndarray) -> np.ndarray:
        return values if rounding is None else tensors.convert(values, rounding).astype(values.dtype)

    assert plugin.reference is not None
    copies = [None if each is None else each.copy() for each in inputs]  # it may work in place, as its plugin does
    results = _call(plugin, plugin.reference, copies, fields, rounded=rounded)
    arrays = [tensors.to_host(each) for each in (results if isinstance(results, tuple | list) else [results])]
    if any(each.dtype.kind in "OSU" for each in arrays):
        raise InputError(f"the reference of {plugin.identity} returned {results!r:.80}. Return an array, or a tuple.")
    if count not in (None, len(arrays)):
        raise InputError(f"the reference of {plugin.identity} gives {len(arrays)} outputs, and its node has {count}.")
    return arrays


def terms(plugin: Plugin, inputs: Sequence[Any], fields: Mapping[str, Any]) -> int:
    """How many terms the plugin adds up for one result."""
    return max(1, int(_call(plugin, plugin.terms, inputs, fields))) if plugin.terms else 1


def with_fields(plugin: Plugin, fields: Mapping[str, Any]) -> Plugin:
    """A plugin without fields, in a namespace of its own, that computes the same."""
    assert plugin.reference is not None
    function = plugin.reference
    return Plugin(
        plugin.name,
        namespace="with fields",
        reference=lambda *inputs, rounded: _call(plugin, function, inputs, fields, rounded=rounded),
        terms=lambda *inputs: terms(plugin, inputs, fields),
    )


def _call(
    plugin: Plugin, function: Callable[..., Any], inputs: Sequence[Any], fields: Mapping[str, Any], **offered: Any
) -> Any:
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:  # a NumPy ufunc
        parameters = inspect.Signature().parameters
    takes_all = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
    named = {name: value for name, value in fields.items() if takes_all or name in parameters}
    try:
        with np.errstate(all="ignore"):
            return function(*inputs, **named, **{name: offered[name] for name in offered.keys() & parameters.keys()})
    except TrtconformError:
        raise
    except Exception as error:  # the user's code
        raise InputError(
            f"the reference of {plugin.identity} raised {type(error).__name__}: {error}. It is given "
            f"{len(inputs)} arrays and, by name, those of the fields {list(fields)} that it asks for."
        ) from error
