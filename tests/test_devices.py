"""torch computes what ONNX Runtime does, and attention in blocks what attention does whole."""

import copy
import tracemalloc

import ml_dtypes
import numpy as np
import onnx_ir as ir
import pytest
import zoo
from onnx import TensorProto

from trtconform import Expected, GraphBuilder, Precision, Summation, retype
from trtconform._util import tensors
from trtconform.backends.cpu.backend import open_engine
from trtconform.compare.budget import measure_budget
from trtconform.errors import BuildError, InputError, SetupError
from trtconform.graph.loading import load_graph
from trtconform.graph.runners import in_reference
from trtconform.graph.weights import Converted
from trtconform.ops.blocks import shape_in_blocks
from trtconform.ops.families.attention import attention
from trtconform.ops.operands import Operands
from trtconform.reference.oracle import devices
from trtconform.reference.oracle.evaluate import Oracle
from trtconform.reference.oracle.kernels import Kernel
from trtconform.reference.rounding import RoundedRun

PLACES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]
UNARY = """Abs Ceil Cos Erf Exp Floor Log Neg Reciprocal Relu Round Sigmoid Sin Sqrt Tanh IsNaN Swish HardSwish
    HardSigmoid LeakyRelu GlobalAveragePool"""
BINARY = "Add Sub Mul Div Sum Max Min Pow Equal Less LessOrEqual Greater GreaterOrEqual"


