"""Replaying a failing case without TensorRT and with it, and narrowing the failure down by its diagnosis."""

import json
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trtconform._util import progress
from trtconform._util.files import file_name
from trtconform._util.node_names import listed
from trtconform.backends import choice, sessions
from trtconform.case import Case
from trtconform.diagnose.known import findings_for
from trtconform.errors import InputError, TrtconformError
from trtconform.graph import walk
from trtconform.graph.quantized import quantizers
from trtconform.model.precision import Precision
from trtconform.model.result import CaseResult, Cause
from trtconform.plugins import catalog
from trtconform.plugins.network import Network
from trtconform.prepare.converted import WITHOUT_SOURCE, ConvertedCase, trial_of
from trtconform.prepare.datasets import can_stream, with_failed_samples
from trtconform.prepare.sharding import sharding_fault, steps_on, unrolled
from trtconform.prepare.typing import is_calibrated, typed_for, with_typing
from trtconform.reference.source_model import original_of
from trtconform.runner.fp32_search import in_precision, keeping
from trtconform.runner.run import Runner
from trtconform.runner.worker import run_here
from trtconform.tools.triage import bug_report
from trtconform.tools.triage.fp32_fallback import nodes_to_keep
from trtconform.tools.triage.reducing import Trials, reduce

_SECONDS_FOR_ONE_STEP = 120.0


