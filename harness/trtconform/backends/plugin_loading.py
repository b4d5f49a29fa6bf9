"""Loading a user's plugins, with or without TensorRT."""

import inspect
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trtconform.backends import machine
from trtconform.errors import SetupError
from trtconform.plugins import catalog, sources
from trtconform.plugins.plugin import Library, Plugin


def load_plugin(source: Any, folder: Path | None = None) -> None:
    """Register a `Plugin`, a creator or its class, a `Library`, or a module's Plugins. Doing so again does nothing.

    A text names one of these, as ``module[:NAME]``, ``file.py[:NAME]`` or ``lib.so[:INIT[:NAMESPACE]]``.
    """
    found = sources.resolve(str(source), folder) if isinstance(source, str | Path) else source
    if inspect.ismodule(found):
        catalog.register(*(each for each in vars(found).values() if isinstance(each, Plugin)))
    elif isinstance(found, Plugin):
        catalog.register(found)
    elif machine.tensorrt_module() is None:
        raise SetupError(f"loading {source} needs TensorRT. Install trtconform's [tensorrt], [rtx] or [builder] extra.")
    else:
        from trtconform.backends.tensorrt.plugins import registry

        registry.load(found)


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
