"""Running one node test."""

import time
from dataclasses import replace

import numpy as np

from trtconform.backends.base import BuildOptions
from trtconform.case import Case
from trtconform.errors import TrtconformError
from trtconform.graphs import walk
from trtconform.graphs.cutting import is_random
from trtconform.operators import forms
from trtconform.operators.node_tests import NodeTest
from trtconform.oracle.evaluate import evaluate
from trtconform.outcomes import Result
from trtconform.precision import Precision
from trtconform.tensors import Tensors
from trtconform.triage.attempts import Outcome, compile_only, execute, in_worker, judge_outputs, judged_apart
from trtconform.verdicts.expected import Expectation, ExpectedOutput
from trtconform.verdicts.tolerance import Tolerance, compare
from trtconform.verdicts.verdict import Verdict
from trtconform.workers import Workers

_REFUSALS = (Result.UNSUPPORTED, Result.BUILD_ERROR)


def run(pool: Workers, test: NodeTest, precision: Precision, timeout: float) -> tuple[Case | None, Outcome]:
    """The case as it was last tried, and how that ended."""
    start = time.monotonic()
    case, outcome = _run(pool, test, precision, timeout)
    return case, replace(outcome, seconds=time.monotonic() - start)


def _run(pool: Workers, test: NodeTest, precision: Precision, timeout: float) -> tuple[Case | None, Outcome]:
    if not test.data_bytes:
        outcome = in_worker(pool, compile_only, test.model(), BuildOptions(precision), timeout=timeout)
        if outcome.result == Result.BUILT:
            return None, Outcome(Result.NOT_JUDGED, "it builds, but its inputs or outputs are not numeric tensors")
        return None, Outcome(Result.UNSUPPORTED, outcome.reason) if outcome.result in _REFUSALS else outcome
    refusals: dict[str, str] = {}
    for constants in forms.constant_choices(test.data()[0]):
        ran = execute(pool, case := forms.as_case(test, precision, constants), precision, timeout)
        if not isinstance(ran, Outcome):
            return case, judged_apart(pool, judge, test, precision, constants, ran[0])
        if ran.result not in _REFUSALS:
            return case, ran
        condition = f"with {', '.join(constants)} constant: " * bool(constants)
        refusals.setdefault(ran.reason, f"{condition}{ran.reason}")
    return case, Outcome(Result.UNSUPPORTED, "; ".join(refusals.values()))


def judge(test: NodeTest, precision: Precision, constants: tuple[str, ...], outputs: Tensors) -> Outcome:
    """In its own types a test passes by ONNX's tolerance or, as that ignores cancellation, by the error budget.

    Retyped, it has only the budget. That counts only if the oracle gives the outputs that ONNX expects.
    """
    case = forms.as_case(test, precision, constants)
    ports = forms.as_built(case, precision).outputs
    for name, each in outputs.items():
        if each.dtype != ports[name].dtype:
            return Outcome(Result.UNSUPPORTED, f"TensorRT gives {name!r} as {each.dtype}, not {ports[name].dtype}")
    if _draws_at_random(test):
        return Outcome(Result.NOT_JUDGED, "its outputs are random")
    verdict = None if forms.is_retyped(precision) else _by_onnx(test, outputs)
    if verdict:
        return Outcome(Result.PASSED, headroom=verdict.headroom)
    doubt = _doubt_of_the_oracle(test)
    outcome = Outcome(Result.NOT_JUDGED, doubt) if doubt else judge_outputs(case, precision, [outputs])
    if verdict is not None and outcome.result == Result.NOT_JUDGED:
        wrong = tuple(each.name for each in verdict.outputs if not each.passed)
        wanted = {
            name: ExpectedOutput(shape=each.shape, dtype=each.dtype, values=each)
            for name, each in test.data()[1].items()
        }
        return Outcome(
            verdict.result, str(verdict), 0, verdict.headroom, outputs, Expectation(precision, wanted, "ONNX"), wrong
        )
    return outcome


def _draws_at_random(test: NodeTest) -> bool:
    """Dropout does so only in training, which its third input switches on, and with a ratio above 0."""
    inputs = test.data()[0]
    return any(
        is_random(node)
        and (node.op_type != "Dropout" or (len(node.input) > 2 and all(inputs[n] for n in node.input[1:])))
        for node in walk.all_nodes(test.model().graph)
    )


def _by_onnx(test: NodeTest, outputs: Tensors) -> Verdict:
    tolerance, expected = Tolerance(rtol=test.rtol, atol=test.atol), test.data()[1]
    return Verdict(tuple(compare(name, outputs[name], each, tolerance) for name, each in expected.items()))


def _doubt_of_the_oracle(test: NodeTest) -> str:
    inputs, expected = test.data()
    try:
        exact = evaluate(test.model(), inputs).values
    except TrtconformError as error:
        return str(error)
    for name, each in expected.items():
        wanted = each.astype(np.float64)
        roundoff = (
            max(test.rtol, 4 * 2.0 ** -(8 if each.dtype.name == "bfloat16" else 11))
            if each.itemsize <= 2
            else test.rtol
        )
        size = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=0))
        if not compare(name, exact[name], each, Tolerance(rtol=roundoff, atol=roundoff * size)).passed:
            return f"the oracle's {name!r} is not what ONNX expects"
    return ""
