"""Holding a model to the one that it was optimized, exported or converted from."""

import dataclasses
import math

import numpy as np
import onnx_ir as ir

from trtconform._util import tensors
from trtconform.case import Case
from trtconform.compare.expected import Expectation, ExpectedOutput
from trtconform.graph import walk
from trtconform.graph.retype import retype
from trtconform.graph.signature import Signature
from trtconform.graph.types import FLOAT, HALF_TYPES, element_types
from trtconform.model.arithmetic import TENSOR_CORES
from trtconform.model.kernel_verdict import LayersVerdict, StepVerdict
from trtconform.model.precision import Precision
from trtconform.reference.kernels.graph import KernelGraph
from trtconform.reference.kernels.judging import judge_named
from trtconform.reference.kernels.observed import ObservedTensors
from trtconform.reference.oracle.evaluate import evaluate

_NO_TRACE = 0.02
"""Of a step's budget. The model runs in float64, so a tensor that no difference reaches uses next to none."""


def held_to(source: Expectation, own: Expectation) -> Expectation:
    """The source's values, with the wider of the two error budgets.

    The model may round more often than its source, or be stable in a precision in which its source is not.
    """

    def combined(theirs: ExpectedOutput, ours: ExpectedOutput) -> ExpectedOutput:
        budget = theirs.budget
        comparable = theirs.shape == ours.shape
        if (
            budget
            and ours.budget
            and comparable
            and (source.unstable or ours.budget.relative_rms > budget.relative_rms)
        ):
            budget = ours.budget
        return dataclasses.replace(theirs, dtype=ours.dtype, budget=budget)

    outputs = {name: combined(source.outputs[name], output) for name, output in own.outputs.items()}
    return Expectation(own.precision, outputs, f"the source model: {source.oracle}", own.unstable)


class SourceTensors:
    """Judges each tensor of a model by the nodes that make the tensor of the same name in its source.

    The model runs in float64 on the precision's weights, so no engine and no backend has a part in the verdict.
    """

    def __init__(self, case: Case, original: Case, precision: Precision) -> None:
        self._roundoff = precision.roundoff
        self._model = retype(case.graph, precision, keep_fp32=case.keep_fp32).graph
        self._source = KernelGraph(retype(original.graph, precision).graph, precision, TENSOR_CORES)
        types = {value.name: dtype for value, dtype in element_types(self._model).items() if value.producer()}
        nodes = self._source.nodes_before(self._source.model.graph.outputs, ())
        self._shared = [
            value
            for node in nodes
            for value in node.outputs
            if value.name in types and not (types[value.name] in HALF_TYPES and self._source.types.get(value) == FLOAT)
        ]
        """Without those that the model rounds and the source does not: their steps have no budget for that."""

    def judge(self, inputs: tensors.Tensors) -> LayersVerdict:
        """The first wrong step is where the model first computes something else."""
        inputs = Signature.of(self._model).conform(inputs)
        values = evaluate(self._model, inputs, also=[walk.name_of(value) for value in self._shared]).values
        arrays = {value: values[walk.name_of(value)] for value in self._shared}
        floats = {value: array for value, array in arrays.items() if getattr(array, "dtype", None) == np.float64}
        arrays = floats or {value: array for value, array in arrays.items() if value.is_graph_output()}
        verdict = self._judge(inputs, arrays)
        while verdict.failed and (namesakes := self._namesakes(inputs, arrays, verdict)):
            arrays = {value: array for value, array in arrays.items() if value not in namesakes}
            verdict = self._judge(inputs, arrays)
        return dataclasses.replace(verdict, steps=tuple(map(self._excused, verdict.steps)), of_source=True)

    def _excused(self, step: StepVerdict) -> StepVerdict:
        """An output has no next step. If it is off by less than a rounding on the whole, its own verdict decides."""
        if step.status == "wrong" and step.error < self._roundoff and math.isfinite(step.usage):
            return dataclasses.replace(step, status="passed", problem="")
        return step

    def _judge(self, inputs: tensors.Tensors, arrays: dict[ir.Value, np.ndarray]) -> LayersVerdict:
        return judge_named(self._source, inputs, {walk.name_of(value): array for value, array in arrays.items()})

    def _namesakes(
        self, inputs: tensors.Tensors, arrays: dict[ir.Value, np.ndarray], verdict: LayersVerdict
    ) -> set[ir.Value]:
        """The tensors that differ without being wrong, as when an optimizer moves a scale or an exporter reuses a name.

        A later tensor shows that: it is right when computed without them, and either wrong with them or untouched.
        One that is off by less than a rounding on the whole is left to the next step too.
        """
        wrong = {self._source.values[step.tensor] for step in verdict.steps if step.status != "passed"}
        observed = ObservedTensors(self._source, inputs)
        differing = set()
        namesakes = set()
        for value, array in arrays.items():
            if array.shape != observed.expect(value).values.shape:
                if not value.is_graph_output():
                    namesakes.add(value)
            elif array.size and not (fit := observed.fit(value, array)).passed:
                differing.add(value)
                if fit.error < self._roundoff:  # such as a converter's floor for tiny weights
                    namesakes.add(value)
            elif array.size:
                step = self._source.nodes_before([value], observed)
                before = [result for node in step for result in node.outputs if result in differing]
                if fit.usage < _NO_TRACE:
                    namesakes.update(before)
                elif value in wrong and (suspects := [result for result in before if result in wrong]):
                    # Only from the last one on: an earlier one may be a fault that this longer step cannot see.
                    last = suspects[-1]
                    namesakes.update(
                        result for result in before if result is last or self._source.depends(result, last)
                    )
                observed.enter(value, array)
        return {value for value in namesakes if not value.is_graph_output()}
