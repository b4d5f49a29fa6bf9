"""The processes that cases run in. This file imports little, so a command can start one before it imports the rest."""

import contextlib
import functools
import gc
import threading

from trtconform.backends.sessions import BUSY_GPU, other_python
from trtconform.errors import RunError
from trtconform.processes.executor import Executor
from trtconform.target import cuda, tf32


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
        prepare=functools.partial(_prepare, backend, ranks, cache_plans=cache_plans),
        environment=tf32.environment(with_tf32) | ({BUSY_GPU: "1"} if busy_gpu else {}),
    )


def _prepare(backend: str, ranks: int, *, cache_plans: bool) -> None:
    """CUDA's context takes half a second, and searching the imported modules for garbage as long."""
    if backend == "tensorrt" and ranks == 1 and not other_python():
        tf32.configure()  # no variable may be added while the driver reads them
        threading.Thread(target=_start_cuda).start()
    gc.disable()
    try:
        from trtconform.runner import worker
    finally:
        gc.freeze()
        gc.enable()
    worker.opened(backend, cache_plans=cache_plans)


def _start_cuda() -> None:
    with contextlib.suppress(RunError):  # it comes again with the first engine, and is reported then
        cuda.Gpu().use()
