"""An engine's life: whatever users do to it after its first build, its answers must stay the same."""

import contextlib
import dataclasses
from collections.abc import Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from trtconform._util import progress, tensors
from trtconform._util.cache import Cache
from trtconform._util.files import write_atomically
from trtconform.backends import choice, sessions
from trtconform.backends.base import Backend, BuildOptions, Engine, Plan
from trtconform.backends.plugin_loading import PortablePlugins
from trtconform.case import Case
from trtconform.errors import BuildError, RunError, Unavailable
from trtconform.execute.building import build_plan
from trtconform.graph.builder import GraphBuilder
from trtconform.graph.signature import Signature
from trtconform.model.precision import Precision
from trtconform.model.recording import ChangedRun, StageEnded
from trtconform.model.settings import BuilderSettings, Stage
from trtconform.prepare.build import prepare_build
from trtconform.prepare.checklist import runs_whole
from trtconform.prepare.prepared import PreparedCase
from trtconform.processes import job
from trtconform.processes.executor import Executor, WorkerLost
from trtconform.processes.world import World
from trtconform.target import tf32

Outputs = Iterator[tuple[int, tensors.Tensors]]
"""Each with the position of its run among the distinct ones."""
_SAME_PLAN = (Stage.FRESH_PROCESS, Stage.PROFILES, Stage.THREADS, Stage.CUDA_GRAPH)
"""The stages that run the same plan. The others build another, whose kernels may round differently."""
_REPEATS = 8
"""An engine that gives the same bits so many times counts as deterministic."""
_FRESH_PROCESS_SECONDS = 3600.0


@dataclasses.dataclass
class _Anew:
    """A builder that uses no cached plan, and no timing cache but the one that it is given."""

    backend: Backend
    timing_cache: str | None = None
    other_weights: bool = False
    model: ir.Model | None = None
    """The last one that it was given."""

    def identity(self) -> Mapping[str, Any]:
        return self.backend.identity()

    def compile(self, model: ir.Model, options: BuildOptions) -> Plan:
        self.model = model
        options = dataclasses.replace(options, anew=True, timing_cache=self.timing_cache)
        return self.backend.compile(_with_other_weights(model) if self.other_weights else model, options)


