"""From what a user names to a model that is ready to run."""

import dataclasses
import os
from pathlib import Path

from trtconform._util.files import open_error
from trtconform.backends import choice
from trtconform.backends.plan_probe import probe
from trtconform.backends.plugin_loading import PortablePlugins, load_references
from trtconform.backends.tensorrt.prebuilt import open_plan, precision_shown, renaming_notes
from trtconform.case import Case
from trtconform.data.functions import names_function
from trtconform.errors import InputError, SetupError
from trtconform.graph.loading import load_graph
from trtconform.graph.modelopt import blackwell_format
from trtconform.graph.quantized import is_quantized
from trtconform.graph.retype import own_precision
from trtconform.model.precision import Precision
from trtconform.prepare.refusals import NOTHING_TO_MEASURE
from trtconform.prepare.saved_models import require_no_overwrite
from trtconform.prepare.sharding import steps_on
from trtconform.reference.source_model import float_model_of
from trtconform.sources import spec as case_file
from trtconform.sources.loaded_model import LoadedModel
from trtconform.sources.spec import CaseSpec
from trtconform.sources.validation import validate_model
from trtconform.target.plan_files import is_plan

DEVICE = "device"
"""In place of a backend: another machine is going to run the engines."""


def open_case(path: str | os.PathLike[str], precision: Precision, ranks: int | None) -> tuple[Case, int]:
    """The case of a case file, or of an ONNX model with generated inputs; and the rank count to run it on."""
    if os.fspath(path).lower().endswith(".toml"):
        spec = case_file.read(Path(path))
    else:
        spec = CaseSpec(folder=Path.cwd(), model=os.fspath(path), goldens=False)
    if precision not in spec.precisions:
        spec = dataclasses.replace(spec, precisions=(*spec.precisions, precision), goldens=False)
    if spec.engine or spec.outputs:
        spec = dataclasses.replace(spec, precisions=(precision,))
    if ranks and ranks > 1 and ranks not in spec.ranks:
        spec = dataclasses.replace(spec, ranks=(ranks,))
    model = open_model(spec, choice.resolve("auto") if spec.engine else "cpu", precision_given=True)
    ranks = ranks or max(model.ranks)
    return model.case(ranks, own_goldens=True), ranks


def with_hints_beside(spec: CaseSpec) -> CaseSpec:
    """For several ranks and no hints: with the hints file that lies beside the model, if there is one."""
    model = spec.path(spec.model)
    for name in (f"{model.stem}.hints.json", "hints.json"):
        if max(spec.ranks, default=1) > 1 and not (spec.hints or spec.shard) and (model.parent / name).is_file():
            if _is_sharded(spec):
                break
            return dataclasses.replace(spec, hints=str(model.parent / name))
    return spec


def _is_sharded(spec: CaseSpec) -> bool:
    if names_function(spec.model):
        return False
    return "{rank}" in spec.model or Case.of(spec.path(spec.model)).came_sharded


def in_own_precision(spec: CaseSpec) -> CaseSpec:
    """A model that was converted to a half type can agree with its source only in that type."""
    if names_function(spec.model):
        return spec
    own = own_precision(load_graph(spec.path(spec.model.replace("{rank}", "0"))))
    return spec if own == Precision.FP32 else dataclasses.replace(spec, precisions=(own,))


def open_model(spec: CaseSpec, backend: str, *, precision_given: bool) -> LoadedModel:
    """Refuse all that is wrong with the request. Outputs and plans that come from elsewhere have one precision."""
    if is_plan(spec.model):
        raise InputError(
            f"{spec.model} is a plan, and needs the model that it was built from to be judged. "
            f"Run `trtconform check MODEL.onnx --engine {spec.model}`."
        )
    spec = with_hints_beside(spec)
    shown = None
    notes: list[str] = []
    if backend == DEVICE:
        spec = _for_a_device(spec)
    elif spec.engine:
        spec, shown, notes = _fit_to_engine(spec, backend, precision_given)
    model = validate_model(spec)
    model.files = model.files.replace(notes=notes) if notes else model.files
    if spec.builder.calibration_cache and (spec.engine or spec.outputs):
        shown = Precision.INT8
    quantizes = any(precision.quantized for precision in spec.precisions) and not is_quantized(model.files.graph)
    quantizes |= shown == Precision.INT8 or (backend == DEVICE and bool(spec.engine) and not precision_given)
    if spec.max_loss is not None and not (quantizes or float_model_of(model.files)):
        raise InputError(NOTHING_TO_MEASURE)
    if model.outputs:
        shown = shown or precision_shown("{}", [array.dtype.name for array in model.outputs[0].values.values()])
    if spec.engine or spec.outputs:
        if precision_given and len(spec.precisions) > 1:
            raise InputError("what was made elsewhere has one precision. Name it, as in --precision fp16.")
        precisions = spec.precisions if precision_given else (shown or model.own_precision,)
        model = model.replace(precisions=precisions)
    elif blackwell_format(model.files.graph) and not precision_given:
        model = model.replace(precisions=(model.own_precision,))
    if spec.builder.calibration_cache and Precision.INT8 not in model.spec.precisions:
        raise InputError("a calibration cache has the scales of int8. Add --precision int8, or drop the cache.")
    if spec.calibration and not {Precision.INT8, Precision.FP8}.intersection(model.spec.precisions):
        raise InputError("calibration is for int8 and fp8. Add --precision int8, or drop it.")
    for ranks in model.ranks:
        steps_on(model.case(ranks), ranks)
    for precision in model.spec.precisions:
        require_no_overwrite(model.case(), precision)
    return model


def _for_a_device(spec: CaseSpec) -> CaseSpec:
    """Its libraries and its plan may be for another processor and GPU, so none is loaded here."""
    for source in spec.plugins:
        load_references(source, spec.folder)
    spec = dataclasses.replace(spec, plugins=(), goldens=False)
    if spec.engine and (problem := open_error(spec.path(spec.engine))):
        raise InputError(problem)
    if spec.engine and not (spec.samples or spec.profiles or spec.tokens):
        for name, port in LoadedModel(spec).signature.inputs.items():
            if port.dynamic:
                raise InputError(
                    f"only the device knows which shapes of {name!r} the plan takes. Give --shape or --inputs."
                )
    return spec


def _fit_to_engine(spec: CaseSpec, backend: str, precision_given: bool) -> tuple[CaseSpec, Precision | None, list[str]]:
    """Take the profiles from the plan. Returns also the precision that it shows, and notes."""
    path = spec.path(spec.engine or "")
    if problem := open_error(path):
        raise InputError(problem)
    if backend != "tensorrt" or max(spec.ranks, default=1) > 1:
        raise SetupError(
            "a plan runs only on the tensorrt backend, with a GPU, on one rank. Without one, have its device run it "
            "by `trtconform pack`, or drop --engine."
        )
    given = open_plan(path, LoadedModel(spec).signature)  # the model loads the plugins
    signature = given.signature
    fixed = {name: [list(tensor.shape or ())] for name, tensor in signature.inputs.items() if not tensor.dynamic}
    profiles = tuple(
        fixed | {name: [list(shape) for shape in dataclasses.astuple(span)] for name, span in profile.items()}
        for profile in signature.profiles or [{}]
    )
    if not spec.profiles:
        spec = dataclasses.replace(spec, profiles=profiles)
    precision = given.precision
    if not given.is_inspected and not precision_given:
        plugins = PortablePlugins(named=tuple((source, spec.folder) for source in spec.plugins))
        precision = probe(path, plugins).precision or precision
    return spec, precision, renaming_notes(spec.title, given.names)
