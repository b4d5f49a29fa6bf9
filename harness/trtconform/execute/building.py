"""From a prepared build to an engine on every rank: build each distinct graph once, send it, and load it."""

import dataclasses
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trtconform._util import progress
from trtconform._util.files import file_name, replacing
from trtconform.backends.base import Backend, Builder, Engine, Plan
from trtconform.execute.placed import PlacedEngine
from trtconform.graph.fingerprint import fingerprint
from trtconform.graph.signature import Signature
from trtconform.model.result import Build
from trtconform.parallel.collectives import collectives, exchanges_of, require_paired
from trtconform.plugins.plugin import BETWEEN_ENGINES
from trtconform.prepare import saved_models
from trtconform.prepare.build import PreparedBuild
from trtconform.processes.world import World
from trtconform.target import tf32


@dataclass(frozen=True)
class Built:
    """A plan, with what it takes and how it was made."""

    plan: Plan
    signature: Signature
    record: Build
    prepared: PreparedBuild

    def loading(self, **changes: Any) -> "Built":
        """With these fields of its `Plan` changed."""
        return dataclasses.replace(self, plan=dataclasses.replace(self.plan, **changes))


def build_plan(builder: Builder, prepared: PreparedBuild, world: World) -> Built:
    """This rank's plan. All ranks call this."""
    digest = fingerprint(prepared.graph, quick=True) if world.size > 1 else ""
    keys = world.allgather(repr((digest, prepared.keep_fp32, prepared.options, builder.identity())))
    owners = [keys.index(key) for key in keys]
    if any(owners):
        require_paired(world.allgather(exchanges_of(prepared.graph)))
    if path := prepared.save_as:
        world.each(lambda: saved_models.save(prepared.typed.graph, path))
    held: dict[int, memoryview] = {}

    def build_if_owner() -> tuple[Signature, Build, str, str] | None:
        if owners[world.rank] != world.rank:
            return None
        built = _compile(builder, prepared, world)
        held[world.rank] = built.plan.data
        return built.signature, built.record, built.plan.key, built.plan.calibration_cache

    described = world.each(build_if_owner)[owners[world.rank]]
    assert described is not None
    signature, record, key, calibration_cache = described
    data = world.deliver(owners, {owner: owner for owner in owners}, held)
    plan = Plan(data, record.origin, record.plugins, key, calibration_cache=calibration_cache)
    return Built(plan, signature, dataclasses.replace(record, rank=world.rank), prepared)


def _compile(builder: Builder, prepared: PreparedBuild, world: World) -> Built:
    options = prepared.options
    progress.report(f"{prepared.name} in {options.precision}: building")
    typed = prepared.typed
    signature = dataclasses.replace(
        Signature.of(typed.graph),
        profiles=options.profiles,
        split_axes=prepared.split_axes,
        ranks=world.size if collectives(prepared.graph) else 1,
    )
    with ThreadPoolExecutor(1, "losses") as pool:  # counting them reads every weight, and only the engine's are shown
        losses = pool.submit(lambda: ({}, {}) if options.debug else (typed.clamped, typed.flushed))
        start = time.perf_counter()
        plan = builder.compile(typed.graph, options)
        seconds = time.perf_counter() - start
    clamped, flushed = losses.result()
    record = Build(
        rank=world.rank,
        case=prepared.name,
        origin=plan.origin,
        built_by_rank=world.rank,
        build_seconds=seconds,
        plan_bytes=plan.data.nbytes,
        plan=options.name,
        plugins=dict(plan.plugins),
        clamped=clamped,
        flushed=flushed,
        kept_fp32=typed.kept,
        copy=prepared.is_copy,
    )
    return Built(plan, signature, record, prepared)


def load_engine(backend: Backend, built: Built, world: World) -> tuple[Engine, Build]:
    """This rank's engine, and its build with the time that loading took. All ranks call this."""
    start = time.perf_counter()
    loaded: list[Engine] = []
    precision = built.prepared.options.precision
    world.each(lambda: loaded.append(backend.load(built.plan, built.signature, precision, world)))
    backend.connect(loaded[0])
    placements = built.prepared.placements
    engine = PlacedEngine(loaded[0], placements) if placements else loaded[0]
    return engine, dataclasses.replace(built.record, load_seconds=time.perf_counter() - start)


def after_building(builder: Builder, built: Built, world: World, save_plans: Path | None) -> Iterator[str]:
    """Save the plan if it is TensorRT's and a folder is given. Yields the notes on the build."""
    record = built.record
    if record.copy:
        yield f"{record.case} has no sharding, so its {world.size} ranks each had a copy of the whole graph"
    if save_plans and "tensorrt" in builder.identity():
        rank = f"-rank{world.rank}of{world.size}" if built.signature.ranks > 1 else ""
        kind = "pieces.zip" if BETWEEN_ENGINES in record.plugins.values() else "plan"
        with replacing(save_plans / f"{file_name(record.plan)}{rank}.{kind}") as file:
            file.write(built.plan.data)
        yield f"TensorRT runs the saved {built.prepared.options.precision} plans only {tf32.needed_elsewhere()}"
