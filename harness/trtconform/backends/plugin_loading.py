"""Loading a user's plugins, with or without TensorRT."""

import contextlib
import dataclasses
import functools
import inspect
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
import onnx_ir as ir

from trtconform.backends import machine, sessions
from trtconform.errors import SetupError, TrtconformError, Unavailable
from trtconform.plugins import catalog, sources
from trtconform.plugins.network import Network
from trtconform.plugins.plugin import Library, Plugin
from trtconform.plugins.standard import STANDARD

_named: dict[tuple[str, Path], None] = {}
"""The texts that were loaded, each with the folder that it is relative to."""
_for_a_device: list[Library | str] = []


def load_plugin(source: Any, folder: Path | None = None) -> None:
    """Register plugins in this process. Doing so again does nothing.

    Args:
        source: A `Plugin`, a creator or its class, a `Library`, or a module with Plugins in it. A text names one of
            these, as ``module[:NAME]``, ``file.py[:NAME]`` or ``lib.so[:INIT[:NAMESPACE]]``.
        folder: What a path is relative to; by default the current folder.

    Example:
        >>> load_plugin("plugins/scatter.py:SCATTER_ADD")
    """
    found = source
    if isinstance(source, str | Path):
        if machine.tensorrt_module() == "tensorrt_rtx":
            from trtconform.target import compat

            compat.stand_in_for_tensorrt()
        found = sources.resolve(str(source), folder)
    if inspect.ismodule(found):
        catalog.register(*(each for each in vars(found).values() if isinstance(each, Plugin)))
    elif isinstance(found, Plugin):
        catalog.register(found)
    elif sessions.other_python():
        load_in_other_python(found)
    elif machine.tensorrt_module() is None:
        raise SetupError(f"loading {source} needs TensorRT. Install trtconform's [tensorrt], [rtx] or [builder] extra.")
    else:
        from trtconform.backends.tensorrt.plugins import registry

        registry.load(found)
    if isinstance(source, str | Path):
        _named[str(source), (folder or Path.cwd()).absolute()] = None


def call_that_loads(creator: Any) -> tuple[str, ...]:
    """The method of a `Session`, and its arguments, by which another Python gets a library or a file's creator."""
    if isinstance(creator, str):
        file, _, name = creator.rpartition(":") if ".py:" in creator else (creator, "", "")
        if file.endswith(".py"):
            return "load_file", str(Path(file).expanduser().absolute()), name
        creator = sources.library_in(creator) or creator
    if not isinstance(creator, Library):
        raise Unavailable(
            "a Python plugin runs in another Python only from a file of its own. Give its creator as "
            "'FILE.py:NAME', or give a shared library."
        )
    return "load_library", str(Path(creator.path).resolve()), creator.init or "", creator.namespace


def calls_that_load(graph: ir.Model) -> list[tuple[str, ...]]:
    """`call_that_loads` for the libraries and creators that were named, and for the plugins of a graph."""
    if not catalog.candidates(graph):
        return []
    creators = [plugin.creator for plugin in filter(None, map(catalog.find, catalog.candidates(graph)))]
    return list(dict.fromkeys(call_that_loads(creator) for creator in (*_for_a_device, *creators) if creator))


def load_references(source: str, folder: Path | None = None) -> None:
    """Register only the Plugins that a text names, and keep its libraries and creators for a job."""
    library = sources.library_in(source, folder)
    found = library or sources.resolve(source, folder)
    plugins = [
        each for each in (vars(found).values() if inspect.ismodule(found) else [found]) if isinstance(each, Plugin)
    ]
    catalog.register(*plugins)
    if not plugins:
        _for_a_device.append(library or str((folder or Path.cwd()) / source))


def load_in_other_python(creator: Any) -> None:
    """Register a library, or the creator in a file, with the TensorRT of ``--tensorrt-python``."""
    sessions.load_plugins(*call_that_loads(creator))


def portable_sources(plugins: Iterable[Plugin]) -> list[Library | str]:
    """What another process has to load to have these plugins. Their code is not run here, unless it already was."""
    registry = sys.modules.get("trtconform.backends.tensorrt.plugins.registry")
    found: list[Library | str] = [*registry.libraries] if registry else []
    for plugin in plugins:
        creator = plugin.creator
        if creator is None and sessions.other_python():
            continue
        if creator is None:
            from trtconform.backends.tensorrt.plugins.registry import require

            if (creator := require(plugin.identity)).api_language.name != "PYTHON":
                continue
        if not isinstance(creator, str | Library):
            creator = sources.locate(creator if isinstance(creator, type) else type(creator))
        found.append(creator)
    return found


_load_once = functools.cache(load_plugin)
"""A text may name a new creator each time it is resolved, which TensorRT would take for a clash."""


@dataclass(frozen=True)
class PortablePlugins:
    """What a worker has to load to have the plugins that some graphs use."""

    named: tuple[tuple[str, Path], ...] = ()
    creators: tuple[Library | str, ...] = ()
    pickled: bytes = b""
    """The Plugins. They can be unpickled only once their modules are loaded."""

    @classmethod
    def of(cls, graphs: Iterable[ir.Model], *, creators: bool) -> "PortablePlugins":
        """Without `creators`, the worker gets only the reference functions."""
        nodes = [node for graph in graphs for node in catalog.candidates(graph)]
        if not nodes:
            return cls()
        found = set(map(catalog.find, nodes)).difference(STANDARD)
        used = [plugin for plugin in found if plugin and not isinstance(plugin, Network)]
        bare = used if sessions.other_python() else [dataclasses.replace(plugin, creator=None) for plugin in used]
        return cls(tuple(_named), tuple(portable_sources(used) if creators else ()), cloudpickle.dumps(bare))

    def load(self) -> None:
        """In the worker."""
        for text, folder in self.named:
            with contextlib.suppress(TrtconformError):  # it may be another case's; a plugin that is lacking is named
                _load_once(text, folder)
        for creator in () if sessions.other_python() else self.creators:  # there, each build loads its own
            _load_once(creator)
        if self.pickled:
            catalog.register(*cloudpickle.loads(self.pickled))
