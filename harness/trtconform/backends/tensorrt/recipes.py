"""From a graph and its build options to the plain `Recipe` that `target` builds by. This needs no TensorRT."""

import dataclasses
from pathlib import Path

import onnx_ir as ir

from trtconform.backends.base import BuildOptions
from trtconform.graph import calibration_cache, fp32_regions, walk
from trtconform.graph.quantized import quantized_precisions
from trtconform.model.precision import Precision
from trtconform.parallel.collectives import collectives
from trtconform.plugins import catalog
from trtconform.target.recipe import Recipe


def recipe_for(model: ir.Model, options: BuildOptions) -> Recipe:
    """How TensorRT is to build this graph."""
    settings = options.settings
    cache = settings.calibration_cache if options.calibration is not None else None
    profiles = [{name: dataclasses.astuple(span) for name, span in own.items()} for own in options.profiles]
    return Recipe(
        precision=str(options.precision),
        name=options.name,
        weakly_typed=bool(settings.weakly_typed),
        flags=_flags(model, options),
        profiles=profiles,
        values=options.values,
        workspace=options.workspace,
        optimization_level=settings.optimization_level,
        max_aux_streams=settings.max_aux_streams,
        tactic_sources=settings.tactic_sources,
        in_fp32=_results_in_fp32(model, options),
        calibrates=options.calibration is not None,
        calibration_cache=calibration_cache.read(Path(cache)) if cache else "",
        collectives=[collective.operation for collective in collectives(model) if collective.ranks > 1],
        has_plugins=bool(catalog.candidates(model)),
        debug=options.debug,
        debug_outputs=dict(options.debug_outputs),
    )


def _flags(model: ir.Model, options: BuildOptions) -> list[str]:
    precision = options.precision
    flags = [flag.upper() for flag in options.settings.flags]
    if precision == Precision.TF32:
        flags.append("TF32")
    if options.settings.weakly_typed:
        # A calibrated engine computes the rest in fp32, as after `trtexec --int8`.
        allowed = {precision} if options.calibration is not None else {precision.compute, *quantized_precisions(model)}
        flags += sorted(own.upper() for own in allowed - {Precision.FP32, Precision.TF32})
    return list(dict.fromkeys(flags))


def _results_in_fp32(model: ir.Model, options: BuildOptions) -> dict[str, bool]:
    if not (options.settings.weakly_typed and options.keep_fp32) or options.precision.dtype.itemsize > 2:
        return {}
    kept = fp32_regions.marked_nodes(model.graph, options.keep_fp32)
    nodes = walk.all_nodes(model.graph)
    return {walk.name_of(value): walk.label(node) in kept for node in nodes for value in walk.results(node)}
