"""The oracle is exact to 1e-12, held against torch in float64."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper
from torch.nn import functional

import trtconform
from trtconform import GraphBuilder, Precision, Summation, seeded
from trtconform.errors import BuildError
from trtconform.ops.families import convolution
from trtconform.reference.oracle.evaluate import Oracle, evaluate
from trtconform.tools.operators import forms
from trtconform.tools.operators.node_tests import node_tests

EPSILON = float(np.float32(1e-5))
IMAGE, KERNEL, FOUR, EIGHT = (2, 4, 8, 8), (4, 4, 3, 3), (4,), (8,)
OPERATORS = {
    "MatMul": ([IMAGE, (8, 5)], {}, torch.matmul),
    "Softmax": ([IMAGE], {}, lambda x: x.softmax(-1)),
    "LogSoftmax": ([IMAGE], {}, lambda x: x.log_softmax(-1)),
    "Erf": ([IMAGE], {}, torch.erf),
    "Gelu": ([IMAGE], {}, functional.gelu),
    "Gelu tanh": ([IMAGE], {"approximate": "tanh"}, lambda x: functional.gelu(x, approximate="tanh")),
    "Tanh": ([IMAGE], {}, torch.tanh),
    "Sigmoid": ([IMAGE], {}, torch.sigmoid),
    "Softplus": ([IMAGE], {}, functional.softplus),
    "Mish": ([IMAGE], {}, functional.mish),
    "Elu": ([IMAGE], {}, functional.elu),
    "HardSwish": ([IMAGE], {}, functional.hardswish),
    "Shrink": ([IMAGE], {}, functional.hardshrink),
    "LayerNormalization": ([IMAGE, EIGHT, EIGHT], {}, lambda x, w, b: functional.layer_norm(x, EIGHT, w, b, EPSILON)),
    "RMSNormalization": ([IMAGE, EIGHT], {}, lambda x, w: functional.rms_norm(x, EIGHT, w, EPSILON)),
    "GroupNormalization": (
        [IMAGE, FOUR, FOUR],
        {"num_groups": 2},
        lambda x, w, b: functional.group_norm(x, 2, w, b, EPSILON),
    ),
    "InstanceNormalization": ([IMAGE, FOUR, FOUR], {}, lambda x, w, b: functional.group_norm(x, 4, w, b, EPSILON)),
    "LpNormalization": ([IMAGE], {}, lambda x: functional.normalize(x, dim=-1)),
    "Conv": ([IMAGE, KERNEL, FOUR], {"pads": [1] * 4}, lambda x, w, b: functional.conv2d(x, w, b, padding=1)),
    "ConvTranspose": ([IMAGE, KERNEL], {}, functional.conv_transpose2d),
    "ConvTranspose in groups": (
        [IMAGE, (4, 3, 3, 2), (6,)],
        {"group": 2, "strides": [2, 3], "dilations": [1, 2], "pads": [1, 0, 1, 0], "output_padding": [1, 2]},
        lambda x, w, b: functional.conv_transpose2d(x, w, b, (2, 3), (1, 0), (1, 2), 2, (1, 2)),
    ),
    "AveragePool": ([IMAGE], {"kernel_shape": [3, 3]}, lambda x: functional.avg_pool2d(x, 3, 1)),
    "AveragePool that hangs over": (
        [IMAGE],
        {"kernel_shape": [3, 3], "strides": [2, 3], "pads": [1] * 4, "ceil_mode": 1, "count_include_pad": 1},
        lambda x: functional.avg_pool2d(x, 3, (2, 3), 1, ceil_mode=True),
    ),
    "AveragePool of uneven pads": (
        [IMAGE],
        {"kernel_shape": [3, 2], "pads": [2, 0, 1, 1], "count_include_pad": 1},
        lambda x: functional.avg_pool2d(functional.pad(x, (0, 1, 2, 1)), (3, 2), 1),
    ),
    "LRN": ([IMAGE], {"size": 3, "alpha": 0.5}, lambda x: functional.local_response_norm(x, 3, 0.5)),
    "GlobalAveragePool": ([IMAGE], {}, lambda x: x.mean((2, 3), keepdim=True)),
    "GlobalMaxPool": ([IMAGE], {}, lambda x: x.amax((2, 3), keepdim=True)),
    "Attention": ([IMAGE] * 3, {}, functional.scaled_dot_product_attention),
    "Attention causal": (
        [IMAGE] * 3,
        {"is_causal": 1, "scale": 0.375, "softmax_precision": TensorProto.FLOAT},
        lambda *qkv: functional.scaled_dot_product_attention(*qkv, is_causal=True, scale=0.375),
    ),
}


def random(name, shape):
    """With more digits than float32 has."""
    return seeded.normal(name, shape).astype(np.float64) * np.pi / 3


@pytest.mark.parametrize("name", OPERATORS)
def test_operators_are_exact(name):
    shapes, attributes, function = OPERATORS[name]
    op, inputs = (
        GraphBuilder(name, opset=23),
        {f"x{index}": random(f"{index}", shape) for index, shape in enumerate(shapes)},
    )
    op(name.split()[0], *(op.input(port, values.shape) for port, values in inputs.items()), name="y", **attributes)
    expected = function(*map(torch.from_numpy, inputs.values())).numpy()
    result = evaluate(op.model({"y": expected.shape}), inputs)
    np.testing.assert_allclose(result.values["y"], expected, rtol=1e-12, atol=1e-12)
    assert result.inexact == ()


@pytest.mark.parametrize("corners", [False, True])
@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_resize_is_exact(mode, corners):
    op, where = GraphBuilder("resize"), "align_corners" if corners else "half_pixel"
    ports = op.input("x", [1, 2, "h", "w"]), "", "", op.input("sizes", [4], np.int64)
    op("Resize", *ports, mode=mode, coordinate_transformation_mode=where, name="y")
    oracle = Oracle(op.model({"y": [1, 2, "H", "W"]}))
    for height, width, *sizes in np.random.default_rng(0).integers(2, 40, (60, 4)).tolist():
        x = random("x", (1, 2, height, width))
        expected = functional.interpolate(torch.from_numpy(x), sizes, mode=f"bi{mode}", align_corners=corners)
        found = oracle.evaluate({"x": x, "sizes": np.array([1, 2, *sizes])}).values["y"]
        np.testing.assert_allclose(found, expected, atol=1e-12, rtol=0)


@pytest.mark.parametrize(("size", "scale", "count"), [(10, 0.7, 7), (10, 2.3, 23), (100, 0.29, 29), (5, 0.5, 2)])
def test_a_scale_gives_the_size_that_tensorrt_gives(size, scale, count):
    op = GraphBuilder("resize")
    op("Resize", op.input("x", [size]), "", np.float32([scale]), name="y")
    assert evaluate(op.model({"y": ["n"]}), {"x": np.ones(size)}).values["y"].shape == (count,)


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_sequences_of_several_lengths_are_exact(kind):
    torch.manual_seed(0)
    layer, x, lengths = getattr(torch.nn, kind)(3, 5, bidirectional=True).double(), random("x", (4, 2, 3)), [4, 2]
    order = {"LSTM": [0, 3, 1, 2], "GRU": [1, 0, 2]}[kind]

    def weights(name):
        ways = torch.stack([getattr(layer, f"{name}_l0{way}") for way in ("", "_reverse")]).detach()
        return ways.unflatten(1, (-1, 5))[:, order].flatten(1, 2).numpy()

    op = GraphBuilder(kind)
    inputs = {"x": x, "w": weights("weight_ih"), "r": weights("weight_hh")}
    inputs["b"] = np.concatenate([weights("bias_ih"), weights("bias_hh")], 1)
    ports = [op.input(name, values.shape) for name, values in inputs.items()]
    attributes = {"linear_before_reset": 1} if kind == "GRU" else {}
    op(kind, *ports, np.int32(lengths), direction="bidirectional", hidden_size=5, name="y", **attributes)
    packed = torch.nn.utils.rnn.pack_padded_sequence(torch.from_numpy(x), lengths)
    expected = torch.nn.utils.rnn.pad_packed_sequence(layer(packed)[0])[0].detach().reshape(4, 2, 2, 5).swapaxes(1, 2)
    np.testing.assert_allclose(evaluate(op.model({"y": [4, 2, 2, 5]}), inputs).values["y"], expected, 0, 1e-12)


def body(nodes, inputs, outputs):
    ports = (
        [helper.make_tensor_value_info(name, kind, None) for name, kind in each.items()] for each in (inputs, outputs)
    )
    return helper.make_graph(nodes, "body", *ports)


def test_control_flow_is_exact_inside_too():
    real, flag, op, x = TensorProto.FLOAT, TensorProto.BOOL, GraphBuilder("flow"), random("x", (3, 4))
    op.input("x", x.shape)
    step = [helper.make_node("Erf", ["v"], ["e"]), helper.make_node("Add", ["e", "x"], ["w"])]
    looping = body(
        [*step, helper.make_node("Identity", ["go"], ["on"])],
        {"i": TensorProto.INT64, "go": flag, "v": real},
        {"on": flag, "w": real},
    )
    looped = op("Loop", 3, True, "x", body=looping)
    scanned = op(
        "Scan", looped, num_scan_inputs=1, scan_input_directions=[1], body=body(step[:1], {"v": real}, {"e": real})
    )
    branches = {
        f"{name}_branch": body([helper.make_node(kind, [scanned], ["r"])], {}, {"r": real})
        for name, kind in (("then", "Abs"), ("else", "Neg"))
    }
    op("If", False, name="y", **branches)
    expected = start = torch.from_numpy(x)
    for _ in range(3):
        expected = expected.erf() + start
    result = evaluate(op.model({"y": x.shape}), {"x": x}).values["y"]
    np.testing.assert_allclose(result, -expected.flip(0).erf().numpy(), atol=1e-12, rtol=0)


def test_casts_to_narrow_floats_do_not_round():
    op = GraphBuilder("casts")
    op("Cast", op("Cast", op.input("x", [1]), to=TensorProto.FLOAT16), to=TensorProto.FLOAT, name="y")
    assert evaluate(op.model({"y": [1]}), {"x": [np.pi]}).values["y"].item() == np.pi


def test_it_says_what_it_fell_back_to_and_how_long_the_sums_are():
    op = GraphBuilder("sums")
    convolved = op("Conv", op.input("x", IMAGE), np.ones(KERNEL))
    op("ReduceSum", op("HardSigmoid", op("MatMul", convolved, np.ones((6, 5)))), name="y")
    result = evaluate(op.model({"y": [1] * 4}), {"x": np.ones(IMAGE)})
    assert "onnx.reference for HardSigmoid" in result.description
    assert result.summation == Summation(longest=240, longest_product=36, product_chain=42)


@pytest.mark.parametrize(
    ("equation", "first", "second", "terms"),
    [
        ("bqd,bkd->bqk", (2, 50, 8), (2, 70, 8), 8),
        ("bhd,hdk->bk", (2, 6, 8), (6, 8, 5), 48),
        ("...hd, hdk", (3, 2, 6, 8), (6, 8, 50), 48),
        ("i...,i...->...", (7, 20), (1, 20), 7),
        ("i,j->ij", (9,), (4,), 1),
    ],
)
def test_an_einsum_adds_up_as_many_terms_as_its_summed_axes_have(equation, first, second, terms):
    op = GraphBuilder("einsum")
    op("Einsum", op.input("x", first), np.ones(second), equation=equation, name="y")
    counted = np.einsum(equation, np.ones(first), np.ones(second))
    assert evaluate(op.model({"y": counted.shape}), {"x": np.ones(first)}).summation.longest == counted.max() == terms


def test_an_operator_that_nothing_computes_is_named():
    op = GraphBuilder("unknown")
    op("SomePlugin", op.input("x", [1]), name="y")
    with pytest.raises(BuildError, match=r"cannot compute node 'y' \(SomePlugin\)"):
        evaluate(op.model({"y": [1]}), {"x": [1.0]})


def test_a_small_sigmoid_is_exact_in_proportion():
    op = GraphBuilder("sigmoid")
    op("Sigmoid", op.input("x", [1]), name="y")
    assert evaluate(op.model({"y": [1]}), {"x": [-40.0]}).values["y"].item() == pytest.approx(np.exp(-40), 1e-12, 0)


def test_index_arithmetic_keeps_the_types_of_the_model():
    """T5's position buckets. In float64 the distance 16 falls just short of its bucket."""
    op = GraphBuilder("buckets")
    distance = op("Cast", op.input("distance", [120], np.int64), to=TensorProto.FLOAT)
    share = op("Div", op("Log", op("Div", distance, 8.0)), np.log(16.0))
    op("Cast", op("Mul", share, 8.0), to=TensorProto.INT64, name="y")
    distances = np.arange(8, 128)
    expected = (torch.log(torch.from_numpy(distances).float() / 8) / np.log(16.0) * 8).long()
    result = evaluate(op.model({"y": [120]}, {"y": np.int64}), {"distance": distances})
    assert result.values["y"].tolist() == expected.tolist()


