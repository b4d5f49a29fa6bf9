"""Faults within a step's noise or cancelled by later nodes, and steps in torch, in blocks and on ranks."""

import ml_dtypes
import numpy as np
import pytest
import recorded
import zoo
from test_layers import as_kernels, on_cpu, steps_of, with_weights

from trtconform import GraphBuilder, seeded
from trtconform.graph.loading import load_graph
from trtconform.model.kernel_verdict import LayersVerdict, StepVerdict, of_ranks
from trtconform.model.recording import KernelTrace, Trace
from trtconform.parallel.collectives import OP_TYPE
from trtconform.reference.kernels import blocks
from trtconform.reference.kernels.exchanges import between_exchanges, with_exchanges
from trtconform.reference.kernels.judging import judge_named, judge_trace
from trtconform.reference.oracle import devices

HEADS = {name: seeded.normal(name, (2, 64, 16)) for name in "qkv"}


def attention(scale=0.25, *, einsum=False):
    op = GraphBuilder("attention")
    query, key, value = (op.input(name, [2, 64, 16]) for name in "qkv")
    if einsum:
        product = op("Einsum", query, key, equation="bid,bjd->bij")
    else:
        product = op("MatMul", query, op("Transpose", key, perm=[0, 2, 1]))
    scores = op("Mul", product, scale, name="scaled")
    masked = op("Add", scores, np.triu(np.full((64, 64), -1e4, np.float32), 1))
    shares = op("Softmax", masked, axis=-1)
    mixed = op("Einsum", shares, value, equation="bij,bjd->bid") if einsum else op("MatMul", shares, value)
    op("Add", mixed, 4.0, name="y")
    return op.model({"y": [2, 64, 16]})


@pytest.mark.parametrize("block", [1 << 20, 2048])
def test_a_wrong_scale_is_found_within_the_noise_of_a_fused_attention(block, monkeypatch):
    monkeypatch.setitem(blocks.BLOCK, False, block)
    graph = steps_of(attention(), "bf16")
    assert judge_named(graph, HEADS, on_cpu(attention(), HEADS, "bf16").outputs).passed
    wrong = judge_named(graph, HEADS, on_cpu(attention(0.25 * 1.05), HEADS, "bf16").outputs).first_wrong
    assert "is off as if the result of" in wrong.problem
    assert "were 1.05 times what it should be" in wrong.problem


@pytest.mark.parametrize("einsum", [False, True])
def test_attention_in_blocks_has_the_same_verdict_and_never_all_its_scores(einsum, monkeypatch):
    graph = steps_of(attention(einsum=einsum), "fp16")
    outputs = on_cpu(attention(), HEADS, "fp16").outputs
    (whole,) = judge_named(graph, HEADS, outputs).steps
    softmax = next(operator for operator in graph.operators.values() if operator.kind == "Softmax")
    run = softmax._kernel.run
    sizes = set()
    monkeypatch.setattr(softmax._kernel, "run", lambda inputs: sizes.add(inputs[0].size) or run(inputs))
    monkeypatch.setitem(blocks.BLOCK, False, 2048)
    (in_blocks,) = judge_named(graph, HEADS, outputs).steps
    assert sizes == {2048}
    assert in_blocks.error == pytest.approx(whole.error)
    assert in_blocks.usage == pytest.approx(whole.usage, rel=0.05)


@pytest.mark.parametrize("variety", [1, 0.1], ids=["unlike rows", "rows so alike that a gain is nearly an offset"])
def test_a_wrong_kernel_is_named_although_a_normalization_cancels_its_fault(variety):
    op = GraphBuilder("normalized")
    product = op("MatMul", op.input("x", [16, 32]), zoo.weight("first", 32, 32), name="first")
    op("LayerNormalization", product, np.ones(32, np.float32), name="y")
    model = op.model({"y": [16, 32]})
    inputs = {"x": seeded.normal("x", (16, 32), variety) + seeded.normal("row", (32,))}
    run = on_cpu(with_weights(model, "first", lambda weights: weights * 1.05), inputs, "bf16")
    assert judge_trace(steps_of(model, "bf16"), inputs, as_kernels(run)).first_wrong.nodes == ("first",)


