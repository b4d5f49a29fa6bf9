"""A user's trtexec line, as the keys of a case file."""

import dataclasses
import re
import shlex
from typing import Any

from trtconform._util.parsing import parse_bytes
from trtconform.data.functions import names_function
from trtconform.errors import InputError
from trtconform.graph.loading import load_graph
from trtconform.graph.quantized import is_quantized
from trtconform.graph.retype import own_precision
from trtconform.model.precision import Precision
from trtconform.model.settings import BuilderSettings
from trtconform.sources.spec import CaseSpec

_FLAGS = {"fp16": ["FP16"], "bf16": ["BF16"], "int8": ["INT8"], "best": ["FP16", "INT8"]}
_FLAGS |= {"heuristic": ["ENABLE_TACTIC_HEURISTIC"], "noTF32": [], "stronglyTyped": []}
"""By switch, the builder flags that it sets."""
_SHAPES = ("minShapes", "optShapes", "maxShapes")
_WITH_A_VALUE: tuple[str, ...] = (
    *_SHAPES,
    "shapes",
    "calib",
    "workspace",
    "memPoolSize",
    "builderOptimizationLevel",
    "maxAuxStreams",
)
_WITH_A_VALUE += ("tacticSources", "plugins", "staticPlugins", "loadInputs")
_WITHOUT_EFFECT = ("onnx", "saveEngine", "skipInference", "buildOnly", "explicitBatch", "verbose")
"""These do not change the engine."""


def with_trtexec(spec: CaseSpec, line: str) -> CaseSpec:
    """The case that is built as `line` builds. Of an engine that exists already, it tells the precision and scales."""
    given = _parse(line)
    flags = [flag for switch, own in _FLAGS.items() if switch in given for flag in own]
    is_weak = bool({"FP16", "BF16", "INT8"}.intersection(flags))
    if is_weak and "stronglyTyped" in given:
        raise InputError("--trtexec: --stronglyTyped takes its precisions from the model. Drop it, or the others.")
    precision = _precision(spec, given, flags)
    cache = _last(given, "calib")
    settings = BuilderSettings(calibration_cache=cache)
    if not (spec.engine or spec.outputs):
        settings = BuilderSettings(
            workspace=_workspace(given),
            optimization_level=_number(given, "builderOptimizationLevel"),
            max_aux_streams=_number(given, "maxAuxStreams"),
            flags=tuple(dict.fromkeys(flags + ["TF32"] * ("noTF32" not in given))),
            weakly_typed=False if "stronglyTyped" in given else is_weak or None,
            calibration_cache=cache,
            tactic_sources=tuple(filter(None, ",".join(given.get("tacticSources", ())).split(","))),
        )
    profile = {} if spec.outputs else _profile(given)
    if profile and spec.profiles:
        raise InputError("--trtexec has shapes, and --shape is there too. Drop one.")
    return dataclasses.replace(
        spec,
        precisions=(precision,),
        builder=settings,
        profiles=(profile,) if profile else spec.profiles,
        plugins=(*spec.plugins, *given.get("plugins", ()), *given.get("staticPlugins", ())),
        samples=(*spec.samples, *_inputs(given)),
    )


def _parse(line: str) -> dict[str, list[str]]:
    try:
        words = shlex.split(re.sub(r"\\\r?\n", " ", line))
    except ValueError as error:
        raise InputError(f"--trtexec cannot be read: {error}. Give the line as a shell takes it.") from None
    given: dict[str, list[str]] = {}
    for word in words[bool(words) and not words[0].startswith("-") :]:  # without the program
        name, equals, value = word.removeprefix("--").partition("=")
        if not word.startswith("--") or name not in (*_FLAGS, *_WITH_A_VALUE, *_WITHOUT_EFFECT):
            known = ", ".join(f"--{own}" for own in (*_FLAGS, *_WITH_A_VALUE))
            raise InputError(
                f"--trtexec: {word.partition('=')[0]} cannot be followed. Drop it, or build the plan with trtexec and "
                f"give it with --engine. These are followed: {known}."
            )
        if name not in _WITHOUT_EFFECT and (bool(value), bool(equals)) != (name in _WITH_A_VALUE,) * 2:
            form = f"--{name}=VALUE" if name in _WITH_A_VALUE else f"--{name} alone"
            raise InputError(f"--trtexec: {word} cannot be read. Write {form}.")
        given.setdefault(name, []).append(value)
    return given


