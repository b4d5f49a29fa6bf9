"""Judging a case's engine kernel by kernel, on a twin that hands over its inner tensors."""

import dataclasses

from trtconform import tensors
from trtconform._util import progress, resources
from trtconform.backends.base import Engine, Trace
from trtconform.case import Case, Step
from trtconform.errors import BuildError, RunError
from trtconform.execution import job
from trtconform.graph.retype import retype
from trtconform.layers import LayersVerdict
from trtconform.reference.against import SourceSteps
from trtconform.reference.layers.graph import StepGraph
from trtconform.reference.layers.judging import judge_trace
from trtconform.runner.builders import EngineBuilder

_SHARE_OF_MEMORY = 32
"""The inner tensors of one run may take the host's memory divided by this. They are judged in float64."""


class Watcher:
    """Runs the steps of a case on a watched twin of its engine. The engine itself is never watched."""

    def __init__(self, case: Case, build_engine: EngineBuilder) -> None:
        self._case = case
        self._precision = build_engine.precision
        self._engine: Engine | None = None
        self._trace: Trace | None = None
        self._known: dict[tuple[str, str], LayersVerdict] = {}
        self._source = case.original and SourceSteps(case, case.original, self._precision)
        self._obstacle = self._obstacle_to(build_engine)
        if self._obstacle:
            return
        try:
            self._engine = build_engine.watched(case)
        except (BuildError, RunError) as error:
            self._obstacle = f"its watched twin could not be made: {error}"
            return
        typed = retype(case.graph, self._precision, keep_fp32=case.keep_fp32).graph
        self._graph = StepGraph(typed, self._precision, build_engine.builder.arithmetic)

    @classmethod
    def wanted(cls, case: Case, build_engine: EngineBuilder) -> "Watcher | None":
        """None unless the case asks for it, or leaves it to a backend that watches by default."""
        wanted = build_engine.builder.watches_by_default if case.layers is None else case.layers
        return cls(case, build_engine) if wanted else None

    def _obstacle_to(self, build_engine: EngineBuilder) -> str | None:
        if self._case.engine:
            return "a plan that was built elsewhere does not hand over its inner tensors"
        if build_engine.world.size > 1 or self._case.unrolled() is not self._case:
            return "only an engine on one rank, without collectives, can be watched"
        return build_engine.builder.why_not_watched(self._case.graph)

    def run(self, step: Step) -> None:
        """Every step has to be run, in order: a kernel may be wrong only after other shapes."""
        self._trace = None
        if self._engine:
            job.stage("running")
            try:
                most_bytes = resources.memory() // _SHARE_OF_MEMORY
                self._trace = self._engine.trace(step.sample.inputs, profile=step.profile, most_bytes=most_bytes)
            except RunError as error:
                self._obstacle = f"on the sample {step.sample.name}, {error}"

    def judge(self, step: Step, outputs: tensors.Tensors) -> LayersVerdict:
        """The verdict on the last run. `outputs` are those of the engine itself.

        A model that differs from the source that it is held against fails there, whatever its engine does.
        """
        if self._source and (verdict := self._source.judge(step.sample.inputs)).failed:
            return dataclasses.replace(verdict, sample=step.sample.name)
        trace = self._trace
        self._trace = None
        if trace is None:
            return LayersVerdict(note=self._obstacle or "", sample=step.sample.name)
        digest = tensors.digest(trace.outputs)
        if (step.sample.name, digest) not in self._known:
            self._known[step.sample.name, digest] = self._judge(step, trace)
        verdict = dataclasses.replace(self._known[step.sample.name, digest], sample=step.sample.name)
        if verdict.steps and digest != tensors.digest(outputs):
            note = "the watched twin's outputs differ from the engine's, so its right steps excuse nothing"
            return dataclasses.replace(verdict, same_outputs=False, note=note)
        return verdict

    def _judge(self, step: Step, trace: Trace) -> LayersVerdict:
        progress.report(f"{self._case.name} in {self._precision}: judging the layers on {step.sample.name}")
        try:
            return judge_trace(self._graph, step.sample.inputs, trace)
        except BuildError as error:
            return LayersVerdict(note=str(error))
        except MemoryError:
            return LayersVerdict(note=f"the sample {step.sample.name} takes too much memory. Use smaller shapes")