@dataclass(frozen=True)
class Finding:
    """What triage found."""

    root_cause: Cause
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
    timeout: float = _SECONDS_FOR_ONE_STEP
    """After this, the build or a sample of the whole case counts as hung."""

    def run(self, *, fails_on_ranks: bool = False) -> Finding | None:
        """None if nothing fails. With `fails_on_ranks` that is known, and no ranks are started."""
        deadline = time.monotonic() + self.seconds
        typed = typed_for(self.case, self.backend)
        if is_calibrated(typed, self.precision):
            raise InputError("triage cuts graphs down, and no graph has the int8 of a calibration. Use Q/DQ nodes.")
        built = ConvertedCase.made_from(in_precision(typed, self.precision), precision=self.precision)
        if self.ranks > 1 and built.came_sharded and original_of(built) and (finding := self._sharding(built)):
            return finding
        if built.dataset and can_stream(built):
            with Runner(self.backend) as runner:
                result = runner.run(trial_of(built, dataset=built.dataset), self.precision, timeout=self.timeout)
            built = with_failed_samples(built, result)
        as_given = trial_of(built, lifecycle=built.lifecycle)
        case = trial_of(unrolled(as_given), **WITHOUT_SOURCE, lifecycle=built.lifecycle)
        can_build = (self.backend == "tensorrt" or not choice.why_no_builder()) and not isinstance(case.source, Network)
        with Runner.for_search(self.backend) as runner:
            result = CaseResult()
            if can_build:
                self._report("running it in TensorRT")
                runner.warm_up(case, self.precision)
                result = self._attempt(runner, case)
            has_source = built.export_verdicts or built.float_case or original_of(built)
            if result.layers and result.layers.first_wrong and not has_source:  # nothing else can be at fault
                return self._engine(runner, case, result, deadline)
            self._report("judging the model itself")
            on_cpu = run_here(self._without_tensorrt(built, case), self.precision, "cpu")
            if on_cpu.cause in (Cause.EXPORT, Cause.CONVERSION, Cause.GRAPH):
                return Finding(Cause(on_cpu.cause), [on_cpu.message])
            if not on_cpu.passed:
                return self._precision(runner if can_build else None, case, on_cpu, deadline)
            if self.ranks > 1 and (case.shard or case.sharding) and (finding := self._sharding(case)):
                return finding
            if result.failed:
                return self._engine(runner, case, result, deadline)
        if self.ranks == 1:
            return None
        return self._on_ranks(as_given if built.came_sharded else case, known_to_fail=fails_on_ranks)

    def _without_tensorrt(self, built: ConvertedCase, own: ConvertedCase) -> Case:
        """The case for the cpu backend on one rank, held to its module and its source, and not to a limit of loss."""
        owed: dict[str, Any] = {"export_verdicts": built.export_verdicts, "float_case": built.float_case}
        if original_of(built) and not built.came_sharded:
            owed |= {"against": built.against, "dropped_outputs": built.dropped_outputs}
        return with_typing(own, None).replace(
            **owed, layers="against" in owed or (None if quantizers(own.graph) else False), lifecycle=False
        )

    def explain(self) -> str:
        """For a case that has just failed: the finding, or why there is none."""
        try:
            finding = self.run(fails_on_ranks=True)
        except TrtconformError as error:
            return f"it could not be done: {error}"
        return str(finding or "the failure does not come back in a new engine; look at what else the test does")

    def _report(self, doing: str) -> None:
        progress.report(f"{self.case.name} in {self.precision}: {doing}")

    def _attempt(self, runner: Runner, case: Case) -> CaseResult:
        return runner.run(case, self.precision, timeout=self.timeout, ends_at_a_wrong_kernel=True)

    def _precision(self, runner: Runner | None, case: Case, on_cpu: CaseResult, deadline: float) -> Finding:
        lines = [f"with no TensorRT: {on_cpu.message}"]
        case = case.replace(lifecycle=False)
        kept = nodes_to_keep(case, self.precision, deadline) if self.precision.dtype.itemsize == 2 else None
        if kept is None:
            lines.append("It fails with every node in fp32 too. Look at the inputs and any tolerance.")
            return Finding(Cause.PRECISION, lines)
        case = keeping(case, kept)
        lines.append(f"keep_fp32 = {json.dumps(case.keep_fp32, ensure_ascii=False)}")
        result = self._attempt(runner, case) if runner else CaseResult()
        if result.failed:
            lines.append(f"With this it passes on the cpu backend, but TensorRT fails: {result.message}")
        else:
            where = "in TensorRT" if result.passed else "on the cpu backend"
            lines.append(f"Verified {where}: with this, every sample passes.")
        return Finding(Cause.PRECISION, lines, kept)

    def _sharding(self, case: Case) -> Finding | None:
        """All ranks' graphs are computed in one process, with no TensorRT and no NCCL."""
        self._report("judging its sharding")
        try:
            samples = dict.fromkeys(step.sample for step in steps_on(case, self.ranks))
            faults = (sharding_fault(case, self.ranks, sample) for sample in samples)
            fault = next(filter(None, faults), None)
        except TrtconformError as error:
            fault = f"the graph sharded over {self.ranks} ranks cannot run: {error}"
        return Finding(Cause.SHARDING, [fault]) if fault else None

    def _on_ranks(self, case: Case, *, known_to_fail: bool) -> Finding | None:
        """One engine is right, and so is the sharded graph without TensorRT."""
        right = "it is right on one rank, and sharded without TensorRT"
        if known_to_fail:
            lines = [f"{right}: look at its collectives and NCCL"]
            return Finding(Cause.TENSORRT, lines) if self.backend == "tensorrt" else None
        with Runner(self.backend) as runner:
            result = runner.run(case, self.precision, ranks=self.ranks, timeout=self.timeout)
        if result.passed:
            return None
        cause = Cause.TENSORRT if self.backend == "tensorrt" else Cause.SHARDING
        return Finding(cause, [f"{right}, but on {self.ranks} ranks: {result.message}"])

    def _engine(self, runner: Runner, case: Case, failure: CaseResult, deadline: float) -> Finding:
        timeout = min(self.timeout, _SECONDS_FOR_ONE_STEP, max(30.0, 3 * failure.seconds))
        reduced = reduce(Trials.on(runner, self.precision, timeout), case, failure, deadline, self._report)
        nodes = list(reduced.case.graph.graph)
        has_plugins = any(catalog.find(node) for node in nodes)
        labels = [walk.label(node) for node in nodes]
        doubt = "" if reduced.smallest else ", and fewer may"
        named = listed(labels, [node.op_type for node in nodes])
        lines = [
            f"{reduced.result.status}: {reduced.result.message}",
            f"{len(nodes)} of the {len(case.graph.graph)} nodes show it{doubt}: {named}",
        ]
        if wrong := failure.layers and failure.layers.first_wrong:
            lines.insert(0, f"the search began at the first wrong kernel, with the nodes {wrong.describe_nodes()}")
        release = str(sessions.release())
        known = findings_for(case, self.precision, release, failure.status, failure.message, failure.layers)
        lines += [f"{match.certainty}: {match}" for match in known]
        lines += [] if has_plugins else ["`trtconform fix`, with the same options, looks for a cure"]
        folder = self.folder / file_name(f"{case.name}-{self.precision}")
        bug_report.write(folder, reduced.case, self.precision, reduced.result, self.backend)
        return Finding(Cause.PLUGIN if has_plugins else Cause.TENSORRT, lines, nodes=len(nodes), folder=folder)
