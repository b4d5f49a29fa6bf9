"""From a case to an engine on every rank: shard, retype, build each distinct graph once, send it, load it."""

import dataclasses
import tempfile
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakKeyDictionary

import onnx
import onnx_ir as ir

from trtconform._util import progress
from trtconform._util.files import file_name
from trtconform.backends.base import Backend, Builder, BuildOptions, Engine, Plan
from trtconform.case import Case
from trtconform.errors import InputError
from trtconform.graph.fingerprint import fingerprint
from trtconform.graph.loading import load_graph
from trtconform.graph.retype import retype
from trtconform.graph.saving import save
from trtconform.graph.signature import Profile, ShapeRange, Signature
from trtconform.model.precision import Precision
from trtconform.model.result import Build
from trtconform.parallel.collectives import collectives, exchanges_of, require_paired, require_rank_count
from trtconform.parallel.placement import Placements, profile_on_rank
from trtconform.processes.world import World
from trtconform.reference.kernels.exchanges import with_exchanges
from trtconform.runner.placed import PlacedEngine
from trtconform.runner.precision import in_precision

_sharded: WeakKeyDictionary[Case, dict[int, Sequence[onnx.ModelProto]]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Built:
    """A plan, with what it takes and how it was made."""

    plan: Plan
    signature: Signature
    record: Build
    placements: Placements
    """Of the inputs and outputs that this rank does not have whole."""


def build_plan(
    builder: Builder,
    case: Case,
    precision: Precision,
    world: World,
    *,
    sharded: bool = True,
    workspace: int | None = None,
    watched: bool = False,
    apart: bool = False,
) -> Built:
    """This rank's plan. All ranks call this, each with the same case or with a graph of its own."""
    if workspace is not None and (not isinstance(workspace, int) or workspace < 0):
        raise InputError(f"workspace is {workspace!r}. Give a number of bytes.")
    case = in_precision(case, precision)
    case.register_plugins()
    model = case.graph
    if len(case.graphs) not in (1, world.size):
        raise InputError(f"case {case.name!r} has {len(case.graphs)} graphs. Run it on as many ranks.")
    require_rank_count(case.graphs[world.rank % len(case.graphs)], world.size)
    placements: Placements = {}
    if (sharded or case.came_sharded) and (own := case.rank_graphs(world.size)):
        model = own.graphs[world.rank % len(own.graphs)]
        placements = own.placements
    elif sharded and case.sharding and world.size > 1:
        model = _shard(case, world)
    split_axes = {} if model is case.graph else dict(case.split_axes(world.size))
    if watched:
        model = with_exchanges(model)
    digest = fingerprint(model, quick=True) if world.size > 1 else ""
    require_rank_count(model, world.size)
    profiles = [
        profile_on_rank(_divisible(profile, split_axes, world.size), placements, world.rank, world.size)
        for profile in case.shape_profiles()
    ]
    workspace = case.builder.workspace if workspace is None else workspace
    name = f"{case.name}-{precision}"
    options = BuildOptions(
        precision, profiles, workspace, name, case.builder, case.value_ranges(), watched, apart=apart
    )

    keys = world.allgather(repr((digest, case.keep_fp32, options, builder.identity())))
    owners = [keys.index(key) for key in keys]
    if any(owners):
        require_paired(world.allgather(exchanges_of(model)))
    if case.save_model and sharded and not watched:
        world.each(lambda: _save(case, model, precision, world))
    held: dict[int, memoryview] = {}

    def build_if_owner() -> tuple[Signature, Build] | None:
        if owners[world.rank] != world.rank:
            return None
        progress.report(f"{case.name} in {precision}: building")
        typed = retype(model, precision, keep_fp32=case.keep_fp32)
        ranks = world.size if collectives(model) else 1
        signature = dataclasses.replace(
            Signature.of(typed.graph), profiles=profiles, split_axes=split_axes, ranks=ranks
        )
        _require_ranges(signature)
        with ThreadPoolExecutor(1, "losses") as pool:  # counting them reads every weight, and a twin's are not shown
            losses = pool.submit(lambda: ({}, {}) if watched else (typed.clamped, typed.flushed))
            start = time.perf_counter()
            plan = builder.compile(typed.graph, options)
            seconds = time.perf_counter() - start
        clamped, flushed = losses.result()
        held[world.rank] = plan.data
        return signature, Build(
            rank=world.rank,
            case=case.name,
            origin=plan.origin,
            built_by_rank=world.rank,
            build_seconds=seconds,
            plan_bytes=plan.data.nbytes,
            plan=options.name,
            plugins=dict(plan.plugins),
            clamped=clamped,
            flushed=flushed,
            copy=sharded and world.size > ranks and len(case.graphs) == 1,
        )

    described = world.each(build_if_owner)[owners[world.rank]]
    assert described is not None
    signature, record = described
    data = _deliver(world, owners, {owner: owner for owner in owners}, held)
    return Built(Plan(data, record.origin, record.plugins), signature, record, placements)


def load_engine(backend: Backend, built: Built, precision: Precision, world: World) -> tuple[Engine, Build]:
    """This rank's engine. All ranks call this."""
    start = time.perf_counter()
    loaded: list[Engine] = []
    world.each(lambda: loaded.append(backend.load(built.plan, built.signature, precision, world)))
    backend.connect(loaded[0])
    engine = PlacedEngine(loaded[0], built.placements) if built.placements else loaded[0]
    return engine, dataclasses.replace(built.record, load_seconds=time.perf_counter() - start)


def _save(case: Case, model: ir.Model, precision: Precision, world: World) -> None:
    """Write the graph that is built. It appears only once it is whole, after any file of its weights."""
    folder = Path(case.save_model or "")
    rank = f"-rank{world.rank}of{world.size}" if world.size > 1 else ""
    name = f"{file_name(case.name)}-{precision}{rank}.onnx"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial", dir=folder) as partial:
            save(retype(model, precision, keep_fp32=case.keep_fp32).graph, Path(partial, name))
            for path in sorted(Path(partial).iterdir(), reverse=True):
                path.replace(folder / path.name)
    except OSError as error:
        problem = f"cannot write {folder / name}: {error.strerror}"
        raise InputError(f"{problem}. Choose a writable folder with free space.") from None


def _deliver(world: World, wanted: list[int], sources: Mapping[int, int], held: Mapping[int, memoryview]) -> memoryview:
    """Give rank r the item ``wanted[r]``, which rank ``sources[item]`` has in `held`."""
    received = {
        item: world.send_bytes(held.get(item), source, [rank for rank, each in enumerate(wanted) if each == item])
        for item, source in sources.items()
    }
    mine = received[wanted[world.rank]]
    assert mine is not None
    return mine


def _shard(case: Case, world: World) -> ir.Model:
    held: dict[int, memoryview] = {}

    def shard() -> list[int]:
        assert case.sharding is not None
        known = _sharded.setdefault(case, {})
        if world.size not in known:
            known[world.size] = case.sharding.shard(case.model, world.size)
        identities = [id(graph) for graph in known[world.size]]
        wanted = [identities.index(each) for each in identities]
        held.update({item: memoryview(known[world.size][item].SerializeToString()) for item in set(wanted)})
        return wanted

    wanted = world.once(shard)
    return load_graph(onnx.ModelProto.FromString(bytes(_deliver(world, wanted, dict.fromkeys(wanted, 0), held))))


def _divisible(profile: Profile, split_axes: Mapping[str, int], ranks: int) -> Profile:
    """The part of a profile that can be split evenly over the ranks."""
    narrowed = dict(profile)
    for name in split_axes.keys() & profile.keys():
        axis = split_axes[name]
        low, best, high = (list(shape) for shape in dataclasses.astuple(profile[name]))
        low[axis] += -low[axis] % ranks
        high[axis] -= high[axis] % ranks
        if low[axis] > high[axis]:
            raise InputError(
                f"input {name!r} has no length from {profile[name].min[axis]} to {profile[name].max[axis]} that can "
                f"be split evenly over {ranks} ranks. Include a multiple of {ranks}."
            )
        best[axis] = max(low[axis], best[axis] - best[axis] % ranks)
        narrowed[name] = ShapeRange(tuple(low), tuple(best), tuple(high))
    return narrowed


def _require_ranges(signature: Signature) -> None:
    for profile in signature.profiles or [{}]:
        for name, port in signature.inputs.items():
            if port.dynamic and name not in profile:
                raise InputError(
                    f"input {name!r} has the dynamic shape {port.shape} and no range. Give the case samples, or "
                    f"pass profiles=[{{{name!r}: ShapeRange(min, opt, max)}}]."
                )
