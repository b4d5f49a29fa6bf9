"""One rank's part in a run, in a worker or in this process."""

import functools
import time
from typing import cast

from trtconform import pipeline
from trtconform._util.cache import Cache
from trtconform._util.user_code import refusing_exit
from trtconform.backends import choice
from trtconform.backends.base import Backend, Builder
from trtconform.backends.plugin_loading import PortablePlugins
from trtconform.case import Case
from trtconform.errors import PeerStopped, PluginError, RunError, TrtconformError
from trtconform.model.precision import Precision
from trtconform.model.result import BUILD_ONLY, CaseResult, Error
from trtconform.pipeline import Options
from trtconform.prepare.preparing import prepare, prepare_to_build
from trtconform.prepare.typing import typed_for, with_typing
from trtconform.processes import job
from trtconform.processes.world import World
from trtconform.runner.fp32_search import in_precision
from trtconform.status import Status

SHARED_GPU = "some ranks share one GPU: their results are valid, their times mean nothing"

_USUAL = Options()
_last_case: list[Case] = []


@functools.cache
def opened(backend: str, *, cache_plans: bool = True) -> Builder:
    """This process's backend or, for `BUILD_ONLY`, TensorRT's builder."""
    cache = Cache() if cache_plans else Cache(limit=0)
    return choice.open_builder(cache) if backend == BUILD_ONLY else choice.open_backend(backend, cache, lazy=True)


def run_job(case: Case, precision: Precision, backend: str, plugins: PortablePlugins, options: Options) -> CaseResult:
    """In a worker. A case that comes again, in another precision, keeps its graph and its oracle's values."""
    if not _last_case or _last_case[0].identity != case.identity:
        _last_case[:] = [case]
    plugins.load()
    return run_here(_last_case[0], precision, backend, options, job.world(), cache_plans=not options.searching)


def run_here(
    case: Case,
    precision: Precision,
    backend: str,
    options: Options = _USUAL,
    world: World | None = None,
    *,
    cache_plans: bool = True,
) -> CaseResult:
    """Run a case in this process. Bad input is raised; what is wrong with the engine is in the result."""
    start = time.monotonic()
    world = world or World()
    builder = opened(backend, cache_plans=cache_plans)
    try:
        with refusing_exit():
            result = _through_the_pipeline(case, precision, backend, builder, world, options)
    except (TrtconformError, RuntimeError) as error:  # another rank has failed, or the GPU did so under the oracle
        is_broken = isinstance(error, PeerStopped | PluginError | RuntimeError)
        if not is_broken and cast(TrtconformError, error).failure is None:
            raise
        result = CaseResult(rank=world.rank, ranks=world.size, workload=case.name, precision=precision, backend=backend)
        result = result.replace(error=Error.of(error, Status.RUN_ERROR))
    _retire_if_broken(result, builder, world)
    return result.replace(seconds=time.monotonic() - start)


def run_on_cpu(case: Case, precision: Precision) -> CaseResult:
    """How the cpu backend fares in a search, in this process. It rounds as the graph says and does nothing else."""
    return run_here(with_typing(case, None), precision, "cpu", Options(searching=True))


def _through_the_pipeline(
    case: Case, precision: Precision, backend: str, builder: Builder, world: World, options: Options
) -> CaseResult:
    case = in_precision(typed_for(case, backend), precision)
    if backend == BUILD_ONLY:
        return pipeline.run(prepare_to_build(case, precision, world), builder, world, options)
    runs_on = cast(Backend, builder)
    shared_gpu = runs_on.enter(world)
    prepared = prepare(case, precision, world, kernels_by_default=runs_on.judges_kernels_by_default)
    result = pipeline.run(prepared, runs_on, world, options)
    return result.replace(shared_gpu=True).with_notes(SHARED_GPU) if shared_gpu else result


def _retire_if_broken(result: CaseResult, builder: Builder, world: World) -> None:
    """After some failures a process can run no more engines, and ranks that wait for it have to be told."""
    error = result.error
    if error is None:
        return
    if error.kind == PeerStopped.__name__:
        job.retire()
    elif error.kind in (PluginError.__name__, RunError.__name__) or error.failure == Status.RUN_ERROR:
        job.give_up("failed")
        if world.size > 1 or error.kind != RunError.__name__ or not cast(Backend, builder).is_usable():
            job.retire()
