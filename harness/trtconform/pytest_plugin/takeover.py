"""Under mpirun, turning the launched pytest processes into one controller and a pool of ranks.

This must be decided before any test module is imported: a module may start MPI, which a launched process can do only
once, and which the rank's own child process has to do. So the tests are first collected in a process apart, the probe,
which knows nothing of the launcher. Every launched process asks its own, and all get the same answer.
"""

import contextlib
import os
import signal
import sys
from collections.abc import Sequence

import pytest

from trtconform.errors import SetupError
from trtconform.processes import agent
from trtconform.processes.launched import Launch, remove_launcher_variables
from trtconform.processes.pool import RankPool, agent_environment
from trtconform.processes.rounds import Timeouts, await_round
from trtconform.pytest_plugin.options import mentioned
from trtconform.pytest_plugin.state import LAUNCHED_POOL, PROBE_MODULE, WORKER_MODULE

_PROBE_SECONDS = 120.0
_PROBE_EXIT_SECONDS = 10.0


def is_needed(config: pytest.Config, args: Sequence[str]) -> bool:
    """Whether a selected test uses trtconform. A wrong no cannot pass: `check_request` refuses such a run."""
    if mentioned(args, "--trtconform-ranks"):
        return True
    arguments = [str(argument) for argument in config.invocation_params.args]
    if getattr(config.known_args_namespace, "cov_source", None):
        arguments.append("--no-cov")
    try:
        probe = RankPool(PROBE_MODULE, 1)
    except SetupError:
        return False
    with contextlib.closing(probe):
        if await_round(probe, "hello", Timeouts(_PROBE_SECONDS)).fault:
            return False
        probe.send("start", arguments=arguments, folder=config.invocation_params.dir, path=sys.path, environment={})
        answers = await_round(probe, "collected", Timeouts(_PROBE_SECONDS)).of_kind(0, "collected")
        if not probe.ended:
            await_round(probe, "exit", Timeouts(_PROBE_EXIT_SECONDS))
    return any(answer["uses_trtconform"] for answer in answers)


def take_over(config: pytest.Config, launch: Launch) -> None:
    """On rank 0, start its agent and go on as the controller. On the others, become the agent and never return."""
    if launch.rank:
        orders = agent_environment(WORKER_MODULE, launch.size, None, neighbours=launch.neighbours)
        os.execve(sys.executable, agent.command(), os.environ | orders)
    pool = RankPool(WORKER_MODULE, launch.size, launch=launch)
    config.stash[LAUNCHED_POOL] = pool
    config.add_cleanup(lambda: _release(pool))
    remove_launcher_variables()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # how Open MPI and Slurm pass on Ctrl-C


def _release(pool: RankPool) -> None:
    """Let ranks that were never needed end MPI in good order; the launcher takes anything else for a crash."""
    sys.stdout.flush()
    sys.stderr.flush()
    if not pool.ended and not await_round(pool, "hello", Timeouts(60)).fault:
        pool.send("stop")
        await_round(pool, "exit", Timeouts(30))
    pool.close()
