"""Naming the finding behind a failure, and `trtconform fix`."""

import json
import re
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import recorded
import zoo
from onnxruntime.quantization import quantize_static

from fixtures.patterns.findings import BY_NODE_TESTS, FINDINGS
from trtconform import Case, GraphBuilder, Precision, Sample, Status, pipeline, seeded
from trtconform.backends import machine
from trtconform.diagnose.known import shapes_of
from trtconform.findings.catalog import findings
from trtconform.findings.conditions import CONDITIONS, sites
from trtconform.graph import walk
from trtconform.graph.loading import load_graph
from trtconform.graph.sampled_shapes import SampledShapes
from trtconform.model.arithmetic import TENSOR_CORES
from trtconform.model.kernel_verdict import LayersVerdict, StepVerdict
from trtconform.model.recording import DebugRun, Ended, Run, Started
from trtconform.model.result import Cause, Error
from trtconform.prepare.preparing import prepare
from trtconform.processes.world import World
from trtconform.runner.builders import plan_for
from trtconform.runner.worker import opened, run_here
from trtconform.sources.spec import CaseSpec
from trtconform.sources.validation import validate_model
from trtconform.tools.fix.barriers import Kind, places, with_barriers
from trtconform.tools.fix.cures import Barrier, InFp32, NarrowerProfile, OptimizationLevel
from trtconform.tools.fix.profiles import narrower_profiles
from trtconform.tools.fix.search import Search
from trtconform.tools.operators.node_tests import node_tests

BY_NAME = {finding.name: finding for finding in findings()}
GRAPHS = {finding.name: finding for finding in FINDINGS}
RTX = "TensorRT-RTX 1.6.1.120"
on_rtx = pytest.mark.skipif(
    not (machine.tensorrt_version() or "").startswith(("1.6", "1.7")), reason="a fault of TensorRT-RTX"
)
WITH_AN_ALIKE_CONTROL = {"attention_before_loop", "cubic_resize_after_if", "elu_after_if", "elus_after_lstm"}
WITH_AN_ALIKE_CONTROL |= {"transposed_convolution_in_bf16", "int8_sum_in_fp16", "fp8_sum_in_fp16", "fp8_convolution"}
WITH_AN_ALIKE_CONTROL |= {"size_cast_to_half"}
"""Their controls differ in values, or in what only the builder's log shows."""


@pytest.mark.parametrize("name", GRAPHS)
def test_a_finding_is_seen_in_its_graph_and_not_in_its_control(name):
    faulty, control = (sites(BY_NAME[name], shapes_of(GRAPHS[name].case(faulty=own))) for own in (True, False))
    assert faulty and bool(control) == (name in WITH_AN_ALIKE_CONTROL)


def test_a_finding_is_seen_in_its_node_test_and_every_condition_has_a_finding():
    tests = {test.name: test for test in node_tests()}
    for name, (test, *_) in BY_NODE_TESTS.items():
        if test in tests:  # an older onnx has fewer
            assert sites(BY_NAME[name], SampledShapes(load_graph(tests[test].model()), [])), name
    assert CONDITIONS.keys() <= BY_NAME.keys()


def feed_forward(*, gated, blocks=3):
    """As torch exports it, with Gelu spelled out."""
    op = GraphBuilder("feed_forward", opset=17)
    x = op.input("x", [2, 8, 16])
    for block in range(blocks):
        path = f"/down_blocks.{block}/ff"
        up = op("MatMul", x, zoo.weight(f"up{block}", 16, 32), name=f"{path}/MatMul")
        up = op("Add", up, seeded.normal(f"bias{block}", (32,)), name=f"{path}/Add")
        values, gate = (op("Slice", up, [start], [start + 16], [2]) for start in (0, 16))
        switch = op("Add", op("Erf", op("Div", gate, 2**0.5), name=f"{path}/Erf"), 1.0)
        x = op("Mul", op("Mul", gate, switch), 0.5)
        x = op("Mul", values, x) if gated else op("Add", values, x)
    return Case("feed_forward", op.model({x: [2, 8, 16]}), [Sample("normal", {"x": seeded.normal("x", (2, 8, 16))})])


def test_a_plain_gelu_is_not_taken_for_a_gated_one():
    counts = [len(sites(BY_NAME["gated_gelu"], shapes_of(feed_forward(gated=own)))) for own in (True, False)]
    assert counts == [3, 0]


