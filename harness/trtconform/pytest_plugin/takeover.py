"""Under mpirun, turning the launched pytest processes into one controller and a pool of ranks.

This must be decided before any test module is imported: a module may start MPI, which a launched process can do only
once, and which the rank's own child process has to do.
"""

import os
import re
import signal
import sys
from collections.abc import Iterator, Sequence
from fnmatch import fnmatch
from pathlib import Path

import pytest

from trtconform.execution import agent
from trtconform.execution.launched import Launch, without_launcher
from trtconform.execution.pool import RankPool, agent_environment
from trtconform.execution.rounds import Timeouts, await_round
from trtconform.pytest_plugin.state import CASE_FILE_SUFFIX, LAUNCHED_POOL, WORKER_MODULE

_SIGNS = re.compile(rb"mark\.ranks\b|\btrtconform\b|\bbuild_engine\b")


def project_uses_us(config: pytest.Config, args: Sequence[str]) -> bool:
    if any(str(arg).startswith("--trtconform-") for arg in args):
        return True
    named = [Path(str(arg).partition("::")[0]) for arg in config.known_args_namespace.file_or_dir]
    usual = [path for pattern in config.getini("testpaths") for path in config.rootpath.glob(pattern)]
    roots = [path.absolute() for path in named if path.exists()] or usual or [config.invocation_params.dir]
    above = {
        parent / "conftest.py" for root in roots for parent in root.parents if parent.is_relative_to(config.rootpath)
    }
    for path in (*above, *(path for root in roots for path in _sources(root, config.getini("norecursedirs")))):
        try:
            if path.name.lower().endswith(CASE_FILE_SUFFIX) or _SIGNS.search(path.read_bytes()):
                return True
        except OSError:
            continue
    return False


def _sources(root: Path, skipped: Sequence[str]) -> Iterator[Path]:
    if root.is_file():
        yield root
    for folder, folders, files in os.walk(root):
        folders[:] = [
            name
            for name in folders
            if not any(fnmatch(name, pattern) for pattern in skipped)
            and not any(Path(folder, name, sign).exists() for sign in ("pyvenv.cfg", "conda-meta"))
        ]
        yield from (Path(folder, name) for name in files if name.lower().endswith((".py", CASE_FILE_SUFFIX)))


def take_over(config: pytest.Config, launch: Launch) -> None:
    """On rank 0, start its agent and go on as the controller. On the others, become the agent and never return."""
    if launch.rank:
        orders = agent_environment(WORKER_MODULE, launch.size, None, neighbours=launch.neighbours)
        os.execve(sys.executable, agent.command(), os.environ | orders)
    config.stash[LAUNCHED_POOL] = pool = RankPool(WORKER_MODULE, launch.size, launch=launch)
    config.add_cleanup(lambda: _release(pool))
    for name in os.environ.keys() - without_launcher(os.environ).keys():
        del os.environ[name]
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # how Open MPI and Slurm pass on Ctrl-C


def _release(pool: RankPool) -> None:
    """Let ranks that were never needed end MPI in good order; the launcher takes anything else for a crash."""
    sys.stdout.flush()
    sys.stderr.flush()
    if not pool.ended and not await_round(pool, "hello", Timeouts(60)).fault:
        pool.send("stop")
        await_round(pool, "exit", Timeouts(30))
    pool.close()
