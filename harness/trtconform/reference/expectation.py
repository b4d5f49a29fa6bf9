"""Working out what to expect of a case, from its oracle and its baseline."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np

from trtconform._util import tensors
from trtconform.case import Case
from trtconform.compare.assess import Tolerances, assess
from trtconform.compare.expected import Expectation, ExpectedOutput
from trtconform.compare.limits import QUANTIZED_CEILING
from trtconform.compare.verdict import Verdict
from trtconform.errors import InputError
from trtconform.graph import saving, walk
from trtconform.graph.decisions import freeze
from trtconform.graph.extract import mark_outputs
from trtconform.graph.loading import ModelSource, load_graph
from trtconform.graph.quantized import after_quantizers, is_quantized
from trtconform.graph.retype import retype
from trtconform.graph.signature import Signature
from trtconform.model.arithmetic import TENSOR_CORES, Arithmetic
from trtconform.model.precision import Precision
from trtconform.model.summation import Summation
from trtconform.plugins.plugin import Plugin
from trtconform.reference import instability
from trtconform.reference.against import held_to
from trtconform.reference.baseline import Baseline, Runs
from trtconform.reference.kernels.graph import StepGraph
from trtconform.reference.kernels.judging import judge_named
from trtconform.reference.near_ties.allowing import with_outcomes
from trtconform.reference.near_ties.bounds import Margins
from trtconform.reference.near_ties.outcomes import Decisions, NearTies
from trtconform.reference.oracle.evaluate import Evaluation, Oracle
from trtconform.reference.quantized_outputs import wrong_as_one_step

_KEPT_VALUES = 1 << 25
"""Of the oracle's results, so many are kept for the next precision, and one more for every eight weights."""
_oracles: WeakKeyDictionary[Case, tuple[Oracle, dict[str, Evaluation]]] = WeakKeyDictionary()


class Expected:
    """The expected outputs of a model for one set of inputs, with their error budgets.

    Making it runs the oracle and the baseline. It then judges any number of outputs at little cost, and can be pickled.

    Args:
        model_path: An ONNX model, or its path.
        inputs: NumPy arrays or torch tensors, by name.
        precision: That of the engines: ``"fp32"``, ``"tf32"``, ``"fp16"`` or ``"bf16"``.
        keep_fp32: Names of nodes, or shell wildcards, that the engines compute in fp32.
        plugins: Those that the model's nodes use, each with its reference function.

    Raises:
        TrtconformError: The model or the inputs cannot be used.

    Example:
        >>> expected = trtconform.Expected("model.onnx", inputs, "fp16")
        >>> for engine in engines:
        ...     assert expected.judge(engine.run(inputs))
    """

    def __init__(
        self,
        model_path: ModelSource,
        inputs: tensors.Tensors,
        precision: Precision | str = "fp16",
        *,
        keep_fp32: Sequence[str] = (),
        plugins: Sequence[Plugin] = (),
    ) -> None:
        case = Case("model", model_path, keep_fp32=keep_fp32, plugins=plugins)
        if Precision.parse(precision).quantized and not is_quantized(case.graph):
            raise InputError(
                f"the model has no Q/DQ nodes. For {precision}, give the one that the engine was built from."
            )
        inputs = {name: tensors.to_host(value) for name, value in inputs.items()}
        self._expectation = expect(case, inputs, Precision.parse(precision))

    @property
    def values(self) -> dict[str, np.ndarray]:
        """The oracle's outputs, by name. Those of a floating-point type are in float64."""
        return {name: output.values for name, output in self._expectation.outputs.items()}

    def judge(
        self, outputs: tensors.Tensors, *, tolerances: Tolerances | None = None, arithmetic: Arithmetic = TENSOR_CORES
    ) -> Verdict:
        """The verdict on one set of outputs. The arguments are those of `trtconform.judge`."""
        return assess(outputs, self._expectation, tolerances=tolerances, arithmetic=arithmetic)


