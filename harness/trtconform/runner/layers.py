"""Judging a case's engine kernel by kernel, on a twin that hands over its inner tensors."""

import dataclasses
from typing import NamedTuple

import onnx_ir as ir

from trtconform import tensors
from trtconform._util import progress, resources
from trtconform.backends.base import Trace
from trtconform.case import Case, Step
from trtconform.errors import BuildError, RunError
from trtconform.execution import job
from trtconform.graph import walk
from trtconform.graph.retype import retype
from trtconform.layers import LayersVerdict, of_ranks
from trtconform.parallel.collectives import OP_TYPE, collectives
from trtconform.reference.against import SourceSteps
from trtconform.reference.layers.blocks import TooManyScores
from trtconform.reference.layers.exchanges import between_exchanges, with_exchanges
from trtconform.reference.layers.graph import StepGraph
from trtconform.reference.layers.judging import judge_trace
from trtconform.reference.sharding.exchanges import with_collectives
from trtconform.runner.builders import EngineBuilder
from trtconform.runner.placed import PlacedEngine

_SHARE_OF_MEMORY = 32
"""The inner tensors of one run may take the host's memory divided by this. They are judged in float64."""


class _Run(NamedTuple):
    inputs: tensors.Tensors
    """This rank's parts of them."""
    trace: Trace
    digest: str
    """Of the whole outputs."""


class Watcher:
    """Runs the steps of a case on a watched twin of its engine. The engine itself is never watched.

    Each rank judges its own kernels, and what each collective delivers from what the ranks sent.
    """

    def __init__(self, case: Case, build_engine: EngineBuilder) -> None:
        self._case = case
        self._precision = build_engine.precision
        self._world = build_engine.world
        self._engine: PlacedEngine | None = None
        self._run: _Run | None = None
        self._known: dict[tuple[str, str], LayersVerdict] = {}
        self._source = None
        if case.original and not case.came_sharded:
            self._source = SourceSteps(case, case.original, self._precision)
        shards = case.rank_graphs(self._world.size)
        model = shards.graphs[self._world.rank % len(shards.graphs)] if shards else case.graph
        self._model = model
        self._obstacle = self._first(self._obstacle_to(model, build_engine))
        if self._obstacle:
            return
        try:
            self._engine = PlacedEngine.of(build_engine.watched(case))
        except (BuildError, RunError) as error:
            self._obstacle = f"its watched twin could not be made: {error}"
            return
        typed = retype(with_exchanges(model), self._precision, keep_fp32=case.keep_fp32).graph
        self._graph = StepGraph(between_exchanges(typed), self._precision, build_engine.builder.arithmetic)
        self._outputs = [walk.name_of(value) for value in model.graph.outputs]

    @classmethod
    def wanted(cls, case: Case, build_engine: EngineBuilder) -> "Watcher | None":
        """None unless the case asks for it, or leaves it to a backend that watches by default."""
        wanted = build_engine.builder.watches_by_default if case.layers is None else case.layers
        return cls(case, build_engine) if wanted else None

    def run(self, step: Step) -> None:
        """Every step has to be run, in order: a kernel may be wrong only after other shapes. All ranks call this."""
        self._run = None
        if not self._engine:
            return
        job.stage("running")
        inputs = self._engine.split(step.sample.inputs)
        most_bytes = resources.memory() // _SHARE_OF_MEMORY // self._world.local.size
        trace = None
        problem = None
        try:
            trace = self._engine.local.trace(inputs, profile=step.profile, most_bytes=most_bytes)
        except RunError as error:
            problem = f"on the sample {step.sample.name}, {error}"
        self._obstacle = self._first(problem)
        if trace and not self._obstacle:
            outputs = self._engine.join({name: trace.outputs[name] for name in self._outputs})
            self._run = _Run(inputs, trace, tensors.digest(outputs))

    def judge(self, step: Step, outputs: tensors.Tensors) -> LayersVerdict:
        """The verdict on the last run, for the worst rank. `outputs` are those of the engine itself.

        A model that differs from the source that it is held against fails there, whatever its engine does.
        """
        sample = step.sample.name
        if self._source and (verdict := self._source.judge(step.sample.inputs)).failed:
            return dataclasses.replace(verdict, sample=sample)
        run = self._run
        self._run = None
        if run is None:
            return LayersVerdict(note=self._obstacle or "", sample=sample)
        if (sample, run.digest) not in self._known:
            self._known[sample, run.digest] = self._judge(step, run)
        verdict = dataclasses.replace(self._known[sample, run.digest], sample=sample)
        verdict = with_collectives(verdict, self._model, {**run.trace.outputs, **run.inputs}, self._world)
        if verdict.steps and run.digest != tensors.digest(outputs):
            note = "the watched twin's outputs differ from the engine's, so its right steps excuse nothing"
            verdict = dataclasses.replace(verdict, same_outputs=False, note=note)
        return of_ranks(self._world.allgather(verdict))

    def _obstacle_to(self, model: ir.Model, build_engine: EngineBuilder) -> str | None:
        if self._case.engine:
            return "a plan that was built elsewhere does not hand over its inner tensors"
        if self._world.size > 1 and self._case.sharding:
            return "an engine that Polygraphy sharded is not watched"
        if len(collectives(model)) > sum(node.op_type == OP_TYPE for node in model.graph):
            return "the graph has a collective inside an If, Loop or Scan"
        return build_engine.builder.why_not_watched(model)

    def _first(self, problem: str | None) -> str | None:
        """That of the first rank which has one, so that all go the same way."""
        return next(filter(None, self._world.allgather(problem)), None)

    def _judge(self, step: Step, run: _Run) -> LayersVerdict:
        progress.report(f"{self._case.name} in {self._precision}: judging the layers on {step.sample.name}")
        graph = self._graph
        known = {**run.trace.outputs, **run.inputs}
        trace = dataclasses.replace(
            run.trace,
            outputs={name: run.trace.outputs[name] for name in graph.signature.outputs},
            named=run.trace.named and {name: array for name, array in run.trace.named.items() if name in graph.values},
        )
        try:
            return judge_trace(graph, {name: known[name] for name in graph.signature.inputs}, trace)
        except (BuildError, TooManyScores) as error:
            return LayersVerdict(note=str(error))
        except MemoryError:
            return LayersVerdict(note=f"the sample {step.sample.name} takes too much memory. Use smaller shapes")