@pytest.mark.parametrize(("release", "word"), [(RTX, "known: "), ("TensorRT 10.13.0", "like:  ")])
def test_a_recorded_wrong_kernel_is_named_as_its_finding_and_still_fails(release, word):
    case, precision, trace = recorded.load("group_norm")
    prepared = prepare(case.replace(layers=True), precision, World())
    entries = [Started("tensorrt", TENSOR_CORES), Run(0, trace.outputs, DebugRun(trace)), Ended()]
    result = pipeline.judge_recording(prepared, iter(entries), "tensorrt", World(), pipeline.Options(tensorrt=release))
    assert (result.status, result.cause) == (Status.WRONG_VALUES, Cause.TENSORRT)
    assert f"  {word}group_norm_of_96_channels, in TensorRT-RTX 1.6: " in result.message
    assert "  next:  trtconform fix MODEL.onnx --precision fp16" in result.message


def wrong_step(nodes, tensor="t"):
    return StepVerdict(
        tensor, tuple(map(walk.label, nodes)), tuple(node.op_type for node in nodes), "wrong", 9, 0.09, 0.01
    )


def test_wrong_kernels_of_one_pattern_are_reported_as_one_with_short_names():
    nodes = list(feed_forward(gated=True).graph.graph)
    steps = [wrong_step([node, *node.successors()]) for node in nodes if node.op_type == "MatMul"]
    text = str(LayersVerdict((*steps, wrong_step(nodes[-1:]))))
    assert "where: in '/down_blocks.0/ff/': 'MatMul' (MatMul), 'Add' (Add), and 2 more kernels of this pattern" in text
    assert text.endswith("and 1 later kernel")


def cured(case, is_wrong, precision=Precision.FP16, **options):
    """The search on the cpu backend, with a planted verdict: `is_wrong` gives the nodes of each wrong kernel."""

    def run(trial):
        result = run_here(trial, precision, "cpu")
        if result.passed and (kernels := is_wrong(trial)):
            error = Error("Mismatch", Status.WRONG_VALUES, "planted", Cause.TENSORRT)
            return result.replace(error=error, layers=LayersVerdict(tuple(map(wrong_step, kernels))))
        return result

    search = Search(case, precision, run, "TensorRT 99.0", time.monotonic() + 100, **options)
    return search.cured(search.first())


def fused(trial, separated):
    """The products that are next to their biases, unless the result of the bias is `separated`."""
    biases = [node for node in trial.graph.graph if node.op_type == "Add" and "/ff/" in node.name]
    return [[*node.predecessors(), node] for node in biases if not separated(node.outputs[0])]


def test_a_fault_that_has_no_rule_gets_the_fewest_barriers_wherever_its_pattern_recurs():
    def has_barrier(value):
        return [reader.op_type for reader in value.consumers()] == ["Pad"]

    case = feed_forward(gated=False)
    found = cured(case, lambda trial: fused(trial, has_barrier)[:1])
    assert found.cures == (Barrier((tuple(f"/down_blocks.{block}/ff/Add" for block in range(3)),), Kind.PAD),)
    assert len(found.case.graph.graph.outputs) == 1 and found.result.passed


def test_tensors_become_outputs_only_where_no_barrier_inside_the_graph_helps():
    case = feed_forward(gated=False)
    found = cured(case, lambda trial: fused(trial, lambda value: value.is_graph_output()))
    assert "3 more outputs" in found.changes[0] and len(found.case.graph.graph.outputs) == 4
    assert run_here(found.case.replace(against=case.graph), Precision.FP16, "cpu").passed


def test_a_large_model_is_run_twice_and_only_the_products_like_the_wrong_ones_get_a_barrier():
    """The cures are tried on the few nodes that show the fault: a product between a Relu and a Tanh."""
    op = GraphBuilder("large", opset=17)
    x = op.input("x", [4, 8])
    for block in range(12):
        x = op("MatMul", op("Sigmoid", x), zoo.weight(f"other{block}", 8, 8))
        x = op("Tanh", op("MatMul", op("Relu", op("Add", x, 0.5)), zoo.weight(f"w{block}", 8, 8), name=f"fc{block}"))
    case = Case("large", op.model({x: [4, 8]}), [Sample("normal", {"x": seeded.normal("x", (4, 8))})])
    sizes = []

    def between(trial):
        sizes.append(len(trial.graph.graph))
        around = {
            node: [own.op_type for own in (*node.predecessors(), *node.successors())] for node in trial.graph.graph
        }
        return [[node] for node, operators in around.items() if operators == ["Relu", "Tanh"]]

    (cure,) = cured(case, between).cures
    assert cure == Barrier((tuple(f"fc{block}" for block in range(12)),), Kind.PAD)
    assert sum(size >= len(case.graph.graph) for size in sizes) == 2


def test_the_cures_that_cost_more_come_later():
    case = feed_forward(gated=False, blocks=1)

    def unless(holds):
        return lambda trial: [] if holds(trial) else fused(trial, lambda value: False)

    in_fp32 = cured(case, unless(lambda trial: "/down_blocks.0/ff/Add" in trial.keep_fp32))
    assert in_fp32.cures == (InFp32(("/down_blocks.0/ff/Add",)),)
    lower = cured(case, unless(lambda trial: trial.builder.optimization_level == 0))
    assert lower.cures == (OptimizationLevel(0),) and "--builderOptimizationLevel=0" in lower.changes[0]
    assert cured(case, unless(lambda trial: False)) is None


