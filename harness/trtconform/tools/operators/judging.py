"""Whether the outputs of a node test are right."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from trtconform._util import tensors
from trtconform._util.tensors import Tensors
from trtconform.backends.cpu.backend import open_engine
from trtconform.case import Case
from trtconform.compare.assess import assess
from trtconform.compare.expected import Expectation
from trtconform.compare.tolerance import Tolerance, compare
from trtconform.compare.verdict import Verdict
from trtconform.errors import NotJudged, TrtconformError
from trtconform.graph import walk
from trtconform.graph.loading import load_graph
from trtconform.graph.partition import is_random
from trtconform.graph.retype import own_precision, retype
from trtconform.graph.signature import Signature
from trtconform.judging.context import Context
from trtconform.judging.evidence import evidence_of
from trtconform.judging.outputs import Judged, checks_of
from trtconform.model.checklist import Check, Subject
from trtconform.model.precision import Precision
from trtconform.model.recording import Run
from trtconform.model.summation import Summation
from trtconform.reference.expectation import expect
from trtconform.reference.oracle.evaluate import Evaluation, evaluate
from trtconform.status import Status
from trtconform.tools.operators import forms
from trtconform.tools.operators.node_tests import NodeTest
from trtconform.tools.triage.symptoms import is_far_off

ONNX = "ONNX"
"""What a check is against when ONNX's own expected outputs decide it."""


class _Found(NamedTuple):
    verdict: Verdict
    expectation: Expectation
    against: str = "oracle"


@dataclass(frozen=True)
class NodeTestJudge:
    """The `JudgeRun` of a node test.

    In its own types a test passes by ONNX's tolerance or, as that ignores cancellation, by the error budget. Retyped,
    it has only the budget.
    """

    test: NodeTest
    constants: tuple[str, ...]
    precision: Precision

    def __call__(self, context: Context, run: Run, kernels: object) -> Iterator[Check]:
        prepared = context.prepared
        sample = prepared.steps[run.position].sample.name
        outputs = run.outputs
        for name, declared in Signature.of(retype(prepared.case.graph, self.precision).graph).outputs.items():
            if outputs[name].dtype != declared.dtype:
                problem = f"TensorRT gives {name!r} as {outputs[name].dtype}, not {declared.dtype}"
                yield Check.on(Subject.OUTPUT, name, problem=problem, failure=Status.UNSUPPORTED, sample=sample)
                return
        if _draws_at_random(self.test):
            raise NotJudged("its outputs are random")
        found = self._assess(outputs)
        # Where an operator's result is empty or NaN, that is what its test is about.
        verdict = Verdict(tuple(replace(output, vacuous=None) for output in found.verdict.outputs))
        judged = Judged(verdict, outputs, found.expectation.outputs, found.against)
        yield from checks_of(context, judged, Subject.OUTPUT, sample)

    def _assess(self, outputs: Tensors) -> _Found:
        by_onnx = None if forms.is_retyped(self.precision) else _by_onnx(self.test, self.precision, outputs)
        if by_onnx and (not by_onnx.verdict.wrong or by_onnx.verdict.result == Status.WRONG_SHAPE):
            return by_onnx
        try:
            found = _by_budget(self.test, self.precision, self.constants, outputs)
        except NotJudged:
            if by_onnx:
                return by_onnx
            raise
        # An engine may compute an operator in the steps by which ONNX defines it, and round after each.
        if found.verdict.result == Status.WRONG_VALUES and (body := self.test.spelled_out()):
            with contextlib.suppress(NotJudged):
                stepwise = _by_budget(body, self.precision, self.constants, outputs)
                return found if stepwise.verdict.wrong else stepwise
        return found


def _draws_at_random(test: NodeTest) -> bool:
    """Dropout does so only in training, which its third input switches on, and with a ratio above 0."""
    inputs = test.data()[0]
    return any(
        node.op_type != "Dropout"
        or (len(node.inputs) > 2 and all(inputs.get(walk.name_of(value)) for value in node.inputs[1:]))
        for node in filter(is_random, walk.all_nodes(load_graph(test.model()).graph))
    )


def _by_onnx(test: NodeTest, precision: Precision, outputs: Tensors) -> _Found:
    tolerance = Tolerance(rtol=test.rtol, atol=test.atol)
    expected = test.data()[1]
    verdict = Verdict(tuple(compare(name, outputs[name], values, tolerance) for name, values in expected.items()))
    return _Found(verdict, Expectation.of_values(precision, expected, ONNX), ONNX)


def _by_budget(test: NodeTest, precision: Precision, constants: tuple[str, ...], outputs: Tensors) -> _Found:
    if doubt := _doubt_of_the_oracle(test):
        raise NotJudged(doubt)
    case = forms.as_case(test, precision, constants)
    if not forms.is_retyped(precision) and (own := own_precision(case.graph)) != Precision.FP32:
        precision = own
    typed = retype(case.graph, precision).graph
    try:
        open_engine(typed, precision).run(case.samples[0].inputs)
    except TrtconformError as error:
        return _without_baseline(case, Signature.of(typed), precision, outputs, error)
    return _against_the_oracle(case, precision, outputs)


def _against_the_oracle(case: Case, precision: Precision, outputs: Tensors) -> _Found:
    try:
        expectation = expect(case, case.samples[0].inputs, precision, explain=False)
    except TrtconformError as error:
        raise NotJudged(str(error)) from None
    if expectation.unstable:
        raise NotJudged(expectation.unstable)
    return _Found(assess(outputs, expectation), expectation)


def _doubt_of_the_oracle(test: NodeTest) -> str:
    """The budget counts only if the oracle gives the outputs that ONNX expects, within the test's own roundings."""
    inputs, expected = test.data()
    try:
        exact = evaluate(test.model(), inputs).values
    except Exception as error:  # a node test may be of any operator, in any opset
        return f"the oracle cannot compute it: {str(error).partition(chr(10))[0]}"
    for name, each in expected.items():
        share = max([test.rtol, *(8 * kind.roundoff for kind in Precision if kind.dtype == each.dtype != np.float32)])
        wanted = tensors.wide(each)
        size = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=0))
        if not compare(name, exact[name], each, Tolerance(rtol=share, atol=share * size)).passed:
            return f"the oracle's {name!r} is not what ONNX expects"
    return ""


@dataclass(frozen=True)
class _RoundedOnce:
    """A reference whose baseline rounds nothing but the outputs."""

    evaluation: Evaluation
    signature: Signature
    description: str = "the graph in float64"

    def oracle(self, inputs: Tensors) -> Tensors:
        return self.evaluation.values

    def baseline(self, inputs: Tensors, precision: Precision) -> Tensors:
        return {
            name: tensors.convert(each, self.signature.outputs[name].dtype)
            for name, each in self.oracle(inputs).items()
        }

    def summation(self, inputs: Tensors) -> Summation:
        return self.evaluation.summation


def _without_baseline(
    case: Case, signature: Signature, precision: Precision, outputs: Tensors, why: TrtconformError
) -> _Found:
    """ONNX Runtime lacks the operator. One rounding is too tight a budget, so only a clear failure is one."""
    reference = _RoundedOnce(evaluate(case.graph, case.samples[0].inputs), signature)
    found = _against_the_oracle(case.replace(reference=reference), precision, outputs)
    if found.verdict.result == Status.WRONG_VALUES:
        evidence = evidence_of(found.verdict, outputs, found.expectation.outputs)
        if not is_far_off(evidence, precision):
            raise NotJudged(f"it is close, and there is no baseline to say how close it must be: {why}")
    return found
