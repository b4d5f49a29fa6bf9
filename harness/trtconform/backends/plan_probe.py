"""Finding out which kind of process a plan that was built elsewhere runs in."""

import functools
from pathlib import Path
from typing import NamedTuple

from trtconform._util.files import open_error
from trtconform.backends import sessions
from trtconform.backends.plugin_loading import PortablePlugins
from trtconform.backends.tensorrt.prebuilt import open_plan
from trtconform.errors import TrtconformError
from trtconform.model.precision import Precision
from trtconform.processes.executor import Executor
from trtconform.target import plan_files, tf32

_USUAL_SECONDS = 600.0


class Probe(NamedTuple):
    """What a process with TF32 on finds out about a plan."""

    with_tf32: bool
    """Whether NVIDIA_TF32_OVERRIDE was unset for its build, as it usually is."""
    precision: Precision | None = None
    """For such a plan, the lowest that it shows. The inspector works only under the setting of the build."""


def probe(path: Path, plugins: PortablePlugins, timeout: float = _USUAL_SECONDS) -> Probe:
    """A plan does not say how it was built, but under another setting TensorRT refuses it a context, or warns.

    That is tried in a process of its own: TensorRT goes on computing by the first setting that it saw. A plan that
    crashes or hangs there counts as a usual one, and shows its fault when it is run.
    """
    with Executor(environment=tf32.environment(True)) as executor:
        try:
            return executor.call(_probe_here, path, plugins, timeout=timeout)[0]
        except TrtconformError:
            return Probe(with_tf32=True)


@functools.cache
def case_was_built_with_tf32(path: Path, sources: tuple[tuple[str, Path], ...]) -> bool:
    """`Probe.with_tf32`, once for all tests of a case file. `sources` name its plugins, each with its folder."""
    return probe(path, PortablePlugins(named=sources)).with_tf32


def _probe_here(path: Path, plugins: PortablePlugins) -> Probe:
    plugins.load()
    if open_error(path) or not sessions.session().fits_this_process(plan_files.split(path.read_bytes())[1]):
        return Probe(with_tf32=False)
    return Probe(with_tf32=True, precision=open_plan(path).precision)
