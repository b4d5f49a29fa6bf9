"""The second stage: from a `PreparedCase` to a recording."""

import contextlib
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from trtconform._util import progress
from trtconform._util.tensors import Tensors
from trtconform.backends.base import Backend, Builder, Engine
from trtconform.errors import PeerStopped, PluginError, RunError, TrtconformError
from trtconform.execute import engines
from trtconform.execute.debug_engine import DebugEngine
from trtconform.execute.lifecycle import Life
from trtconform.execute.runtime_cache import RuntimeCache
from trtconform.execute.streaming import stream
from trtconform.execute.tokens import decode
from trtconform.model.arithmetic import TENSOR_CORES
from trtconform.model.checklist import Subject
from trtconform.model.recording import Ended, Entry, Run, Started
from trtconform.model.result import ELSEWHERE, Error
from trtconform.model.samples import Step
from trtconform.model.settings import Stage
from trtconform.prepare.checklist import is_decoded, runs_whole
from trtconform.prepare.prepared import PreparedCase
from trtconform.processes import job
from trtconform.processes.world import World
from trtconform.status import Status

RunStep = Callable[[Engine, Step], Tensors]


def run_once(engine: Engine, step: Step) -> Tensors:
    """The usual way to run a step. A benchmark has its own."""
    return engine.run(step.sample.inputs, profile=step.profile)


def execute(
    prepared: PreparedCase,
    builder: Builder | None,
    world: World,
    *,
    run_step: RunStep = run_once,
    save_plans: Path | None = None,
    runtime_cache: RuntimeCache | None = None,
) -> Generator[Entry, None, None]:
    """Build the engine, and take all steps through one execution context. All ranks call this.

    Whatever the engine does ends up in the recording, a refusal or a failure too. Only bad input is raised.

    Args:
        prepared: What to run. Without steps, its engine is only built.
        builder: A backend, unless nothing is run. None for outputs that were made elsewhere.
        world: The ranks.
        run_step: Runs one step.
        save_plans: A folder for the plans that TensorRT builds.
        runtime_cache: Gives the engine the kernels of an earlier run, and is given those of this one.
    """
    execution = _Execution(prepared, world, run_step, save_plans, runtime_cache)
    try:
        yield from execution.entries(builder)
    except PeerStopped:
        raise
    except (PluginError, RunError, RuntimeError) as error:
        is_refused = isinstance(error, PluginError) and not execution.has_engine
        yield Ended(Error.of(error, Status.UNSUPPORTED if is_refused else Status.RUN_ERROR), execution.position)
    except TrtconformError as error:
        if error.failure is None:
            raise
        yield Ended(Error.of(error), execution.position)
    else:
        yield Ended()


def _work_of(steps: Sequence[Step]) -> list[int]:
    """Roughly. However small it is, a step compiles kernels for its shapes, and is judged node by node."""
    sizes = [sum(math.prod(array.shape) for array in step.sample.inputs.values()) for step in steps]
    return [1 + size + max(sizes) for size in sizes]


@dataclass
class _Execution:
    prepared: PreparedCase
    world: World
    run_step: RunStep
    save_plans: Path | None
    runtime_cache: RuntimeCache | None
    has_engine: bool = False
    position: int = 0

    def entries(self, builder: Builder | None) -> Iterator[Entry]:
        prepared = self.prepared
        if prepared.case.outputs and prepared.build is None:
            yield Started(ELSEWHERE, TENSOR_CORES)
            for position, given in enumerate(prepared.case.outputs):
                yield Run(position, given.values, relative_error=given.relative_error)
        elif prepared.steps:
            yield from self._with_engine(cast(Backend, builder))
        else:
            assert builder is not None and prepared.build is not None
            yield engines.only_build(builder, prepared.build, self.world, self.save_plans)[1]

    def _with_engine(self, backend: Backend) -> Iterator[Entry]:
        prepared = self.prepared
        with contextlib.ExitStack() as stack:
            debug = None
            if prepared.item(Subject.KERNELS):
                debug = DebugEngine(prepared, backend, self.world)
            with debug.built_meanwhile() if debug else contextlib.nullcontext():
                engine, started = self._engine(backend)
                stack.enter_context(engine)
                self.has_engine = True
            if debug:
                stack.callback(debug.close)  # before the engine, whose runtime cache it shares
                debug.load_beside(engine)
            yield started
            for position in progress.paced(range(len(prepared.steps)), _work_of(prepared.steps)):
                self.position = position
                yield from self._step(engine, debug)
            if prepared.items(Subject.DATASET):
                yield from stream(prepared, engine, debug)
            if self.runtime_cache:
                self.runtime_cache.take_from(engine)
            life = Life(prepared, engine, backend, self.world)
            for item in prepared.items(Subject.LIFECYCLE):
                yield from life.through(Stage(item.name))

    def _engine(self, backend: Backend) -> tuple[Engine, Started]:
        prepared = self.prepared
        if prepared.build is None:
            return engines.open_engine(backend, prepared.case, prepared.precision, self.world)
        return engines.build_engine(backend, prepared.build, self.world, self.save_plans, self.runtime_cache)

    def _step(self, engine: Engine, debug: DebugEngine | None) -> Iterator[Entry]:
        prepared = self.prepared
        step = prepared.steps[self.position]
        if runs_whole(prepared, step):
            job.stage("running")
            progress.report(f"{prepared.case.name} in {prepared.precision}: running the sample {step.sample.name}")
            outputs = self.run_step(engine, step)
            yield Run(self.position, outputs, debug.run(step, outputs) if debug else None)
        if is_decoded(prepared.case, step):
            yield from decode(prepared, self.position, engine, debug)
