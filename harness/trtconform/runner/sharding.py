"""Telling a fault of the sharding from one of the engines."""

import math
from weakref import WeakKeyDictionary

from trtconform._util import progress
from trtconform.case import Case
from trtconform.errors import Mismatch
from trtconform.graph.loading import load_graph
from trtconform.graph.signature import Signature
from trtconform.model.result import SHARDING_NOT_CHECKED, SHARDING_WRONG
from trtconform.model.samples import Sample
from trtconform.parallel.placement import RankGraphs
from trtconform.processes import job
from trtconform.runner.judge import JUDGING, Judge

_faults: WeakKeyDictionary[Case, dict[tuple[int, str], str | None]] = WeakKeyDictionary()


def sharding_fault(case: Case, ranks: int, sample: Sample) -> str | None:
    """What is wrong with a case's sharding, in any precision. All ranks' graphs are computed in this process."""
    from trtconform.reference.sharding.check import ShardingCheck

    known = _faults.setdefault(case, {})
    if (ranks, sample.name) not in known:
        progress.report(f"{case.name}: computing all {ranks} ranks in float64, on the sample {sample.name}")
        own = case.rank_graphs(ranks)
        if own is None:
            assert case.sharding is not None
            own = RankGraphs([load_graph(graph) for graph in case.sharding.shard(case.model, ranks)])
        single = case.original if case.came_sharded else case
        check = ShardingCheck(own, single.graph if single else None)
        known[ranks, sample.name] = check.fault(Signature.of(case.interface).conform(sample.inputs))
    return known[ranks, sample.name]


def check_before_building(case: Case, samples: list[Sample], judge: Judge) -> None:
    """Record how a case is sharded. The user's own shards are refused if they would hang, and fail if wrong."""
    own = case.rank_graphs(judge.world.size)
    if own is None or judge.world.size == 1:
        return
    result = judge.record
    if not case.came_sharded:
        result.sharding = f"{case.shard}: {own.summary}"
        return
    for name in own.placements.keys() - case.placements.keys():
        result.note(f"{case.name}: by its declared shapes, {name!r} is taken to be placed as {own.placements[name]}")
    if not case.original and not (case.reference or judge.searching):
        result.sharding = SHARDING_NOT_CHECKED
        remedy = "Name the model of one device with --against."
        if case.unquantized:
            remedy = "Its source is not quantized, so only a large fault shows, as loss. Give the quantized one."
        result.note(f"{case.name} came sharded and is held against itself, so its sharding was not checked. {remedy}")
    if case.original or (not case.reference and (own.placements or len(case.graphs) > 1)):
        for sample in samples:
            _require_right(case, sample, judge)
        job.stage("building")
    if case.original:
        result.sharding = "as one device"


def blame(case: Case, sample: Sample, judge: Judge) -> str:
    """For a sample that failed on some rank: a line on whose fault that is, or none. Raises if it is the sharding's."""
    checked = case.original if case.came_sharded else case.shard or case.sharding
    if not checked or judge.world.size == 1:
        return ""
    _require_right(case, sample, judge)
    right = "\nThe sharding is right: in float64 the ranks compute what one device does."
    if judge.record.backend == "cpu" or judge.expectation(case.unrolled(), sample).unstable:
        return right
    return f"{right} The fault is in TensorRT's engines or collectives."


def _require_right(case: Case, sample: Sample, judge: Judge) -> None:
    job.stage(JUDGING, judge.timeout)
    if fault := judge.world.once(lambda: sharding_fault(case, judge.world.size, sample)):
        text = f"{case.name} {sample.name}: the fault is in the sharding, and not in TensorRT: {fault}"
        judge.record.sharding = SHARDING_WRONG
        judge.record.add_check(sample.name, "sharding", "single-device model", False, -math.inf, {}, message=text)
        raise Mismatch(text)
