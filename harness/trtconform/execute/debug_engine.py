"""The debug engine: a second one of the same graph, which hands over the tensors between its kernels."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import onnx_ir as ir

from trtconform._util import resources, tensors
from trtconform.backends.base import Backend
from trtconform.errors import BuildError, InputError, RunError
from trtconform.execute.building import Built, build_plan, load_engine
from trtconform.execute.placed import PlacedEngine
from trtconform.graph import saving, walk
from trtconform.model.recording import DebugRun
from trtconform.model.samples import Sample, Step
from trtconform.parallel.collectives import OP_TYPE, collectives
from trtconform.prepare.build import PreparedBuild
from trtconform.prepare.prepared import PreparedCase
from trtconform.processes.world import World
from trtconform.reference.kernels.blocks import MOST_SCORES
from trtconform.reference.oracle import devices
from trtconform.reference.oracle.dry_run import DryRun, MetaTensor, NeedsValues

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
        assert prepared.build is not None
        self._prepared = prepared
        self._build = prepared.build
        self._backend = backend
        self._world = world
        self._engine: PlacedEngine | None = None
        self._obstacle = self._first(_obstacle_to(self._build.graph, backend))

    @contextlib.contextmanager
    def built_meanwhile(self) -> Iterator[None]:
        """It is ready after the block, in which the engine itself is built. A large one is built at the same time."""
        with ThreadPoolExecutor(1, "debug engine") as pool:
            early = pool.submit(self._plan, apart=True) if not self._obstacle and self._can_build_twice() else None
            yield
            if not self._obstacle:
                self._load(early)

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
        own = engine.join({name: trace.outputs[name] for name in map(walk.name_of, self._build.graph.graph.outputs)})
        return DebugRun(trace, same_outputs=tensors.digest(own) == tensors.digest(outputs))

    def close(self) -> None:
        """Free its memory."""
        if self._engine:
            self._engine.close()

    def _plan(self, *, apart: bool = False) -> Built:
        build = self._build.for_debugging
        if apart:
            build = dataclasses.replace(build, options=dataclasses.replace(build.options, apart=True))
        return build_plan(self._backend, build, self._world)

    def _load(self, early: Future[Built] | None) -> None:
        try:
            built = early.result() if early else self._plan()
            self._engine = PlacedEngine.of(load_engine(self._backend, built, self._world)[0])
        except (BuildError, RunError) as error:
            self._obstacle = f"its debug engine could not be made: {error}"

    def _can_build_twice(self) -> bool:
        """A user's plugins are not called from a thread, nor is MPI. A builder that times kernels gets a quiet GPU."""
        if self._prepared.case.plugins or self._world.size > 1 or "tensorrt" not in self._backend.identity():
            return False
        from trtconform.backends.tensorrt import compat

        if compat.TIMES_TACTICS or not devices.is_heavy(self._build.graph, {}):
            return False
        return _BYTES_TO_BUILD_TWICE * _weight_count(self._build) < resources.memory()

    def _first(self, problem: str | None) -> str | None:
        """The problem of the first rank which has one, so that all go the same way."""
        return next(filter(None, self._world.allgather(problem)), None)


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
