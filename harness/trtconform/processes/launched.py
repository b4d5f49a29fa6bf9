"""Recognising that a launcher started this process."""

import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from trtconform.errors import InputError

SRUN = "Slurm's srun"
_LAUNCHERS = (
    # name, rank, size, ranks on this machine
    ("Open MPI's launcher", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MPICH's launcher", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
    (SRUN, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"),
)
_PREFIXES = ("OMPI_", "OPAL_", "ORTE_", "PRTE_", "PMI_", "PMIX_", "HYDRA_", "MPI_LOCAL", "SLURM_STEP", "SLURM_PROCID")
_SETTINGS = ("OMPI_ALLOW_RUN_AS_ROOT", "OPAL_PREFIX", "OMPI_MCA_", "PMIX_MCA_", "PRTE_MCA_")
"""A user or a site may have set these, and MPI may not start without them."""
_SETTINGS_OF_THE_LAUNCH = ("OMPI_MCA_orte_", "OMPI_MCA_ess", "OMPI_MCA_pmix")
_ALLOCATION = (
    *("SLURM_JOBID", "SLURM_NODELIST", "SLURM_JOB_NODELIST"),
    *("PBS_JOBID", "PBS_NODEFILE"),
    *("LSB_JOBID", "LSB_HOSTS", "LSB_MCPU_HOSTS"),
    "PE_HOSTFILE",
)
"""By these mpiexec knows a scheduler's allocation, and spreads its ranks over it."""


class Launch(NamedTuple):
    """This process's place among those that a launcher started."""

    launcher: str
    rank: int
    size: int
    one_machine: bool
    neighbours: int
    """How many of the ranks share this process's cores."""


def detect(environment: Mapping[str, str] = os.environ) -> Launch | None:
    """None if no launcher started this process."""
    for name, rank, size, local in _LAUNCHERS:
        if environment.get(rank, "").isdigit() and environment.get(size, "").isdigit():
            if local not in environment and "SLURM_STEP_NUM_TASKS" in environment:
                continue  # srun --mpi=pmi2 sets MPICH's variables too
            here = environment.get(local, environment[size])
            return Launch(
                name, int(environment[rank]), int(environment[size]), here == environment[size], _neighbours(here)
            )
    return None


def _neighbours(local_size: str) -> int:
    """Slurm writes the ranks of each machine as ``4(x2),3``."""
    count = re.match(r"[1-9]\d*", local_size)
    return int(count[0]) if count else 1


def without_launcher(environment: Mapping[str, str]) -> dict[str, str]:
    """An environment in which MPI does not take a process for one of the launched ranks."""
    if detect(environment) is None:
        return dict(environment)
    return {name: value for name, value in environment.items() if not _is_the_launchers(name)}


def on_this_machine(environment: Mapping[str, str]) -> dict[str, str]:
    """An environment in which mpiexec starts new ranks, and all of them here, where their files and controller are."""
    return {name: value for name, value in without_launcher(environment).items() if name not in _ALLOCATION}


def remove_launcher_variables() -> dict[str, str]:
    """Take them out of this process, or a program that it starts would take itself for this rank. Returns them."""
    return {name: os.environ.pop(name) for name in os.environ.keys() - without_launcher(os.environ).keys()}


def refuse_torchrun(instead: str) -> None:
    """torchrun's processes are no MPI ranks: each would do the whole run, and write the same reports."""
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1":
        raise InputError(f"trtconform cannot run under torchrun, whose processes are not MPI ranks. Run {instead}.")


def _is_the_launchers(name: str) -> bool:
    return name.startswith(_SETTINGS_OF_THE_LAUNCH) or (name.startswith(_PREFIXES) and not name.startswith(_SETTINGS))


def launcher_descriptors(environment: Mapping[str, str]) -> tuple[int, ...]:
    """The open files through which MPI reaches the launcher, and which a child must therefore inherit."""
    descriptor = environment.get("PMI_FD", "")
    return (int(descriptor),) if descriptor.isdigit() else ()
