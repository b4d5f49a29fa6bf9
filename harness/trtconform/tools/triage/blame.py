"""Whose fault a failure is: the model's in this precision, the sharding's, a plugin's or TensorRT's."""

import dataclasses
import functools
import glob
import json
import time
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from trtconform._util import progress
from trtconform._util.files import file_name
from trtconform.backends import choice
from trtconform.backends.cpu.backend import open_engine
from trtconform.case import Case
from trtconform.compare.assess import Tolerances
from trtconform.errors import TrtconformError
from trtconform.execution.workers import Workers
from trtconform.graph import walk
from trtconform.graph.loading import load_graph
from trtconform.graph.retype import retype
from trtconform.parallel.collectives import collectives
from trtconform.parallel.unrolling import on_rank, unroll
from trtconform.plugins import catalog
from trtconform.plugins.network import Network
from trtconform.precision import Precision
from trtconform.status import Status
from trtconform.tools.triage import bug_report
from trtconform.tools.triage.attempts import Outcome, attempt, judge_outputs, open_workers
from trtconform.tools.triage.fp32_fallback import honest_outcome, keeping, nodes_to_keep
from trtconform.tools.triage.reducing import reduce


class RootCause(StrEnum):
    PRECISION = "the model in this precision"
    SHARDING = "the sharding"
    PLUGIN = "a plugin"
    TENSORRT = "TensorRT"


@dataclass(frozen=True)
class Finding:
    culprit: RootCause
    lines: list[str]
    keep_fp32: list[str] = field(default_factory=list)
    """Nodes that were seen to mend it."""
    nodes: int | None = None
    """In the smallest failing graph."""
    folder: Path | None = None

    def __str__(self) -> str:
        report = [f"bug report: {self.folder}"] if self.folder else []
        return "\n  ".join([f"the fault is in {self.culprit}", *"\n".join([*self.lines, *report]).splitlines()])


@dataclass(frozen=True)
class Triage:
    case: Case
    precision: Precision
    backend: str
    folder: Path
    """Bug reports go into folders inside it."""
    ranks: int = 1
    tolerances: Tolerances | None = None
    seconds: float = 100.0
    """After this, the search returns what it has."""

    def run(self) -> Finding | None:
        """None if nothing fails on one rank and the sharding is sound."""
        deadline, case = time.monotonic() + self.seconds, self.case
        can_build = (self.backend == "tensorrt" or not choice.why_no_builder()) and not isinstance(case.source, Network)
        with open_workers(self.backend, self.precision, [case] * can_build) as pool:
            if can_build:
                pool.warm_up()
            progress.report(f"{case.name} in {self.precision}: judging the model itself")
            honest = honest_outcome(case, self.precision, self.tolerances)
            if honest.result != Status.PASSED:
                return self._precision(pool if can_build else None, honest, deadline)
            if self.ranks > 1 and case.sharding and (finding := self._sharding()):
                return finding
            progress.report(f"{case.name} in {self.precision}: running it in TensorRT")
            if can_build and (outcome := attempt(pool, case, self.precision, tolerances=self.tolerances)).failed:
                return self._engine(pool, outcome, deadline)
        return None

    def _precision(self, pool: Workers | None, honest: Outcome, deadline: float) -> Finding:
        case, precision = self.case, self.precision
        lines = [f"on the sample {case.samples[honest.sample].name}, with no TensorRT: {honest.text}"]
        kept = nodes_to_keep(case, precision, self.tolerances, deadline) if precision.dtype.itemsize == 2 else None
        if kept is None:
            return Finding(
                RootCause.PRECISION, [*lines, "No nodes in fp32 mend it. Look at the inputs and any tolerance."]
            )
        lines += [f"keep_fp32 = {json.dumps([*case.keep_fp32, *map(glob.escape, kept)], ensure_ascii=False)}"]
        outcome = attempt(pool, keeping(case, kept), precision, tolerances=self.tolerances) if pool else None
        if outcome and outcome.failed:
            lines += [f"This mends it on the cpu backend, but TensorRT then fails: {outcome.text}"]
        else:
            where = "in TensorRT" if outcome and outcome.result == Status.PASSED else "on the cpu backend"
            lines += [f"Verified {where}: with this, every sample passes."]
        return Finding(RootCause.PRECISION, lines, kept)

    def _sharding(self) -> Finding | None:
        """All ranks' graphs are run in one process, with no TensorRT and no NCCL."""
        assert self.case.sharding is not None
        case = dataclasses.replace(self.case, samples=self.case.samples_on(self.ranks))
        try:
            graphs = self.case.sharding.shard(case.model, self.ranks)
            whole = unroll([retype(each, self.precision, keep_fp32=case.keep_fp32).graph for each in graphs])
            engine = open_engine(whole, self.precision)
            runs = [engine.run(sample.inputs) for sample in case.samples]
        except TrtconformError as error:
            return Finding(RootCause.SHARDING, [f"the graph sharded over {self.ranks} ranks cannot run: {error}"])
        for rank in range(self.ranks):
            own = [{value.name: run[on_rank(value.name, rank)] for value in case.model.graph.output} for run in runs]
            if (outcome := judge_outputs(case, self.precision, own, self.tolerances)).failed:
                inserted = ", ".join(each.operation for each in collectives(load_graph(graphs[rank])))
                lines = [
                    f"the whole graph is right, and the sharded one is wrong with no TensorRT, on rank {rank}:",
                    outcome.text,
                    f"Its collectives are: {inserted}. Correct the hints.",
                ]
                return Finding(RootCause.SHARDING, lines)
        return None

    def _engine(self, pool: Workers, failure: Outcome, deadline: float) -> Finding:
        case, precision = self.case, self.precision
        timeout = max(30.0, min(120.0, 3 * failure.seconds))
        run = functools.partial(attempt, pool, precision=precision, timeout=timeout, tolerances=self.tolerances)
        reduced = reduce(
            run,
            case,
            failure,
            deadline,
            pool.map,
            pool.count,
            lambda step: progress.report(f"{case.name} in {precision}: {step}"),
        )
        nodes = list(reduced.case.graph.graph)
        plugins = sorted({node.op_type for node in nodes if catalog.find(node)})
        listed = ", ".join(f"{walk.label(node)} ({node.op_type})" for node in nodes[:12]) + ", ..." * (len(nodes) > 12)
        lines = [
            f"{reduced.outcome.result}: {reduced.outcome.text}",
            f"{len(nodes)} of the {len(case.graph.graph)} nodes show it"
            + f"{'' if reduced.smallest else ', and fewer may'}: {listed}",
        ]
        kept = []
        if precision.dtype.itemsize == 2 and len(nodes) < len(case.graph.graph) and not plugins:
            labels = [walk.label(node) for node in nodes]
            if not attempt(pool, keeping(case, labels), precision, tolerances=self.tolerances).failed:
                kept = labels
                lines.append(f"The whole model passes with keep_fp32 = {json.dumps([*case.keep_fp32, *kept])}")
        folder = self.folder / file_name(f"{case.name}-{precision}")
        bug_report.write(folder, reduced.case, precision, reduced.outcome, self.backend)
        return Finding(RootCause.PLUGIN if plugins else RootCause.TENSORRT, lines, kept, len(nodes), folder)
