"""A case file, as plain data. docs/reference/case-files.md gives its keys."""

import dataclasses
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BeforeValidator, Field, PlainValidator

from trtconform._util import toml
from trtconform._util.files import as_path, as_text
from trtconform._util.parsing import MOST_RANKS, parse_bytes
from trtconform.case import STRATEGIES
from trtconform.compare.tolerance import Tolerance
from trtconform.data.dataset import Dataset, Source, is_dataset
from trtconform.data.functions import names_function
from trtconform.errors import InputError
from trtconform.model.precision import DEFAULT_PRECISIONS, Precision
from trtconform.model.settings import BuilderSettings
from trtconform.parallel.placement import parse_placement
from trtconform.sources.tokens import OF_DECODERS, TokenBudget

FORMAT = 1
OPTIONAL = ("odd", "batch1", "equal-rows", "wide", "tall", "matched", *OF_DECODERS)
"""The generated samples that are left out if the model cannot run them."""
SWEEP = ("smallest", "optimal", "largest", *OPTIONAL)
_CORNERS = ("min", "opt", "max")
Ranges = Mapping[str, list[Any]]
"""One profile: by axis name its min, opt and max, or by input name three such shapes."""


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How to generate one input. At most one field is set."""

    between: tuple[int | float, ...] = ()
    """The least and the greatest value."""
    value: Any = None
    """One number for all elements, or a list of them."""
    mask: bool = False
    length_of: str = ""
    """The axis whose lengths it holds: a name, or ``INPUT:POSITION``."""

    def __post_init__(self) -> None:
        if sum([bool(self.between), self.value is not None, self.mask, bool(self.length_of)]) > 1:
            raise InputError("give only one of between, value, mask and length_of.")
        ends = self.between
        if ends and not (len(ends) == 2 and -math.inf < ends[0] <= ends[1] < math.inf):
            raise InputError(f"between is {list(ends)}. Give [least, greatest].")


@dataclass(frozen=True, kw_only=True)
class CaseSpec:
    """Each field but `folder` is a key of the file. Its paths are relative to `folder`."""

    folder: Path
    model: str
    name: str = ""
    precisions: tuple[Precision, ...] = DEFAULT_PRECISIONS
    keep_fp32: tuple[str, ...] = ()
    ranks: tuple[int, ...] = ()
    shard: str | None = None
    hints: str | None = None
    against: str | None = None
    dropped_outputs: tuple[str, ...] = ()
    max_loss: float | None = None
    plugins: tuple[str, ...] = ()
    samples: tuple[str | list[str], ...] = ()
    """A list among them is the files of a dataset."""
    calibration: tuple[str | list[str], ...] = ()
    metrics: tuple[str, ...] = ()
    postprocess: str | None = None
    max_drop: float | dict[str, float] | None = None
    outputs: tuple[str, ...] = ()
    engine: str | None = None
    save_model: str | None = None
    goldens: bool = True
    layers: bool | None = None
    lifecycle: bool = False
    decode: int = 0
    skip: tuple[str, ...] = ()
    cache: Mapping[str, str] = field(default_factory=dict)
    inputs: Mapping[str, Recipe] = field(default_factory=dict)
    profiles: tuple[Ranges, ...] = ()
    tokens: TokenBudget | None = None
    placements: Mapping[str, str] = field(default_factory=dict)
    tolerances: Mapping[str, Tolerance] = field(default_factory=dict)
    builder: BuilderSettings = field(default_factory=BuilderSettings)

    def __post_init__(self) -> None:
        for key in ("hints", "against", "engine", "save_model", "samples", "outputs", "plugins", "calibration"):
            value = getattr(self, key)
            if any(own in ("", []) for own in (value if isinstance(value, tuple) else [value])):
                raise InputError(f"{key} is empty. Give a path, or leave it out.")

    def path(self, text: str) -> Path:
        """The file that `text` names, with slashes or as Windows writes it."""
        plain = self.folder / as_path(text).expanduser()
        return plain if plain.exists() else self.folder / as_path(text.replace("\\", "/")).expanduser()

    def named(self, source: str) -> tuple[str, Path]:
        """The tensor and the file of ``NAME=FILE``. A plain ``FILE`` has the name ''."""
        name, equals, file = source.partition("=")
        return (
            (as_text(name), self.path(file)) if equals and not self.path(source).exists() else ("", self.path(source))
        )

    def files(self) -> list[tuple[str, Path]]:
        """Those of `samples` that are no dataset, as `named` gives them."""
        named = (self.named(source) for source in self.samples if isinstance(source, str))
        return [(name, path) for name, path in named if not is_dataset(path)]

    def dataset(self) -> Dataset | None:
        """All others of `samples`."""
        single = self.files()
        return self._joined([own for own in self.samples if isinstance(own, list) or self.named(own) not in single])

    def calibration_data(self) -> Dataset | None:
        """`calibration`, in which a single file is a dataset too."""
        return self._joined(
            [own if isinstance(own, list) or is_dataset(self.named(own)[1]) else [own] for own in self.calibration]
        )

    def _joined(self, sources: list[str | list[str]]) -> Dataset | None:
        unnamed: list[Source] = []
        named: dict[str, Source] = {}
        for source in sources:
            name, path = self.named(source if isinstance(source, str) else source[0])
            files: Source = path if isinstance(source, str) else [path, *map(self.path, source[1:])]
            if name in named:
                raise InputError(f"the input {name!r} has two datasets. Give one folder, glob or list of files.")
            if name:
                named[name] = files
            else:
                unnamed.append(files)
        return Dataset(*unnamed, named=named) if sources else None

    def function(self, text: str) -> str:
        """A metric or a post-processing as another process finds it."""
        return str(self.path(text).absolute()) if names_function(text) else text

    def relocated(self, folder: Path, *, absolute: bool = False) -> "CaseSpec":
        """The same case, for a file in another folder."""

        def move(path: Path) -> str:
            return str(path.absolute()) if absolute else os.path.relpath(path, folder)

        def source(text: Any) -> Any:
            if isinstance(text, list):
                return list(map(source, text))
            name, path = self.named(text)
            return f"{name}={move(path)}" if name else move(path)

        def plugin(source: str) -> str:
            return move(self.path(source)) if re.search(r"\.(py|so)\b", source) else source

        cache = self.builder.calibration_cache
        return dataclasses.replace(
            self,
            folder=folder,
            model=move(self.path(self.model)),
            hints=self.hints and move(self.path(self.hints)),
            against=self.against and move(self.path(self.against)),
            engine=self.engine and move(self.path(self.engine)),
            save_model=self.save_model and move(self.path(self.save_model)),
            builder=dataclasses.replace(self.builder, calibration_cache=cache and move(self.path(cache))),
            samples=tuple(map(source, self.samples)),
            calibration=tuple(map(source, self.calibration)),
            outputs=tuple(map(source, self.outputs)),
            metrics=tuple(map(plugin, self.metrics)),
            postprocess=self.postprocess and plugin(self.postprocess),
            plugins=tuple(map(plugin, self.plugins)),
        )

    @property
    def title(self) -> str:
        """The case's name in reports and goldens."""
        return self.name or as_text(self.path(self.model.replace("{rank}", "")).stem).strip("_-.")


