"""Working out what to expect of a case, from its oracle and its baseline."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import onnx_ir as ir

from trtconform import tensors
from trtconform.case import Case
from trtconform.compare.assess import Tolerances, assess
from trtconform.compare.budget import measure_budget
from trtconform.compare.expected import Expectation, ExpectedOutput, Ties
from trtconform.compare.limits import QUANTIZED_CEILING, Limits
from trtconform.compare.scan import as_rows
from trtconform.compare.verdict import Verdict
from trtconform.errors import InputError
from trtconform.graph import walk
from trtconform.graph.extract import mark_outputs
from trtconform.graph.loading import ModelSource
from trtconform.graph.quantized import quantizers
from trtconform.graph.retype import retype
from trtconform.graph.signature import Signature
from trtconform.plugins.plugin import Plugin
from trtconform.precision import Precision
from trtconform.reference import instability
from trtconform.reference.baseline import Baseline, Runs
from trtconform.reference.oracle.evaluate import Evaluation, evaluate
from trtconform.summation import Summation

_KEPT_VALUES = 1 << 23
_KEEP_ORDER = {"Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze", "Flatten"}
_evaluations: WeakKeyDictionary[Case, dict[str, Evaluation]] = WeakKeyDictionary()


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
    runs: Runs
    oracle: tensors.Tensors
    source: str
    summation: Summation
    by_graph: bool = True


class _Graphs:
    """What all samples of a case share in one precision."""

    def __init__(self, case: Case, precision: Precision) -> None:
        self.case = case
        self.precision = precision
        self.ranked = {} if case.reference else _ranked_tensors(case.graph.graph)
        self.model = mark_outputs(case.graph, [name for name, _ in self.ranked.values()])
        self.typed = retype(self.model, precision, keep_fp32=case.keep_fp32).graph
        self.ceiling = QUANTIZED_CEILING if quantizers(self.model) else None

    @functools.cached_property
    def baseline(self) -> Baseline:
        return Baseline(self.typed, self.precision)

    def evaluation(self, inputs: tensors.Tensors) -> Evaluation:
        """It is the same in every precision, so a small one is kept."""
        known = _evaluations.setdefault(self.case, {})
        digest = tensors.digest(inputs)
        found = known.get(digest) or evaluate(self.model, inputs)
        if sum(np.size(array) for kept in (*known.values(), found) for array in kept.values.values()) < _KEPT_VALUES:
            known[digest] = found
        return found

    def results(self, inputs: tensors.Tensors) -> _Results:
        own = self.case.reference
        if own and (baseline := own.baseline(inputs, self.precision)):
            oracle = own.oracle(inputs)
            return _Results(oracle, Runs(baseline), oracle, own.description, own.summation(inputs), by_graph=False)
        # The graph's noise is measured against the graph itself: against a reference, a bug in it would pass for noise.
        evaluation = self.evaluation(inputs)
        runs = self.baseline.runs(inputs, evaluation)
        if own:
            return _Results(evaluation.values, runs, own.oracle(inputs), own.description, own.summation(inputs))
        return _Results(evaluation.values, runs, evaluation.values, evaluation.description, evaluation.summation)


_graphs = functools.lru_cache(maxsize=1)(_Graphs)


def expect(case: Case, inputs: tensors.Tensors, precision: Precision, *, explain: bool = True) -> Expectation:
    """Without `explain`, a graph that is unfit for the precision is not searched for the cause."""
    case.register_plugins()
    graphs = _graphs(case, precision)
    ports = Signature.of(graphs.typed).outputs
    exact, runs, oracle, source, summation, by_graph = graphs.results(inputs)
    baseline = runs.baseline
    for name in ports:
        if name not in oracle or name not in baseline or oracle[name].shape != exact[name].shape:
            raise InputError(
                f"the reference of case {case.name!r} lacks {name!r}, or gives it another shape. Correct it."
            )

    measured, symptoms = {}, []
    for value in graphs.typed.graph.outputs:
        name = walk.name_of(value)
        dtype = ports[name].dtype
        shape, budget = tuple(oracle[name].shape), None
        if tuple(baseline[name].shape) != shape:
            symptoms.append(f"in {precision} the graph gives {name!r} the shape {baseline[name].shape}, not {shape}")
        elif tensors.is_float(dtype) and math.prod(shape):
            budget = measure_budget(
                exact[name],
                baseline[name],
                dtype,
                summation,
                runs.least_noise.get(name, 0.0),
                repeats=[run[name] for run in runs.repeats if run[name].shape == shape],
                truncated=[run[name] for run in runs.truncated if run[name].shape == shape],
            )
            budget = dataclasses.replace(budget, ceiling=graphs.ceiling)
            symptoms += filter(None, [instability.symptom(budget, precision)])
        axes = walk.axis_names(value)
        measured[name] = ExpectedOutput(shape=shape, dtype=dtype, axes=axes, values=oracle[name], budget=budget)

    outputs = {name: measured[name] for name in map(walk.name_of, case.graph.graph.outputs)}
    for name, (ranked_name, axis) in graphs.ranked.items():
        ties = _ties(measured[ranked_name], axis, precision)
        outputs[name] = dataclasses.replace(outputs[name], budget=None, ties=ties)
    if not symptoms:
        return Expectation(precision, outputs, source)
    cause = (
        instability.first_cause(graphs.model, tuple(case.keep_fp32), inputs, precision) if by_graph and explain else ""
    )
    return Expectation(precision, outputs, source, f"{symptoms[0]}. {cause}".strip())


def _ties(scores: ExpectedOutput, axis: int, precision: Precision) -> Ties:
    margins = np.zeros(scores.shape)
    if scores.budget:
        noise = scores.budget.noise
        size = np.abs(np.nan_to_num(as_rows(scores.values), posinf=0, neginf=0))
        each = np.maximum(np.outer(noise.rows, noise.columns), noise.relative * size)
        margins = Limits.of(scores.budget, precision).element * each.reshape(scores.shape)
    return Ties(scores.values, axis, margins)


def _ranked_tensors(graph: ir.Graph) -> dict[str, tuple[str, int]]:
    """For each output that comes from ArgMax, ArgMin or TopK: the tensor that was ranked, and the axis."""
    found = {}
    for output in graph.outputs:
        value = output
        while (node := value.producer()) and node.op_type in _KEEP_ORDER:
            value = walk.reads(node)[0]
        if node and (node.op_type in ("ArgMax", "ArgMin") or (node.op_type == "TopK" and value.index() == 1)):
            axis = walk.attributes(node).get("axis", -1 if node.op_type == "TopK" else 0)
            found[walk.name_of(output)] = walk.name_of(node.inputs[0]), axis
    return found
