"""The debug engine: a second one of the same graph, which hands over the tensors between its kernels."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import onnx_ir as ir

from trtconform._util import resources, tensors
from trtconform.backends import sessions
from trtconform.backends.base import Backend, Engine
from trtconform.backends.tensorrt.traces import debug_run_of
from trtconform.errors import BuildError, InputError, RunError
from trtconform.execute.building import Built, build_plan, load_engine
from trtconform.execute.placed import PlacedEngine
from trtconform.graph import saving, walk
from trtconform.graph.types import FLOAT, HALF_TYPES, element_types
from trtconform.model.recording import DebugRun
from trtconform.model.samples import Sample, Step
from trtconform.parallel.collectives import OP_TYPE, collectives
from trtconform.prepare.build import PreparedBuild
from trtconform.prepare.prepared import PreparedCase
from trtconform.processes.world import World
from trtconform.reference.kernels.blocks import MOST_SCORES
from trtconform.reference.oracle import cost
from trtconform.reference.oracle.dry_run import DryRun, MetaTensor, NeedsValues
from trtconform.target import inspector

_SHARE_OF_MEMORY = 32
"""The inner tensors of one run may take the host's memory divided by this. They are judged in float64."""
_BYTES_TO_BUILD_TWICE = 24
"""For each weight, at most."""
_LONG_INPUTS = 1 << 24


class DebugEngine:
    """Runs the steps of a case a second time, and records its kernels' tensors. It is never timed or saved.

    All ranks make the same calls.
    """

    def __init__(self, prepared: PreparedCase, backend: Backend, world: World) -> None:
        self._prepared = prepared
        self._build = prepared.build
        self._backend = backend
        self._world = world
        self._engine: PlacedEngine | None = None
        self._early: Future[Built] | None = None
        self._layers = "{}"
        self._obstacle = self._first(_obstacle_to(self._build.graph, backend)) if self._build else None

    @contextlib.contextmanager
    def built_meanwhile(self) -> Iterator[None]:
        """In the block, the engine itself is built. A large debug engine is built at the same time."""
        with ThreadPoolExecutor(1, "debug engine") as pool:
            if not self._obstacle and self._can_build_twice():
                self._early = pool.submit(self._plan, apart=True)
            yield

    def load_beside(self, engine: Engine) -> None:
        """Get ready, once the engine is. A plan that was built elsewhere is its own debug engine."""
        if self._obstacle:
            return
        self._layers = engine.layers()
        if self._build is None:
            self._engine = PlacedEngine.of(engine)
            return
        outputs = {}
        release = sessions.release() if self._backend.name == "tensorrt" else None
        if release and not release.shows_unfused_tensors:
            candidates = observable_tensors(self._build.typed.graph)
            outputs = inspector.tensors_between(inspector.read_layers(self._layers), candidates)
            if obstacle := self._first(None if outputs else inspector.NOTHING_BETWEEN):
                self._obstacle = obstacle
                return
        try:
            built = self._early.result() if self._early else self._plan(debug_outputs=outputs)
            self._engine = PlacedEngine.of(load_engine(self._backend, built.loading(beside=engine), self._world)[0])
        except (BuildError, RunError) as error:
            self._obstacle = f"its debug engine could not be made: {error}"

    def run(self, step: Step, outputs: tensors.Tensors) -> DebugRun:
        """`outputs` are the engine's own. Every step has to be run: a kernel may be wrong only after other shapes."""
        engine = self._engine
        obstacle = self._obstacle or self._first(_too_many_scores(self._prepared.case.graph, step.sample))
        if obstacle or engine is None:
            return DebugRun(obstacle=obstacle or "")
        most_bytes = resources.memory() // _SHARE_OF_MEMORY // self._world.local.size
        trace = None
        try:
            trace = engine.local.trace(engine.split(step.sample.inputs), profile=step.profile, most_bytes=most_bytes)
        except RunError as error:
            obstacle = f"on the sample {step.sample.name}, {error}"
        if (obstacle := self._first(obstacle)) or trace is None:
            return DebugRun(obstacle=obstacle or "")
        own = engine.join({name: trace.outputs[name] for name in outputs})
        return debug_run_of(trace, outputs, self._layers, own)

    def close(self) -> None:
        """Free its memory."""
        if self._engine:
            self._engine.close()

    def _plan(self, **options: Any) -> Built:
        assert self._build is not None
        build = self._build.for_debugging
        if any(options.values()):
            build = dataclasses.replace(build, options=dataclasses.replace(build.options, **options))
        return build_plan(self._backend, build, self._world)

    def _can_build_twice(self) -> bool:
        """A user's plugins are not called from a thread, nor is MPI. A builder that times kernels gets a quiet GPU."""
        if self._build is None or self._prepared.case.plugins or self._world.size > 1:
            return False
        if "tensorrt" not in self._backend.identity() or sessions.times_tactics():
            return False
        is_heavy = cost.is_heavy(self._build.graph, {})
        return is_heavy and _BYTES_TO_BUILD_TWICE * _weight_count(self._build) < resources.memory()

    def _first(self, problem: str | None) -> str | None:
        """The problem of the first rank which has one, so that all go the same way."""
        return next(filter(None, self._world.allgather(problem)), None)


def observable_tensors(model: ir.Model) -> list[str]:
    """The float tensors inside a graph, which a debug engine may have as further outputs."""
    types = element_types(model)
    results = (value for node in model.graph if node.op_type != "Constant" for value in walk.results(node))
    inner = (value for value in results if not value.is_graph_output() and types.get(value) in (FLOAT, *HALF_TYPES))
    return [walk.name_of(value) for value in inner]


def _weight_count(build: PreparedBuild) -> int:
    return sum(tensor.size for _, tensor in saving.weights(build.graph))


def _obstacle_to(model: ir.Model, backend: Backend) -> str | None:
    if len(collectives(model)) > sum(node.op_type == OP_TYPE for node in model.graph):
        return "the graph has a collective inside an If, Loop or Scan"
    return backend.why_no_debug_engine(model)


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
