"""Judging the steps of graphs with Q/DQ pairs."""

import ml_dtypes
import numpy as np
import pytest
import recorded
import zoo
from recorded import debug_engine
from test_layers import on_cpu, steps_of

from trtconform import Case, GraphBuilder, Precision, Sample, seeded
from trtconform.ops.families.quantization import quantize
from trtconform.reference.kernels.judging import judge_named, judge_trace

INPUTS = {"x": seeded.normal("x", (64, 64))}
TYPES = {"int8": (np.int8, 2**-5), "fp8": (ml_dtypes.float8_e4m3fn, 2**-7)}
FAULTS = [
    pytest.param({"scales": (1, 1.05)}, "hidden/dq", id="one scale"),
    pytest.param({"scales": (1.05, 1.05)}, "hidden/q", id="both scales"),
    pytest.param({"pair": False}, "hidden/q", id="no pair"),
    pytest.param({"axis": 0}, "y", id="axis"),
    pytest.param({"clip": 2.5}, "hidden/q", id="saturation"),
]


def mlp(kind, *, scales=(1, 1), pair=True, axis=1, clip=None):
    """The keywords are faults of the second pair, and of the second weight."""
    dtype, scale = TYPES[kind]
    op = GraphBuilder("mlp", opset=21)
    zero = np.zeros((), dtype)

    def paired(x, name, factors=(1, 1)):
        quantized = op("QuantizeLinear", x, scale * factors[0], zero, name=f"{name}/q")
        return op("DequantizeLinear", quantized, scale * factors[1], zero, name=f"{name}/dq")

    def weight(name, own_axis=1):
        steps = (scale / 8 * (1 + np.arange(64) / 64)).astype(np.float32)
        (stored,) = quantize(zoo.weight(name, 64, 64), steps, np.zeros(64, dtype))
        if own_axis != 1:  # TensorRT refuses scales along the summed axis
            return op.constant(stored.astype(np.float32) * steps[:, None])
        return op("DequantizeLinear", stored, steps, np.zeros(64, dtype), axis=1, name=name)

    hidden = op("MatMul", paired(op.input("x", [64, 64]), "x"), weight("up"), name="hidden")
    if clip:
        hidden = op("Clip", hidden, -clip, clip)
    op("MatMul", paired(hidden, "hidden", scales) if pair else hidden, weight("down", axis), name="y")
    return op.model({"y": [64, 64]})


def in_blocks(block):
    """The same int4 weights and scales. With any other block than 64, the scales reach other weights."""
    op = GraphBuilder("blocks", opset=21)
    stored = np.rint(seeded.normal("w", (128, 64), 3)).clip(-8, 7).astype(ml_dtypes.int4)
    scales = (2**-5 * (1 + np.arange(128).reshape(2, 64) / 256)).astype(np.float32)
    weights = op("DequantizeLinear", stored, np.tile(scales, (64 // block, 1)), axis=0, block_size=block)
    op("MatMul", op("Concat", *[op.input("x", [64, 64])] * 2, axis=1), weights, name="y")
    return op.model({"y": [64, 64]})


def on_gpu(model, precision=Precision.FP16):
    with debug_engine(Case("quantized", model, [Sample("normal", INPUTS)]), precision) as engine:
        return engine.trace(INPUTS)


def judged(kind, precision, names, **faults):
    run = on_cpu(mlp(kind, **faults), INPUTS, precision)
    return judge_named(steps_of(mlp(kind), precision), INPUTS, {name: run.named[name] for name in names})


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("kind", TYPES)
def test_a_sound_quantized_engine_passes(kind, precision):
    assert judged(kind, precision, ["hidden", "y"]).vouches
    assert judged(kind, precision, ["y"]).passed


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize(("faults", "node"), FAULTS)
def test_a_wrong_pair_is_found_inside_a_step(faults, node, kind, precision):
    assert node in judged(kind, precision, ["hidden", "y"], **faults).first_wrong.nodes


@pytest.mark.parametrize(
    ("x", "quantized", "passes"),
    [
        (10.499, 11, True),
        (10.499, 10, True),
        (10.3, 11, False),
        (10.499, 12, False),
        (-140, -127, False),
        (140, -116, False),
    ],
)
def test_a_value_tips_by_one_step_at_an_edge_and_saturates(x, quantized, passes):
    op = GraphBuilder("edge", opset=21)
    op("QuantizeLinear", op.input("x", [1]), 1.0, np.zeros((), np.int8), name="y")
    graph = steps_of(op.model({"y": [1]}, {"y": np.int8}), "fp16")
    assert judge_named(graph, {"x": np.array([x])}, {"y": np.array([quantized], np.int8)}).passed == passes


@pytest.mark.parametrize(
    "run",
    [pytest.param(lambda model: on_cpu(model, INPUTS, "fp16"), id="cpu"), pytest.param(on_gpu, marks=pytest.mark.gpu)],
)
def test_a_wrong_block_size_is_found(run):
    graph = steps_of(in_blocks(64), "fp16")
    assert judge_trace(graph, INPUTS, run(in_blocks(64))).passed
    assert judge_trace(graph, INPUTS, run(in_blocks(32))).first_wrong


def test_a_recorded_int8_engine_passes_with_a_step_for_each_product():
    case, precision, trace = recorded.load("int8_products")
    verdict = judge_trace(steps_of(case.graph, precision), case.samples[0].inputs, trace)
    assert verdict.vouches, str(verdict)
    assert {"first/q", "first", "second/q", "second"} <= {step.tensor for step in verdict.steps}


def test_a_recorded_overflow_of_unscaled_sums_is_named():
    case, precision, trace = recorded.load("int8_overflow")
    wrong = judge_trace(steps_of(case.graph, precision), case.samples[0].inputs, trace).first_wrong
    assert wrong.nodes == ("first/dq", "first")
    assert "stores its sums without their scales" in wrong.problem


@pytest.mark.gpu
@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize(("faults", "node"), [pytest.param({}, None, id="sound"), *FAULTS])
def test_a_real_engine_with_a_wrong_pair_is_found(faults, node, kind):
    precision = Precision.BF16 if kind == "fp8" else Precision.FP16  # in fp16 TensorRT overflows these fp8 sums
    verdict = judge_trace(steps_of(mlp(kind), precision), INPUTS, on_gpu(mlp(kind, **faults), precision))
    assert node in verdict.first_wrong.nodes if faults else verdict.vouches, str(verdict)
