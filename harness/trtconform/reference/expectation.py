"""Working out what to expect of a case, from its oracle and its rounded run."""

import dataclasses
import functools
import math
from weakref import WeakKeyDictionary

import numpy as np
import onnx_ir as ir

from trtconform._util import tensors
from trtconform.case import Case
from trtconform.compare.budget import of_probabilities
from trtconform.compare.expected import Expectation, ExpectedOutput
from trtconform.compare.limits import QUANTIZED_CEILING
from trtconform.errors import InputError
from trtconform.graph import saving, walk
from trtconform.graph.decisions import freeze
from trtconform.graph.extract import mark_outputs
from trtconform.graph.quantized import after_quantizers
from trtconform.graph.retype import retyped
from trtconform.graph.signature import Signature
from trtconform.graph.uses import are_probabilities
from trtconform.model.precision import Precision
from trtconform.model.summation import Summation
from trtconform.reference import instability
from trtconform.reference.against import held_to
from trtconform.reference.near_ties.allowing import with_outcomes
from trtconform.reference.near_ties.bounds import Margins
from trtconform.reference.near_ties.outcomes import Decisions, NearTies
from trtconform.reference.oracle.evaluate import Evaluation, Oracle
from trtconform.reference.rounding import RoundedRun, Runs
from trtconform.reference.source_model import original_of

_KEPT_VALUES = 1 << 25
"""Of the oracle's results, so many are kept for the next precision, and one more for every eight weights."""
_oracles: WeakKeyDictionary[Case, tuple[Oracle, dict[str, Evaluation]]] = WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class _Results:
    exact: tensors.Tensors
    """What the rounding error is measured against."""
    runs: Runs
    oracle: tensors.Tensors
    source: str
    summation: Summation
    by_graph: bool = True


class _Graphs:
    """What all samples of a case share in one precision.

    The rounded run takes the oracle's decisions, so that its errors are those of rounding alone.
    """

    def __init__(self, case: Case, precision: Precision, careful: bool) -> None:
        self.case = case
        self.precision = precision
        self.careful = careful
        self.decisions = None if case.reference else Decisions.of(case.graph)
        self.typed = retyped(case.graph, precision, case.keep_fp32, careful=careful).graph
        self.ports = Signature.of(self.typed).outputs
        self.noisy = after_quantizers(case.graph)
        self.ceiling = QUANTIZED_CEILING if self.noisy else None
        self._decided: dict[str, str] = {}
        if self.decisions:
            self.typed = mark_outputs(self.typed, self.decisions.measured).clone()
            self._decided = freeze(self.typed, self.decisions.results)

    @functools.cached_property
    def rounded(self) -> RoundedRun:
        return RoundedRun(self.typed, self.precision)

    def evaluation(self, inputs: tensors.Tensors) -> Evaluation:
        """It is the same in every precision, so it is kept while there is room."""
        if self.case not in _oracles:
            _oracles[self.case] = Oracle(self.case.graph), {}
        oracle, known = _oracles[self.case]
        room = _KEPT_VALUES + sum(tensor.size for _, tensor in saving.weights(self.case.graph)) // 8
        digest = tensors.digest(inputs)
        also = self.decisions.needed if self.decisions else ()
        found = known.get(digest) or oracle.evaluate(inputs, also=also)
        if sum(np.size(array) for kept in (*known.values(), found) for array in kept.values.values()) < room:
            known[digest] = found
        return found

    def results(self, inputs: tensors.Tensors) -> _Results:
        own = self.case.reference
        if own and (baseline := own.baseline(inputs, self.precision)):
            oracle = own.oracle(inputs)
            return _Results(oracle, Runs(baseline), oracle, own.description, own.summation(inputs), by_graph=False)
        # The graph's noise is measured against the graph itself: against a reference, a bug in it would pass for noise.
        evaluation = self.evaluation(inputs)
        decided = {port: evaluation.values[result] for result, port in self._decided.items()}
        runs = self.rounded.runs({**inputs, **decided}, evaluation, in_place=not self.decisions)
        if own:
            return _Results(evaluation.values, runs, own.oracle(inputs), own.description, own.summation(inputs))
        return _Results(evaluation.values, runs, evaluation.values, evaluation.description, evaluation.summation)


