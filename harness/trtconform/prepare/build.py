"""What one rank builds."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import onnx_ir as ir

from trtconform.backends.base import BuildOptions
from trtconform.case import Case
from trtconform.errors import InputError
from trtconform.graph.retype import Retyped, retype
from trtconform.graph.signature import Profile, Signature
from trtconform.graph.unranked import with_axes
from trtconform.model.precision import Precision
from trtconform.parallel.collectives import collectives, require_rank_count
from trtconform.parallel.placement import Placements, profile_on_rank
from trtconform.prepare.datasets import calibration_samples
from trtconform.prepare.profiles import divisible, profiles_of, value_ranges
from trtconform.prepare.saved_models import saved_path
from trtconform.prepare.sharding import graph_from_sharding, rank_graphs
from trtconform.prepare.typing import is_calibrated
from trtconform.processes.world import World
from trtconform.reference.kernels.exchanges import with_exchanges


@dataclass(frozen=True, eq=False, kw_only=True)
class PreparedBuild:
    """One rank's graph, and all else that its plan depends on."""

    name: str
    """The case's."""
    graph: ir.Model
    """Sharded, and not yet retyped."""
    keep_fp32: Sequence[str]
    options: BuildOptions
    placements: Placements
    """Of the inputs and outputs that this rank does not have whole."""
    split_axes: Mapping[str, int]
    """By input, the axis whose length must be a multiple of the rank count."""
    is_copy: bool
    """Whether each of several ranks has the whole graph, because the case has no sharding."""
    save_as: Path | None

    @cached_property
    def typed(self) -> Retyped:
        """The graph in its precision. That of a weakly typed network stays as it is."""
        if self.options.settings.weakly_typed:
            return Retyped(self.graph)
        return retype(self.graph, self.options.precision, keep_fp32=self.keep_fp32)

    @cached_property
    def for_debugging(self) -> "PreparedBuild":
        """That of the debug engine, which also returns both ends of each collective."""
        options = dataclasses.replace(self.options, debug=True)
        return dataclasses.replace(self, graph=with_exchanges(self.graph), options=options, save_as=None)


def prepare_build(
    case: Case, precision: Precision, world: World, *, sharded: bool = True, workspace: int | None = None
) -> PreparedBuild:
    """For a converted case. All ranks call this, each with the same case or with a graph of its own."""
    if workspace is not None and (not isinstance(workspace, int) or workspace < 0):
        raise InputError(f"workspace is {workspace!r}. Give a number of bytes.")
    if len(case.graphs) not in (1, world.size):
        raise InputError(f"case {case.name!r} has {len(case.graphs)} graphs. Run it on as many ranks.")
    case.register_plugins()
    require_rank_count(case.graphs[world.rank % len(case.graphs)], world.size)
    graph = case.graph
    placements: Placements = {}
    split_axes: Mapping[str, int] = {}
    if (sharded or case.came_sharded) and (own := rank_graphs(case, world.size)):
        graph = own.graphs[world.rank % len(own.graphs)]
        placements = own.placements
    elif sharded and case.sharding and world.size > 1:
        graph = graph_from_sharding(case, world)
        split_axes = dict(case.sharding.split_axes)
    require_rank_count(graph, world.size)

    profiles = []
    for whole in profiles_of(case):
        profiles.append(profile_on_rank(divisible(whole, split_axes, world.size), placements, world.rank, world.size))
    _require_ranges(graph, profiles)
    graph = with_axes(graph, {name: len(span.min) for profile in profiles for name, span in profile.items()})
    profiles = [{name: span for name, span in profile.items() if span.min} for profile in profiles]  # not of scalars
    return PreparedBuild(
        name=case.name,
        graph=graph,
        keep_fp32=case.keep_fp32,
        options=build_options(case, precision, profiles, workspace),
        placements=placements,
        split_axes=split_axes,
        is_copy=sharded and world.size > 1 and len(case.graphs) == 1 and not collectives(graph),
        save_as=saved_path(case, precision, world.rank, world.size) if sharded else None,
    )


def build_options(
    case: Case, precision: Precision, profiles: Sequence[Profile], workspace: int | None = None
) -> BuildOptions:
    """Those of a converted case. A `workspace` takes the place of its own."""
    return BuildOptions(
        precision,
        profiles,
        case.builder.workspace if workspace is None else workspace,
        f"{case.name}-{precision}",
        case.builder,
        value_ranges(case),
        keep_fp32=case.keep_fp32,
        calibration=tuple(calibration_samples(case)) if is_calibrated(case, precision) else None,
    )


def _require_ranges(graph: ir.Model, profiles: Sequence[Profile]) -> None:
    for profile in profiles or [{}]:
        for name, port in Signature.of(graph).inputs.items():
            if port.dynamic and name not in profile:
                raise InputError(
                    f"input {name!r} has the dynamic shape {port.shape} and no range. Give the case samples, or "
                    f"pass profiles=[{{{name!r}: ShapeRange(min, opt, max)}}]."
                )
