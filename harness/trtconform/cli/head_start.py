"""Starting the worker of ``trtconform check`` while the command still imports its own code and reads the model."""

import argparse
import contextlib
from collections.abc import Iterator

from trtconform.backends import choice
from trtconform.errors import TrtconformError
from trtconform.processes.executor import Executor
from trtconform.runner.workers import open_executor


@contextlib.contextmanager
def head_start(options: argparse.Namespace) -> Iterator[Executor | None]:
    """The executor for one run on TensorRT, or None if the options ask for other runs."""
    other = options.engine or options.allow_host_code or options.outputs or options.shard or options.ranks
    has_one_precision = options.only or "," not in (options.precision or ",")
    if other or not has_one_precision or not _is_tensorrt(options.backend):
        yield None
        return
    with open_executor("tensorrt") as executor:
        executor.warm_up()
        yield executor


def _is_tensorrt(backend: str) -> bool:
    try:
        return choice.resolve(backend) == "tensorrt"
    except TrtconformError:  # the check says so, once it has set the last reports aside
        return False
