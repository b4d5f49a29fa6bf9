"""Finding out which kind of process a plan that was built elsewhere runs in."""

import functools
from pathlib import Path

from trtconform._util.files import open_error
from trtconform.backends import sessions
from trtconform.backends.plugin_loading import PortablePlugins
from trtconform.errors import TrtconformError
from trtconform.processes.executor import Executor
from trtconform.target import plan_files, tf32

_USUAL_SECONDS = 600.0


def was_built_with_tf32(path: Path, plugins: PortablePlugins, timeout: float = _USUAL_SECONDS) -> bool:
    """Whether NVIDIA_TF32_OVERRIDE was unset for its build, as it usually is.

    A plan does not say, but under another setting TensorRT refuses it a context, or warns. That is tried in a process
    of its own: TensorRT goes on computing by the first setting that it saw. A plan that crashes or hangs there counts
    as a usual one, and shows its fault when it is run.
    """
    with Executor(environment=tf32.environment(True)) as executor:
        try:
            return executor.call(_fits_this_process, path, plugins, timeout=timeout)[0]
        except TrtconformError:
            return True


@functools.cache
def case_was_built_with_tf32(path: Path, sources: tuple[tuple[str, Path], ...]) -> bool:
    """The same, once for all tests of a case file. `sources` name its plugins, each with its folder."""
    return was_built_with_tf32(path, PortablePlugins(named=sources))


def _fits_this_process(path: Path, plugins: PortablePlugins) -> bool:
    plugins.load()
    return not open_error(path) and sessions.session().fits_this_process(plan_files.split(path.read_bytes())[1])
