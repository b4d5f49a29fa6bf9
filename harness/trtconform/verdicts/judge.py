"""Working out what to expect of a case, from its oracle and its baseline."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from trtconform import tensors
from trtconform.backends.cpu.backend import run_once
from trtconform.case import Case
from trtconform.errors import InputError
from trtconform.graphs.exposing import exposed
from trtconform.graphs.loading import ModelSource
from trtconform.graphs.retype import retype
from trtconform.graphs.signature import Signature
from trtconform.oracle.evaluate import evaluate
from trtconform.precision import Precision
from trtconform.verdicts import unfit
from trtconform.verdicts.assess import Tolerances, assess
from trtconform.verdicts.budget import measure_budget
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
) -> Verdict:
    """Are `outputs` what an honest engine for this model, in this precision, gives for `inputs`?"""
    case = Case("model", model_path, keep_fp32=keep_fp32)
    inputs = {name: tensors.to_host(value) for name, value in inputs.items()}
    return assess(outputs, expect(case, inputs, Precision.parse(precision)), tolerances=tolerances)


def expect(case: Case, inputs: tensors.Tensors, precision: Precision) -> Expectation:
    ranked = {} if case.reference else ranked_tensors(case.model.graph)
    scores = [name for name, _ in ranked.values()]
    typed = retype(exposed(case.model, scores), precision, keep_fp32=case.keep_fp32).model
    if case.reference:
        oracle, source = case.reference.oracle(inputs), case.reference.description
        length, baseline = case.reference.reduction_length(inputs), case.reference.baseline(inputs, precision)
    else:
        evaluation = evaluate(case.model, inputs, also=scores)
        oracle, source, length, baseline = evaluation.values, evaluation.description, evaluation.reduction_length, None
    own_baseline = baseline is not None
    if baseline is None:
        baseline = run_once(typed, precision, inputs)

    measured, symptoms = {}, []
    axes = {
        value.name: tuple(dim.dim_param for dim in value.type.tensor_type.shape.dim) for value in typed.graph.output
    }
    for name, port in Signature.of(typed).outputs.items():
        if name not in oracle or name not in baseline:
            raise InputError(f"the reference of case {case.name!r} does not return {name!r}. Return every output.")
        shape, budget = tuple(oracle[name].shape), None
        if tuple(baseline[name].shape) != shape:
            symptoms.append(
                f"in {precision} the graph gives {name!r} the shape {tuple(baseline[name].shape)}, not {shape}"
            )
        elif tensors.is_float(port.dtype) and math.prod(shape):
            budget = measure_budget(oracle[name], baseline[name], port.dtype, length)
            symptoms += filter(None, [unfit.symptom(budget, precision)])
        measured[name] = ExpectedOutput(
            shape=shape, dtype=port.dtype, axes=axes[name], values=oracle[name], budget=budget
        )

    outputs = {value.name: measured[value.name] for value in case.model.graph.output}
    for name, (ranked_name, axis) in ranked.items():
        found = _ties(measured[ranked_name], axis, precision)
        outputs[name] = dataclasses.replace(outputs[name], budget=None, ties=found)
    if not symptoms:
        return Expectation(precision, outputs, source)
    model = exposed(case.model, scores)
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
