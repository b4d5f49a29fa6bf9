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

from trtconform.backends import machine
from trtconform.errors import SetupError, TrtconformError
from trtconform.plugins import catalog, sources
from trtconform.plugins.network import Network
from trtconform.plugins.plugin import Library, Plugin
from trtconform.plugins.standard import STANDARD

_named: dict[tuple[str, Path], None] = {}
"""The texts that were loaded, each with the folder that it is relative to."""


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
            from trtconform.backends.tensorrt import compat

            compat.stand_in_for_tensorrt()
        found = sources.resolve(str(source), folder)
    if inspect.ismodule(found):
        catalog.register(*(each for each in vars(found).values() if isinstance(each, Plugin)))
    elif isinstance(found, Plugin):
        catalog.register(found)
    elif machine.tensorrt_module() is None:
        raise SetupError(f"loading {source} needs TensorRT. Install trtconform's [tensorrt], [rtx] or [builder] extra.")
    else:
        from trtconform.backends.tensorrt.plugins import registry

        registry.load(found)
    if isinstance(source, str | Path):
        _named[str(source), (folder or Path.cwd()).absolute()] = None


def portable_sources(plugins: Iterable[Plugin]) -> list[Library | str]:
    """What another process has to load to have these plugins. Their code is not run here, unless it already was."""
    registry = sys.modules.get("trtconform.backends.tensorrt.plugins.registry")
    found: list[Library | str] = [*registry.libraries] if registry else []
    for plugin in plugins:
        creator = plugin.creator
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
        bare = [dataclasses.replace(plugin, creator=None) for plugin in used]
        return cls(tuple(_named), tuple(portable_sources(used) if creators else ()), cloudpickle.dumps(bare))

    def load(self) -> None:
        """In the worker."""
        for text, folder in self.named:
            with contextlib.suppress(TrtconformError):  # it may be another case's; a plugin that is lacking is named
                _load_once(text, folder)
        for creator in self.creators:
            _load_once(creator)
        if self.pickled:
            catalog.register(*cloudpickle.loads(self.pickled))