def _corners(value: Any) -> list[Any]:
    """A range is a list, one size, or a table of min, opt and max."""
    if isinstance(value, dict):
        corners = toml.plain_keys(value, _CORNERS)
        return [corners.get(key) for key in _CORNERS]
    return value if isinstance(value, list) else [value]


_RULES = {
    "precisions": PlainValidator(lambda name: Precision.parse(name)),
    "ranks": toml.within(1, MOST_RANKS),
    "shard": toml.one_of(STRATEGIES),
    "placements": PlainValidator(lambda text: str(parse_placement(text))),
    "max_loss": Field(ge=0),
    "skip": toml.one_of(SWEEP),
    "profiles": BeforeValidator(_corners),
    "workspace": PlainValidator(lambda size: parse_bytes(str(size))),
    "optimization_level": toml.within(0, 5),
    "max_aux_streams": toml.within(0, 1024),
    **{count.name: Field(ge=1) for count in dataclasses.fields(TokenBudget) if count.type is not bool},
}
"""What the keys take, beyond their types."""


def read(path: Path) -> CaseSpec:
    """The case in a file. Anything wrong in it is an `InputError`."""
    reader = toml.Reader(path, _RULES)
    spec = reader.build(CaseSpec, toml.load(path, FORMAT), folder=path.absolute().parent)
    if spec.tokens and spec.profiles:
        raise reader.error("[tokens] makes the profiles, and [[profiles]] is there too. Remove one.")
    return dataclasses.replace(spec, precisions=tuple(dict.fromkeys(spec.precisions)) or DEFAULT_PRECISIONS)
