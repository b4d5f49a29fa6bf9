"""Coming by the engine of a case: building it, or opening a plan that was built elsewhere."""

from pathlib import Path

from trtconform._util.plurals import plural
from trtconform.backends.base import Backend, Builder, Engine
from trtconform.case import Case
from trtconform.errors import NotJudged
from trtconform.execute.building import Built, after_building, build_plan, load_engine
from trtconform.execute.runtime_cache import RuntimeCache
from trtconform.graph.modelopt import blackwell_format
from trtconform.graph.signature import Signature
from trtconform.model.arithmetic import TENSOR_CORES
from trtconform.model.precision import Precision
from trtconform.model.recording import Started
from trtconform.model.result import BUILD_ONLY
from trtconform.prepare.build import PreparedBuild
from trtconform.processes.world import World
from trtconform.target import inspector


def only_build(
    builder: Builder, prepared: PreparedBuild, world: World, save_plans: Path | None = None
) -> tuple[Built, Started]:
    """A plan that is not going to be run. All ranks call this."""
    built = build_plan(builder, prepared, world)
    notes = tuple(after_building(builder, built, world, save_plans))
    return built, Started(BUILD_ONLY, TENSOR_CORES, built.record, notes)


def build_engine(
    backend: Backend,
    prepared: PreparedBuild,
    world: World,
    save_plans: Path | None = None,
    runtime_cache: RuntimeCache | None = None,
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
    engine, build = load_engine(backend, runtime_cache.attached_to(built) if runtime_cache else built, world)
    layers = engine.layers() if prepared.options.settings.weakly_typed else "{}"
    notes = (*started.notes, *typing_notes(prepared, layers))
    return engine, Started(backend.name, backend.arithmetic, build, notes, layers, built.plan.calibration_cache)


def open_engine(backend: Backend, case: Case, precision: Precision, world: World) -> tuple[Engine, Started]:
    """The engine of a plan that was built elsewhere."""
    plan, signature = backend.open_plan(Path(case.engine or ""), Signature.of(case.graph))
    engine = backend.load(plan, signature, precision, world)
    return engine, Started(
        backend.name, backend.arithmetic, layers=engine.layers(), may_be_stripped=plan.may_be_stripped
    )


def typing_notes(prepared: PreparedBuild, layers: str) -> list[str]:
    """For a weakly typed engine in a low precision, how much of it TensorRT has put in that."""
    precision = prepared.options.precision
    if not prepared.options.settings.weakly_typed or precision.dtype.itemsize > 2:
        return []
    computing = [layer for layer in inspector.read_layers(layers) if layer.computes]
    count = sum(inspector.lowest_precision([layer]) == precision for layer in computing)
    shown = f"TensorRT chose {precision} for {count} of {plural(len(computing), 'layer')}"
    return [f"{prepared.name} in {precision} is weakly typed: {shown}"]
