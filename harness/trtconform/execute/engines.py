"""Coming by the engine of a case: building it, or opening a plan that was built elsewhere."""

from pathlib import Path

from trtconform.backends.base import Backend, Builder, Engine
from trtconform.errors import NotJudged
from trtconform.execute.building import Built, after_building, build_plan, load_engine
from trtconform.graph.modelopt import blackwell_format
from trtconform.model.arithmetic import TENSOR_CORES
from trtconform.model.precision import Precision
from trtconform.model.recording import Started
from trtconform.model.result import BUILD_ONLY
from trtconform.prepare.build import PreparedBuild
from trtconform.processes.world import World


def only_build(
    builder: Builder, prepared: PreparedBuild, world: World, save_plans: Path | None = None
) -> tuple[Built, Started]:
    """A plan that is not going to be run. All ranks call this."""
    built = build_plan(builder, prepared, world)
    notes = tuple(after_building(builder, built, world, save_plans))
    return built, Started(BUILD_ONLY, TENSOR_CORES, built.record, notes)


def build_engine(
    backend: Backend, prepared: PreparedBuild, world: World, save_plans: Path | None = None
) -> tuple[Engine, Started]:
    """A loaded engine. All ranks call this."""
    if format_name := blackwell_format(prepared.graph):
        outcome = "not run"
        if backend.name == "tensorrt":
            only_build(backend, prepared, world, save_plans)
            outcome = "built, and not run"
        raise NotJudged(
            f"{prepared.name} is {outcome}: {format_name} needs a Blackwell GPU, and trtconform only builds it."
        )
    built, started = only_build(backend, prepared, world, save_plans)
    engine, build = load_engine(backend, built, world)
    return engine, Started(backend.name, backend.arithmetic, build, started.notes)


def open_engine(backend: Backend, path: Path, precision: Precision, world: World) -> tuple[Engine, Started]:
    """The engine of a plan that was built elsewhere."""
    plan, signature = backend.open_plan(path)
    return backend.load(plan, signature, precision, world), Started(backend.name, backend.arithmetic)
