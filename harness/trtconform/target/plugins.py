"""TensorRT's registry of plugins, and loading libraries and files into it."""

from __future__ import annotations

import ctypes
import functools
import runpy
from pathlib import Path
from typing import Any

from ..errors import InputError, SetupError, Unavailable
from . import compat
from .alias import give_alias
from .compat import NAME, RELEASE, trt
from .log import LOG

_kept: dict[object, object] = {}
"""The libraries and files that were loaded. TensorRT only points to their creators."""


@functools.lru_cache(maxsize=None)
def prepare() -> None:
    """Register the plugins that come with TensorRT.

    TensorRT-RTX has none. It opens itself by a name that its wheel lacks, and aborts the process if that fails.
    """
    if not RELEASE.is_rtx and not trt.init_libnvinfer_plugins(LOG, ""):
        raise SetupError("TensorRT could not register its own plugins. Reinstall it.")
    if RELEASE.is_rtx:
        give_alias(f"libtensorrt_rtx.so.{RELEASE.number[0]}", "libtensorrt_rtx.so")


def creators() -> dict[tuple[str, str, str], Any]:
    """All that are registered, by name, version and namespace."""
    registry = trt.get_plugin_registry()
    found = registry.all_creators if hasattr(registry, "all_creators") else registry.plugin_creator_list
    return {(each.name, each.plugin_version, each.plugin_namespace): each for each in found}


def find(name: str, version: str, namespace: str) -> Any:
    """The creator that TensorRT's parser would take, or None."""
    registry = trt.get_plugin_registry()
    return (getattr(registry, "get_creator", None) or registry.get_plugin_creator)(name, version, namespace)


def describe(name: str, version: str, namespace: str) -> str:
    """A plugin, in a message."""
    return f"{namespace}::{name} version {version}" if namespace else f"{name} version {version}"


def listing() -> str:
    """A sentence that names the creators, for an error."""
    return f"Registered: {', '.join(sorted(describe(*identity) for identity in creators())) or 'nothing'}."


def address_of(bound: object) -> int:
    """The C++ object behind an instance of one class of the bindings. pybind11 keeps it after the object's header."""
    return ctypes.c_void_p.from_address(id(bound) + object.__basicsize__).value or 0


def register(creator: Any) -> None:
    """Register a Python creator. Doing so again does nothing."""
    try:
        identity = (creator.name, creator.plugin_version, creator.plugin_namespace)
    except (AttributeError, TypeError):
        identity = ("", "", "")
    if None in identity or not identity[0]:
        raise InputError(f"{type(creator).__name__} lacks name, plugin_version or plugin_namespace. Set all three.")
    earlier = find(*identity)
    if earlier is not None and type(earlier) is not type(creator):
        raise InputError(
            f"{type(creator).__name__} cannot be registered as {describe(*identity)}: {type(earlier).__name__} "
            "already is. Give it another name, version or namespace."
        )
    LOG.clear()
    if earlier is None and not trt.get_plugin_registry().register_creator(creator, identity[2]):
        raise InputError(LOG.explain(f"{NAME} refused the creator of {describe(*identity)}. {listing()}"))


def load_library(path: str, init: str | None = None, namespace: str = "") -> None:
    """Load a shared library, and call its function `init`. Doing so again does nothing."""
    if (path, init, namespace) in _kept:
        return
    before = creators().keys()
    LOG.clear()
    try:
        loaded = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    except OSError as error:
        raise InputError(f"cannot load {error}. Build it for {NAME} on this machine. {listing()}") from None
    is_registered = creators().keys() != before or path in _kept
    if init:
        if not hasattr(loaded, init):
            raise InputError(f'{path} has no function {init!r}. Export it as extern "C". {listing()}')
        function = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_char_p)((init, loaded))
        if not function(address_of(LOG), namespace.encode()):
            raise InputError(LOG.explain(f"{init} of {path} returned false. {listing()}"))
    elif hasattr(loaded, "getCreators") and not is_registered and not trt.get_plugin_registry().load_library(path):
        raise InputError(LOG.explain(f"{NAME} could not register the plugins of {path}. {listing()}"))
    _kept[path] = _kept[path, init, namespace] = loaded


def load_file(path: str, name: str = "") -> None:
    """Run a Python file that registers its creators, or has the creator or class `name`."""
    if (path, name) in _kept:
        return
    compat.stand_in_for_tensorrt()
    try:
        defined: Any = _kept.get(path) or runpy.run_path(path)
    except (ImportError, AttributeError) as error:
        raise Unavailable(
            f"{Path(path).name} does not run beside {RELEASE}: {error}. Let a plugin's file import only what that "
            "Python has."
        ) from None
    creator = defined[name] if name else None
    creator = creator() if isinstance(creator, type) else creator
    if creator is not None:
        register(creator)
    _kept[path] = defined
    _kept[path, name] = creator
