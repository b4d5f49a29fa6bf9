"""The objects behind the ``build_engine`` and ``build_plan`` fixtures."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypedDict, TypeVar, Unpack

import pytest

from trtconform._util.files import file_name, replacing
from trtconform.backends.base import Backend, Builder, Engine
from trtconform.case import Case
from trtconform.errors import BuildError, NeedsGpu
from trtconform.execution.world import World
from trtconform.graph.loading import ModelSource
from trtconform.graph.signature import Profile
from trtconform.plugins.network import Network
from trtconform.plugins.plugin import BETWEEN_ENGINES
from trtconform.precision import Precision
from trtconform.pytest_plugin.options import Settings
from trtconform.result import Record
from trtconform.runner import build

B = TypeVar("B", bound=Builder)


class Choices(TypedDict, total=False):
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
    settings: Settings
    triage: Callable[[Case], str] | None = field(default=None, kw_only=True)

    def _build(self, source: Case | Network | ModelSource, choices: Choices) -> build.Built:
        if unknown := choices.keys() - Choices.__annotations__.keys():
            raise TypeError(f"unexpected argument {min(unknown)!r}; use {', '.join(Choices.__annotations__)}")
        if isinstance(source, Network):
            source = Case(source.name, source)
        elif not isinstance(source, Case):
            source = Case(
                Path(source).stem if isinstance(source, str | os.PathLike) else str(source.graph.name), source
            )
        if "profiles" in choices or "keep_fp32" in choices:
            profiles, keep_fp32 = choices.get("profiles", source.profiles), choices.get("keep_fp32", source.keep_fp32)
            source = dataclasses.replace(source, profiles=profiles, keep_fp32=keep_fp32)
        self.record.workload, self.record.precision = self.record.workload or source.name, self.precision
        sharded, workspace = choices.get("sharded", True), choices.get("workspace", self.settings.workspace)
        world = choices.get("world", self.world)
        try:
            built = build.build_plan(self.builder, source, self.precision, world, sharded=sharded, workspace=workspace)
        except BuildError as error:
            if not (self.triage and source.samples and world is self.world):
                raise
            raise BuildError(f"{error}{self.triage(source)}", failure=error.failure) from None
        if self.settings.save_plans and "tensorrt" in self.builder.identity():
            self._save(built, self.settings.save_plans, world)
        return built

    def _save(self, built: build.Built, folder: Path, world: World) -> None:
        rank = f"-rank{world.rank}of{world.size}" if built.signature.ranks > 1 else ""
        kind = "pieces.zip" if BETWEEN_ENGINES in built.record.plugins.values() else "plan"
        with replacing(folder / f"{file_name(built.record.plan)}{rank}.{kind}") as file:
            file.write(built.plan.data)

    def _keep(self, build: build.BuildRecord) -> None:
        entry = dataclasses.asdict(build)
        for note in entry.pop("notes"):
            self.record.note(f"{build.case} in {self.precision}: {note}")
        self.record.builds.append({"rank": self.world.rank, **entry})


class BuildPlan(_Building[Builder]):
    def __call__(self, source: Case | Network | ModelSource, **choices: Unpack[Choices]) -> memoryview:
        self.record.backend = self.record.backend or "build only"
        try:
            built = self._build(source, choices)
        except NeedsGpu as error:
            pytest.skip(str(error))
        self._keep(built.record)
        return built.plan.data


@dataclass(repr=False)
class BuildEngine(_Building[Backend]):
    _engines: list[Engine] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.record.shared_gpu = self.builder.enter(self.world)
        if self.record.shared_gpu:
            self.record.note("some ranks share one GPU: their results are valid, their times mean nothing")

    def __call__(self, source: Case | Network | ModelSource, **choices: Unpack[Choices]) -> Engine:
        self.record.backend = self.builder.name
        engine, made = build.load_engine(
            self.builder, self._build(source, choices), self.precision, choices.get("world", self.world)
        )
        self._engines.append(engine)
        self._keep(made)
        return engine

    def load(self, path: Path, name: str) -> Engine:
        """An engine for a plan that was built elsewhere."""
        from trtconform.backends.tensorrt.prebuilt import open_plan

        self.record.backend, self.record.workload = self.builder.name, self.record.workload or name
        plan, signature = open_plan(path)
        self._engines.append(self.builder.load(plan, signature, self.precision, self.world))
        return self._engines[-1]

    def close(self) -> None:
        while self._engines:
            self._engines.pop().close()
