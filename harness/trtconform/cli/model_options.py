"""The options that describe a model, for ``check``, ``init`` and ``triage``."""

import argparse
import dataclasses
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trtconform._util.parsing import list_of, parse_bytes, parse_ranks
from trtconform._util.toml import suggestion
from trtconform.data.dataset import is_dataset
from trtconform.errors import InputError
from trtconform.model.precision import DEFAULT_PRECISIONS, Precision
from trtconform.model.settings import BuilderSettings
from trtconform.parallel.placement import parse_placement
from trtconform.sources import spec as case_file
from trtconform.sources.opening import in_own_precision, with_hints_beside
from trtconform.sources.spec import CaseSpec
from trtconform.sources.trtexec import with_trtexec
from trtconform.target.plan_files import ALLOW_HOST_CODE


def spec_from(options: argparse.Namespace) -> CaseSpec:
    """Of a model, or of a case file with the options on top."""
    if getattr(options, "allow_host_code", False):
        os.environ[ALLOW_HOST_CODE] = "1"  # the workers inherit it
    skip = tuple(getattr(options, "skip", ()))
    if unknown := [name for name in skip if name not in case_file.SWEEP]:
        raise InputError(
            f"--skip: no generated sample is called {unknown[0]!r}. {suggestion(unknown[0], case_file.SWEEP)}"
        )
    typed = CaseSpec(
        folder=Path.cwd(),
        model=options.model,
        goldens=False,
        precisions=DEFAULT_PRECISIONS if options.precision is None else list_of(Precision.parse)(options.precision),
        ranks=() if options.ranks is None else _ranks(options.ranks),
        keep_fp32=tuple(options.keep_fp32),
        shard=getattr(options, "shard", None),
        decode=getattr(options, "decode", None) or 0,
        cache=_by_name("--cache", map(_cache_pair, getattr(options, "cache", ()))),
        skip=skip,
        dropped_outputs=tuple(getattr(options, "dropped_output", ())),
        hints=options.hints,
        placements=_by_name("--placement", map(_placement, getattr(options, "placement", ()))),
        save_model=getattr(options, "save_model", None),
        against=getattr(options, "against", None),
        max_loss=getattr(options, "max_loss", None),
        plugins=tuple(options.plugin),
        samples=_sources(options.inputs),
        calibration=_sources(getattr(options, "calibration", ())),
        metrics=metrics_from(options),
        postprocess=getattr(options, "postprocess", None),
        max_drop=max_drop_from(options),
        outputs=tuple(getattr(options, "outputs", ())),
        engine=getattr(options, "engine", None),
        layers=getattr(options, "layers", None),
        lifecycle=getattr(options, "lifecycle", False),
        profiles=(_by_name("--shape", map(_shape, options.shape)),) if options.shape else (),
        builder=BuilderSettings(
            workspace=None if options.workspace is None else parse_bytes(options.workspace),
            weakly_typed=getattr(options, "weakly_typed", None),
            calibration_cache=getattr(options, "calibration_cache", None),
        ),
    )
    is_case_file = options.model.lower().endswith(".toml")
    spec = _on_top(typed, options) if is_case_file else typed
    if (line := getattr(options, "trtexec", None)) is not None:
        if is_case_file or options.precision or spec.builder != BuilderSettings():
            raise InputError(
                "--trtexec gives the precision and the builder's settings, for a model. Drop the case file, "
                "--precision, --workspace, --weakly-typed and --calibration-cache."
            )
        spec = with_trtexec(spec, line)
    elif not is_case_file and spec.against and not options.precision:
        spec = in_own_precision(spec)
    return with_hints_beside(spec)


def names_precision(options: argparse.Namespace) -> bool:
    """Whether the user has chosen the precisions."""
    return bool(options.precision) or options.trtexec is not None or options.model.lower().endswith(".toml")


