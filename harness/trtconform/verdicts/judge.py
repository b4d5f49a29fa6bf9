"""Working out what to expect of a case, from its oracle and its baseline."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx

from trtconform import tensors
from trtconform.backends.cpu.backend import open_engine
from trtconform.case import Case
from trtconform.errors import InputError
from trtconform.graphs.exposing import exposed
from trtconform.graphs.loading import ModelSource
from trtconform.graphs.retype import retype
from trtconform.graphs.signature import Signature
from trtconform.oracle.evaluate import evaluate
from trtconform.plugins.plugin import Plugin
from trtconform.precision import Precision
from trtconform.summation import Summation
from trtconform.verdicts import unfit
from trtconform.verdicts.assess import Tolerances, assess
from trtconform.verdicts.budget import measure_budget
from trtconform.verdicts.dither import noise_of_small_outputs
from trtconform.verdicts.expected import Expectation, ExpectedOutput, Ties
from trtconform.verdicts.limits import Limits
from trtconform.verdicts.scan import as_rows
from trtconform.verdicts.ties import ranked_tensors
from trtconform.verdicts.verdict import Verdict


def judge(
    model_path: ModelSource,
    inputs: tensors.Tensors,
    outputs: tensors.Tensors,
    precision: Precision | str = "fp16",
    *,
    keep_fp32: Sequence[str] = (),
    tolerances: Tolerances | None = None,
    plugins: Sequence[Plugin] = (),
) -> Verdict:
    """Are `outputs` what an honest engine for this model, in this precision, gives for `inputs`?"""
    case = Case("model", model_path, keep_fp32=keep_fp32, plugins=plugins)
    inputs = {name: tensors.to_host(value) for name, value in inputs.items()}
    return assess(outputs, expect(case, inputs, Precision.parse(precision)), tolerances=tolerances)


class _Results(NamedTuple):
    exact: tensors.Tensors
    """What the baseline's noise is measured against."""
    baseline: tensors.Tensors
    oracle: tensors.Tensors
    least_noise: Mapping[str, float]
    source: str
    summation: Summation


def _results(
    case: Case,
    model: onnx.ModelProto,
    typed: onnx.ModelProto,
    inputs: tensors.Tensors,
    precision: Precision,
    own_baseline: tensors.Tensors | None,
) -> _Results:
    own = case.reference
    if own and own_baseline:
        oracle = own.oracle(inputs)
        return _Results(oracle, own_baseline, oracle, {}, own.description, own.summation(inputs))
    # The graph's noise is measured against the graph itself: against a reference, a bug in it would pass for noise.
    evaluation, engine = evaluate(model, inputs), open_engine(typed, precision)
    exact, baseline = evaluation.values, engine.run(inputs)
    least_noise = noise_of_small_outputs(engine, inputs, exact, precision)
    if own:
        return _Results(exact, baseline, own.oracle(inputs), least_noise, own.description, own.summation(inputs))
    return _Results(exact, baseline, exact, least_noise, evaluation.description, evaluation.summation)


def expect(case: Case, inputs: tensors.Tensors, precision: Precision) -> Expectation:
    case.register_plugins()
    ranked = {} if case.reference else ranked_tensors(case.model.graph)
    model = exposed(case.model, [name for name, _ in ranked.values()])
    typed = retype(model, precision, keep_fp32=case.keep_fp32).model
    ports = Signature.of(typed).outputs
    own_baseline = case.reference.baseline(inputs, precision) if case.reference else None
    exact, baseline, oracle, least_noise, source, summation = _results(
        case, model, typed, inputs, precision, own_baseline
    )
    for name in ports:
        if name not in oracle or name not in baseline or oracle[name].shape != exact[name].shape:
            raise InputError(
                f"the reference of case {case.name!r} lacks {name!r}, or gives it another shape. Correct it."
            )

    measured, symptoms = {}, []
    for value in typed.graph.output:
        name, dtype = value.name, ports[value.name].dtype
        shape, budget = tuple(oracle[name].shape), None
        if tuple(baseline[name].shape) != shape:
            symptoms.append(f"in {precision} the graph gives {name!r} the shape {baseline[name].shape}, not {shape}")
        elif tensors.is_float(dtype) and math.prod(shape):
            budget = measure_budget(exact[name], baseline[name], dtype, summation, least_noise.get(name, 0.0))
            symptoms += filter(None, [unfit.symptom(budget, precision)])
        axes = tuple(dim.dim_param for dim in value.type.tensor_type.shape.dim)
        measured[name] = ExpectedOutput(shape=shape, dtype=dtype, axes=axes, values=oracle[name], budget=budget)

    outputs = {value.name: measured[value.name] for value in case.model.graph.output}
    for name, (ranked_name, axis) in ranked.items():
        ties = _ties(measured[ranked_name], axis, precision)
        outputs[name] = dataclasses.replace(outputs[name], budget=None, ties=ties)
    if not symptoms:
        return Expectation(precision, outputs, source)
    cause = "" if own_baseline else unfit.first_cause(model, tuple(case.keep_fp32), inputs, precision)
    return Expectation(precision, outputs, source, f"{symptoms[0]}. {cause}".strip())


def _ties(scores: ExpectedOutput, axis: int, precision: Precision) -> Ties:
    margins = np.zeros(scores.shape)
    if scores.budget:
        noise = scores.budget.noise
        size = np.abs(np.nan_to_num(as_rows(scores.values), posinf=0, neginf=0))
        each = np.maximum(np.outer(noise.rows, noise.columns), noise.relative * size)
        margins = Limits.of(scores.budget, precision).element * each.reshape(scores.shape)
    return Ties(scores.values, axis, margins)
