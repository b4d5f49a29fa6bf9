"""Judging a case's engine kernel by kernel, on a twin that hands over its inner tensors."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import onnx_ir as ir

from trtconform._util import progress, resources, tensors
from trtconform.backends.base import Trace
from trtconform.case import Case
from trtconform.errors import BuildError, InputError, RunError
from trtconform.graph import saving, walk
from trtconform.graph.quantized import quantizers
from trtconform.graph.retype import retype
from trtconform.model.kernel_verdict import LayersVerdict, of_ranks
from trtconform.model.samples import Sample, Step
from trtconform.parallel.collectives import OP_TYPE, collectives
from trtconform.processes import job
from trtconform.reference.against import SourceSteps
from trtconform.reference.kernels.blocks import MOST_SCORES, TooManyScores
from trtconform.reference.kernels.exchanges import between_exchanges, with_exchanges
from trtconform.reference.kernels.graph import StepGraph
from trtconform.reference.kernels.judging import judge_trace
from trtconform.reference.oracle import devices
from trtconform.reference.oracle.dry_run import DryRun, MetaTensor, NeedsValues
from trtconform.reference.sharding.exchanges import with_collectives
from trtconform.runner.build import Built
from trtconform.runner.builders import EngineBuilder
from trtconform.runner.placed import PlacedEngine

_SHARE_OF_MEMORY = 32
"""The inner tensors of one run may take the host's memory divided by this. They are judged in float64."""


_BYTES_TO_BUILD_TWICE = 24
"""For each weight, at most."""
_LONG_INPUTS = 1 << 24


@contextlib.contextmanager
def building_twin(case: Case, build_engine: EngineBuilder) -> Iterator[Future[Built] | None]:
    """While the block builds and loads the engine of a large model, another process builds its watched twin."""
    if not _is_wanted(case, build_engine) or not _can_build_twice(case, build_engine):
        yield None
        return
    with ThreadPoolExecutor(1, "twin") as pool:
        yield pool.submit(build_engine.watched_plan, case, apart=True)


def _is_wanted(case: Case, build_engine: EngineBuilder) -> bool:
    if case.layers is not None:
        return case.layers
    return build_engine.builder.watches_by_default or bool(quantizers(case.graph))


def _can_build_twice(case: Case, build_engine: EngineBuilder) -> bool:
    """A user's plugins are not called from a thread, nor is MPI. A builder that times kernels gets a quiet GPU."""
    builder = build_engine.builder
    if case.engine or case.plugins or build_engine.world.size > 1 or "tensorrt" not in builder.identity():
        return False
    from trtconform.backends.tensorrt import compat

    if compat.TIMES_TACTICS or not devices.is_heavy(case.graph, {}) or builder.why_not_watched(case.graph):
        return False
    return _BYTES_TO_BUILD_TWICE * sum(tensor.size for _, tensor in saving.weights(case.graph)) < resources.memory()


def _too_many_scores(model: ir.Model, sample: Sample) -> str | None:
    """With large inputs, the kernels before an attention take long to judge. So its size is looked at first."""
    if sum(math.prod(array.shape) for array in sample.inputs.values()) < _LONG_INPUTS:
        return None
    run = DryRun(model)
    ports = run.signature.inputs
    with contextlib.suppress(NeedsValues, BuildError, InputError):
        run.shapes({name: MetaTensor(tuple(sample.inputs[name].shape), port.dtype) for name, port in ports.items()})
    if run.largest_node <= 2 * MOST_SCORES[True]:
        return None
    return f"on the sample {sample.name}, an attention has more than {MOST_SCORES[True]:,} scores"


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

    def __init__(self, case: Case, build_engine: EngineBuilder, twin: Future[Built] | None = None) -> None:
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
            self._engine = PlacedEngine.of(build_engine.watched(case, twin.result() if twin else None))
        except (BuildError, RunError) as error:
            self._obstacle = f"its watched twin could not be made: {error}"
            return
        typed = retype(with_exchanges(model), self._precision, keep_fp32=case.keep_fp32).graph
        self._graph = StepGraph(between_exchanges(typed), self._precision, build_engine.builder.arithmetic)
        self._outputs = [walk.name_of(value) for value in model.graph.outputs]

    @classmethod
    def wanted(cls, case: Case, build_engine: EngineBuilder, twin: Future[Built] | None = None) -> "Watcher | None":
        """None unless the case asks for it, or leaves it open: then a quantized one is, and any on TensorRT."""
        return cls(case, build_engine, twin) if _is_wanted(case, build_engine) else None

    def run(self, step: Step) -> None:
        """Every step has to be run, in order: a kernel may be wrong only after other shapes. All ranks call this."""
        self._run = None
        if not self._engine:
            return
        job.stage("running")
        inputs = self._engine.split(step.sample.inputs)
        most_bytes = resources.memory() // _SHARE_OF_MEMORY // self._world.local.size
        self._obstacle = self._first(_too_many_scores(self._case.graph, step.sample))
        if self._obstacle:
            return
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