class Life:
    """Takes an engine through the stages of its life, and records the runs whose bits change."""

    def __init__(self, prepared: PreparedCase, engine: Engine, backend: Backend, world: World) -> None:
        self._prepared = prepared
        self._engine = engine
        self._backend = backend
        self._world = world
        distinct = {}
        for position, step in enumerate(prepared.steps):
            if runs_whole(prepared, step):
                distinct[step.sample, step.profile] = position
        self._positions = list(distinct.values())
        self._first: dict[int, tensors.Tensors] = {}
        """For each of `_runs`, the engine's own outputs."""

    def through(self, stage: Stage) -> Iterator[ChangedRun | StageEnded]:
        """The recording of one stage."""
        job.stage("running")
        progress.report(f"{self._prepared.case.name} in {self._prepared.precision}: the stage {stage}")
        runs = 0
        try:
            self._begin()
            with contextlib.closing(self._outputs_in(stage)) as results:
                for index, outputs in results:
                    runs += 1
                    if not _same_bits(self._first[index], outputs):
                        deterministic = stage in _SAME_PLAN and self._is_deterministic(index)
                        yield ChangedRun(stage, self._positions[index], outputs, self._first[index], deterministic)
                        job.stage("running")
        except Unavailable as reason:
            yield StageEnded(stage, runs, obstacle=str(reason))
        except (BuildError, RunError) as error:
            raise type(error)(f"in the stage {stage}, {error}", failure=error.failure) from None
        else:
            yield StageEnded(stage, runs)

    @property
    def _runs(self) -> list[tuple[tensors.Tensors, int]]:
        steps = [self._prepared.steps[position] for position in self._positions]
        return [(step.sample.inputs, step.profile) for step in steps]

    def _begin(self) -> None:
        if self._world.size > 1:
            raise Unavailable("only an engine on one rank is taken through its life")
        if not self._positions:
            raise Unavailable("none of its samples runs in one piece")
        self._first = self._first or dict(self._run(self._engine))

    def _outputs_in(self, stage: Stage) -> Generator[tuple[int, tensors.Tensors], None, None]:
        match stage:
            case Stage.REBUILD:
                yield from self._run_plan(*self._build(_Anew(self._backend)))
            case Stage.TIMING_CACHE:
                yield from self._with_timing_cache()
            case Stage.FRESH_PROCESS:
                yield from self._in_fresh_process()
            case Stage.PROFILES:
                yield from self._engine.lifecycle().in_turns(self._runs)
            case Stage.THREADS:
                yield from self._engine.lifecycle().at_once(self._runs)
            case Stage.CUDA_GRAPH:
                yield from self._engine.lifecycle().replayed(self._runs)
            case Stage.WEIGHT_STREAMING:
                yield from self._with_streamed_weights()
            case Stage.REFIT:
                yield from self._refitted()

    def _is_deterministic(self, index: int) -> bool:
        inputs, profile = self._runs[index]
        again = (self._engine.run(inputs, profile=profile) for _ in range(_REPEATS))
        return all(_same_bits(self._first[index], outputs) for outputs in again)

    def _run(self, engine: Engine) -> Outputs:
        for index, (inputs, profile) in enumerate(self._runs):
            job.stage("running")
            yield index, engine.run(inputs, profile=profile)

    def _load(self, plan: Plan, signature: Signature) -> Engine:
        return self._backend.load(plan, signature, self._prepared.precision, World())

    def _run_plan(self, plan: Plan, signature: Signature) -> Outputs:
        with self._load(plan, signature) as engine:
            yield from self._run(engine)

    def _build(self, builder: _Anew | Backend, *flags: str) -> tuple[Plan, Signature]:
        build = self._prepared.build
        if build is None:
            raise Unavailable("a plan that was built elsewhere cannot be built again")
        job.stage("building")
        settings = dataclasses.replace(build.options.settings, flags=(*build.options.settings.flags, *flags))
        options = dataclasses.replace(build.options, settings=settings)
        built = build_plan(builder, dataclasses.replace(build, options=options, save_as=None), World())
        return built.plan, built.signature

    def _given_or_built(self, *flags: str) -> tuple[Plan, Signature]:
        case = self._prepared.case
        if case.engine:
            return self._backend.open_plan(Path(case.engine), Signature.of(case.graph))
        return self._build(self._backend, *flags)

    def _with_timing_cache(self) -> Outputs:
        """One build fills the cache and one reads it. So do two loads with TensorRT-RTX's runtime cache."""
        self._engine.lifecycle()  # other backends have no such caches
        with Cache().scratch() as folder:
            builder = _Anew(self._backend, str(folder / "timings"))
            kernels: dict[int, bytes] = {}
            for _ in range(2):
                plan, signature = self._build(builder)
                with self._load(dataclasses.replace(plan, kernels=kernels), signature) as engine:
                    yield from self._run(engine)
                    kernels = engine.kernels()

    def _in_fresh_process(self) -> Outputs:
        backend = self._backend
        plan, signature = self._given_or_built()
        here = dict(self._run_plan(plan, signature))
        plugins = PortablePlugins.of(self._prepared.case.graphs, creators=backend.name != "cpu")
        job.stage("running", _FRESH_PROCESS_SECONDS)
        with Cache().scratch() as folder, Executor(environment=tf32.environment(tf32.enabled())) as executor:
            write_atomically(folder / "plan", bytes(plan.data))
            arguments = (backend.name, folder / "plan", plan.origin, signature, self._prepared.precision, plugins)
            try:
                (there,) = executor.call(_load_and_run, *arguments, self._runs, timeout=_FRESH_PROCESS_SECONDS)
            except WorkerLost as lost:
                raise RunError(str(lost), failure=lost.failure) from None
        earlier = self._first
        try:
            self._first = here  # a plan that is never cached has been built again, and may have other bits
            yield from enumerate(there)
        finally:
            self._first = earlier

    def _with_streamed_weights(self) -> Outputs:
        self._engine.lifecycle()
        if "WEIGHT_STREAMING" not in sessions.session().facts()["flags"] or self._prepared.case.builder.weakly_typed:
            raise Unavailable("it needs a strongly typed network, and TensorRT 10 or later")
        with self._load(*self._given_or_built("WEIGHT_STREAMING")) as engine:
            for share in (0.0, 0.5):
                engine.lifecycle().stream_weights(share)
                yield from self._run(engine)

    def _refitted(self) -> Outputs:
        """The plan is built from other weights, so a refit that does nothing shows."""
        self._engine.lifecycle()
        if not sessions.session().facts()["refits_from_onnx"]:
            raise Unavailable("refitting from an ONNX model needs TensorRT 10 or later")
        try:
            build_plan(self._backend, prepare_build(_refittable_product(), Precision.FP16, World()), World())
        except BuildError:
            raise Unavailable("this TensorRT builds no refittable engine here, not even of one MatMul") from None
        builder = _Anew(self._backend, other_weights=True)
        with self._load(*self._build(builder, "REFIT")) as engine:
            assert builder.model is not None
            engine.lifecycle().refit(builder.model)
            yield from self._run(engine)


def _load_and_run(
    backend_name: str,
    path: Path,
    origin: str,
    signature: Signature,
    precision: Precision,
    plugins: PortablePlugins,
    runs: Sequence[tuple[tensors.Tensors, int]],
) -> list[tensors.Tensors]:
    """In the fresh process."""
    plugins.load()
    with contextlib.closing(choice.open_backend(backend_name)) as backend:
        backend.enter(World())
        engine = backend.load(Plan(memoryview(path.read_bytes()), origin), signature, precision, World())
        return [engine.run(inputs, profile=profile) for inputs, profile in runs]


def _same_bits(first: tensors.Tensors, second: tensors.Tensors) -> bool:
    return all(np.array_equal(tensors.bits(first[name]), tensors.bits(second[name])) for name in first)


def _with_other_weights(model: ir.Model) -> ir.Model:
    """A copy whose matrices and filters have their values in reverse. Vectors may be read when building."""
    other = model.clone()
    weights = [
        (value, value.const_value)
        for value in other.graph.initializers.values()
        if value.const_value is not None
        and value.const_value.dtype.is_floating_point()
        and len(value.const_value.shape) > 1
    ]
    if not weights:
        raise Unavailable("its graph has no matrices or filters among its initializers")
    for value, tensor in weights:
        value.const_value = ir.Tensor(np.flip(tensor.numpy()).copy(), tensor.dtype, name=value.name)
    return other


def _refittable_product() -> Case:
    op = GraphBuilder("product")
    op("MatMul", op.input("x", [8, 8]), np.arange(64.0).reshape(8, 8), name="y")
    return Case("product", op.model({"y": [8, 8]}), builder=BuilderSettings(flags=("REFIT",)))
