"""With any attributes, the oracle in float64 agrees with ONNX Runtime in float32."""

import numpy as np
import pytest
from attribute_sweep import NODES
from onnx import helper

from trtconform import GraphBuilder, Precision
from trtconform.graph.loading import load_graph
from trtconform.graph.runtime import open_session
from trtconform.reference.oracle.evaluate import evaluate
from trtconform.reference.rounding import RoundedRun

DRAWS = 40


def single_node(operator, opset, inputs, attributes, count):
    """The model, and what to feed it."""
    names = ["" if value is None else f"x{index}" for index, value in enumerate(inputs)]
    feeds = {name: value for name, value in zip(names, inputs, strict=True) if name}
    node = helper.make_node(operator, names, [f"y{index}" for index in range(count)], **attributes)
    ports = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
        for name, value in feeds.items()
    ]
    results = [helper.make_tensor_value_info(name, helper.TensorProto.FLOAT, None) for name in node.output]
    graph = helper.make_graph([node], operator, ports, results)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)]), feeds


def in_runtime(model, feeds):
    """None for what ONNX Runtime refuses."""
    try:
        return open_session(model).run(None, feeds)
    except Exception:
        return None


@pytest.mark.parametrize("operator", NODES)
def test_the_oracle_heeds_every_attribute(operator):
    compared = 0
    for seed in range(DRAWS):
        model, feeds = single_node(operator, *NODES[operator](np.random.default_rng(seed)))
        if (expected := in_runtime(model, feeds)) is None:
            continue
        compared += 1
        where = f"seed {seed}: {helper.printable_node(model.graph.node[0])}"
        for actual, wanted in zip(evaluate(model, feeds).values.values(), expected, strict=True):
            assert actual.shape == wanted.shape, where
            np.testing.assert_allclose(actual, wanted, rtol=2e-4, atol=2e-4, err_msg=where)
    assert compared >= DRAWS // 4


def clipped_lstm(op):
    """Every gate is at its limit, and the cell is far beyond it."""
    ones = np.ones((1, 4, 1), np.float32)
    op("LSTM", op.input("x", [1, 1, 1]), ones, ones, "", "", "", 8 * ones[:, :1], hidden_size=1, clip=0.5, name="y")
    return np.ones((1, 1, 1), np.float32), np.full((1, 1, 1, 1), np.tanh(0.5) / (1 + np.exp(-0.5)))


def unevenly_padded_pool(op):
    op("AveragePool", op.input("x", [1] * 4), kernel_shape=[2, 1], pads=[0, 0, 1, 0], count_include_pad=1, name="y")
    return np.ones([1] * 4, np.float32), np.full([1] * 4, 0.5)


@pytest.mark.parametrize("graph", [clipped_lstm, unevenly_padded_pool])
def test_the_rounded_run_is_right_where_onnx_runtime_is_not(graph):
    op = GraphBuilder("wrong", opset=19)
    x, expected = graph(op)
    model = load_graph(op.model({"y": expected.shape}))
    exact = evaluate(model, {"x": x})
    np.testing.assert_allclose(exact.values["y"], expected, 1e-12)
    np.testing.assert_allclose(RoundedRun(model, Precision.FP32).runs({"x": x}, exact).rounded["y"], expected, 1e-6)
