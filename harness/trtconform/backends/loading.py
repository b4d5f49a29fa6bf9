"""Loading a user's plugins, with or without TensorRT."""

import inspect
from pathlib import Path
from typing import Any

from trtconform.backends import machine
from trtconform.errors import SetupError
from trtconform.plugins import catalog, sources
from trtconform.plugins.plugin import Plugin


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