def forms(random):
    """For every mapped operator, a node with random shapes and attributes: its name, inputs and attributes."""

    def sizes(count, low=1, high=5):
        return random.integers(low, high, count).tolist()

    def values(*shape):
        return 3 * random.standard_normal(shape)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    def whole(*numbers):
        return np.array(numbers, np.int64)

    x = values(*sizes(4, 2))
    axis = int(random.integers(-4, 4))
    other = values(*(pick(1, size) for size in x.shape[pick(0, 1, 3) :]))
    channels = values(x.shape[1])
    yield from ((name, [x], {}) for name in UNARY.split())
    yield from ((name, [x, other], {}) for name in BINARY.split())
    yield from ((name, [x > 0, other > 0], {}) for name in ("And", "Or"))
    yield from ((name, [x], {"axis": axis}) for name in ("Softmax", "LogSoftmax", "Flatten"))
    for name in ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL2"):
        yield name, [x, *pick([], [whole(axis)], [whole(0, -1)])], {"keepdims": pick(0, 1)}
    yield "Not", [x > 0], {}
    yield "Pow", [x, np.array(pick(2.0, 3.0, 2, -1))], {}
    yield "Gelu", [x], {"approximate": pick("none", "tanh")}
    yield "Clip", [x, pick(None, np.array(-1.0)), np.array(pick(-2.0, 2.0))], {}
    yield "Where", [other > 0, x, np.array(-np.inf)], {}
    yield "Cast", [pick(x, x > 0)], {"to": pick(TensorProto.BOOL, TensorProto.DOUBLE)}
    yield "MatMul", [x, values(x.shape[-1], *pick([], [3]))], {}
    yield "Gemm", [values(3, 3), values(3, 3), values(3)], {"transA": pick(0, 1), "transB": pick(0, 1), "beta": 0.5}
    yield "Einsum", [x, x], {"equation": "bhid,bhjd->bhij"}
    yield "LayerNormalization", [x, values(*x.shape[axis:]), pick(None, values(*x.shape[axis:]))], {"axis": axis}
    yield "RMSNormalization", [x, values(*x.shape[axis:])], {"axis": axis, "epsilon": 0.25}
    yield "InstanceNormalization", [x, channels, -channels], {}
    yield "GroupNormalization", [x, channels, -channels], {"num_groups": pick(1, len(channels))}
    yield "BatchNormalization", [x, channels, -channels, 2 * channels, channels**2], {}
    yield "Reshape", [x, pick(whole(0, -1), whole(-1), whole(0, 0, 1, -1))], {}
    yield "Transpose", [x], pick({}, {"perm": random.permutation(4).tolist()})
    yield "Squeeze", [x[:, :1, :, :1], *pick([], [whole(-1)], [whole(3, 1)])], {}
    yield "Unsqueeze", [x, pick(whole(axis), whole(-1, 0), whole(4, 1))], {}
    yield "Expand", [other, whole(*x.shape[:-1], 1)], {}
    yield "Concat", [x, -x], {"axis": axis}
    yield "Slice", [x, whole(pick(-9, -1, 0, 1)), whole(pick(-1, 2, 2**63 - 1)), whole(axis), whole(pick(1, 2))], {}
    yield "Split", [x, whole(1, x.shape[axis] - 1)], {"axis": axis}
    yield "Gather", [x, random.integers(-2, 2, pick((), (3,), (2, 2)))], {"axis": axis}
    yield "Pad", [x, whole(*sizes(8, 0, 3)), pick(None, np.array(1.5))], {}
    for mode in ("nearest", "linear", "cubic"):
        how = {"mode": mode, "coordinate_transformation_mode": pick("half_pixel", "asymmetric", "align_corners")}
        yield "Resize", [x, None, None, whole(*x.shape[:2], *sizes(2, 2, 9))], how

    rank = pick(1, 2, 3)
    group = pick(1, 2, 4)
    image = values(2, 4, *sizes(rank, 6, 9))
    kernel = sizes(rank, 2, 4)
    padding = pick({"pads": sizes(2 * rank, 0, 2)}, {"auto_pad": pick("SAME_UPPER", "SAME_LOWER", "VALID")})
    steps = {"strides": sizes(rank, 1, 3)}
    spread = {"dilations": sizes(rank, 1, 3), "group": group}
    yield "Conv", [image, values(8, 4 // group, *kernel), pick(None, values(8))], padding | steps | spread
    pooling = {"kernel_shape": kernel, "pads": sizes(2 * rank, 0, 2)} | steps
    yield "MaxPool", [image], pooling
    yield "AveragePool", [image], pooling | {"count_include_pad": pick(0, 1)}
    upward = {"strides": [2, 3], "pads": sizes(4, 0, 2), "output_padding": sizes(2, 0, 2), "dilations": sizes(2, 1, 3)}
    yield "ConvTranspose", [values(2, 4, 3, 4), values(4, 3, 2, 3), values(3)], upward
    narrow = pick(np.int8, np.uint8, ml_dtypes.int4, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2)
    scale, grouping = pick(
        (np.array(0.03), {}), (channels**2, {"axis": 1}), (x[..., ::2] ** 2, {"axis": 3, "block_size": 2})
    )
    zero = np.full(scale.shape, not tensors.is_float(np.dtype(narrow))).astype(narrow)
    yield "QuantizeLinear", [x, scale, zero], grouping
    yield "DequantizeLinear", [x.round(), scale, zero], grouping
    yield "Attention", *attention_form(random)


def attention_form(random):
    queries, keys, past = random.integers(2, 7, 3).tolist()
    packed, causal, cached, masked, softcap = random.integers(2, size=5).tolist()
    query, key, value = (random.standard_normal((2, *shape, 3)) for shape in ((4, queries), (2, keys), (2, keys)))
    attributes = {"is_causal": causal, "softcap": 2.0 * softcap}
    if packed:
        query, key, value = (x.swapaxes(1, 2).reshape(2, x.shape[2], -1) for x in (query, key, value))
        attributes |= {"q_num_heads": 4, "kv_num_heads": 2}
    mask = random.standard_normal((2, 1, queries, keys + cached * past))
    mask[..., 0] = 1
    cache = list(random.standard_normal((2, 2, 2, past, 3))) if cached else []
    return [query, key, value, mask > 0 if masked else mask, *cache], attributes


def kernel_for(operator, inputs, attributes):
    operands = [None if array is None else ir.Value(name=f"x{index}") for index, array in enumerate(inputs)]
    results = [ir.Value(name=f"y{index}") for index in range(2 if operator == "Split" else 1)]
    return Kernel(ir.node(operator, operands, attributes, outputs=results), {"": 24})


@pytest.mark.parametrize("place", PLACES)
def test_every_mapped_operator_gives_in_torch_what_it_gives_on_the_host(place):
    import torch

    from trtconform.ops.in_torch import kernels

    seen = set()
    for seed in range(6):
        for operator, inputs, attributes in forms(np.random.default_rng(seed)):
            kernel = kernel_for(operator, inputs, attributes)
            with np.errstate(all="ignore"):
                expected = kernel.run(inputs)
            found = kernel.run([torch.from_numpy(inputs[0].copy()).to(place), *inputs[1:]])
            assert kernel.source == "torch", (operator, attributes)
            for ours, theirs in zip(map(tensors.to_host, found), expected, strict=True):
                tolerance = 1e-6 if operator == "HardSigmoid" else 1e-11  # onnx.reference has float32 defaults
                message = f"{operator} {attributes}"
                assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), message
                np.testing.assert_allclose(
                    tensors.wide(ours), tensors.wide(theirs), tolerance, tolerance, err_msg=message
                )
            seen.add(operator)
    assert seen == kernels.OPERATORS.keys()


@pytest.mark.parametrize("place", PLACES)
def test_the_host_has_the_last_word_on_other_forms_and_on_bad_operands(place):
    import torch

    x = torch.arange(6.0, dtype=torch.float64, device=place)
    backwards = [x, *(np.array([number]) for number in (-1, -9, 0, -1))]
    assert kernel_for("Slice", backwards, {}).run(backwards)[0].tolist() == [5, 4, 3, 2, 1, 0]
    with pytest.raises(BuildError, match="cannot compute"):
        kernel_for("Gather", [x, 0], {}).run([x, np.array([6])])
    assert x.sum().item() == 15


@pytest.mark.parametrize("place", PLACES)
def test_a_large_float32_product_is_summed_in_runs(place, monkeypatch):
    monkeypatch.setattr("trtconform.ops.in_torch.products._SPLIT_BY_CUBLAS_BELOW", 0)
    a, b = np.random.default_rng(0).standard_normal((2, 2, 16, 1000), np.float32)
    operands = [devices.in_torch(place).put(a), b.swapaxes(1, 2)]
    (product,) = Kernel(kernel_for("MatMul", operands, {}).node, {"": 20}, wide=False).run(operands)
    np.testing.assert_allclose(tensors.to_host(product), tensors.wide(a) @ operands[1], atol=1e-4)


@pytest.mark.parametrize(("side", "source"), [(3, "onnxruntime"), (8, "torch")])
def test_the_rounded_run_resizes_in_onnx_runtime_where_positions_are_rounded(side, source):
    import torch

    inputs = [torch.ones(1, 1, 2, 2), None, None, np.array([1, 1, side, side])]
    kernel = Kernel(kernel_for("Resize", inputs, {}).node, {"": 20}, wide=False)
    assert (kernel.run(inputs)[0].shape, kernel.source) == ((1, 1, side, side), source)


@pytest.mark.parametrize("block", [1, 20, 100])
def test_the_attention_operator_is_the_same_in_blocks(block):
    for seed in range(12):
        inputs, attributes = attention_form(np.random.default_rng(seed))
        if len(inputs) == 4 and seed % 2:
            inputs += [None, None, np.array([2, 1])]
        (expected,) = in_reference(kernel_for("Attention", inputs, attributes).form, inputs)
        np.testing.assert_allclose(attention(*inputs, block=block, **attributes)[0], expected, 1e-12, 1e-12)


def spelled_out(style, length):
    """Attention as exporters write it, with its inputs."""
    op = GraphBuilder(style)
    shape = [2, 3, length, 4]
    query, key, value = (op.input(name, shape) for name in "qkv")
    inputs = dict(zip("qkv", np.random.default_rng(0).standard_normal((3, *shape)), strict=True))
    if style == "einsum":
        scores = op("Mul", op("Einsum", query, key, equation="b h i d, b h j d -> b h i j"), 0.5)
        op("Einsum", op("Softmax", scores), value, equation="...ij,...jd->...id", name="y")
        return op.model({"y": shape}), inputs
    scores = op("Mul", op("MatMul", query, op("Transpose", key, perm=[0, 1, 3, 2])), 0.5)
    if style == "causal":
        positions = np.arange(length)
        allowed = op("Expand", op("LessOrEqual", positions[None], positions[:, None]), [2, 1, 1, 1])
        scores = op("Add", scores, op("Where", allowed, 0.0, -np.inf))
    if style == "regrouped":
        scores = op("Reshape", op("Tanh", op("Reshape", scores, [-1, length, length])), op("Shape", scores))
    if style == "by hand":
        powers = op("Exp", op("Sub", scores, op("ReduceMax", scores, [-1])))
        shares = op("Div", powers, op("ReduceSum", powers, [-1]))
    else:
        shares = op("Softmax", scores, axis=-2 if style == "by column" else -1)
    op("MatMul", op("Where", op("IsNaN", shares), 0.0, shares), value, name="y")
    return op.model({"y": shape}), inputs


def with_block(device, block):
    device = copy.copy(device)
    device.block = block
    return device


@pytest.mark.parametrize("place", [None, *PLACES])
@pytest.mark.parametrize("style", ["plain", "causal", "regrouped", "by hand", "by column", "einsum"])
def test_attention_that_is_spelled_out_is_the_same_in_blocks(style, place):
    model, inputs = spelled_out(style, 50)
    oracle = Oracle(model)
    whole = oracle.evaluate(inputs, device=devices.HOST)
    assert not whole.in_blocks
    for block in (2000, 6000):
        found = oracle.evaluate(inputs, device=with_block(devices.in_torch(place) if place else devices.HOST, block))
        assert found.in_blocks
        assert (found.summation, found.work) == (whole.summation, whole.work)
        np.testing.assert_allclose(found.values["y"], whole.values["y"], 1e-12, 1e-12)


@pytest.mark.parametrize("equation", ["bid,bjd->bji", "bid,bjd->ij", "bii,bji->bij", "bid,jbd->bij", "bid,bjk->bij"])
def test_an_einsum_that_mixes_rows_is_not_split(equation):
    op = GraphBuilder("einsum")
    op("Einsum", *(op.input(name, [8, 8, 8]) for name in "ab"), equation=equation, name="y")
    (node,) = load_graph(op.model({"y": None})).graph
    assert shape_in_blocks(Operands(node, 20, [np.ones((8, 8, 8))] * 2)) is None


@pytest.mark.slow
@pytest.mark.parametrize("style", ["causal", "regrouped", "by hand", "einsum"])
def test_neither_the_oracle_nor_the_rounded_run_holds_the_scores(style):
    model, inputs = spelled_out(style, 400)
    oracle = Oracle(model)
    rounded = RoundedRun(retype(model, "bf16").graph, Precision.BF16)
    tracemalloc.start()
    evaluation = oracle.evaluate(inputs, device=with_block(devices.HOST, 20_000))
    runs = rounded.runs(inputs, evaluation)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 6 * 400 * 400 * 4
    np.testing.assert_allclose(tensors.wide(runs.rounded["y"]), evaluation.values["y"], atol=0.1)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("precision", list(Precision))
def test_the_rounded_run_has_the_same_noise_in_torch(precision, place):
    random = np.random.default_rng(0)
    op = GraphBuilder("mlp")
    hidden = op("Gelu", op("MatMul", op.input("x", [32, 64]), random.standard_normal((64, 2048)) / 8))
    op("Softmax", op("MatMul", hidden, random.standard_normal((2048, 64)) / 45), name="y")
    model = op.model({"y": [32, 64]})
    inputs = {"x": random.standard_normal((32, 64), np.float32)}
    errors = []
    for device in (devices.HOST, devices.in_torch(place)):
        evaluation = Oracle(model).evaluate(inputs, device=device)
        runs = RoundedRun(retype(model, precision).graph, precision).runs(inputs, evaluation)
        assert runs.device is device
        outputs = [tensors.wide(run["y"]) for run in (runs.rounded, *runs.repeats, *runs.truncated)]
        errors.append([np.std(output / evaluation.values["y"]) for output in outputs])
    np.testing.assert_allclose(*errors, rtol=0.5 if precision == Precision.FP32 else 0.15)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("half", [ir.DataType.FLOAT16, ir.DataType.BFLOAT16])
def test_a_weight_is_rounded_on_the_device_as_on_the_host(half, place):
    values = np.random.default_rng(0).integers(0, 1 << 32, 4096, np.uint32).view(np.float32)
    values[:4] = np.inf, -np.inf, 3.4e38, 65519
    weight = Converted(Converted(ir.Tensor(np.where(np.isnan(values), 0, values)), half), ir.DataType.DOUBLE)
    np.testing.assert_array_equal(tensors.to_host(devices.in_torch(place).weight(weight)), weight.numpy(), strict=True)


@pytest.mark.parametrize("place", PLACES)
def test_a_large_output_is_judged_alike_with_its_runs_left_on_the_device(place, monkeypatch):
    monkeypatch.setattr("trtconform.reference.rounding._MEASURED_ON_THE_DEVICE_FROM", 256)
    monkeypatch.setattr(devices, "choose", lambda *_: devices.in_torch(place))
    model, inputs = spelled_out("causal", 20)
    outputs = open_engine(retype(model, "fp16").graph, Precision.FP16).run(inputs)
    expected = Expected(model, inputs, "fp16")
    assert expected.judge(outputs).passed
    assert not expected.judge({"y": outputs["y"] * np.float16(1.02)}).passed


@pytest.mark.gpu
def test_the_host_takes_over_when_the_gpu_is_full():
    import torch

    def work(device):
        if device is not devices.HOST:
            torch.empty(1 << 42, device="cuda")
        return device

    assert devices.compute(devices.in_torch("cuda:0"), work) is devices.HOST


def test_the_choice_of_device_is_checked(monkeypatch):
    model = load_graph(zoo.mlp())
    assert devices.choose(model, {}) is devices.HOST
    monkeypatch.setenv(devices.CHOICE, "tpu")
    with pytest.raises(InputError, match="Use auto, cpu or gpu"):
        devices.choose(model, {})
    monkeypatch.setenv(devices.CHOICE, "GPU")
    if not devices.uses_gpu():
        with pytest.raises(SetupError, match="no GPU"):
            devices.choose(model, {})


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("hidden", [False, True])
def test_a_budget_is_the_same_on_the_device(hidden, place):
    random = np.random.default_rng(0)
    exact = random.standard_normal((40, 64))
    exact[3, :20] *= 1e-4 if hidden else 1
    runs = [(exact * (1 + 1e-3 * random.standard_normal(exact.shape))).astype(np.float32) for _ in range(4)]
    budgets = []
    for device in (devices.HOST, devices.in_torch(place)):
        oracle, rounded, *repeats = map(device.put, (exact, *runs))
        budgets.append(measure_budget(oracle, rounded, np.dtype(np.float16), Summation(), repeats=repeats))
    assert [bool(budget.small) for budget in budgets] == [hidden, hidden]
    np.testing.assert_allclose(*(budget.noise.rows for budget in budgets), rtol=1e-9)
    assert budgets[0].worst == pytest.approx(budgets[1].worst)
