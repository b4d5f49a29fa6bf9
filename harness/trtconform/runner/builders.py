"""The objects behind the ``build_engine`` and ``build_plan`` fixtures."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Generic, TypedDict, TypeVar, Unpack

from trtconform.backends.base import Backend, Builder, Engine
from trtconform.case import Case
from trtconform.errors import BuildError
from trtconform.execute import engines
from trtconform.execute.building import Built, build_plan
from trtconform.graph.loading import ModelSource
from trtconform.graph.signature import Profile
from trtconform.model.checklist import Check, Subject
from trtconform.model.precision import Precision
from trtconform.model.record import Record
from trtconform.model.recording import Started
from trtconform.model.result import BUILD_ONLY
from trtconform.plugins.network import Network
from trtconform.prepare.build import PreparedBuild, prepare_build
from trtconform.prepare.checklist import engine_item
from trtconform.prepare.conversion import resolved
from trtconform.prepare.profiles import profiles_of
from trtconform.prepare.typing import typed_for
from trtconform.processes.world import World
from trtconform.runner.fp32_search import in_precision
from trtconform.runner.worker import SHARED_GPU

B = TypeVar("B", bound=Builder)
T = TypeVar("T")


def plan_for(builder: Builder, case: Case, precision: Precision, world: World | None = None) -> Built:
    """A case's plan, outside a test and its reports. All ranks of `world` call this."""
    world = world or World()
    case = in_precision(typed_for(case, _kind_of(builder)), precision)
    return build_plan(builder, prepare_build(case, precision, world), world)


def _kind_of(builder: Builder) -> str:
    return "tensorrt" if "tensorrt" in builder.identity() else "cpu"


class Choices(TypedDict, total=False):
    """The keywords of ``build_engine`` and ``build_plan``."""

    profiles: Sequence[Profile]
    keep_fp32: Sequence[str]
    sharded: bool
    """False gives every rank the whole graph."""
    workspace: int | None
    world: World
    """A part of the test's world, from ``world.split``."""


@dataclass(repr=False)
class _Building(Generic[B]):
    builder: B
    precision: Precision
    world: World
    record: Record
    _: KW_ONLY
    workspace: int | None = None
    save_plans: Path | None = None
    triage: Callable[[Case], str] | None = None
    """Explains a refused graph. All ranks call it."""

    def _build(
        self,
        source: Case | Network | ModelSource,
        choices: Choices,
        build: Callable[[B, PreparedBuild, World, Path | None], tuple[T, Started]],
    ) -> T:
        if unknown := choices.keys() - Choices.__annotations__.keys():
            raise TypeError(f"unexpected argument {min(unknown)!r}; use {', '.join(Choices.__annotations__)}")
        case = resolved(Case.of(source))
        if changes := {name: value for name, value in choices.items() if name in ("profiles", "keep_fp32")}:
            case = case.replace(**changes)
        case = in_precision(typed_for(case, _kind_of(self.builder)), self.precision)
        self.record.name(case.name)
        self.record.note(*case.notes)
        world = choices.get("world", self.world)
        workspace = choices.get("workspace", self.workspace)
        prepared = prepare_build(case, self.precision, world, sharded=choices.get("sharded", True), workspace=workspace)
        try:
            made, started = build(self.builder, prepared, world, self.save_plans)
        except BuildError as error:
            if not (self.triage and case.samples and world is self.world):
                raise
            raise BuildError(f"{error}{self.triage(case)}", failure=error.failure) from None
        self._keep(case, started)
        return made

    def _keep(self, case: Case, started: Started) -> None:
        record = self.record
        record.note(*started.notes)
        if started.build:
            record.update(builds=(*record.result.builds, dataclasses.replace(started.build, rank=self.world.rank)))
        item = dataclasses.replace(engine_item(profiles_of(case)), ranks=self.world.size)
        record.add_checks([item], [Check.on(Subject.ENGINE, problem=None)])


class PlanBuilder(_Building[Builder]):
    """The type of the ``build_plan`` fixture: has TensorRT build a plan, and does not run it.

    It takes what `EngineBuilder` takes, and returns the plan's bytes.

    Example:
        >>> def test_builds(build_plan: PlanBuilder):
        ...     assert build_plan("model.onnx").nbytes < 100 << 20
    """

    def __call__(self, source: Case | Network | ModelSource, **choices: Unpack[Choices]) -> memoryview:
        self.record.update(precision=self.precision, backend=self.record.result.backend or BUILD_ONLY)
        return self._build(source, choices, engines.only_build).plan.data


@dataclass(repr=False)
class EngineBuilder(_Building[Backend]):
    """The type of the ``build_engine`` fixture: builds engines in the test's precision, and on its ranks.

    Call it with a `Case`, a `Network`, an ONNX model or its path, and any of the keywords ``profiles``, ``keep_fp32``,
    ``sharded``, ``workspace`` and ``world``. The engine lasts until the test ends.

    Example:
        >>> def test_runs(build_engine: EngineBuilder):
        ...     outputs = build_engine("model.onnx").run({"x": np.ones((2, 32))})
    """

    _engines: list[Engine] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.record.arithmetic = self.builder.arithmetic
        if self.builder.enter(self.world):
            self.record.update(shared_gpu=True)
            self.record.note(SHARED_GPU)

    def __call__(self, source: Case | Network | ModelSource, **choices: Unpack[Choices]) -> Engine:
        self.record.update(precision=self.precision, backend=self.builder.name)
        if isinstance(source, Case) and source.engine:
            source.register_plugins()
            self.record.name(source.name)
            engine, _ = engines.open_engine(self.builder, source, self.precision, self.world)
        else:
            engine = self._build(source, choices, engines.build_engine)
        self._engines.append(engine)
        return engine

    def close(self) -> None:
        """Free the engines."""
        while self._engines:
            self._engines.pop().close()
