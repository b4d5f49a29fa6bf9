"""ONNX's node tests: their forms, how they are judged, and the suite that runs them."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper

from trtconform import Precision, retype
from trtconform._util import tensors
from trtconform.backends import choice
from trtconform.backends.cpu.backend import open_engine
from trtconform.model.samples import Precomputed
from trtconform.pipeline import Options
from trtconform.runner.run import Runner
from trtconform.runner.worker import run_here
from trtconform.status import Status
from trtconform.tools.operators import forms, running
from trtconform.tools.operators.judging import NodeTestJudge
from trtconform.tools.operators.node_tests import node_tests
from trtconform.tools.triage import symptoms

FP32, FP16, BF16 = Precision.FP32, Precision.FP16, Precision.BF16


@pytest.fixture(scope="module")
def named():
    return {each.name: each for each in node_tests()}


def judge(test, precision, constants, outputs):
    case = running.as_written(test, precision, constants).replace(outputs=[Precomputed(outputs)])
    return run_here(
        case, precision, "cpu", Options(searching=True, judge_run=NodeTestJudge(test, constants, precision))
    )


def correct(test, precision):
    case = forms.as_case(test, precision)
    return open_engine(retype(case.model, precision).model, precision).run(case.samples[0].inputs)


def test_all_of_them_are_there_with_their_operators(named):
    assert len(named) > 1500 and 0.04 < sum(each.in_sample for each in named.values()) / len(named) < 0.09
    assert (named["elu"].operator, named["softmax_axis_0_expanded"].operator) == ("Elu", "Softmax (expanded)")
    assert named["abs"].has_floats and not named["and2d"].has_floats and not named["identity_sequence"].data_bytes


def test_what_onnx_expects_passes_and_anything_else_does_not(named):
    tried = 0
    for test in (each for each in named.values() if each.in_sample and each.data_bytes):
        expected = test.data()[1]
        if (outcome := judge(test, FP32, (), expected)).status == Status.NOT_JUDGED:
            assert "random" in outcome.message
            continue
        assert outcome.status == Status.PASSED, test.name
        name, values = next(iter(expected.items()))
        assert judge(test, FP32, (), expected | {name: values[None]}).status == Status.WRONG_SHAPE, test.name
        if values.size and values.dtype == np.float32 and np.isfinite(values).all():
            wrong = values.copy()
            wrong.flat[-1] += 1 + abs(wrong.flat[-1])
            assert judge(test, FP32, (), expected | {name: wrong}).status == Status.WRONG_VALUES, test.name
            tried += 1
    assert tried > 40


@pytest.mark.parametrize("precision", [FP16, BF16])
@pytest.mark.parametrize("name", ["floor", "matmul_3d", "cumsum_2d_axis_0", "softmax_axis_1", "max_float16"])
def test_a_retyped_test_is_held_to_the_budget(named, name, precision):
    ((output, values),) = (outputs := correct(named[name], precision)).items()
    assert values.dtype == precision.dtype and judge(named[name], precision, (), outputs).status == Status.PASSED
    scaled = tensors.convert(tensors.wide(values) * 1.05, precision.dtype)
    assert judge(named[name], precision, (), {output: scaled}).status == Status.WRONG_VALUES


def test_an_own_half_type_may_be_a_rounding_away_from_onnx(named):
    test = named["attention_4d_causal_bf16_expanded"]
    outputs = correct(test, FP32)
    assert outputs["Y"].dtype == ml_dtypes.bfloat16 and judge(test, FP32, (), outputs).status == Status.PASSED


def test_an_operator_that_onnx_runtime_lacks_is_still_judged(named):
    test, right = named["globallppool_3d"], np.full((1,) * 5, 10, np.float16)
    results = [judge(test, FP16, (), {"y": each}).status for each in (right, right + np.float16(0.03), right / 5)]
    assert results == [Status.PASSED, Status.NOT_JUDGED, Status.WRONG_VALUES]


def test_what_cannot_be_judged_never_passes(named):
    assert judge(named["bernoulli"], FP32, (), named["bernoulli"].data()[1]).status == Status.NOT_JUDGED
    test = named["reduce_prod_default_axes_keepdims_example"]
    assert "overflows" in judge(test, FP16, (), correct(test, FP16)).message
    assert judge(named["abs"], FP16, (), named["abs"].data()[1]).status == Status.UNSUPPORTED


def test_a_window_takes_the_precision():
    size, window = (helper.make_tensor_value_info(*each) for each in (("n", onnx.TensorProto.INT32, []), ("y", 1, [8])))
    graph = helper.make_graph([helper.make_node("HannWindow", ["n"], ["y"])], "window", [size], [window])
    typed = retype(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), "fp16").model
    onnx.checker.check_model(typed, full_check=True)
    assert typed.graph.output[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT16


@pytest.mark.builder
def test_only_what_tensorrt_needs_becomes_a_constant(named):
    with Runner.for_search(choice.resolve("auto"), 1) as runner:
        for name, constants in (("add", []), ("reshape_one_dim", []), ("reduce_sum_keepdims_example", ["axes"])):
            case, outcome = running.run(runner, named[name], FP32, 60)
            assert not outcome.failed and [each.name for each in case.model.graph.initializer] == constants
        for name, reason in (("det_2d", "the parser has no Det"), ("identity_sequence", "type")):
            outcome = running.run(runner, named[name], FP32, 60)[1]
            assert outcome.status == Status.UNSUPPORTED and reason in outcome.message, outcome.message


def test_a_reason_is_one_line_without_the_preamble():
    log = "it failed.\nlog:\n  [warning] no\n  [error] IBuilder::build: Error Code 1: Myelin (a\nb 12)\n  [error] c"
    assert (symptoms.reason(log), symptoms.gist(log)) == ("Myelin (a b 12)", "Myelin (a b")
    assert symptoms.reason("refused:\n  node 'n' (Pad): Assertion failed: no mode") == "Pad: no mode"


@pytest.mark.builder
@pytest.mark.slow
def test_the_suite_takes_a_sample_unless_it_is_named(project):
    project.copy_suites()
    run = project.pytest("suites/operators", "--operators", "relu,Det,And", "--precision", "fp32,bf16")
    ended = {
        name: run.test(f"[{name}]")["conformance"]["result"] for name in ("relu-bf16", "det_2d-fp32", "and2d-fp32")
    }
    assert run.code == 0 and ended.pop("det_2d-fp32") == "unsupported" and set(ended.values()) <= {"built", "passed"}
    assert "test_operator[and2d-bf16]" not in run.outcomes and "--operators all runs them" in run.output
    whole, sample = (
        project.pytest(*paths, "--collect-only", "-q", "--precision=fp32").output.count("::test_operator[")
        for paths in (["suites/operators"], [])
    )
    assert whole == len(node_tests()) and sample == sum(each.in_sample for each in node_tests())
    assert (
        project.pytest("suites/patterns/test_findings.py", "--precision=fp16", "-k=two_elus or one_column").results[
            "unmatched_issues"
        ]
        == []
    )
    run = project.pytest("suites/operators", "--operators", "Convv", "--precision=fp32")
    assert run.code == 4 and "Did you mean 'Conv'?" in run.output
