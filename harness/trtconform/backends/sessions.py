"""The TensorRT that builds and runs the engines: this interpreter's, or that of ``--tensorrt-python``."""

import atexit
import functools
import os
import shutil
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trtconform.backends import machine
from trtconform.errors import InputError
from trtconform.processes import job
from trtconform.target.release import Release

if TYPE_CHECKING:
    from trtconform.target.remote import Remote
    from trtconform.target.session import Session

OTHER_PYTHON = "TRTCONFORM_TENSORRT_PYTHON"
"""The variable behind ``--tensorrt-python``. Workers and ranks inherit it."""
BUSY_GPU = "TRTCONFORM_BUSY_GPU"
"""Is set for processes that run beside others on one GPU. What their builds measure is used, and not kept."""
_OF_THIS_PYTHON = ("PYTHONPATH", "PYTHONHOME")

_remotes: dict[str, "Remote"] = {}
_plugins: dict[tuple[Any, ...], None] = {}
"""The calls that have loaded plugins there. They are made again if its process has to be replaced."""
_starting = threading.Lock()


def use_python(path: str, folder: Path | None = None) -> None:
    """Have this process, and those that it starts, use another interpreter's TensorRT."""
    beside = (folder or Path.cwd()) / Path(path).expanduser()
    found = shutil.which(beside if os.sep in path else path) if path else None
    if found is None:
        raise InputError(f"--tensorrt-python {path!r} is no program. Name the Python that has TensorRT.")
    os.environ[OTHER_PYTHON] = str(Path(found).absolute())  # a link is kept: it decides the virtual environment


def other_python() -> str | None:
    """None where TensorRT is imported into this process."""
    return os.environ.get(OTHER_PYTHON) or None


def session() -> "Session":
    """That of this process. Another interpreter's is started when first needed, and again after a crash."""
    python = other_python()
    if python is None:
        return _own_session()
    from trtconform.target.remote import Remote

    with _starting:
        if python not in _remotes or not _remotes[python].is_alive:
            environment = {name: value for name, value in os.environ.items() if name not in _OF_THIS_PYTHON}
            _remotes[python] = remote = Remote(python, environment, on_progress=_restart_the_clock)
            atexit.register(remote.close)
            for method, *arguments in _plugins:
                getattr(remote.session, method)(*arguments)
        return _remotes[python].session


def load_plugins(method: str, *arguments: str | None) -> None:
    """Call the session's ``load_library`` or ``load_file``."""
    getattr(session(), method)(*arguments)
    _plugins[method, *arguments] = None


def release() -> Release | None:
    """None if there is no TensorRT. This interpreter's is not imported for that."""
    if python := other_python():
        return _release_of(python)
    module = machine.tensorrt_module()
    return Release(module, machine.tensorrt_version() or "unknown") if module else None


def times_tactics() -> bool:
    """Whether builds time kernels, and so need a quiet GPU."""
    found = release()
    return found is not None and found.times_tactics


@functools.cache
def _release_of(python: str) -> Release:
    facts = session().facts()
    return Release(facts["module"], facts["version"])


@functools.cache
def _own_session() -> "Session":
    from trtconform.target.session import Session

    return Session(on_progress=_restart_the_clock)


def _restart_the_clock() -> None:
    """So the time limit is on one step of a build."""
    job.stage("building")