def test_a_profile_is_narrowed_by_as_little_as_helps_and_its_new_corner_is_run(tmp_path):
    op = GraphBuilder("strided")
    op("Conv", op.input("x", ["batch", 2, "side", 4]), zoo.weight("w", 2, 2, 4, 4), strides=[4, 4], name="y")
    path = zoo.saved(op.model({"y": None}), tmp_path)
    profile = {"batch": [1, 2, 3], "side": [4, 16, 32]}
    model = validate_model(CaseSpec(folder=tmp_path, model=str(path), goldens=False, profiles=(profile,)))

    def sides(case):
        return {step.sample.inputs["x"].shape[2] for step in case.steps}

    def with_one_pixel(trial):
        return [[node for node in trial.graph.graph if node.op_type == "Conv"]] if 4 in sides(trial) else []

    found = cured(model.case(), with_one_pixel, Precision.FP32, narrower=lambda: narrower_profiles(model))
    assert isinstance(found.cures[0], NarrowerProfile) and "--shape side=8,16,32, and no smaller" in found.changes[0]
    assert min(sides(found.case)) == 8


def test_a_change_that_alters_what_the_model_computes_is_no_cure():
    class OtherFunction:
        def applied(self, case):
            graph = case.graph.clone()
            next(node for node in graph.graph if node.op_type == "Erf").op_type = "Tanh"
            return case.replace(source=graph), "another function"

    def with_erf(trial):
        return [[node] for node in trial.graph.graph if node.op_type == "Erf"]

    assert cured(feed_forward(gated=False, blocks=1), with_erf, narrower=lambda: iter([OtherFunction()])) is None


@pytest.mark.builder
@on_rtx
@pytest.mark.parametrize("kind", Kind)
def test_a_barrier_makes_tensorrt_split_its_kernel(kind):
    case = GRAPHS["gated_gelu"].case(faulty=True)
    (bias,) = (node for node in case.graph.graph if node.op_type == "Add")
    (before, *_), (after, *_) = sorted(places([bias], shapes_of(case)), reverse=True)
    assert (before, after) == (bias.inputs[0].name, bias.outputs[0].name)

    def kernels(graph):
        plan = plan_for(opened("build only"), case.replace(source=graph), Precision.FP16).plan.data
        return b" ".join(set(re.findall(rb"__myl_[A-Za-z]+", bytes(plan))))

    assert b"Erf" not in kernels(case.graph)  # it is inside the product
    assert b"Erf" in kernels(with_barriers(case.graph, [], [after], kind))


def arguments_of(name):
    case = GRAPHS[name].case(faulty=True)
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    model.metadata_props.add(key="names", value="{0: 'face'}")
    onnx.save(model, "model.onnx")
    for index, sample in enumerate(case.samples):
        np.savez(f"{index}.npz", **sample.inputs)
    inputs = " ".join(f"--inputs {index}.npz" for index in range(len(case.samples)))
    return f"{inputs} --precision {GRAPHS[name].precision}"


@pytest.mark.builder
@on_rtx
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("transposed_convolution_in_bf16", "in fp32: 1 ConvTranspose node"),
        ("elus_after_lstm", "2 Elu nodes: spelled out"),
        ("attentions_with_one_mask", "2 Attention nodes: spelled out"),
        ("masked_attention_before_loop", "a Pad as a barrier against fusion"),
        ("cubic_resize_after_if", "Where takes one"),
    ],
)
def test_check_names_a_failed_build_and_fix_mends_it(command, name, change):
    arguments = arguments_of(name)
    source = Path("model.onnx").read_bytes()
    code, said = command(f"check model.onnx {arguments}")
    assert code == 1 and f"{name}, in TensorRT-RTX 1.6 and 1.7" in said and "Myelin" not in said
    assert "trtconform fix model.onnx --precision" in said
    code, said = command(f"fix model.onnx {arguments} --out fixed.onnx")
    assert code == 0 and change in said and ("NOT checked" in said) == (not machine.gpus())
    assert Path("model.onnx").read_bytes() == source
    fixed = onnx.load("fixed.onnx")
    metadata = {entry.key: entry.value for entry in fixed.metadata_props}
    assert metadata["names"] == "{0: 'face'}" and change in metadata["trtconform.fix"]
    assert command(f"check fixed.onnx --against model.onnx {arguments}")[0] == 0


