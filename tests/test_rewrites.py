"""Each rule of `fix` gives a valid graph that computes what its source does."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper

from trtconform import seeded
from trtconform.findings.catalog import findings
from trtconform.graph.loading import load_graph
from trtconform.reference.oracle.evaluate import evaluate
from trtconform.tools.fix.barriers import Kind, with_barriers
from trtconform.tools.fix.rewrites import REWRITES, rewritten
from trtconform.tools.fix.rewrites.runtime_operators import RULES
from trtconform.tools.fuzz.sampled_graph import SampledGraph

MICROSOFT = "com.microsoft"
SIZES = st.integers(1, 4)
SHAPES = st.lists(SIZES, min_size=1, max_size=4).map(tuple)


class Fed(np.ndarray):
    """An operand that is an input of the graph. Any other is a weight."""


def fed(array):
    return np.asarray(array).view(Fed)


def normal(*shape, name="x", scale=1.0):
    return seeded.normal(name, shape, scale)


def one_node(operator, *operands, opset=17, results=1, before=(), **attributes):
    """A model of one node after those `before`, whose results are operands by name; and its inputs."""
    names = [own if isinstance(own, str) else "" if own is None else f"in{at}" for at, own in enumerate(operands)]
    arrays = {name: own for name, own in zip(names, operands, strict=True) if not isinstance(own, str | None)}
    inputs = {name: np.asarray(own) for name, own in arrays.items() if isinstance(own, Fed)}
    weights = [numpy_helper.from_array(np.asarray(own), name) for name, own in arrays.items() if name not in inputs]
    outputs = [f"out{at}" for at in range(results)] if isinstance(results, int) else results
    graph = helper.make_graph(
        [*before, helper.make_node(operator, names, outputs, "node", **attributes)],
        "one",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in inputs.items()
        ],
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs if name],
        weights,
    )
    imports = [helper.make_opsetid("", opset), helper.make_opsetid(MICROSOFT, 1)]
    return helper.make_model(graph, opset_imports=imports, ir_version=10), inputs


def constant(name, values):
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.asarray(values)))


def pick(draw, *options):
    return draw(st.sampled_from(options))


def axis_of(draw, shape):
    return draw(st.integers(-len(shape), len(shape) - 1))


def log_sum_exp(draw):
    shape = draw(SHAPES)
    x = fed(np.where(normal(*shape, name="gone") > 1, -np.inf, normal(*shape, scale=100)).astype(np.float32))
    axes = pick(draw, None, [axis_of(draw, shape)])
    own = {"keepdims": pick(draw, 0, 1)}
    if draw(st.booleans()):
        return one_node("ReduceLogSumExp", x, axes and np.array(axes), opset=18, **own)
    return one_node("ReduceLogSumExp", x, opset=13, **own | ({"axes": axes} if axes else {}))


def recurrent_layout(draw):
    kind, gates = pick(draw, ("RNN", 1), ("GRU", 3), ("LSTM", 4))
    batch, length, hidden = draw(SIZES), draw(SIZES), draw(SIZES)
    weights = normal(1, gates * hidden, 3, name="w"), normal(1, gates * hidden, hidden, name="r")
    start = pick(draw, None, fed(normal(batch, 1, hidden, name="h")))
    return one_node(
        kind, fed(normal(batch, length, 3)), *weights, None, None, start, results=2, hidden_size=hidden, layout=1
    )


def padded_pool(draw):
    taps = draw(SIZES)
    own = {"kernel_shape": [taps], "strides": [draw(SIZES)], "pads": [draw(SIZES) % taps, draw(SIZES) % taps]}
    x = fed(normal(1, 2, 3 + draw(SIZES)))
    return one_node(pick(draw, "MaxPool", "AveragePool"), x, opset=22, ceil_mode=1, **own)


def definition(draw):
    if (kind := pick(draw, "Attention", "GroupNormalization", "LayerNormalization", "Selu", "Gelu")) == "Attention":
        parts = (fed(normal(2, 2, 3, 4, name=name)) for name in "qkv")
        return one_node(kind, *parts, pick(draw, None, fed(np.tri(3, dtype=bool))), opset=23)
    x = fed(normal(draw(SIZES), 4, 4))
    if kind in ("Selu", "Gelu"):
        return one_node(kind, x, opset=20)
    own = {"num_groups": pick(draw, 1, 2)} if kind == "GroupNormalization" else {}
    return one_node(kind, x, normal(4, name="scale"), normal(4, name="shift"), opset=21, **own)


def float_filter(draw):
    steps = seeded.integers("steps", (2, 3, 1, 1), 100).astype(np.int8)
    before = [constant("steps", steps), constant("scale", np.float32(0.03))]
    before.append(helper.make_node("DequantizeLinear", ["steps", "scale"], ["filter"]))
    return one_node("Conv", fed(normal(1, 3, draw(SIZES), 2)), "filter", pick(draw, None, normal(2)), before=before)


def one_filter_size(draw):
    side = draw(SIZES)
    both = {"group": 2, "strides": [pick(draw, 1, 2), 1]}
    larger = constant("larger", normal(2, 1, *[side + pick(draw, 2, 4)] * 2, name="larger"))
    before = [larger, helper.make_node("Conv", ["in0", "larger"], ["out1"], **both)]
    padded = {"pads": [0, 1, 2, 0], "dilations": [1, 2]}
    own = pick(draw, {}, padded, {"auto_pad": "VALID"}, {"auto_pad": "SAME_UPPER"}, {"auto_pad": "SAME_LOWER"})
    operands = fed(normal(1, 2, 8, 9)), normal(2, 1, side, side, name="w"), *pick(draw, [], [normal(2)])
    model, inputs = one_node("Conv", *operands, before=before, **both | own)
    model.graph.output.append(helper.make_tensor_value_info("out1", onnx.TensorProto.FLOAT, None))
    return model, inputs


def transpose_as_reshape(draw):
    first, second = draw(SIZES), draw(SIZES)
    return one_node("Transpose", fed(normal(first, 1, second)), perm=pick(draw, [1, 0, 2], [0, 2, 1]))


def of_a_sampled_graph(g, result):
    case = g.case("control", result)
    case.model.graph.node[-1].name = "node"
    return case.model, case.samples[0].inputs


def both_branches(draw):
    x = (g := SampledGraph()).input(*draw(SHAPES))
    condition = g.given(draw(st.booleans()), dtype=bool)
    return of_a_sampled_graph(g, g.branch(condition, lambda: g("Sqrt", x), lambda: g("Mul", x, g.weights(1))))


def unrolled(draw):
    x = (g := SampledGraph()).input(*draw(SHAPES))
    return of_a_sampled_graph(g, g.loop(g.constant(draw(SIZES)), x, lambda y: g("Add", g("Sin", y), x)))


DRAWS = {
    "squeeze": lambda draw: one_node("Squeeze", fed(normal(*draw(SHAPES))), opset=pick(draw, 11, 13)),
    "trilu": lambda draw: one_node("Trilu", fed(normal(3, *draw(SHAPES))), pick(draw, None, np.array(-1))),
    "clip": lambda draw: one_node(
        "Clip", fed(normal(9)), *pick(draw, [], [np.float32(-0.3)], [None, np.float32(-0.3)]), opset=pick(draw, 11, 13)
    ),
    "mean": lambda draw: one_node(
        "Mean", *(fed(normal(*[2] * (1 + at % 2), name=str(at))) for at in range(draw(SIZES)))
    ),
    "log_softmax": lambda draw: one_node(
        "LogSoftmax",
        fed(normal(*(shape := draw(SHAPES)), scale=100)),
        axis=axis_of(draw, shape),
        opset=pick(draw, 11, 13, 18),
    ),
    "log_sum_exp": log_sum_exp,
    "elu": lambda draw: one_node(
        "Elu", fed(normal(20, scale=pick(draw, 1e-4, 1, 300))), alpha=pick(draw, 1.0, 0.5, 2.0)
    ),
    "hard_swish": lambda draw: one_node("HardSwish", fed(normal(*draw(SHAPES), scale=4))),
    "lp_pool": lambda draw: one_node("GlobalLpPool", fed(normal(2, 2, *draw(SHAPES))), p=pick(draw, 1, 3)),
    "recurrent_layout": recurrent_layout,
    "wrap": lambda draw: one_node("Pad", fed(normal(3, 6)), np.array([0, -draw(SIZES), 1, 2]), mode="wrap", opset=19),
    "padded_pool": padded_pool,
    "zero_point": lambda draw: one_node(
        "DequantizeLinear", fed(np.int8(normal(2, 3, scale=30))), pick(draw, np.float32(0.5), np.float32([1, 2, 3]))
    ),
    "gathered": lambda draw: one_node(
        "Resize",
        fed(normal(2, draw(SIZES), 14)),
        None,
        *pick(draw, [np.float32([1, 1.5, 3.5])], [None, np.array([2, 7, 49])]),
        nearest_mode=pick(draw, "floor", "round_prefer_ceil"),
    ),
    "both_branches": both_branches,
    "unrolled": unrolled,
    "separate_bias": lambda draw: one_node(
        "Conv", fed(normal(2, 3, *(sides := draw(SHAPES)[:3]))), normal(4, 3, *[1] * len(sides), name="w"), normal(4)
    ),
    "one_filter_size": one_filter_size,
    "transpose_as_reshape": transpose_as_reshape,
    "definition": definition,
    "folded_inputs": lambda draw: one_node(
        "Mul",
        fed(normal(draw(SIZES), 3)),
        "sine",
        before=[constant("c", normal(3)), helper.make_node("Sin", ["c"], ["sine"])],
    ),
    "float_filter": float_filter,
    "float_bias": lambda draw: one_node(
        "DequantizeLinear",
        np.int32(normal(3, scale=1e6)),
        pick(draw, np.float32(1e-5), np.float32([1e-5, 2e-6, 3e-7])),
        axis=0,
    ),
}


def fused_activation(draw):
    return pick(draw, ("Relu", []), ("LeakyRelu", [0.2]), ("Clip", [-0.5, 0.5]), ("HardSigmoid", [0.3, 0.4]))


def fused_conv(draw, operator):
    kind, parameters = fused_activation(draw)
    own = {"activation_params": parameters} if parameters else {}
    operands = (
        fed(normal(1, 2, 3, 3)),
        normal(2, 2, 1, 1, name="w"),
        normal(2),
        pick(draw, None, fed(normal(1, 2, 3, 3, name="z"))),
    )
    return one_node(operator, *operands, domain=MICROSOFT, activation=kind, **own)


def fused_gemm(draw, operator):
    own = pick(draw, {"activation": "Relu"}, {"activation": "LeakyRelu", "activation_alpha": 0.3})
    return one_node(
        operator, fed(normal(3, 3)), normal(3, 3, name="w"), normal(3), domain=MICROSOFT, transB=pick(draw, 0, 1), **own
    )


def fused_product(draw, operator):
    flags = {f"trans{kind}{side}": pick(draw, 0, 1) for kind in ("", "Batch") for side in "AB"}
    return one_node(
        operator,
        fed(normal(3, 3, 3)),
        fed(normal(3, 3, 3, name="b")),
        domain=MICROSOFT,
        alpha=pick(draw, 1.0, 0.25),
        **flags,
    )


def gelu(draw, operator):
    bias = [normal(4, name="b")] if operator == "BiasGelu" or (operator == "FastGelu" and draw(st.booleans())) else []
    own = {"alpha": pick(draw, 1.0, 1.702)} if operator == "QuickGelu" else {}
    return one_node(operator, fed(normal(draw(SIZES), 4, scale=3)), *bias, domain=MICROSOFT, **own)


def normalization(draw, operator):
    x, scale, shift = fed(normal(2, draw(SIZES), 4)), normal(4, name="scale"), normal(4, name="shift")
    operands = [scale] if "Simplified" in operator else [scale, shift]
    if not operator.startswith("Skip"):
        return one_node(operator, x, *operands, opset=13, epsilon=0.01)
    operands = [fed(normal(*x.shape, name="skip")), *operands, *pick(draw, [], [normal(4, name="bias")])]
    own = {"results": pick(draw, 1, ["y", "", "", "sum"]), "opset": pick(draw, 13, 17), "epsilon": 0.01}
    return one_node(operator, x, *operands, domain=MICROSOFT, **own)


def embedding(draw, operator):
    tokens, segments = (fed(seeded.integers(str(below), (2, 3), below).astype(np.int32)) for below in (7, 2))
    tables = normal(7, 4, name="words"), normal(5, 4, name="places"), normal(2, 4, name="kinds")
    positions = pick(draw, [], [None, fed(np.array([[2, 0, 4]], np.int32))])
    operands = tokens, segments, *tables, normal(4, name="scale"), normal(4, name="shift"), *positions
    model, inputs = one_node(operator, *operands, results=2, domain=MICROSOFT, opset=pick(draw, 11, 17))
    del model.graph.output[1]
    return model, inputs


def attention(draw, operator):
    mask = pick(draw, None, fed(np.array([3, 2], np.int32)), fed(np.array([[1, 1, 1], [1, 0, 1]], np.int32)))
    own = {"num_heads": pick(draw, 1, 2), "unidirectional": pick(draw, 0, 1), "domain": MICROSOFT}
    own |= pick(draw, {}, {"scale": 0.3}) | {"opset": pick(draw, 11, 17)}
    if operator == "Attention":
        return one_node(operator, fed(normal(2, 3, 4)), normal(4, 12, name="w"), normal(12), mask, **own)
    return one_node(
        operator, *(fed(normal(2, 3, 4, name=name)) for name in "qkv"), pick(draw, None, normal(12)), mask, **own
    )


FUSED = {
    "FusedConv": fused_conv,
    "FusedGemm": fused_gemm,
    "FusedMatMul": fused_product,
    "EmbedLayerNormalization": embedding,
    **dict.fromkeys(["Gelu", "BiasGelu", "FastGelu", "QuickGelu"], gelu),
    **dict.fromkeys(["Attention", "MultiHeadAttention"], attention),
    **{f"{skip}{kind}LayerNormalization": normalization for skip in ("", "Skip") for kind in ("", "Simplified")},
}


def test_every_rule_is_tried_here_and_every_finding_names_a_real_one():
    assert REWRITES.keys() == {*DRAWS, "runtime_operators"} and RULES.keys() == FUSED.keys()
    assert {finding.rewrite for finding in findings()} <= {*REWRITES, "", "opset_17"}


def after(rule, model, inputs, operators=()):
    changed, replaced = rewritten(load_graph(model), [inputs], REWRITES[rule], operators)
    assert list(replaced) == ["node"]
    assert {node.domain for node in changed.graph} == {""}
    onnx.shape_inference.infer_shapes(ir.to_proto(changed), check_type=True, strict_mode=True)
    return evaluate(changed, inputs).values


@pytest.mark.parametrize("rule", DRAWS)
@settings(max_examples=20)
@given(st.data())
def test_a_rewrite_is_equivalent(rule, data):
    model, inputs = DRAWS[rule](data.draw)
    expected = evaluate(model, inputs).values
    found = after(rule, model, inputs, [model.graph.node[-1].op_type])
    assert found.keys() == expected.keys()
    for name, values in expected.items():  # constants, and some of ONNX's definitions, are in float32
        np.testing.assert_allclose(
            found[name], values, rtol=2e-6, atol=2e-6 * (rule == "definition") + 1e-7, strict=True
        )


@pytest.mark.parametrize("operator", FUSED)
@settings(max_examples=12)
@given(st.data())
def test_a_fused_operator_is_spelled_out_as_onnx_runtime_computes_it(operator, data):
    model, inputs = FUSED[operator](data.draw, operator)
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)
    for found, values in zip(after("runtime_operators", model, inputs).values(), expected, strict=True):
        np.testing.assert_allclose(found, values, rtol=1e-4, atol=1e-5)


@given(SHAPES, st.sampled_from([9, 11, 13, 21]), st.sampled_from([Kind.PAD, Kind.CUMSUM]))
def test_a_barrier_changes_no_value_and_no_input_or_output(shape, opset, kind):
    x = fed(np.where(normal(*shape, name="gone") > 1, -np.inf, normal(*shape)).astype(np.float32))
    before = [helper.make_node("Neg", ["in0"], ["inner"])]
    model, inputs = one_node("Add", x, "inner", before=before, opset=opset)
    changed = with_barriers(load_graph(model), [inputs], ["inner"], kind)
    assert [node.op_type for node in changed.graph].count(kind) == 1
    np.testing.assert_equal(evaluate(changed, inputs).values, evaluate(model, inputs).values)
