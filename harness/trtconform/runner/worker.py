"""One rank's part in a run: the loop, with the errors that are verdicts put into the result."""

import contextlib
import functools
import time
from collections.abc import Callable
from typing import cast

from trtconform._util.cache import Cache
from trtconform.backends import choice
from trtconform.backends.base import Backend, Builder
from trtconform.backends.plugin_loading import PortablePlugins
from trtconform.case import Case
from trtconform.errors import PeerStopped, PluginError, RunError, TrtconformError
from trtconform.model.precision import Precision
from trtconform.model.result import BUILD_ONLY, CaseResult, Error
from trtconform.processes import job
from trtconform.processes.world import World
from trtconform.runner.builders import EngineBuilder, PlanBuilder
from trtconform.runner.judge import Judge
from trtconform.runner.steps import run_steps
from trtconform.status import Status

MakeJudge = Callable[[None, Precision, World, CaseResult], Judge]
"""`Judge`, a class derived from it, or either with some keywords bound."""

_last_case: list[Case] = []


@functools.cache
def opened(backend: str, *, cache_plans: bool = True) -> Builder:
    """This process's backend or, for `BUILD_ONLY`, TensorRT's builder."""
    cache = Cache() if cache_plans else Cache(limit=0)
    return choice.open_builder(cache) if backend == BUILD_ONLY else choice.open_backend(backend, cache, lazy=True)


def run_job(
    case: Case, precision: Precision, backend: str, plugins: PortablePlugins, make_judge: MakeJudge, cache_plans: bool
) -> CaseResult:
    """In a worker. A case that comes again, in another precision, keeps its graph and its oracle's values."""
    if not _last_case or _last_case[0].identity != case.identity:
        _last_case[:] = [case]
    plugins.load()
    return run_here(_last_case[0], precision, backend, make_judge, job.world(), cache_plans=cache_plans)


def run_here(
    case: Case,
    precision: Precision,
    backend: str,
    make_judge: MakeJudge = Judge,
    world: World | None = None,
    *,
    cache_plans: bool = True,
) -> CaseResult:
    """Run a case in this process. Bad input is raised; what is wrong with the engine is in the result."""
    start = time.monotonic()
    world = world or World()
    result = CaseResult(world.rank, world.size, case.name, precision)
    builder = opened(backend, cache_plans=cache_plans)
    try:
        if backend == BUILD_ONLY:
            PlanBuilder(builder, precision, world, result)(case)
        else:
            with contextlib.closing(EngineBuilder(cast(Backend, builder), precision, world, result)) as build_engine:
                run_steps(case, build_engine, make_judge(None, precision, world, result))
    except PeerStopped as error:
        result.error = Error.of(error, Status.RUN_ERROR)
        job.retire()
    except (PluginError, RunError, RuntimeError) as error:
        refused = isinstance(error, PluginError) and not result.builds
        result.error = Error.of(error, Status.UNSUPPORTED if refused else Status.RUN_ERROR)
        job.give_up("failed")
        if world.size > 1 or not isinstance(error, RunError) or not cast(Backend, builder).is_sound():
            job.retire()
    except TrtconformError as error:
        if error.failure is None:
            raise
        result.error = Error.of(error)
    result.seconds = time.monotonic() - start
    return result


def search_judge(timeout: float | None = None, kind: Callable[..., Judge] = Judge) -> MakeJudge:
    """What judges in a search for faults."""
    return functools.partial(kind, searching=True, timeout=timeout)


def run_on_cpu(case: Case, precision: Precision) -> CaseResult:
    """How the cpu backend fares, in this process. It rounds as the graph says and does nothing else."""
    return run_here(case, precision, "cpu", search_judge())