_graphs = functools.lru_cache(maxsize=2)(_Graphs)


def expect(
    case: Case, inputs: tensors.Tensors, precision: Precision, *, explain: bool = True, careful: bool = True
) -> Expectation:
    """Without `explain`, a graph that is unstable in the precision is not searched for the cause.

    Unless `careful`, the half type is also that of the nodes which our own conversion keeps in fp32.
    """
    case.register_plugins()
    own = _expect(_graphs(case, precision, careful), inputs, explain=explain)
    original = original_of(case)
    if original is None:
        return own
    return held_to(_expect(_graphs(original, precision, careful), inputs, explain=False), own)


def _expect(graphs: _Graphs, inputs: tensors.Tensors, *, explain: bool) -> Expectation:
    case = graphs.case
    precision = graphs.precision
    results = graphs.results(inputs)
    outputs = {}
    symptoms = []
    for value in case.graph.graph.outputs:
        name = walk.name_of(value)
        outputs[name] = _expected_output(graphs, results, value)
        shape = tuple(results.runs.rounded[name].shape)
        if shape != outputs[name].shape:
            symptoms.append(f"in {precision} the graph gives {name!r} the shape {shape}, not {outputs[name].shape}")
    budgets = [output.budget for output in outputs.values() if output.budget]

    deciding = []
    if graphs.decisions:
        margins = Margins(case.graph, results.exact, results.runs, precision, results.summation, graphs.ceiling)
        outcomes = NearTies(graphs.decisions, results.exact, margins, precision).outcomes()
        for name, output in outputs.items():
            outputs[name] = with_outcomes(name, output, outcomes, results.runs, precision)
        deciding = [
            value for value, budget in margins.budgets.items() if budget.overflows or value in outcomes.doubtful
        ]
        budgets += [margins.budgets[value] for value in deciding]

    symptoms += filter(None, (instability.symptom(budget, precision) for budget in budgets))
    if not symptoms:
        return Expectation(precision, outputs, results.source)
    text = f"{symptoms[0]}.{instability.advice(precision)}"
    if results.by_graph and explain:
        model = mark_outputs(case.graph, map(walk.name_of, deciding))
        typed = retyped(model, precision.compute, case.keep_fp32, careful=graphs.careful)
        text = instability.explain(symptoms[0], model, typed, inputs, precision)
    return Expectation(precision, outputs, results.source, text)


def _expected_output(graphs: _Graphs, results: _Results, value: ir.Value) -> ExpectedOutput:
    name = walk.name_of(value)
    oracle = results.oracle
    rounded = results.runs.rounded
    if name not in oracle or name not in rounded or oracle[name].shape != results.exact[name].shape:
        raise InputError(
            f"the reference of case {graphs.case.name!r} lacks {name!r}, or gives it another shape. Correct it."
        )
    shape = tuple(oracle[name].shape)
    dtype = graphs.ports[name].dtype
    budget = None
    if tuple(rounded[name].shape) == shape and tensors.is_float(dtype) and math.prod(shape):
        ceiling = graphs.ceiling if name in graphs.noisy else None
        budget = results.runs.budget(name, results.exact[name], dtype, results.summation, ceiling)
        if not ceiling:  # a value that changes its level does so in few runs
            budget = dataclasses.replace(budget, elements=results.runs.elements(name, results.exact[name], dtype))
        if are_probabilities(value):
            budget = of_probabilities(budget, results.exact[name])
    return ExpectedOutput(shape=shape, dtype=dtype, axes=walk.axis_names(value), values=oracle[name], budget=budget)
