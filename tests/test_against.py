"""Holding an optimized, re-exported or converted model to its source."""

import numpy as np
import onnx
import pytest
import zoo

from trtconform import Case, Cause, GraphBuilder, Precision, Sample, retype, seeded
from trtconform.cli.main import main
from trtconform.errors import GoldenStale, InputError
from trtconform.reference.against import SourceTensors
from trtconform.reference.goldens.store import GoldenFile
from trtconform.reference.goldens.update import update
from trtconform.reference.source_model import original_of
from trtconform.runner.worker import run_here
from trtconform.tools.triage.triage import Triage

SAMPLES = [Sample("one", {"x": seeded.normal("x", (16, 32))})]


def layers(*, folded=False, fill=-1e4, faulty=None, ends=("x", "y")):
    """Three masked attentions. `folded` moves each scale into the weights, and keeps the tensors' names."""
    op = GraphBuilder("layers")
    x = op.input(ends[0], [16, 32])
    for layer in range(3):
        weights = zoo.weight(f"q{layer}", 32, 32) * (0.2 if folded else 1)
        scores = op(
            "MatMul",
            op("MatMul", x, weights, name=f"q{layer}"),
            op("Transpose", x, name=f"k{layer}"),
            name=f"qk{layer}",
        )
        scores = op("Mul", scores, 1.0 if folded else 0.2, name=f"scaled{layer}")
        scores = op("Add", scores, np.triu(np.full((16, 16), fill), 1), name=f"masked{layer}")
        mixed = op("MatMul", op("Softmax", scores, name=f"shares{layer}"), x, name=f"mixed{layer}")
        weights = zoo.weight(f"o{layer}", 32, 32) * (0.11 if layer == faulty else 0.1)
        x = op(
            "Add", x, op("MatMul", mixed, weights, name=f"out{layer}"), name=ends[1] if layer == 2 else f"sum{layer}"
        )
    return op.model({ends[1]: [16, 32]})


def held(model, source, precision, samples=SAMPLES, **options):
    return run_here(Case("model", model, samples, against=source, **options), Precision(precision), "cpu")


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_the_first_node_that_differs_is_named(precision):
    assert held(layers(faulty=1), None, precision, layers=True).passed
    result = held(layers(faulty=1, folded=True), layers(), precision, layers=True)
    assert result.failed
    assert result.layers.first_wrong.nodes == ("out1",)
    assert "the model differs from its source" in result.message
    assert "'out1' (MatMul)" in result.message


def test_the_outputs_alone_show_a_difference():
    assert held(layers(faulty=1), layers(), "fp32").failed


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("change", [{"folded": True}, {"fill": -3e4}], ids=str)
def test_a_name_that_means_something_else_is_no_fault(change, precision):
    result = held(layers(**change), layers(), precision, layers=True)
    assert result.passed, str(result)


def test_renamed_inputs_and_outputs_are_paired_by_their_order():
    result = held(layers(), layers(ends=("input", "output")), "fp32")
    assert result.passed
    assert "the model's 'y' is taken to be the source's 'output'" in str(result)
    with pytest.raises(InputError, match="Give them the same names"):
        held(layers(), zoo.encoder(), "fp32")


def test_a_conversion_may_be_stable_where_its_source_is_not(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    zoo.saved(zoo.overflowing(), tmp_path, "source")
    zoo.saved(retype(zoo.overflowing(), "fp16", keep_fp32=["square", "mean", "root"]).model, tmp_path)
    assert main(["check", "model.onnx", "--against", "source.onnx", "--layers", "--no-build"]) == 0
    rows = [line.split()[0] for line in capsys.readouterr().out.splitlines() if " passed " in line]
    assert rows == ["fp16"]
    onnx.save(zoo.mlp(4), "other.onnx")
    assert main(["check", "model.onnx", "--against", "other.onnx", "--no-build"]) == 1
    assert main(["check", "model.onnx", "--against", "missing.onnx"]) == 2


def test_a_converter_may_round_what_retyping_keeps_in_fp32():
    from onnxruntime.transformers.float16 import convert_float_to_float16

    op = GraphBuilder("positions")
    x = op.input("x", [16, 32])
    positions = op("Slice", zoo.weight("positions", 20, 32), [0], op("Shape", x, end=1))
    op("Add", x, positions, name="y")
    source = op.model({"y": [16, 32]})
    assert held(convert_float_to_float16(op.model({"y": [16, 32]})), source, "fp16", layers=True).passed


def test_a_converters_floor_for_tiny_weights_is_no_fault():
    def scaled(tiny):
        op = GraphBuilder("scaled")
        op("Mul", op("Tanh", op.input("x", [16, 32])), [tiny, *[1.0] * 31], name="y")
        return op.model({"y": [16, 32]})

    case = Case("model", scaled(1e-6), against=scaled(1e-9))
    assert SourceTensors(case, original_of(case), Precision.FP16).judge(SAMPLES[0].inputs).passed


def test_a_golden_is_stale_when_the_source_changes(tmp_path):
    def golden(source):
        return GoldenFile(tmp_path, Case("model", layers(), SAMPLES, against=source), SAMPLES[0], Precision.FP16)

    update(golden(layers()))
    golden(layers()).load()
    for source in (layers(faulty=0), None):
        with pytest.raises(GoldenStale, match="the source model changed"):
            golden(source).load()


def test_triage_blames_the_conversion(tmp_path):
    finding = Triage(Case("model", layers(faulty=2), SAMPLES, against=layers()), Precision.FP16, "cpu", tmp_path).run()
    assert finding.root_cause == Cause.CONVERSION
    assert "'out2' (MatMul)" in str(finding)


@pytest.mark.parametrize(("upper", "passes"), [(1, True), (0, False)])
def test_a_graph_of_integers_alone_is_held_to_its_source(upper, passes):
    def triangle(**attributes):
        op = GraphBuilder("triangle")
        op("Trilu", op.input("x", [4, 4], np.int64), name="y", **attributes)
        return op.model({"y": [4, 4]}, {"y": np.int64})

    samples = [Sample("given", {"x": np.arange(16).reshape(4, 4)})]
    result = run_here(Case("t", triangle(upper=upper), samples, against=triangle(), layers=True), Precision.FP32, "cpu")
    assert (result.passed, result.failed) == (passes, not passes)
