"""``trtconform init``: a case file beside a model, or for each model of a Triton repository, with its goldens."""

import argparse
import dataclasses
import os
import sys
from pathlib import Path

from trtconform._util import progress
from trtconform._util.files import CASE_FILE_SUFFIX, file_name, write_atomically
from trtconform.cli.check import describe
from trtconform.cli.model_options import spec_from
from trtconform.errors import InputError, TrtconformError
from trtconform.graph.loading import load_graph
from trtconform.model.precision import Precision
from trtconform.model.samples import DatasetSample
from trtconform.prepare.sharding import unrolled
from trtconform.reference.goldens.store import GoldenFile
from trtconform.reference.goldens.update import update
from trtconform.runner.fp32_search import in_precision
from trtconform.sources import triton
from trtconform.sources.axes import Axes
from trtconform.sources.choices import Choices
from trtconform.sources.rivals import refuse_rivals
from trtconform.sources.spec import CaseSpec
from trtconform.sources.validation import validate_model
from trtconform.sources.writing import as_toml

_OF_ONE_MODEL = ("inputs", "against", "hints", "calibration_cache")
"""Options that name a file."""


def init(options: argparse.Namespace) -> int:
    """Write the case file and its goldens."""
    if options.model and Path(options.model).is_dir():
        return _init_repository(Path(options.model), options)
    spec = spec_from(options)
    path = spec.path(spec.model).absolute().with_name(f"{file_name(spec.title)}{CASE_FILE_SUFFIX}")
    if path.exists() and not options.force:
        raise InputError(f"{_short(path)} exists. Run `pytest --update-golden` to renew its goldens, or pass --force.")
    has_goldens = _write(spec, path)
    print(f"Commit {'both' if has_goldens else 'it'}, and run pytest.")
    return 0


def _init_repository(folder: Path, options: argparse.Namespace) -> int:
    """A model that is refused does not stop the others. Its files go beside config.pbtxt, so they outlast a version."""
    models = triton.models_in(folder)
    for name in _OF_ONE_MODEL:
        if len(models) > 1 and getattr(options, name):
            raise InputError(f"--{name.replace('_', '-')} is for one model. Give its folder, as in {models[0].folder}.")
    specs: dict[Path, CaseSpec] = {}
    unused_shapes: set[str] | None = None
    refused = kept = 0
    for model in models:
        path = model.folder.absolute() / f"{file_name(model.name)}{CASE_FILE_SUFFIX}"
        try:
            if path.exists() and not options.force:
                print(f"{model.name}: left as it is, since {_short(path)} exists (see --force)")
                kept += 1
            elif (file := model.onnx_file()) is None:
                print(f"{model.name}: left out, since it has no ONNX file")
            else:
                specs[path], unused = _served_spec(model, file, options)
                unused_shapes = unused if unused_shapes is None else unused_shapes & unused
        except TrtconformError as error:
            print(f"trtconform: {model.name}: {error}", file=sys.stderr)
            refused += 1
    if not (specs or refused or kept):
        raise InputError(f"{folder} has no NAME/VERSION/model.onnx. Give a Triton repository, or a model's file.")
    if unused_shapes:
        raise InputError(f"--shape: no model has a dynamic axis or an input {min(unused_shapes)!r}. Correct it.")
    written = 0
    for path, spec in specs.items():
        try:
            _write(spec, path)
            written += 1
        except TrtconformError as error:
            print(f"trtconform: {spec.title}: {error}", file=sys.stderr)
            refused += 1
    if written:
        print("Commit the case files and their goldens, and run pytest.")
    return 2 if refused else 0


def _served_spec(model: triton.ServedModel, file: Path, options: argparse.Namespace) -> tuple[CaseSpec, set[str]]:
    """With the configuration's shapes, and those of --shape on top. Returns also the names there that it lacks."""
    spec = spec_from(argparse.Namespace(**vars(options) | {"model": str(file)}))
    axes = Axes(load_graph(file), [model.shapes()], Choices().count_of_axes)
    asked = spec.profiles[0] if spec.profiles else {}
    own = {name: span for name, span in asked.items() if name in axes.names or name in axes.of}
    ranges = model.ranges(axes) | {axis: list(span) for axis, span in axes.ranges(own).items()}
    return dataclasses.replace(spec, name=model.name, profiles=(ranges,) if ranges else ()), asked.keys() - own.keys()


def _write(spec: CaseSpec, path: Path) -> bool:
    """Returns whether there are goldens. The samples of a dataset have none."""
    refuse_rivals(path, dataclasses.replace(spec, goldens=True))
    unstable: dict[Precision, str] = {}
    with progress.shown():
        model = validate_model(spec)
        for precision in spec.precisions:
            case = unrolled(in_precision(model.case(), precision))
            for sample in (own for own in case.samples if not isinstance(own, DatasetSample)):
                progress.report(f"{case.name} in {precision}: writing the golden of the sample {sample.name}")
                update(golden := GoldenFile(path.parent / "golden", case, sample, precision))
                if problem := golden.load().unstable:
                    unstable.setdefault(precision, problem)
    spec = dataclasses.replace(model.spec, ranks=model.ranks if model.sharded else spec.ranks)
    spec = dataclasses.replace(spec, goldens=True, skip=(*spec.skip, *model.too_large))
    write_atomically(path, as_toml(spec.relocated(path.parent)).encode(errors="surrogateescape"))
    goldens = path.parent / "golden" / file_name(spec.title)
    print(f"{describe(model)}\nwrote {_short(path)}" + f" and {_short(goldens)}/" * goldens.exists())
    for precision, problem in unstable.items():
        print(f"warning: its {precision} tests will fail: {problem}")
    return goldens.exists()


def _short(path: Path) -> str:
    return os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)