@given(st.data())
def test_a_convolution_is_torchs_however_it_is_cut_into_blocks(data):
    rank, group, batch, channels, filters = (data.draw(st.integers(1, 3)) for _ in range(5))
    kernel, strides, dilations, pads = (data.draw(st.tuples(*[st.integers(1, 3)] * rank)) for _ in range(4))
    x = seeded.normal("x", (batch, group * channels, *(7, 9, 8)[:rank])).astype(np.float64)
    weights = seeded.normal("w", (group * filters, channels, *kernel)).astype(np.float64)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(convolution, "_FEWEST_PLACES", data.draw(st.integers(1, 40)))
        patch.setattr(convolution, "_BLOCK", data.draw(st.sampled_from([1, 1000, 1 << 18])))
        (found,) = convolution.conv(x, weights, group=group, strides=strides, dilations=dilations, pads=2 * pads)
    in_torch = getattr(functional, f"conv{rank}d")
    wanted = in_torch(torch.from_numpy(x), torch.from_numpy(weights), None, strides, pads, dilations, group)
    np.testing.assert_allclose(found, wanted.numpy(), rtol=0, atol=1e-12)


@pytest.mark.parametrize("name", ["simple_rnn_batchwise", "gru_batchwise", "lstm_batchwise", "globallppool_3d"])
def test_a_form_that_onnx_runtime_refuses_gets_a_budget(name):
    test = next((test for test in node_tests() if test.name == name), None) or pytest.skip("an older onnx")
    case = forms.as_case(test, Precision.FP32, ())
    expected = trtconform.Expected(case.graph, case.samples[0].inputs, "fp32")
    outputs = dict(zip((value.name for value in case.graph.graph.outputs), test.data()[1].values(), strict=True))
    assert expected.judge(outputs) and not expected.judge({name: 1.01 * own for name, own in outputs.items()})
