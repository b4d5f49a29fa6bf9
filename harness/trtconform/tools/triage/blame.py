"""Whose fault a failure is: the model's in this precision, the sharding's, a plugin's or TensorRT's."""

import functools
import json
import time
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path

from trtconform._util import progress
from trtconform._util.files import file_name
from trtconform.backends import choice
from trtconform.case import Case
from trtconform.errors import TrtconformError
from trtconform.graph import walk
from trtconform.model.precision import Precision
from trtconform.model.result import CaseResult
from trtconform.plugins import catalog
from trtconform.plugins.network import Network
from trtconform.runner.precision import in_precision
from trtconform.runner.run import Runner
from trtconform.runner.sharding import sharding_fault
from trtconform.runner.worker import run_on_cpu
from trtconform.sources.resolving import resolved
from trtconform.tools.triage import bug_report
from trtconform.tools.triage.fp32_fallback import keeping, nodes_to_keep
from trtconform.tools.triage.reducing import reduce

_WORKERS = 4
_SECONDS_FOR_ONE_STEP = 120.0


class RootCause(StrEnum):
    """Whose fault a failure is."""

    PRECISION = "the model in this precision"
    CONVERSION = "the making of the model from its source"
    SHARDING = "the sharding"
    PLUGIN = "a plugin"
    TENSORRT = "TensorRT"


@dataclass(frozen=True)
class Finding:
    """What triage found."""

    root_cause: RootCause
    lines: list[str]
    keep_fp32: list[str] = field(default_factory=list)
    """Nodes with which in fp32 it was seen to pass."""
    nodes: int | None = None
    """In the smallest failing graph."""
    folder: Path | None = None

    def __str__(self) -> str:
        report = [f"bug report: {self.folder}"] if self.folder else []
        return "\n  ".join([f"the fault is in {self.root_cause}", *"\n".join([*self.lines, *report]).splitlines()])


