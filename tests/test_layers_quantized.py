"""Judging the steps of graphs with Q/DQ pairs."""

import ml_dtypes
import numpy as np
import pytest
import zoo
from test_layers import on_cpu, steps_of

from trtconform import GraphBuilder, seeded
from trtconform.reference.layers.judging import judge_named
from trtconform.reference.oracle.quantization import quantize

INPUTS = {"x": seeded.normal("x", (64, 64))}
TYPES = {"int8": (np.int8, 2**-5), "fp8": (ml_dtypes.float8_e4m3fn, 2**-7)}


def mlp(kind, *, scales=(1, 1), pair=True, axis=1):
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
        return op("DequantizeLinear", stored, steps, np.zeros(64, dtype), axis=own_axis, name=name)

    hidden = op("MatMul", paired(op.input("x", [64, 64]), "x"), weight("up"), name="hidden")
    op("MatMul", paired(hidden, "hidden", scales) if pair else hidden, weight("down", axis), name="y")
    return op.model({"y": [64, 64]})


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
@pytest.mark.parametrize(
    ("faults", "node"),
    [
        pytest.param({"scales": (1, 1.05)}, "hidden/dq", id="one scale"),
        pytest.param({"scales": (1.05, 1.05)}, "hidden/q", id="both scales"),
        pytest.param({"pair": False}, "hidden/q", id="no pair"),
        pytest.param({"axis": 0}, "y", id="axis"),
    ],
)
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
