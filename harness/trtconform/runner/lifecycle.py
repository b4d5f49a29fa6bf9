"""An engine's life: whatever users do to it after its first build, its answers must stay the same."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from trtconform._util import progress, tensors
from trtconform._util.cache import Cache
from trtconform._util.files import write_atomically
from trtconform.backends import choice, tf32
from trtconform.backends.base import Backend, BuildOptions, Engine, Plan
from trtconform.backends.plugin_loading import PortablePlugins
from trtconform.case import Case
from trtconform.errors import BuildError, Mismatch, RunError, Unavailable
from trtconform.graph.builder import GraphBuilder
from trtconform.graph.signature import Signature
from trtconform.model.precision import Precision
from trtconform.model.samples import DECODE, Step
from trtconform.model.settings import BuilderSettings, Stage
from trtconform.processes import job
from trtconform.processes.executor import Executor, WorkerLost
from trtconform.processes.world import World
from trtconform.runner.build import build_plan
from trtconform.runner.builders import EngineBuilder
from trtconform.sources.decoding import covers

Outputs = Iterator[tuple[int, tensors.Tensors]]
"""Each with the position of its step."""
_SAME_BITS = (Stage.FRESH_PROCESS, Stage.PROFILES, Stage.THREADS, Stage.CUDA_GRAPH)
"""The stages that run the same plan. The others build another, whose kernels may round differently."""
_REPEATS = 8
"""An engine that gives the same bits so many times counts as deterministic."""
_FRESH_PROCESS_SECONDS = 3600.0


def check_lifecycle(
    case: Case,
    stages: Sequence[Stage],
    engine: Engine,
    build_engine: EngineBuilder,
    steps: Sequence[Step],
    judge_step: Callable[[Step, tensors.Tensors], None],
) -> None:
    """Take a case through these stages, once `engine` has passed. Each is a check of its own.

    Raises:
        Mismatch: The answers changed in a stage.
        Unavailable: None of the stages can be run here.
    """
    record = build_engine.record
    distinct = {(step.sample, step.profile): step for step in steps if _runs_whole(case, step)}
    life = _Life(case, engine, build_engine, list(distinct.values()), judge_step)
    problems: list[str] = []
    passed = []
    not_run: dict[str, list[Stage]] = {}
    for stage in stages:
        job.stage("running")
        progress.report(f"{case.name} in {build_engine.precision}: the stage {stage}")
        try:
            problem = life.problem_in(stage)
        except Unavailable as reason:
            not_run.setdefault(str(reason), []).append(stage)
            continue
        except (BuildError, RunError) as error:
            raise type(error)("\n".join([*problems, f"in the stage {stage}, {error}"]), failure=error.failure) from None
        record.add_check(None, stage, "lifecycle", problem is None, -math.inf if problem else 1.0, {})
        if problem:
            problems.append(f"{case.name} in {build_engine.precision}, in the stage {stage}: {problem}")
        else:
            passed.append(stage)
    reasons = [f"{case.name}: not run: {', '.join(own)}: {reason}" for reason, own in not_run.items()]
    if not (passed or problems):
        raise Unavailable("\n".join(reasons))
    if passed and len(stages) > 1:
        record.note(f"{case.name} in {build_engine.precision}: the same answers after {', '.join(passed)}")
    for line in reasons:
        record.note(line)
    if problems:
        raise Mismatch("\n".join(problems))


def _runs_whole(case: Case, step: Step) -> bool:
    """A decoder's long sample may fit the engine only in single steps."""
    shapes = {name: array.shape for name, array in step.sample.inputs.items()}
    return step.kind != DECODE or covers(case.profiles, shapes)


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


