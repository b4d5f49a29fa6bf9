"""A case on several ranks: the graph of each, the one graph that stands for all, and the samples that split."""

import dataclasses

import numpy as np
import onnx
import onnx_ir as ir

from trtconform._util import progress
from trtconform._util.memo import per_object
from trtconform.case import Case
from trtconform.errors import InputError
from trtconform.graph import walk
from trtconform.graph.loading import load_graph
from trtconform.graph.signature import Signature
from trtconform.model.samples import GIVEN, Sample, Step
from trtconform.parallel.placement import RankGraphs, Shard, resolve
from trtconform.parallel.unrolling import by_rank, for_all_ranks, unroll
from trtconform.processes.world import World
from trtconform.reference.source_model import original_of, source_of


@per_object
def rank_graphs(case: Case, ranks: int) -> RankGraphs | None:
    """Those that a case came with, or that its `shard` makes for so many ranks. None for any other case."""
    if case.came_sharded:
        if case.shard or case.sharding:
            raise InputError(f"case {case.name!r} is sharded already. Drop shard, or give the model of one device.")
        graphs = case.graphs * (case.ranks // len(case.graphs))
        source = source_of(case)
        return RankGraphs(graphs, resolve(case.placements, graphs, source.case.graph if source else None))
    if case.placements:
        raise InputError(f"case {case.name!r} has placements, and no graph for each rank. Drop them.")
    if not case.shard or ranks == 1:
        return None
    from trtconform.parallel.transformer.sharding import shard_model

    if not case.samples:
        raise InputError(f"case {case.name!r} has no samples, and sharding it needs one. Give it some.")
    first = walk.name_of(walk.real_inputs(case.graph.graph)[0])
    largest = max(case.samples, key=lambda sample: np.size(sample.inputs.get(first, ())))
    made = shard_model(case.graph, case.shard, ranks, largest.inputs, uneven=bool(case.decode))
    return dataclasses.replace(made, placements=resolve(made.placements, made.graphs, None))


@per_object
def _by_own_sharding(case: Case, ranks: int) -> list[onnx.ModelProto]:
    assert case.sharding is not None
    return list(case.sharding.shard(case.model, ranks))


def graph_from_sharding(case: Case, world: World) -> ir.Model:
    """This rank's graph, for a case with a `sharding`. Only rank 0 runs the sharder. All ranks call this."""
    held: dict[int, memoryview] = {}

    def shard() -> list[int]:
        graphs = _by_own_sharding(case, world.size)
        identities = [id(graph) for graph in graphs]
        wanted = [identities.index(each) for each in identities]
        held.update({item: memoryview(graphs[item].SerializeToString()) for item in set(wanted)})
        return wanted

    wanted = world.once(shard)
    data = world.deliver(wanted, dict.fromkeys(wanted, 0), held)
    return load_graph(onnx.ModelProto.FromString(bytes(data)))


def unrolled(case: Case) -> Case:
    """For graphs that came sharded, the case of one ordinary graph with the outputs of every rank. Else `case`."""
    return _unrolled(case) if case.came_sharded and not case.reference else case


@per_object
def _unrolled(case: Case) -> Case:
    own = rank_graphs(case, case.ranks)
    assert own is not None
    graph = unroll(own.graphs, own.placements)
    source = source_of(case)
    on_other_ranks = [f"{pattern}@rank*" for pattern in case.keep_fp32 if case.ranks > 1]
    return case.replace(
        source=graph,
        keep_fp32=(*case.keep_fp32, *on_other_ranks),
        tolerances=by_rank([case.tolerances] * case.ranks, graph),
        against=for_all_ranks(source.case.graph, graph) if source else None,
        dropped_outputs=(),
        placements={},
    )


def interface(case: Case) -> ir.Model:
    """A graph that takes the samples as they are: whole, however they are placed on the ranks."""
    own = rank_graphs(case, case.ranks) if case.came_sharded else None
    if not (own and own.placements):
        return case.graph
    source = source_of(case)
    return (source.case if source else _unrolled(case)).graph


def steps_on(case: Case, ranks: int = 1) -> list[Step]:
    """The steps to run on so many ranks. A generated sample that does not split is left out; a given one is refused."""
    if not case.samples:
        raise InputError(f"case {case.name!r} has no samples, so there is nothing to judge. Give it some.")
    steps = []
    for step in case.all_steps:
        uneven = _uneven_axis(case, step, ranks)
        if uneven is None:
            steps.append(step)
        elif step.kind == GIVEN:
            raise InputError(
                f"the sample {step.sample.name!r} cannot be split evenly over {ranks} ranks: {uneven}. Use a multiple "
                f"of {ranks}, or leave that sample out."
            )
    if not steps:
        raise InputError(
            f"no sample of case {case.name!r} can be split evenly over {ranks} ranks: {uneven}. "
            f"Use a multiple of {ranks}."
        )
    return steps


def _uneven_axis(case: Case, step: Step, ranks: int) -> str | None:
    """Few sharded graphs take parts of unlike lengths, so only the user's own samples are placed so."""
    axes = dict(case.sharding.split_axes) if case.sharding else {}
    if step.kind != GIVEN and (own := rank_graphs(case, ranks)):
        for name in map(walk.name_of, walk.real_inputs(case.graph.graph)):
            placement = own.placements.get(name)
            if isinstance(placement, Shard) and not placement.sizes:
                axes[name] = placement.axis
    for name, axis in axes.items():
        if (length := step.sample.inputs[name].shape[axis]) % ranks:
            return f"input {name!r} has the length {length} on axis {axis}"
    return None


@per_object
def sharding_fault(case: Case, ranks: int, sample: Sample) -> str | None:
    """What is wrong with a case's sharding, in any precision. All ranks' graphs are computed in this process.

    Raises:
        ShardingError: The ranks would hang.
    """
    from trtconform.reference.sharding.check import ShardingCheck

    progress.report(f"{case.name}: computing all {ranks} ranks in float64, on the sample {sample.name}")
    own = rank_graphs(case, ranks) or RankGraphs([load_graph(graph) for graph in _by_own_sharding(case, ranks)])
    single = original_of(case) if case.came_sharded else case
    check = ShardingCheck(own, single.graph if single else None)
    return check.fault(Signature.of(interface(case)).conform(sample.inputs))
