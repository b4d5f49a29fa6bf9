"""Whether the outputs of a node test are right."""

from dataclasses import dataclass, replace

import numpy as np

from trtconform import tensors
from trtconform.backends.cpu.backend import open_engine
from trtconform.case import Case
from trtconform.compare.expected import Expectation
from trtconform.compare.tolerance import Tolerance, compare
from trtconform.compare.verdict import Verdict
from trtconform.errors import TrtconformError
from trtconform.graph import walk
from trtconform.graph.loading import load_graph
from trtconform.graph.partition import is_random
from trtconform.graph.retype import own_precision, retype
from trtconform.graph.signature import Signature
from trtconform.precision import Precision
from trtconform.reference.oracle.evaluate import Evaluation, evaluate
from trtconform.status import Status
from trtconform.summation import Summation
from trtconform.tensors import Tensors
from trtconform.tools.operators import forms
from trtconform.tools.operators.node_tests import NodeTest
from trtconform.tools.triage.attempts import Outcome, judge_outputs


def judge(test: NodeTest, precision: Precision, constants: tuple[str, ...], outputs: Tensors) -> Outcome:
    """In its own types a test passes by ONNX's tolerance or, as that ignores cancellation, by the error budget.

    Retyped, it has only the budget.
    """
    for name, port in Signature.of(retype(forms.as_case(test, precision).graph, precision).graph).outputs.items():
        if outputs[name].dtype != port.dtype:
            return Outcome(Status.UNSUPPORTED, f"TensorRT gives {name!r} as {outputs[name].dtype}, not {port.dtype}")
    if _draws_at_random(test):
        return Outcome(Status.NOT_JUDGED, "its outputs are random")
    by_onnx = None if forms.is_retyped(precision) else _by_onnx(test, precision, outputs)
    if by_onnx and not by_onnx.failed:
        return by_onnx
    outcome = _by_budget(test, precision, constants, outputs)
    # An engine may compute an operator in the steps by which ONNX defines it, and round after each.
    if outcome.result == Status.WRONG_VALUES and (body := test.spelled_out()):
        stepwise = _by_budget(body, precision, constants, outputs)
        outcome = stepwise if stepwise.result == Status.PASSED else outcome
    return by_onnx if by_onnx and outcome.result == Status.NOT_JUDGED else outcome


def _draws_at_random(test: NodeTest) -> bool:
    """Dropout does so only in training, which its third input switches on, and with a ratio above 0."""
    inputs = test.data()[0]
    return any(
        node.op_type != "Dropout"
        or (len(node.inputs) > 2 and all(inputs.get(walk.name_of(value)) for value in node.inputs[1:]))
        for node in filter(is_random, walk.all_nodes(load_graph(test.model()).graph))
    )


def _by_onnx(test: NodeTest, precision: Precision, outputs: Tensors) -> Outcome:
    tolerance, expected = Tolerance(rtol=test.rtol, atol=test.atol), test.data()[1]
    if verdict := Verdict(tuple(compare(name, outputs[name], each, tolerance) for name, each in expected.items())):
        return Outcome(Status.PASSED, headroom=verdict.headroom, against="ONNX")
    return replace(Outcome.of(verdict, 0, outputs, Expectation.of_values(precision, expected, "ONNX")), against="ONNX")


def _by_budget(test: NodeTest, precision: Precision, constants: tuple[str, ...], outputs: Tensors) -> Outcome:
    if doubt := _doubt_of_the_oracle(test):
        return Outcome(Status.NOT_JUDGED, doubt)
    case = forms.as_case(test, precision, constants)
    if not forms.is_retyped(precision) and (own := own_precision(case.graph)) != Precision.FP32:
        precision = own
    typed, inputs = retype(case.graph, precision).graph, case.samples[0].inputs
    try:
        open_engine(typed, precision).run(inputs)
    except TrtconformError as error:
        return _without_baseline(case, Signature.of(typed), precision, outputs, error)
    return judge_outputs(case, precision, [outputs])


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
) -> Outcome:
    """ONNX Runtime lacks the operator. One rounding is too tight a budget, so only a clear failure is one."""
    reference = _RoundedOnce(evaluate(case.graph, case.samples[0].inputs), signature)
    outcome = judge_outputs(replace(case, reference=reference), precision, [outputs])
    if outcome.failed and not outcome.is_clear(precision):
        return Outcome(Status.NOT_JUDGED, f"it is close, and there is no baseline to say how close it must be: {why}")
    return outcome