@dataclasses.dataclass
class _Life:
    case: Case
    engine: Engine
    build_engine: EngineBuilder
    steps: Sequence[Step]
    judge_step: Callable[[Step, tensors.Tensors], None]
    first: dict[int, tensors.Tensors] = dataclasses.field(default_factory=dict)
    """By step, the outputs of the engine that has passed."""

    @property
    def runs(self) -> list[tuple[tensors.Tensors, int]]:
        return [(step.sample.inputs, step.profile) for step in self.steps]

    def problem_in(self, stage: Stage) -> str | None:
        if self.build_engine.world.size > 1:
            raise Unavailable("only an engine on one rank is taken through its life")
        if not self.steps:
            raise Unavailable("none of its samples runs in one piece")
        self.first = self.first or dict(self._run(self.engine))
        with contextlib.closing(self._outputs_in(stage)) as results:
            for index, outputs in results:
                if problem := self._problem_with(stage, index, outputs):
                    return problem
        return None

    def _outputs_in(self, stage: Stage) -> Generator[tuple[int, tensors.Tensors], None, None]:
        match stage:
            case Stage.REBUILD:
                yield from self._run_plan(*self._build(_Anew(self.build_engine.builder)))
            case Stage.TIMING_CACHE:
                yield from self._with_timing_cache()
            case Stage.FRESH_PROCESS:
                yield from self._in_fresh_process()
            case Stage.PROFILES:
                yield from self.engine.lifecycle().in_turns(self.runs)
            case Stage.THREADS:
                yield from self.engine.lifecycle().at_once(self.runs)
            case Stage.CUDA_GRAPH:
                yield from self.engine.lifecycle().replayed(self.runs)
            case Stage.WEIGHT_STREAMING:
                yield from self._with_streamed_weights()
            case Stage.REFIT:
                yield from self._refitted()

    def _problem_with(self, stage: Stage, index: int, outputs: tensors.Tensors) -> str | None:
        """Other bits are wrong where the same deterministic plan ran. Elsewhere they are judged like the first."""
        step = self.steps[index]
        difference = _difference(self.first[index], outputs)
        if difference is None:
            return None
        if stage in _SAME_BITS and self._is_deterministic(index):
            return f"on the sample {step.sample.name}, {difference}, though the engine alone repeats its bits"
        why = "the engine is not deterministic" if stage in _SAME_BITS else "it has another plan"
        self.build_engine.record.note(f"{self.case.name}: the stage {stage} gives other bits, as {why}")
        try:
            self.judge_step(step, outputs)
        except Mismatch as error:
            return str(error)
        return None

    def _is_deterministic(self, index: int) -> bool:
        inputs, profile = self.runs[index]
        again = (self.engine.run(inputs, profile=profile) for _ in range(_REPEATS))
        return not any(_difference(self.first[index], outputs) for outputs in again)

    def _run(self, engine: Engine) -> Outputs:
        for index, (inputs, profile) in enumerate(self.runs):
            job.stage("running")
            yield index, engine.run(inputs, profile=profile)

    def _load(self, plan: Plan, signature: Signature) -> Engine:
        return self.build_engine.builder.load(plan, signature, self.build_engine.precision, World())

    def _run_plan(self, plan: Plan, signature: Signature) -> Outputs:
        with self._load(plan, signature) as engine:
            yield from self._run(engine)

    def _build(self, builder: _Anew | Backend, *flags: str) -> tuple[Plan, Signature]:
        if self.case.engine:
            raise Unavailable("a plan that was built elsewhere cannot be built again")
        job.stage("building")
        settings = self.case.builder
        case = self.case.replace(builder=dataclasses.replace(settings, flags=(*settings.flags, *flags)))
        built = build_plan(builder, case, self.build_engine.precision, World(), workspace=self.build_engine.workspace)
        return built.plan, built.signature

    def _with_timing_cache(self) -> Outputs:
        """One build fills the cache and one reads it. So do two loads with TensorRT-RTX's runtime cache."""
        self.engine.lifecycle()  # other backends have no such caches
        with Cache().scratch() as folder:
            builder = _Anew(self.build_engine.builder, str(folder / "timings"))
            kernels: dict[int, bytes] = {}
            for _ in range(2):
                plan, signature = self._build(builder)
                yield from self._run_plan(dataclasses.replace(plan, kernels=kernels), signature)

    def _in_fresh_process(self) -> Outputs:
        backend = self.build_engine.builder
        plan, signature = backend.open_plan(Path(self.case.engine)) if self.case.engine else self._build(backend)
        here = dict(self._run_plan(plan, signature))
        plugins = PortablePlugins.of(self.case.graphs, creators=backend.name != "cpu")
        job.stage("running", _FRESH_PROCESS_SECONDS)
        with Cache().scratch() as folder, Executor(environment={tf32.REQUEST: str(int(tf32.enabled()))}) as executor:
            write_atomically(folder / "plan", bytes(plan.data))
            arguments = (backend.name, folder / "plan", plan.origin, signature, self.build_engine.precision, plugins)
            try:
                (there,) = executor.call(_load_and_run, *arguments, self.runs, timeout=_FRESH_PROCESS_SECONDS)
            except WorkerLost as lost:
                raise RunError(str(lost), failure=lost.failure) from None
        passed = self.first
        try:
            self.first = here  # a plan that is never cached has been built again, and may have other bits
            yield from enumerate(there)
        finally:
            self.first = passed

    def _with_streamed_weights(self) -> Outputs:
        self.engine.lifecycle()
        backend = self.build_engine.builder
        if self.case.engine:
            plan, signature = backend.open_plan(Path(self.case.engine))
        else:
            plan, signature = self._build(backend, "WEIGHT_STREAMING")
        with self._load(plan, signature) as engine:
            for share in (0.0, 0.5):
                engine.lifecycle().stream_weights(share)
                yield from self._run(engine)

    def _refitted(self) -> Outputs:
        """The plan is built from other weights, so a refit that does nothing shows."""
        self.engine.lifecycle()
        try:
            build_plan(self.build_engine.builder, _refittable_product(), Precision.FP16, World())
        except BuildError:
            raise Unavailable("this TensorRT builds no refittable engine here, not even of one MatMul") from None
        builder = _Anew(self.build_engine.builder, other_weights=True)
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


def _difference(first: tensors.Tensors, second: tensors.Tensors) -> str | None:
    """The first output whose bits differ."""
    for name, expected in first.items():
        actual = second[name]
        if actual.shape != expected.shape:
            return f"output {name!r} has the shape {actual.shape}, and had {expected.shape}"
        if count := int((tensors.bits(actual) != tensors.bits(expected)).sum()):
            with np.errstate(invalid="ignore"):
                largest = np.abs(actual.astype(np.float64) - expected.astype(np.float64)).max()
            return f"{count:,} of the {expected.size:,} values of output {name!r} changed, by up to {largest:.3g}"
    return None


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
