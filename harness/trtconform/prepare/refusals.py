"""Refusing what a case asks for, and no run of it could check. Nothing is dropped in silence."""

from pathlib import Path

from trtconform._util.toml import suggestion
from trtconform.case import Case
from trtconform.errors import InputError
from trtconform.graph import calibration_cache, walk
from trtconform.graph.quantized import is_quantized
from trtconform.graph.signature import Signature
from trtconform.model.precision import Precision
from trtconform.model.settings import BuilderSettings, Stage
from trtconform.prepare.converted import ConvertedCase
from trtconform.prepare.datasets import refuse_unusable_metrics
from trtconform.prepare.sharding import interface
from trtconform.prepare.typing import is_calibrated
from trtconform.reference.source_model import float_model_of

NOTHING_TO_MEASURE = (
    "max_loss limits what quantizing costs, and there is nothing to measure. Give a quantized model with its float "
    "model as --against, or a float model with --precision fp8, int8 or int4."
)


def refuse_unusable(case: Case) -> None:
    """Raise `InputError` for an option that contradicts another, or that would have no effect."""
    Stage.chosen(case.lifecycle)
    if case.cache and not case.decode:
        raise InputError("cache pairs the inputs and outputs of decoding, and nothing is decoded. Add --decode N.")
    if case.dropped_outputs and case.against is None:
        raise InputError("dropped outputs are those of a source model, and there is none. Name it with --against.")
    if case.max_loss is not None and is_quantized(case.graph) and not float_model_of(case):
        raise InputError(NOTHING_TO_MEASURE)
    _refuse_tolerances(case)
    refuse_unusable_metrics(case)
    if case.calibration is not None and (case.engine or case.outputs or case.builder.calibration_cache):
        raise InputError(
            "calibration can have no effect: the plan, the outputs or the cache have their scales. Drop it."
        )
    if case.calibration is not None and not isinstance(case, ConvertedCase) and is_quantized(case.graph):
        raise InputError("calibration can have no effect: the model came quantized. Drop it, or give the float model.")
    is_configured = case.builder != BuilderSettings(calibration_cache=case.builder.calibration_cache)
    of_a_build = {"save_model": case.save_model, "builder": is_configured}
    of_ranks = {"shard": case.shard, "hints": case.sharding}
    of_an_engine = {"engine": case.engine, "decode": case.decode, "lifecycle": case.lifecycle, "layers": case.layers}
    if case.outputs:
        _refuse(
            {**of_an_engine, **of_a_build, **of_ranks}, "the outputs were made elsewhere, so no engine is built or run"
        )
    elif case.engine:
        _refuse({**of_a_build, **of_ranks}, "the plan was built elsewhere, and is run as it is")


def refuse_for_calibration(case: Case, precision: Precision) -> None:
    """Raise `InputError` for what does not go with int8 by TensorRT's own calibration, or needs that."""
    cache = case.builder.calibration_cache
    if not is_calibrated(case, precision):
        if cache and precision.quantized:
            raise InputError(
                "a calibration cache is for a float model in int8, with --weakly-typed, --engine or --outputs. Add "
                "one of them, or drop the cache."
            )
        return
    asked: dict[str, object] = {"layers": case.layers, "decode": case.decode, "lifecycle": case.lifecycle}
    asked |= {"sharding": case.shard or case.sharding or case.came_sharded}
    for name in (name for name, value in asked.items() if value):
        raise InputError(
            f"{name} cannot be judged in calibrated int8, as no graph says what that engine computes. Drop it, or "
            "give a model with Q/DQ nodes."
        )
    if cache and calibration_cache.scales(calibration_cache.read(Path(cache))).keys().isdisjoint(_results(case)):
        raise InputError(f"{cache} has a scale for no tensor that {case.name} computes. Give this model's own cache.")


def _results(case: Case) -> set[str]:
    return {walk.name_of(value) for node in case.graph.graph for value in walk.results(node)}


def _refuse(options: dict[str, object], why: str) -> None:
    for name, value in options.items():
        if value:
            words = "a builder setting, such as the workspace," if name == "builder" else name
            raise InputError(f"{words} can have no effect: {why}. Drop one of the two.")


def _refuse_tolerances(case: Case) -> None:
    outputs = Signature.of(interface(case)).outputs if case.tolerances else {}
    for name in case.tolerances:
        if name not in outputs:
            raise InputError(f"there is a tolerance for {name!r}, and no such output. {suggestion(name, outputs)}")