def judge(
    model_path: ModelSource,
    inputs: tensors.Tensors,
    outputs: tensors.Tensors,
    precision: Precision | str = "fp16",
    *,
    keep_fp32: Sequence[str] = (),
    tolerances: Tolerances | None = None,
    plugins: Sequence[Plugin] = (),
    arithmetic: Arithmetic = TENSOR_CORES,
    layers: tensors.Tensors | None = None,
) -> Verdict:
    """Judge outputs that were made anywhere: are they what a sound engine for this model gives for these inputs?

    To judge several sets of outputs for the same inputs, make one `Expected`.

    Args:
        model_path: An ONNX model, or its path.
        inputs: NumPy arrays or torch tensors, by name.
        outputs: The same, in the precision's type. bf16 may come widened to float32.
        precision: That of the engine: ``"fp32"``, ``"tf32"``, ``"fp16"`` or ``"bf16"``.
        keep_fp32: Names of nodes, or shell wildcards, that the engine computes in fp32.
        tolerances: By output, a `Tolerance` to take the place of its error budget.
        plugins: Those that the model's nodes use, each with its reference function.
        arithmetic: The engine's allowances; by default TensorRT's. ``Arithmetic.ieee()`` is stricter.
        layers: The engine's inner tensors, by their names in the graph. Each is judged from those before it.

    Returns:
        The verdict. It is true if the outputs passed, and ``str()`` gives the reasons.

    Raises:
        TrtconformError: The model or the inputs cannot be used.

    Example:
        >>> verdict = trtconform.judge("model.onnx", {"x": x}, {"y": y}, "fp16")
        >>> assert verdict.passed, str(verdict)
    """
    model = load_graph(model_path)
    expected = Expected(model, inputs, precision, keep_fp32=keep_fp32, plugins=plugins)
    verdict = expected.judge(outputs, tolerances=tolerances, arithmetic=arithmetic)
    if layers is None:
        if verdict.passed and not tolerances:
            step = wrong_as_one_step(model, keep_fp32, Precision.parse(precision), inputs, outputs, arithmetic)
            return verdict.with_layers(step) if step else verdict
        return verdict
    graph = StepGraph(retype(model, precision, keep_fp32=keep_fp32).graph, Precision.parse(precision), arithmetic)
    returned = {name: outputs[name] for name in graph.signature.outputs if name in outputs}
    return verdict.with_layers(judge_named(graph, inputs, {**layers, **returned}))


@dataclasses.dataclass(frozen=True)
class _Results:
    exact: tensors.Tensors
    """What the baseline's noise is measured against."""
    runs: Runs
    oracle: tensors.Tensors
    source: str
    summation: Summation
    by_graph: bool = True


class _Graphs:
    """What all samples of a case share in one precision.

    The baseline takes the oracle's decisions, so that its errors are those of rounding alone.
    """

    def __init__(self, case: Case, precision: Precision) -> None:
        self.case = case
        self.precision = precision
        self.decisions = None if case.reference else Decisions.of(case.graph)
        self.typed = retype(case.graph, precision, keep_fp32=case.keep_fp32).graph
        self.ports = Signature.of(self.typed).outputs
        self.noisy = after_quantizers(case.graph)
        self.ceiling = QUANTIZED_CEILING if self.noisy else None
        self._decided: dict[str, str] = {}
        if self.decisions:
            self.typed = mark_outputs(self.typed, self.decisions.measured).clone()
            self._decided = freeze(self.typed, self.decisions.results)

    @functools.cached_property
    def baseline(self) -> Baseline:
        return Baseline(self.typed, self.precision)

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
        runs = self.baseline.runs({**inputs, **decided}, evaluation, in_place=not self.decisions)
        if own:
            return _Results(evaluation.values, runs, own.oracle(inputs), own.description, own.summation(inputs))
        return _Results(evaluation.values, runs, evaluation.values, evaluation.description, evaluation.summation)


_graphs = functools.lru_cache(maxsize=2)(_Graphs)


def expect(case: Case, inputs: tensors.Tensors, precision: Precision, *, explain: bool = True) -> Expectation:
    """Without `explain`, a graph that is unstable in the precision is not searched for the cause."""
    case.register_plugins()
    own = _expect(case, inputs, precision, explain=explain)
    if case.original is None:
        return own
    return held_to(_expect(case.original, inputs, precision, explain=False), own)


def _expect(case: Case, inputs: tensors.Tensors, precision: Precision, *, explain: bool) -> Expectation:
    graphs = _graphs(case, precision)
    results = graphs.results(inputs)
    outputs = {}
    symptoms = []
    for value in case.graph.graph.outputs:
        name = walk.name_of(value)
        outputs[name] = _expected_output(graphs, results, name, walk.axis_names(value))
        shape = tuple(results.runs.baseline[name].shape)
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
    cause = ""
    if results.by_graph and explain:
        model = mark_outputs(case.graph, map(walk.name_of, deciding))
        cause = instability.first_cause(model, tuple(case.keep_fp32), inputs, precision)
    return Expectation(precision, outputs, results.source, f"{symptoms[0]}. {cause}".strip())


def _expected_output(graphs: _Graphs, results: _Results, name: str, axes: tuple[str, ...]) -> ExpectedOutput:
    oracle = results.oracle
    baseline = results.runs.baseline
    if name not in oracle or name not in baseline or oracle[name].shape != results.exact[name].shape:
        raise InputError(
            f"the reference of case {graphs.case.name!r} lacks {name!r}, or gives it another shape. Correct it."
        )
    shape = tuple(oracle[name].shape)
    dtype = graphs.ports[name].dtype
    budget = None
    if tuple(baseline[name].shape) == shape and tensors.is_float(dtype) and math.prod(shape):
        ceiling = graphs.ceiling if name in graphs.noisy else None
        budget = results.runs.budget(name, results.exact[name], dtype, results.summation, ceiling)
    return ExpectedOutput(shape=shape, dtype=dtype, axes=axes, values=oracle[name], budget=budget)
