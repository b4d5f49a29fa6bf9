"""The processes that cases run in. This file imports little, so a command can start one before it imports the rest."""

import functools

from trtconform.backends.sessions import BUSY_GPU
from trtconform.processes.executor import Executor
from trtconform.target import tf32


def open_executor(
    backend: str,
    *,
    with_tf32: bool = False,
    ranks: int = 1,
    processes: int = 1,
    cache_plans: bool = True,
    busy_gpu: bool = False,
) -> Executor:
    """One whose processes have opened the backend before their first job."""
    return Executor(
        ranks=ranks,
        processes=processes,
        prepare=functools.partial(_prepare, backend, cache_plans=cache_plans),
        environment=tf32.environment(with_tf32) | ({BUSY_GPU: "1"} if busy_gpu else {}),
    )


def _prepare(backend: str, *, cache_plans: bool) -> None:
    from trtconform.runner import worker

    worker.opened(backend, cache_plans=cache_plans)
