"""The objects that build plans and engines for a run, and record how. They are the fixtures of the same names too."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Generic, NoReturn, TypedDict, TypeVar, Unpack

from trtconform._util.files import file_name, replacing
from trtconform.backends import tf32
from trtconform.backends.base import Backend, Builder, Engine
from trtconform.case import Case
from trtconform.errors import BuildError, NotJudged
from trtconform.graph.loading import ModelSource
from trtconform.graph.modelopt import blackwell_format
from trtconform.graph.signature import Profile
from trtconform.model.precision import Precision
from trtconform.model.result import BUILD_ONLY, Build, CaseResult
from trtconform.plugins.network import Network
from trtconform.plugins.plugin import BETWEEN_ENGINES
from trtconform.processes.world import World
from trtconform.runner.build import Built, build_plan, load_engine
from trtconform.runner.precision import in_precision
from trtconform.sources.resolving import resolved

B = TypeVar("B", bound=Builder)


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
    record: CaseResult
    _: KW_ONLY
    workspace: int | None = None
    save_plans: Path | None = None
    triage: Callable[[Case], str] | None = None
    """Explains a refused graph. All ranks call it."""

    def _build(self, source: Case | Network | ModelSource, choices: Choices) -> Built:
        if unknown := choices.keys() - Choices.__annotations__.keys():
            raise TypeError(f"unexpected argument {min(unknown)!r}; use {', '.join(Choices.__annotations__)}")
        case = resolved(Case.of(source))
        if changes := {name: value for name, value in choices.items() if name in ("profiles", "keep_fp32")}:
            case = case.replace(**changes)
        case = in_precision(case, self.precision)
        for note in case.notes:
            self.record.note(note)
        self.record.workload = self.record.workload or case.name
        self.record.precision = self.precision
        world = choices.get("world", self.world)
        sharded = choices.get("sharded", True)
        workspace = choices.get("workspace", self.workspace)
        try:
            built = build_plan(self.builder, case, self.precision, world, sharded=sharded, workspace=workspace)
        except BuildError as error:
            if not (self.triage and case.samples and world is self.world):
                raise
            raise BuildError(f"{error}{self.triage(case)}", failure=error.failure) from None
        if built.record.copy:
            self.record.note(
                f"{case.name} has no sharding, so its {world.size} ranks each had a copy of the whole graph"
            )
        if self.save_plans and "tensorrt" in self.builder.identity():
            self._save(built, self.save_plans, world)
        return built

    def _save(self, built: Built, folder: Path, world: World) -> None:
        rank = f"-rank{world.rank}of{world.size}" if built.signature.ranks > 1 else ""
        kind = "pieces.zip" if BETWEEN_ENGINES in built.record.plugins.values() else "plan"
        with replacing(folder / f"{file_name(built.record.plan)}{rank}.{kind}") as file:
            file.write(built.plan.data)
        self.record.note(f"TensorRT runs the saved {self.precision} plans only {tf32.needed_elsewhere()}")

    def _keep(self, build: Build) -> None:
        self.record.builds.append(dataclasses.replace(build, rank=self.world.rank))


class PlanBuilder(_Building[Builder]):
    """The type of the ``build_plan`` fixture: has TensorRT build a plan, and does not run it.

    It takes what `EngineBuilder` takes, and returns the plan's bytes.

    Example:
        >>> def test_builds(build_plan: PlanBuilder):
        ...     assert build_plan("model.onnx").nbytes < 100 << 20
    """

    def __call__(self, source: Case | Network | ModelSource, **choices: Unpack[Choices]) -> memoryview:
        self.record.backend = self.record.backend or BUILD_ONLY
        built = self._build(source, choices)
        self._keep(built.record)
        return built.plan.data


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
        self.record.shared_gpu = self.builder.enter(self.world)
        if self.record.shared_gpu:
            self.record.note("some ranks share one GPU: their results are valid, their times mean nothing")

    def __call__(self, source: Case | Network | ModelSource, **choices: Unpack[Choices]) -> Engine:
        if isinstance(source, Case) and source.engine:
            source.register_plugins()
            return self.load(Path(source.engine), source.name)
        self.record.backend = self.builder.name
        self.record.arithmetic = self.builder.arithmetic
        case = Case.of(source)
        if not isinstance(source, Network) and (format_name := blackwell_format(case.graph)):
            self._only_build(case, choices, format_name)
        built = self._build(case, choices)
        engine, build = load_engine(self.builder, built, self.precision, choices.get("world", self.world))
        self._engines.append(engine)
        self._keep(build)
        return engine

    def _only_build(self, case: Case, choices: Choices, format_name: str) -> NoReturn:
        outcome = "not run"
        if self.builder.name == "tensorrt":
            self._keep(self._build(case, choices).record)
            outcome = "built, and not run"
        raise NotJudged(
            f"{case.name} is {outcome}: {format_name} needs a Blackwell GPU, and trtconform only builds it."
        )

    def watched_plan(self, case: Case, *, apart: bool = False) -> Built:
        """The plan of `watched`. One that is built `apart` does not hold up this process's builder."""
        return build_plan(
            self.builder, case, self.precision, self.world, workspace=self.workspace, watched=True, apart=apart
        )

    def watched(self, case: Case, built: Built | None = None) -> Engine:
        """A twin of a case's engine that hands over its inner tensors. It is not among the recorded builds."""
        built = built or self.watched_plan(case)
        self._engines.append(load_engine(self.builder, built, self.precision, self.world)[0])
        return self._engines[-1]

    def load(self, path: Path, name: str) -> Engine:
        """An engine for a plan that was built elsewhere. `name` is its row in the reports."""
        self.record.backend = self.builder.name
        self.record.arithmetic = self.builder.arithmetic
        self.record.workload = self.record.workload or name
        plan, signature = self.builder.open_plan(path)
        self._engines.append(self.builder.load(plan, signature, self.precision, self.world))
        return self._engines[-1]

    def close(self) -> None:
        """Free the engines."""
        while self._engines:
            self._engines.pop().close()
