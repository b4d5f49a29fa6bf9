"""The first stage: from a `Case` to a `PreparedCase`."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

from trtconform.case import Case
from trtconform.errors import InputError
from trtconform.graph import calibration_cache
from trtconform.graph.loading import WAS_SPARSE
from trtconform.graph.quantized import quantizers
from trtconform.graph.retype import own_precision
from trtconform.graph.signature import Signature
from trtconform.graph.unranked import unranked_inputs
from trtconform.model.precision import Precision
from trtconform.model.result import SHARDING_NOT_CHECKED, SHARDING_WRONG
from trtconform.model.samples import Step
from trtconform.model.settings import BuilderSettings
from trtconform.prepare.build import prepare_build
from trtconform.prepare.checklist import engine_item, is_decoded, model_items, write_checklist
from trtconform.prepare.conversion import converted
from trtconform.prepare.converted import ON_ONE_DEVICE, ConvertedCase, trial_of
from trtconform.prepare.datasets import can_stream
from trtconform.prepare.prepared import PreparedCase
from trtconform.prepare.profiles import profiles_of
from trtconform.prepare.refusals import refuse_for_calibration, refuse_unusable
from trtconform.prepare.sharding import interface, rank_graphs, sharding_fault, steps_on, unrolled
from trtconform.prepare.typing import is_calibrated
from trtconform.processes import job
from trtconform.processes.world import World
from trtconform.reference.source_model import float_model_of, original_of, source_of


def prepare(
    case: Case,
    precision: Precision,
    world: World,
    *,
    kernels_by_default: bool = False,
    workspace: int | None = None,
    steps: Sequence[Step] = (),
) -> PreparedCase:
    """Export, quantize and shard a case, and write its checklist. All ranks call this.

    Args:
        case: Its `keep_fp32` names nodes. ``auto`` takes runs, and so is resolved above the pipeline.
        precision: The one to build in.
        world: The ranks to run on.
        kernels_by_default: Whether the backend has engines judged kernel by kernel, where the case leaves that open.
        workspace: In place of the case's own.
        steps: In place of all of the case's, as for a benchmark.

    Raises:
        TrtconformError: The case asks for something that cannot be checked.
    """
    case = converted(case, precision)
    refuse_unusable(case)
    refuse_for_calibration(case, precision)
    prepared = _without_engine(case, precision, world, steps or steps_on(case, world.size))
    if not steps:
        prepared = dataclasses.replace(prepared, notes=(*prepared.notes, *_left_out(prepared)))
    if case.outputs:
        _require_outputs(case, prepared.steps, world)
    elif not case.engine:
        build = prepare_build(case, precision, world, workspace=workspace)
        prepared = dataclasses.replace(prepared, build=build, notes=(*prepared.notes, *_changes_for_the_parser(case)))
    kernels = case.layers
    if kernels is None:  # the budget of a quantized graph's outputs is as wide as its loss
        kernels = kernels_by_default or bool(quantizers(case.graph))
    streams = case.dataset is not None and can_stream(case) and not steps
    if streams and world.size > 1:
        raise InputError(f"the dataset of {case.name} streams through one device. Run it on one rank.")
    checklist = write_checklist(prepared, kernels=kernels and not prepared.calibrated, streams=streams)
    return dataclasses.replace(prepared, checklist=checklist)


def prepare_to_build(case: Case, precision: Precision, world: World, *, workspace: int | None = None) -> PreparedCase:
    """As `prepare`, for an engine that is built and not run. The case needs no samples."""
    case = converted(case, precision)
    profiles = profiles_of(case)
    return PreparedCase(
        case=case,
        whole=case,
        precision=precision,
        ranks=world.size,
        steps=(),
        profiles=profiles,
        build=prepare_build(case, precision, world, workspace=workspace),
        checklist=(dataclasses.replace(engine_item(profiles), ranks=world.size),),
        notes=(*case.notes, *_changes_for_the_parser(case)),
    )


def prepare_model(case: Case, precision: Precision, world: World, steps: Sequence[Step]) -> PreparedCase:
    """As `prepare`, for a test that runs the engine itself. The checklist has the items that need no engine."""
    case = converted(case, precision)
    refuse_unusable(case)
    prepared = _without_engine(case, precision, world, steps)
    items = tuple(dataclasses.replace(item, ranks=world.size) for item in model_items(prepared))
    return dataclasses.replace(prepared, checklist=items)


def _without_engine(case: Case, precision: Precision, world: World, steps: Sequence[Step]) -> PreparedCase:
    case.register_plugins()
    source = source_of(case)
    faults = _sharding_faults(case, steps, world)
    calibrated = is_calibrated(case, precision)
    cache = case.builder.calibration_cache
    return PreparedCase(
        case=case,
        whole=unrolled(case),
        precision=precision,
        ranks=world.size,
        steps=tuple(steps),
        profiles=profiles_of(case),
        build=None,
        float_model=_float_model(case, steps, calibrated),
        calibrated=calibrated,
        calibration_cache=calibration_cache.read(Path(cache)) if cache else "",
        sharding=_sharding_summary(case, world.size, faults),
        sharding_faults=faults,
        notes=(*case.notes, *(source.notes if source else ()), *_sharding_notes(case, world.size)),
    )


def _changes_for_the_parser(case: Case) -> Iterator[str]:
    """A pass does not show that TensorRT takes the file as it is."""
    remedy = "Build your own engines from the graph that --save-model writes."
    if case.graph.meta.get(WAS_SPARSE):
        yield f"{case.name}: its sparse weights were made dense, as TensorRT's parser does not read them. {remedy}"
    for name in unranked_inputs(case.graph):
        yield f"{case.name}: input {name!r} was given axes, as TensorRT's parser would take it for a scalar. {remedy}"


def _left_out(prepared: PreparedCase) -> Iterator[str]:
    kept = {step.sample for step in prepared.steps}
    for step in prepared.case.all_steps:
        if step.sample not in kept:
            reason = f"it does not split over {prepared.ranks} ranks"
            yield f"{prepared.case.name}: the generated sample {step.sample.name!r} is left out: {reason}"


def _require_outputs(case: Case, steps: Sequence[Step], world: World) -> None:
    if len(case.outputs) != len(steps):
        raise InputError(f"there are {len(steps)} sets of inputs and {len(case.outputs)} of outputs. Give as many.")
    if world.size > 1:
        raise InputError("outputs that were made elsewhere are judged on one rank. Drop the ranks.")
    signature = Signature.of(interface(case))
    for step in steps:
        signature.conform(step.sample.inputs)


def _float_model(case: Case, steps: Sequence[Step], calibrated: bool) -> PreparedCase | None:
    """A quantized graph's error budget is too wide to hold it to a source, a reference or its own long prefill.

    So its float model is held to those, on the cpu backend. tf32 rounds as fp16 does, and does not overflow.
    """
    source = case.float_case if isinstance(case, ConvertedCase) else None
    source = case if calibrated else source
    decodes = any(is_decoded(case, step) for step in steps)
    if source is None or not (source.against is not None or source.reference or decodes):
        return None
    once_each = {step.sample.name: step._replace(equal_rows=0) for step in steps}
    plain = trial_of(
        source,
        **ON_ONE_DEVICE,
        samples=(),
        steps=list(once_each.values()),
        profiles=profiles_of(case),
        decode=case.decode if decodes else 0,
        cache=case.cache if decodes else {},
        keep_fp32=(),
        layers=False,
        max_loss=None,
        builder=BuilderSettings(),
    )
    own = own_precision(plain.graph)
    return prepare(plain, Precision.TF32 if own == Precision.FP32 else own, World())


def _sharding_faults(case: Case, steps: Sequence[Step], world: World) -> dict[str, str | None]:
    """Graphs that came sharded are computed before anything is built, which also refuses those that would hang."""
    own = rank_graphs(case, world.size) if case.came_sharded and world.size > 1 else None
    if own is None or not (original_of(case) or (not case.reference and (own.placements or len(case.graphs) > 1))):
        return {}
    samples = list(dict.fromkeys(step.sample for step in steps))
    job.stage(job.JUDGING)
    faults = world.once(lambda: {sample.name: sharding_fault(case, world.size, sample) for sample in samples})
    job.stage("building")
    return faults if original_of(case) else {}


def _sharding_summary(case: Case, ranks: int, faults: dict[str, str | None]) -> str | None:
    own = rank_graphs(case, ranks)
    if own is None or ranks == 1:
        return None
    if not case.came_sharded:
        return f"{case.shard}: {own.summary}"
    if faults:
        return SHARDING_WRONG if any(faults.values()) else "as one device"
    return None if case.reference else SHARDING_NOT_CHECKED


def _sharding_notes(case: Case, ranks: int) -> Iterator[str]:
    own = rank_graphs(case, ranks)
    if own is None or ranks == 1 or not case.came_sharded:
        return
    for name in own.placements.keys() - case.placements.keys():
        yield f"{case.name}: by its declared shapes, {name!r} is taken to be placed as {own.placements[name]}"
    if not (original_of(case) or case.reference):
        remedy = "Name the model of one device with --against."
        if float_model_of(case):
            remedy = "Its source is not quantized, so only a large fault shows, as loss. Give the quantized one."
        yield f"{case.name} came sharded and is held against itself, so its sharding was not checked. {remedy}"