def save_statically_quantized(*, symmetric):
    op = GraphBuilder("static", opset=17)
    op("Gemm", op.input("x", [8, 64]), seeded.normal("w", (64, 32)), seeded.normal("b", (32,)), name="y")
    onnx.save(op.model({"y": [8, 32]}), "float.onnx")
    samples = iter([{"x": seeded.normal("x", (8, 64))}])
    reader = SimpleNamespace(get_next=lambda: next(samples, None))
    quantize_static("float.onnx", "model.onnx", reader, extra_options={"ActivationSymmetric": symmetric})


@pytest.mark.builder
@on_rtx
def test_the_int32_bias_of_onnx_runtimes_quantizer_is_mended(command):
    save_statically_quantized(symmetric=True)
    code, said = command("fix model.onnx --out fixed.onnx")
    assert code == 0 and "known: dequantize_of_int32" in said and "given as floats" in said, said
    assert "QuantizeLinear" in {node.op_type for node in onnx.load("fixed.onnx").graph.node}


@pytest.mark.builder
@on_rtx
def test_the_failure_that_has_no_cure_is_named_behind_one_that_has(command):
    save_statically_quantized(symmetric=False)
    code, said = command("fix model.onnx --out fixed.onnx")
    assert code == 1 and not Path("fixed.onnx").exists()
    assert re.search("(?s)dequantize_of_int32.*get past that.*given as floats.*asymmetric_quantization", said), said


@pytest.mark.builder
@on_rtx
def test_the_log_of_a_finding_is_kept_and_auto_knows_its_cure(command):
    arguments = arguments_of("transposed_convolution_in_bf16")
    assert "Could not infer output types" in command(f"check model.onnx {arguments} -v")[1]
    assert "Could not infer output types" in json.dumps(json.loads(Path("reports/results.json").read_text()))
    code, said = command(f"check model.onnx {arguments} --keep-fp32 auto")
    assert code == 0 and "for a known fault of TensorRT (1 ConvTranspose)" in said


@pytest.mark.builder
@on_rtx
def test_operators_of_onnx_runtime_are_named_once_and_spelled_out(command):
    op = GraphBuilder("optimized", opset=17)
    x = op.input("x", [2, 8])
    for index in range(5):
        op.nodes.append(onnx.helper.make_node("QuickGelu", [x], [x := f"gelu{index}"], x, domain="com.microsoft"))
    model = op.model({x: [2, 8]})
    model.opset_import.add(domain="com.microsoft", version=1)
    onnx.save(model, "model.onnx")
    code, said = command("check model.onnx --precision fp32")
    assert code == 1 and said.count("(QuickGelu): ") == 1 and "(4 more like it)" in said
    assert "ONNX Runtime's optimizer has fused it" in said
    assert command("fix model.onnx --out fixed.onnx")[0] == 0
    assert command("check fixed.onnx --against model.onnx --precision fp32")[0] == 0


@pytest.mark.builder
@on_rtx
def test_with_no_cure_nothing_is_written(command):
    op = GraphBuilder("determinant")
    op("Det", op.input("x", [2, 3, 3]), name="y")
    onnx.save(op.model({"y": [2]}), "model.onnx")
    code, said = command("fix model.onnx --out fixed.onnx")
    assert code == 1 and "Nothing was written" in said and not Path("fixed.onnx").exists()
    assert "--seconds" not in said and "Raise --seconds" in command("fix model.onnx --out fixed.onnx --seconds 0")[1]


@pytest.mark.builder
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--out model.onnx --force", "would overwrite"),
        ("--out link.onnx --force", "would overwrite"),
        ("--out other.onnx", "pass --force"),
        ("--out other.onnx --against other.onnx --force", "would overwrite"),
        ("--out .", "no name of an ONNX file"),
        ("--out fixed.onnx --precision fp16,bf16", "one precision"),
    ],
)
def test_fix_loses_no_file(command, tmp_path, arguments, words):
    for name in ("model", "other"):
        zoo.saved(zoo.mlp(), tmp_path, name)
    Path("link.onnx").symlink_to("model.onnx")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    code, said = command(f"fix model.onnx {arguments}")
    assert code == 2 and words in said
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.gpu
@pytest.mark.skipif(not (machine.tensorrt_version() or "").startswith("1.6"), reason="a fault of TensorRT-RTX 1.6")
@pytest.mark.parametrize("name", ["gated_gelu", "transposed_attention", "two_elus"])
def test_a_wrong_kernel_is_cured_on_the_engine_and_timed(command, name):
    arguments = arguments_of(name)
    code, said = command(f"fix model.onnx {arguments} --out fixed.onnx")
    assert code == 0 and f"known: {name}" in said and re.search(r"kernels? passed", said)
    assert re.search(r"latency: .* in place of", said) and "CumSum" not in said
    assert command(f"check fixed.onnx --against model.onnx {arguments}")[0] == 0