def _last(given: dict[str, list[str]], name: str) -> str | None:
    return given[name][-1] if name in given else None


def _number(given: dict[str, list[str]], name: str) -> int | None:
    text = _last(given, name)
    if text is not None and not text.isdecimal():
        raise InputError(f"--trtexec: --{name} is {text!r}. Give a whole number.")
    return None if text is None else int(text)


def _precision(spec: CaseSpec, given: dict[str, list[str]], flags: list[str]) -> Precision:
    graph = None if names_function(spec.model) else load_graph(spec.path(spec.model.replace("{rank}", "0")))
    if "INT8" in flags and not (graph and is_quantized(graph)):
        if "calib" not in given and not (spec.engine or spec.outputs):
            raise InputError(
                "--trtexec: without --calib, trtexec gives int8 made-up scales, and the engine's results mean nothing. "
                "Add --calib=CACHE, or have the samples calibrate it with --precision int8 --weakly-typed."
            )
        return Precision.INT8
    if "calib" in given:
        raise InputError("--trtexec: --calib has an effect only with --int8 or --best, on a float model. Drop it.")
    for half in (Precision.BF16, Precision.FP16):  # with both, the coarser decides the budget
        if half.upper() in flags or ("stronglyTyped" in given and graph and own_precision(graph) == half):
            return half
    return Precision.FP32 if "noTF32" in given else Precision.TF32


def _workspace(given: dict[str, list[str]]) -> int | None:
    """trtexec counts in MiB."""
    size = _last(given, "workspace")
    for pool, own in _pairs(given, "memPoolSize"):
        if pool != "workspace":
            raise InputError(f"--trtexec: the pool {pool!r} of --memPoolSize cannot be followed. Drop it.")
        size = own
    return None if size is None else parse_bytes(f"{size}M" if size[-1:].isdecimal() else size)


def _pairs(given: dict[str, list[str]], name: str) -> list[tuple[str, str]]:
    """Those of a value such as ``x:1x3,'y:0':1x5``."""
    entries = [entry.rpartition(":") for text in given.get(name, ()) for entry in text.split(",")]
    if not all(key and value for key, _, value in entries):
        raise InputError(f"--trtexec: --{name} cannot be read. Write NAME:VALUE, with commas between several.")
    return [(key.strip("'"), value) for key, _, value in entries]


def _profile(given: dict[str, list[str]]) -> dict[str, Any]:
    corners = [dict(_pairs(given, name)) for name in _SHAPES]
    profile = {}
    for name, optimal in (corners[1] or dict(_pairs(given, "shapes"))).items():
        shapes = [corner.get(name, optimal) for corner in corners]
        if not all(re.fullmatch(r"\d+(x\d+)*", shape) for shape in shapes):
            raise InputError(f"--trtexec: the shapes of {name!r} cannot be read. Write them as in 1x3x224x224.")
        sizes = [[int(size) for size in shape.split("x")] for shape in shapes]
        profile[name] = sizes
    if lacking := (corners[0].keys() | corners[2].keys()) - profile.keys():
        raise InputError(f"--trtexec: {min(lacking)!r} has a smallest or a largest shape, and no --optShapes. Add it.")
    return profile


def _inputs(given: dict[str, list[str]]) -> list[str]:
    shapes = dict(_pairs(given, "optShapes")) | dict(_pairs(given, "shapes"))
    files = _pairs(given, "loadInputs")
    return [f"{name}={file}@{shapes[name]}" if name in shapes else f"{name}={file}" for name, file in files]