def _on_top(typed: CaseSpec, options: argparse.Namespace) -> CaseSpec:
    """The file's goldens hold only for its own inputs, shapes and precisions."""
    base = case_file.read(typed.path(typed.model))
    typed = typed.relocated(base.folder)
    names = ("ranks", "shard", "hints", "against", "samples", "outputs", "engine", "profiles", "save_model")
    replaced = {
        name: getattr(typed, name) for name in (*names, "decode", "cache", "calibration", "metrics", "postprocess")
    }
    precisions = typed.precisions if options.precision else base.precisions
    settings = {name: value for name, value in vars(typed.builder).items() if value not in (None, ())}
    other_goldens = typed.samples or typed.profiles or typed.keep_fp32 or typed.against or typed.decode
    return dataclasses.replace(
        base,
        **{name: value for name, value in replaced.items() if value},
        precisions=precisions,
        layers=base.layers if typed.layers is None else typed.layers,
        lifecycle=base.lifecycle or typed.lifecycle,
        max_loss=base.max_loss if typed.max_loss is None else typed.max_loss,
        max_drop=base.max_drop if typed.max_drop is None else typed.max_drop,
        keep_fp32=(*base.keep_fp32, *typed.keep_fp32),
        skip=(*base.skip, *typed.skip),
        dropped_outputs=(*base.dropped_outputs, *typed.dropped_outputs),
        placements={**base.placements, **typed.placements},
        plugins=(*base.plugins, *typed.plugins),
        builder=dataclasses.replace(base.builder, **settings),
        tokens=None if typed.profiles else base.tokens,
        goldens=base.goldens and not other_goldens and set(precisions) <= set(base.precisions),
    )


def _by_name(flag: str, pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if found.setdefault(name, value) != value:
            raise InputError(f"{flag} is given twice for {name!r}. Drop one.")
    return found


def _sources(given: Iterable[str | list[str]]) -> tuple[str | list[str], ...]:
    """Several files after one flag are a dataset, unless each has a name, as the inputs of one sample do."""
    sources: list[str | list[str]] = []
    for words in ([own] if isinstance(own, str) else own for own in given):
        are_files = not any(is_dataset(Path(word)) for word in words) and not any("=" in word for word in words[1:])
        sources += [words] if len(words) > 1 and are_files else words
    return tuple(sources)


def metrics_from(options: argparse.Namespace) -> tuple[str, ...]:
    """Those of ``--metric``."""
    return tuple(name.strip() for given in getattr(options, "metric", ()) for name in given.split(","))


def max_drop_from(options: argparse.Namespace) -> float | dict[str, float] | None:
    """One limit for all metrics, or one for each by name."""
    try:
        pairs = [text.rpartition("=") for text in getattr(options, "max_drop", ())]
        limits = _by_name("--max-drop", ((name.strip(), float(limit)) for name, _, limit in pairs))
    except ValueError:
        raise InputError("--max-drop cannot be read. Write 0.01, or top1=0.01 for one metric.") from None
    if "" in limits and len(limits) > 1:
        raise InputError("--max-drop is given for all metrics and for one. Give it for each by name.")
    return limits.get("", limits or None)


def _cache_pair(text: str) -> tuple[str, str]:
    past, equals, present = text.partition("=")
    if not equals:
        raise InputError(f"--cache {text!r} cannot be read. Write an input and an output, as in past.0=present.0.")
    return past.strip(), present.strip()


def _ranks(text: str) -> tuple[int, ...]:
    try:
        return parse_ranks(text)
    except InputError as error:
        raise InputError(f"--ranks: {error}") from None


def _placement(text: str) -> tuple[str, str]:
    match = re.fullmatch(r"(.+?)\s*=\s*((?:shard|partial|replicate).*)", text.strip(), re.IGNORECASE)
    if not match:
        raise InputError(f"--placement {text!r} cannot be read. Write y=partial, 'x=shard(1)' or 'x=shard(1, [5, 3])'.")
    return match[1], str(parse_placement(match[2]))


def _shape(text: str) -> tuple[str, list[Any]]:
    match = re.fullmatch(r"(.+?)\s*[=:]\s*(\d+(?:\s*[x,×]\s*\d+)*)", text.strip(), re.IGNORECASE)
    if not match:
        raise InputError(
            f"--shape {text!r} cannot be read. Write batch=1,2,8 for an axis, or x=1x3x32x32 for an input."
        )
    corners = [[int(size) for size in re.findall(r"\d+", each)] for each in match[2].split(",")]
    return match[1], corners if max(map(len, corners)) > 1 else [size for (size,) in corners]