def test_a_kernel_just_over_its_budget_stays_wrong_once_the_next_one_has_used_its_result():
    op = GraphBuilder("marginal")
    first = op("Mul", op.input("x", [64, 64]), op.input("z", [64, 64]), name="first")
    second = op("MatMul", first, zoo.weight("second", 64, 64), name="second")
    op("LayerNormalization", second, np.ones(64, np.float32), name="y")
    model = op.model({"y": [64, 64]})
    inputs = {name: seeded.normal(name, (64, 64)).astype(ml_dtypes.bfloat16).astype(np.float32) for name in "xz"}
    exact = on_cpu(model, inputs, "fp32").named
    gains = 1 + 0.0035 * np.sign(seeded.normal("gains", (64, 1)))
    named = {name: (exact[name] * gains).astype(ml_dtypes.bfloat16) for name in ("first", "second")}
    run = Trace({"y": exact["y"].astype(ml_dtypes.bfloat16)}, named=named)
    step = judge_trace(steps_of(model, "bf16"), inputs, as_kernels(run)).first_wrong
    assert step.nodes == ("first",)
    assert step.usage < 1.5


def test_a_wrong_tensor_that_is_most_like_an_earlier_one_names_all_nodes_of_its_kernel():
    op = GraphBuilder("fused")
    product = op("MatMul", op.input("x", [16, 32]), zoo.weight("first", 32, 32), name="first")
    second = op("MatMul", op("Tanh", product, name="activation"), zoo.weight("second", 32, 32), name="second")
    op("Add", product, second, name="y")
    inputs = {"x": seeded.normal("x", (16, 32))}
    wrong = 1.1 * inputs["x"] @ zoo.weight("first", 32, 32)
    following = wrong @ zoo.weight("second", 32, 32)
    outputs = {"y": wrong + following}
    kernels = [
        KernelTrace("fused", ["first", "activation"], {"_0": wrong}),
        KernelTrace("next", ["second"], {"_1": following}),
        KernelTrace("last", ["y"], outputs),
    ]
    step = judge_trace(steps_of(op.model({"y": [16, 32]}), "fp32"), inputs, Trace(outputs, kernels)).first_wrong
    assert (step.kernels, step.nodes) == (("fused",), ("first", "activation"))


@pytest.mark.parametrize("name", ["transformer", "group_norm", "int8_overflow"])
def test_torch_gives_the_verdict_of_numpy(name, monkeypatch):
    case, precision, trace = recorded.load(name)
    graph = steps_of(case.graph, precision)
    on_host = judge_trace(graph, case.samples[0].inputs, trace)
    monkeypatch.setattr(devices, "choose", lambda *_: devices.in_torch("cpu"))
    in_torch = judge_trace(graph, case.samples[0].inputs, trace)
    assert [(step.tensor, step.status) for step in in_torch.steps] == [
        (step.tensor, step.status) for step in on_host.steps
    ]
    assert [step.usage for step in in_torch.steps] == pytest.approx([step.usage for step in on_host.steps], abs=1e-3)


def test_an_overflow_is_named_in_torch_too(monkeypatch):
    inputs = {"x": seeded.normal("x", (4, 32))}
    monkeypatch.setattr("trtconform.reference.oracle.torch_device._LEAST", 2)
    run = on_cpu(zoo.overflowing(), inputs, "fp16")
    layers = {name: run.named[name] for name in ("scaled", "normal")}
    monkeypatch.setattr(devices, "choose", lambda *_: devices.in_torch("cpu"))
    assert "node 'square'" in judge_named(steps_of(zoo.overflowing(), "fp16"), inputs, layers).first_overflow.problem


def test_a_rank_takes_what_a_collective_delivers_as_given_and_answers_for_what_it_sends():
    op = GraphBuilder("rank")
    sent = op("MatMul", op.input("x", [16, 32]), zoo.weight("w", 32, 32), name="sent")
    summed = op(OP_TYPE, sent, collective_operation="all_reduce", reduce_op="sum", nb_rank=2, name="summed")
    op("Relu", summed, name="y")
    graph = steps_of(between_exchanges(with_exchanges(load_graph(op.model({"y": [16, 32]})))), "fp32")
    inputs = {name: seeded.normal(name, (16, 32)) for name in ("x", "summed")}
    outputs = {"sent": inputs["x"] @ zoo.weight("w", 32, 32), "y": np.maximum(inputs["summed"], 0)}
    assert set(graph.signature.outputs) == set(outputs)
    assert judge_named(graph, inputs, outputs).vouches
    assert judge_named(graph, inputs, outputs | {"sent": outputs["sent"] * 1.05}).first_wrong.nodes == ("sent",)


def test_the_ranks_vouch_only_together():
    right = LayersVerdict((StepVerdict("y", ("y",), ("Add",), "passed", 0.3, 1e-3, 3e-3),), 1.0)
    wrong = LayersVerdict((StepVerdict("y", ("y",), ("Add",), "wrong", 3.0, 1e-2, 3e-3),), 1.0)
    assert of_ranks([right, right]).vouches
    assert not of_ranks([right, LayersVerdict(note="too large")]).vouches
    assert "the kernels of rank 1" in str(of_ranks([right, wrong]))