@dataclass(frozen=True)
class Triage:
    """Replays a case as it was run, with its profiles and steps, and narrows a failure down."""

    case: Case
    precision: Precision
    backend: str
    folder: Path
    """Bug reports go into folders inside it."""
    ranks: int = 1
    seconds: float = 100.0
    """After this, the search returns what it has."""

    def run(self, *, fails_on_ranks: bool = False) -> Finding | None:
        """None if nothing fails. With `fails_on_ranks` that is known, and no ranks are started."""
        built = in_precision(resolved(self.case), self.precision)
        if built is not self.case or self.precision.quantized:  # its subgraphs must not be quantized or searched anew
            return replace(self, case=built, precision=self.precision.compute).run(fails_on_ranks=fails_on_ranks)
        deadline = time.monotonic() + self.seconds
        as_given = self.case.trial()
        case = as_given.unrolled().replace(against=None)
        if not as_given.came_sharded:
            as_given = case
        can_build = (self.backend == "tensorrt" or not choice.why_no_builder()) and not isinstance(case.source, Network)
        with Runner.for_search(self.backend, _WORKERS) as runner:
            if can_build:
                runner.executor(self.precision).warm_up()
            self._report("judging the model itself")
            on_cpu = run_on_cpu(case.replace(layers=False), self.precision)
            decodes_wrongly = any(prompt.first_wrong_step for prompt in on_cpu.decoding)
            if decodes_wrongly or any(verdict.wrong for verdict in case.export_verdicts.values()):
                return Finding(RootCause.CONVERSION, [f"with no TensorRT: {on_cpu.message}"])
            if not on_cpu.passed:
                return self._precision(runner if can_build else None, case, on_cpu, deadline)
            if self.case.original and not self.case.came_sharded and (finding := self._conversion()):
                return finding
            is_sharded = as_given.original if as_given.came_sharded else case.shard or case.sharding
            if self.ranks > 1 and is_sharded and (finding := self._sharding(as_given)):
                return finding
            self._report("running it in TensorRT")
            if can_build and (result := self._attempt(runner, case)).failed:
                return self._engine(runner, case, result, deadline)
        return None if self.ranks == 1 else self._on_ranks(as_given, known_to_fail=fails_on_ranks)

    def explain(self) -> str:
        """For a case that has just failed: the finding, or why there is none."""
        try:
            finding = self.run(fails_on_ranks=True)
        except TrtconformError as error:
            return f"it could not be done: {error}"
        return str(finding or "the failure does not come back in a new engine; look at what else the test does")

    def _report(self, doing: str) -> None:
        progress.report(f"{self.case.name} in {self.precision}: {doing}")

    def _attempt(self, runner: Runner, case: Case, timeout: float = _SECONDS_FOR_ONE_STEP) -> CaseResult:
        return runner.run(case, self.precision, timeout=timeout)

    def _precision(self, runner: Runner | None, case: Case, on_cpu: CaseResult, deadline: float) -> Finding:
        lines = [f"on the sample {case.steps_on()[on_cpu.failed_step].sample.name}, with no TensorRT: {on_cpu.message}"]
        kept = nodes_to_keep(case, self.precision, deadline) if self.precision.dtype.itemsize == 2 else None
        if kept is None:
            lines.append("It fails with every node in fp32 too. Look at the inputs and any tolerance.")
            return Finding(RootCause.PRECISION, lines)
        case = keeping(case, kept)
        lines.append(f"keep_fp32 = {json.dumps(case.keep_fp32, ensure_ascii=False)}")
        result = self._attempt(runner, case) if runner else CaseResult()
        if result.failed:
            lines.append(f"With this it passes on the cpu backend, but TensorRT fails: {result.message}")
        else:
            where = "in TensorRT" if result.passed else "on the cpu backend"
            lines.append(f"Verified {where}: with this, every sample passes.")
        return Finding(RootCause.PRECISION, lines, kept)

    def _conversion(self) -> Finding | None:
        result = run_on_cpu(self.case.trial(layers=True), self.precision)
        lines = [f"it fails with no TensorRT too: {result.message}"]
        return Finding(RootCause.CONVERSION, lines) if result.failed else None

    def _sharding(self, case: Case) -> Finding | None:
        """All ranks' graphs are computed in one process, with no TensorRT and no NCCL."""
        self._report("judging its sharding")
        try:
            faults = (sharding_fault(case, self.ranks, sample) for sample in case.samples_on(self.ranks))
            fault = next(filter(None, faults), None)
        except TrtconformError as error:
            fault = f"the graph sharded over {self.ranks} ranks cannot run: {error}"
        return Finding(RootCause.SHARDING, [fault]) if fault else None

    def _on_ranks(self, case: Case, *, known_to_fail: bool) -> Finding | None:
        """One engine is right, and so is the sharded graph without TensorRT."""
        sound = "it is right on one rank, and sharded without TensorRT"
        if known_to_fail:
            lines = [f"{sound}: look at its collectives and NCCL"]
            return Finding(RootCause.TENSORRT, lines) if self.backend == "tensorrt" else None
        with Runner(self.backend) as runner:
            result = runner.run(case, self.precision, ranks=self.ranks, timeout=_SECONDS_FOR_ONE_STEP)
        if result.passed:
            return None
        cause = RootCause.TENSORRT if self.backend == "tensorrt" else RootCause.SHARDING
        return Finding(cause, [f"{sound}, but on {self.ranks} ranks: {result.message}"])

    def _engine(self, runner: Runner, case: Case, failure: CaseResult, deadline: float) -> Finding:
        timeout = max(30.0, min(_SECONDS_FOR_ONE_STEP, 3 * failure.seconds))
        attempt = functools.partial(self._attempt, runner, timeout=timeout)
        in_parallel = runner.executor(self.precision).map
        reduced = reduce(attempt, case, failure, deadline, in_parallel, runner.workers, self._report)
        nodes = list(reduced.case.graph.graph)
        has_plugins = any(catalog.find(node) for node in nodes)
        listed = [f"{walk.label(node)} ({node.op_type})" for node in nodes[:12]]
        if len(nodes) > len(listed):
            listed.append("...")
        doubt = "" if reduced.smallest else ", and fewer may"
        lines = [
            f"{reduced.result.status}: {reduced.result.message}",
            f"{len(nodes)} of the {len(case.graph.graph)} nodes show it{doubt}: {', '.join(listed)}",
        ]
        if wrong := failure.layers and failure.layers.first_wrong:
            lines.insert(0, f"the search began at the first wrong step, with the nodes {wrong.describe_nodes()}")
        kept = []
        if self.precision.dtype.itemsize == 2 and len(nodes) < len(case.graph.graph) and not has_plugins:
            labels = [walk.label(node) for node in nodes]
            if not self._attempt(runner, keeping(case, labels)).failed:
                kept = labels
                lines.append(f"The whole model passes with keep_fp32 = {json.dumps([*case.keep_fp32, *kept])}")
        folder = self.folder / file_name(f"{case.name}-{self.precision}")
        bug_report.write(folder, reduced.case, self.precision, reduced.result, self.backend)
        return Finding(RootCause.PLUGIN if has_plugins else RootCause.TENSORRT, lines, kept, len(nodes), folder)
