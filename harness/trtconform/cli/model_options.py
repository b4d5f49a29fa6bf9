"""The options that describe a model, for ``check``, ``init`` and ``triage``."""

import argparse
import dataclasses
import os
import re
from pathlib import Path
from typing import Any

from trtconform.errors import InputError
from trtconform.models import spec as case_file
from trtconform.models.spec import Spec
from trtconform.precision import Precision
from trtconform.sizes import parse_bytes


def spec_from(given: argparse.Namespace) -> Spec:
    """Of a model or of a case file, with the options on top. Their paths become absolute."""
    path = Path(given.model).expanduser()
    base = (
        case_file.read(path)
        if path.suffix.lower() == ".toml"
        else Spec(folder=Path.cwd(), model=given.model, goldens=False)
    )
    here = "" if base.folder == Path.cwd() else f"{Path.cwd()}/"

    def located(text: str) -> str:
        name, equals, file = ("", "", text) if Path(text).exists() or "=" not in text else text.partition("=")
        return f"{name}{equals}{'' if file.startswith(('/', '~')) else here}{file}"

    changes: dict[str, Any] = {
        "precisions": tuple(dict.fromkeys(map(Precision.parse, _listed(given.precision)))),
        "ranks": tuple(dict.fromkeys(map(_ranks, _listed(given.ranks)))),
        "keep_fp32": (*base.keep_fp32, *given.keep_fp32),
        "hints": given.hints and located(given.hints),
        "plugins": (
            *base.plugins,
            *(located(each) if re.search(r"\.(py|so)\b", each) else each for each in given.plugin),
        ),
        "samples": tuple(map(located, given.inputs)),
        "outputs": tuple(map(located, getattr(given, "outputs", ()))),
        "engine": getattr(given, "engine", None) and located(given.engine),
        "profiles": (dict(map(_shape, given.shape)),) if given.shape else (),
        "builder": given.workspace and dataclasses.replace(base.builder, workspace=parse_bytes(given.workspace)),
    }
    spec = dataclasses.replace(base, **{name: value for name, value in changes.items() if value})
    if given.inputs or given.shape or given.keep_fp32 or given.precision:
        spec = dataclasses.replace(spec, goldens=False, tokens=None if given.shape else spec.tokens)
    beside = (
        [spec.path(spec.model).with_suffix(".hints.json"), spec.path(spec.model).with_name("hints.json")]
        if spec.path(spec.model).name
        else []
    )
    found = next((each for each in beside if each.is_file()), None)
    return (
        dataclasses.replace(spec, hints=str(found))
        if found and not spec.hints and max(spec.ranks, default=1) > 1
        else spec
    )


def _listed(text: str | None) -> list[str]:
    return [] if text is None else text.strip(", ").split(",")


def _ranks(text: str) -> int:
    if not (text.strip().isdecimal() and 1 <= int(text) <= 1024):
        raise InputError(f"--ranks: {text!r} is not a whole number from 1 to 1024.")
    return int(text)


def _shape(text: str) -> tuple[str, list[Any]]:
    match = re.fullmatch(r"(.+?)\s*[=:]\s*(\d+(?:\s*[x,×]\s*\d+)*)", text.strip(), re.IGNORECASE)
    if not match:
        raise InputError(
            f"--shape {text!r} cannot be read. Write batch=1,2,8 for an axis, or x=1x3x32x32 for an input."
        )
    corners = [[int(size) for size in re.findall(r"\d+", each)] for each in match[2].split(",")]
    return match[1], corners if max(map(len, corners)) > 1 else [size for (size,) in corners]


def relocated(spec: Spec, folder: Path, *, absolute: bool = False) -> Spec:
    """The same case, for a file in another folder."""

    def move(text: str) -> str:
        path = spec.path(text).absolute()
        return str(path) if absolute else os.path.relpath(path, folder)

    def named(text: str) -> str:
        name, equals, file = ("", "", text) if spec.path(text).exists() or "=" not in text else text.partition("=")
        return f"{name}{equals}{move(file)}"

    return dataclasses.replace(
        spec,
        folder=folder,
        model=move(spec.model),
        hints=spec.hints and move(spec.hints),
        engine=spec.engine and move(spec.engine),
        samples=tuple(map(named, spec.samples)),
        outputs=tuple(map(named, spec.outputs)),
        plugins=tuple(move(each) if re.search(r"\.(py|so)\b", each) else each for each in spec.plugins),
    )
