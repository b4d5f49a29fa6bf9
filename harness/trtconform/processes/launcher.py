"""Finding the launcher that belongs to the MPI library which mpi4py loads."""

import functools
import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from trtconform.errors import SetupError
from trtconform.processes.launched import SRUN

_ASK_LIBRARY = "import mpi4py; mpi4py.rc.initialize = False; from mpi4py import MPI; print(MPI.Get_library_version())"
_NAMES = ("mpiexec", "mpirun", "mpiexec.openmpi", "mpiexec.mpich", "mpiexec.hydra")
_INSTALL = "Install trtconform's [mpi] extra, or your system's MPI."


@dataclass(frozen=True)
class Launcher:
    """An mpiexec, and the family of MPI that it belongs to."""

    command: tuple[str, ...]
    open_mpi: bool

    @property
    def name(self) -> str:
        return "Open MPI's launcher" if self.open_mpi else "MPICH's launcher"

    def starting(self, ranks: int) -> list[str]:
        flags = ["--oversubscribe", "--bind-to", "none"] if self.open_mpi else []
        if self.open_mpi and os.geteuid() == 0:
            flags.append("--allow-run-as-root")
        return [*self.command, *flags, "-n", str(ranks)]


def _ask(*command: str) -> str | None:
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=60, stdin=subprocess.DEVNULL)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout if done.returncode == 0 else None


def _is_open_mpi(version: str) -> bool:
    return any(name in version for name in ("Open MPI", "OpenRTE", "open-mpi"))


def is_open_mpi_launcher(path: str) -> bool | None:
    """None if it does not even say its version."""
    version = _ask(path, "--version")
    return _is_open_mpi(version) if version else None


def first_line(library_version: str) -> str:
    """The name and version in all that an MPI library says of itself."""
    return " ".join(library_version.strip().splitlines()[0].partition(",")[0].split())


@functools.cache
def library() -> str:
    """The MPI library's name and version. It is asked in another process, so that this one never loads MPI."""
    if not (version := _ask(sys.executable, "-c", _ASK_LIBRARY)):
        raise SetupError(f"mpi4py finds no MPI library. {_INSTALL}")
    return first_line(version)


def mismatch(launcher: str, library_version: str) -> str:
    """The message for a launcher whose ranks the library cannot join."""
    if launcher == SRUN:
        return (
            f"srun gave {first_line(library_version)} no way to join the ranks. Pass srun --mpi=pmix for Open MPI, "
            "or --mpi=pmi2 for MPICH; `srun --mpi=list` shows what this cluster has."
        )
    return (
        f"the launcher and the MPI library do not match: {launcher} started the ranks, but mpi4py loads "
        f"{first_line(library_version)}. Use that library's own mpirun; `trtconform doctor` shows which it is."
    )


def may_be_foreign(launcher: str) -> bool:
    """Whether this launcher, as `launched` names it, is srun or belongs to the other family of MPI than the library."""
    return launcher == SRUN or _is_open_mpi(launcher) != _is_open_mpi(library())


@functools.cache
def find_launcher() -> Launcher:
    """The one in TRTCONFORM_MPIEXEC, or else the first on the PATH that fits the library."""
    if chosen := shlex.split(os.environ.get("TRTCONFORM_MPIEXEC", "")):
        if not shutil.which(chosen[0]):
            raise SetupError(f"TRTCONFORM_MPIEXEC names {chosen[0]!r}, which is not a program. Correct or unset it.")
        return Launcher(tuple(chosen), bool(is_open_mpi_launcher(chosen[0])))
    wanted = _is_open_mpi(library())
    for folder in dict.fromkeys([str(Path(sys.executable).parent), *os.get_exec_path()]):
        for path in filter(None, (shutil.which(name, path=folder) for name in _NAMES)):
            if is_open_mpi_launcher(path) == wanted:
                return Launcher((path,), wanted)
    raise SetupError(f"no mpiexec on the PATH belongs to {library()}. {_INSTALL} Or set TRTCONFORM_MPIEXEC.")
