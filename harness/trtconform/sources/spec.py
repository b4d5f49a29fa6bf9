"""A case file, as plain data. docs/case-files.md gives its keys."""

import dataclasses
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trtconform._util.parsing import parse_bytes
from trtconform._util.toml import Table, suggestion
from trtconform.compare.tolerance import Tolerance
from trtconform.errors import InputError
from trtconform.precision import DEFAULT_PRECISIONS, Precision
from trtconform.settings import BuilderSettings
from trtconform.sources.tokens import TokenBudget

FORMAT = 1
SWEEP = ("smallest", "optimal", "largest", "odd", "batch1", "equal-rows")
Ranges = Mapping[str, list[Any]]
"""One profile: by axis name its min, opt and max, or by input name three such shapes."""


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How to generate one input. At most one field is set."""

    between: tuple[float, ...] = ()
    """The least and the greatest value."""
    value: Any = None
    """One number for all elements, or a list of them."""
    mask: bool = False


@dataclass(frozen=True, kw_only=True)
class CaseSpec:
    """Its paths are relative to `folder`."""

    folder: Path
    model: str
    name: str = ""
    precisions: tuple[Precision, ...] = DEFAULT_PRECISIONS
    keep_fp32: tuple[str, ...] = ()
    ranks: tuple[int, ...] = ()
    hints: str | None = None
    plugins: tuple[str, ...] = ()
    samples: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    engine: str | None = None
    goldens: bool = True
    skip: tuple[str, ...] = ()
    inputs: Mapping[str, Recipe] = field(default_factory=dict)
    profiles: tuple[Ranges, ...] = ()
    tokens: TokenBudget | None = None
    tolerances: Mapping[str, Tolerance] = field(default_factory=dict)
    builder: BuilderSettings = field(default_factory=BuilderSettings)

    def path(self, given: str) -> Path:
        plain = self.folder / Path(given).expanduser()
        return plain if plain.exists() else self.folder / Path(given.replace("\\", "/")).expanduser()

    def named(self, source: str) -> tuple[str, Path]:
        """The tensor and the file of ``NAME=FILE``. A plain ``FILE`` has the name ''."""
        name, equals, file = source.partition("=")
        return (name, self.path(file)) if equals and not self.path(source).exists() else ("", self.path(source))

    def relocated(self, folder: Path, *, absolute: bool = False) -> "CaseSpec":
        """The same case, for a file in another folder."""

        def move(path: Path) -> str:
            return str(path.absolute()) if absolute else os.path.relpath(path, folder)

        def sources(texts: tuple[str, ...]) -> tuple[str, ...]:
            return tuple(f"{name}{'=' * bool(name)}{move(path)}" for name, path in map(self.named, texts))

        return dataclasses.replace(
            self,
            folder=folder,
            model=move(self.path(self.model)),
            hints=self.hints and move(self.path(self.hints)),
            engine=self.engine and move(self.path(self.engine)),
            samples=sources(self.samples),
            outputs=sources(self.outputs),
            plugins=tuple(move(self.path(each)) if re.search(r"\.(py|so)\b", each) else each for each in self.plugins),
        )

    @property
    def title(self) -> str:
        return self.name or self.path(self.model.replace("{rank}", "")).stem.strip("_-.")


def read(path: Path) -> CaseSpec:
    table = Table.read(path, FORMAT)
    try:
        precisions = tuple(dict.fromkeys(map(Precision.parse, table.several("precisions", str))))
    except InputError as error:
        raise table.error(str(error).removeprefix(f"{path}: ")) from None
    spec = CaseSpec(
        folder=path.absolute().parent,
        model=table.one("model", str, ""),
        name=table.one("name", str, ""),
        precisions=precisions or DEFAULT_PRECISIONS,
        keep_fp32=table.several("keep_fp32", str),
        ranks=table.several("ranks", int),
        hints=table.one("hints", str),
        plugins=table.several("plugins", str),
        samples=table.several("samples", str),
        outputs=table.several("outputs", str),
        engine=table.one("engine", str),
        goldens=table.one("goldens", bool, True),
        skip=table.several("skip", str),
        inputs={name: _recipe(each) for name, each in table.tables("inputs")},
        profiles=tuple(_ranges(table, each) for each in table.several("profiles", dict)),
        tokens=_tokens(table.table("tokens")),
        tolerances={name: _tolerance(each) for name, each in table.tables("tolerances")},
        builder=_builder(table.table("builder")),
    )
    table.finish()
    if not spec.model:
        raise table.error('it names no model. Add model = "model.onnx".')
    table.require_ranks(spec.ranks)
    if spec.tokens and spec.profiles:
        raise table.error("[tokens] makes the profiles, and [[profiles]] is there too. Remove one.")
    for name in (each for each in spec.skip if each not in SWEEP):
        raise table.error(f"skip names no sample {name!r}. {suggestion(name, SWEEP)}")
    return spec


def _recipe(table: Table) -> Recipe:
    recipe = Recipe(
        between=table.several("between", float), value=table.raw("value"), mask=table.one("mask", bool, False)
    )
    table.finish()
    if bool(recipe.between) + (recipe.value is not None) + recipe.mask > 1:
        raise table.error("give only one of between, value and mask.")
    if (ends := recipe.between) and not (len(ends) == 2 and -math.inf < ends[0] <= ends[1] < math.inf):
        raise table.error(f"between is {list(ends)}. Give [least, greatest].")
    return recipe


def _ranges(table: Table, profile: dict[str, Any]) -> Ranges:
    found = {}
    for name, value in profile.items():
        if isinstance(value, dict):
            inner = Table(value, f"{table.where}, profile of {name!r}")
            value = [inner.raw(key) for key in ("min", "opt", "max")]
            inner.finish()
        found[name] = value if isinstance(value, list) else [value]
    return found


def _tokens(table: Table) -> TokenBudget | None:
    given = {
        each.name: table.one(each.name, bool) if each.type is bool else table.count(each.name)
        for each in dataclasses.fields(TokenBudget)
    }
    table.finish()
    if table.content and None in (given["max_batch"], given["max_sequence"]):
        raise table.error("give max_batch and max_sequence.")
    return TokenBudget(**{name: value for name, value in given.items() if value is not None}) if table.content else None


def _tolerance(table: Table) -> Tolerance:
    rtol, atol = table.one("rtol", float, 0.0), table.one("atol", float, 0.0)
    table.finish()
    try:
        return Tolerance(rtol=rtol, atol=atol)
    except InputError as error:
        raise table.error(str(error)) from None


def _builder(table: Table) -> BuilderSettings:
    try:
        workspace = None if (size := table.raw("workspace")) is None else parse_bytes(str(size))
    except InputError as error:
        raise table.error(f"workspace: {error}") from None
    settings = BuilderSettings(
        workspace=workspace,
        optimization_level=table.count("optimization_level", least=0, most=5),
        max_aux_streams=table.count("max_aux_streams", least=0, most=1024),
        flags=table.several("flags", str),
    )
    table.finish()
    return settings
