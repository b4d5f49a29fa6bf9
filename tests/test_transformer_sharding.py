"""The sharders behind --shard, and Polygraphy's where it finds nothing."""

import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st
from transformer_graphs import HIDDEN, INNER, Layer

from fixtures.attention.case import attention_case
from fixtures.parallel.workloads import layer_case
from fixtures.swiglu import swiglu_case
from trtconform import Case, GraphBuilder, Sample, TensorParallel, run, seeded
from trtconform.errors import ShardingError
from trtconform.graph import saving, walk
from trtconform.graph.loading import load_graph
from trtconform.graph.shapes import Shapes
from trtconform.parallel.collectives import collectives
from trtconform.parallel.placement import Shard
from trtconform.parallel.transformer.sharding import STRATEGIES, shard_model
from trtconform.reference.sharding.check import ShardingCheck
from trtconform.sources.hints import Hints

LAYERS = st.builds(
    Layer,
    kv_heads=st.integers(1, 4),
    group=st.integers(1, 3),
    attention=st.sampled_from(["spelled", "operator", "operator3d"]),
    fused=st.sampled_from(["", "Split", "Slice"]),
    linear=st.sampled_from(["MatMul", "Gemm"]),
    weights=st.sampled_from(["float", "int8", "int4"]),
    mask=st.sampled_from(["", "float", "bool"]),
    causal=st.booleans(),
    cache=st.booleans(),
    gated=st.booleans(),
)


def sharded(layer, strategy, ranks):
    return shard_model(layer.model(), strategy, ranks, layer.inputs(1, 6), uneven=True)


@pytest.mark.parametrize("examples", [6, pytest.param(100, marks=pytest.mark.slow)])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_ranks_compute_what_one_device_does_at_any_shape(strategy, examples):
    @settings(max_examples=examples, phases=[Phase.generate])  # shrinking takes minutes
    @given(LAYERS, st.integers(2, 3), st.integers(1, 3), st.integers(1, 7), st.integers(0, 3))
    def check(layer, ranks, batch, length, past):
        assume(strategy == "context" or (layer.kv_heads if layer.kv_heads > 1 else layer.heads) >= ranks)
        made = sharded(layer, strategy, ranks)
        assert made.summary.startswith("1 of 1 attention layer, 1 of 1 MLP")
        assert ShardingCheck(made, layer.model()).fault(layer.inputs(batch, length, past)) is None

    check()


@pytest.mark.parametrize("mask", ["", "float", "bool"])
def test_a_causal_operator_gets_the_mask_of_its_ranks_queries(mask):
    layer = Layer(kv_heads=2, attention="operator", mask=mask, causal=True, cache=True)
    assert ShardingCheck(sharded(layer, "context", 2), layer.model()).fault(layer.inputs(2, 5)) is None


@pytest.mark.parametrize(("fused", "attention"), [("Split", "operator3d"), ("Slice", "spelled")])
def test_every_rank_has_the_one_kv_head_of_a_fused_product(fused, attention):
    layer = Layer(kv_heads=1, group=3, attention=attention, fused=fused, linear="Gemm", weights="int8", cache=True)
    made = sharded(layer, "tensor", 2)
    assert made.summary.startswith("1 of 1 attention layer")
    assert ShardingCheck(made, layer.model()).fault(layer.inputs(2, 3)) is None


@pytest.mark.parametrize("weights", ["float", "int8", "int4"])
def test_each_rank_holds_only_its_share_of_the_weights(weights):
    layer = Layer(group=2, fused="Split", gated=True, weights=weights)

    def size(model):
        return sum(value.const_value.size for name, value in model.graph.initializers.items() if "/weight" in name)

    graphs = sharded(layer, "tensor", 2).graphs
    assert [size(graph) for graph in graphs] == [size(layer.model()) / 2] * 2
    assert [collective.operation for collective in collectives(graphs[0])] == ["all_reduce"] * 2


def test_each_rank_computes_only_its_share_of_the_queries():
    layer = Layer(group=2, causal=True)
    graph = sharded(layer, "context", 3).graphs[1]
    assert [collective.operation for collective in collectives(graph)] == ["all_gather"] * 3
    for node in graph.graph:
        if node.op_type == "DistCollective":  # as many rows as the ranks bring
            node.op_type = "Concat"
            node.resize_inputs(3)
            for index in (1, 2):
                node.replace_input_with(index, node.inputs[0])
            node.attributes.clear()
            node.attributes["axis"] = ir.AttrInt64("axis", 0)
    shapes = Shapes(graph, layer.inputs(2, 11))
    softmax = next(node for node in graph.graph if node.op_type == "Softmax")
    assert shapes[softmax.outputs[0]] == (2, 8, 4, 11)
    assert shapes[walk.defined(graph.graph)["up"]] == (2, 4, INNER)


def test_a_cache_is_split_by_groups_of_heads_unevenly_too():
    names = ("past_k", "past_v", "present_k", "present_v")
    assert sharded(Layer(cache=True), "tensor", 2).placements == dict.fromkeys(names, Shard(1, (2, 2)))
    uneven = sharded(Layer(kv_heads=3, group=3, cache=True), "tensor", 2)
    assert uneven.placements == dict.fromkeys(names, Shard(1, (2, 1)))
    assert [graph.graph.inputs[1].shape[1] for graph in uneven.graphs] == [2, 1]
    assert uneven.summary.endswith("2 + 1")
    assert sharded(Layer(kv_heads=1, group=4, cache=True), "tensor", 2).placements == {}


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_no_weight_is_read_and_the_model_is_left_alone(strategy):
    layer = Layer(weights="int8")
    model = layer.model()
    before = [(node.name, [walk.name_of(value) for value in node.inputs]) for node in model.graph]
    for name, value in model.graph.initializers.items():
        if "/weight" in name:
            value.const_value = ir.LazyTensor(pytest.fail, value.dtype, value.shape)
    shard_model(model, strategy, 2, layer.inputs(1, 6))
    assert [(node.name, [walk.name_of(value) for value in node.inputs]) for node in model.graph] == before


@pytest.mark.parametrize(
    ("layer", "cause"),
    [(Layer(kv_heads=2, group=4), "has 2 heads, or groups.*Use 2 ranks"), (Layer(1), "has one head")],
)
def test_too_few_heads_are_refused(layer, cause):
    with pytest.raises(ShardingError, match=cause):
        sharded(layer, "tensor", 4)


def test_heads_that_do_not_divide_are_refused_unless_they_may_go_unevenly():
    with pytest.raises(ShardingError, match=r"has 4 heads.*among 3 ranks. Use 2 or 4 ranks"):
        shard_model(Layer().model(), "tensor", 3, Layer().inputs(1, 6))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_model_that_is_no_transformer_is_refused(strategy):
    op = GraphBuilder("classifier")
    op("Softmax", op("MatMul", op.input("x", [2, 4]), np.ones((4, 4))), name="y")
    with pytest.raises(ShardingError, match="found no attention"):
        shard_model(load_graph(op.model({"y": [2, 4]})), strategy, 2, {"x": np.ones((2, 4))})


def test_a_layer_that_stays_whole_is_counted_with_its_cause():
    layer = Layer()
    model = layer.model()
    queries = walk.defined(model.graph)["q"]
    model.graph.append(
        total := ir.node("ReduceSum", [queries], name="probe", outputs=[ir.val("sum", ir.DataType.FLOAT)])
    )
    model.graph.outputs.extend(total.outputs)
    made = shard_model(model, "tensor", 2, layer.inputs(1, 6))
    assert made.summary == "0 of 1 attention layer (node 'probe' (ReduceSum) needs all of 'q'), 1 of 1 MLP"


def test_products_after_an_unknown_operator_are_not_passed_over_in_silence():
    layer = Layer()
    model = layer.model()
    next(node for node in model.graph if node.op_type == "RMSNormalization").op_type = "NormPlugin"
    summary = shard_model(model, "tensor", 2, layer.inputs(1, 6)).summary
    assert summary.startswith("1 of 1 attention layer, 0 of 0 MLPs; products whose shapes cannot be inferred")
    assert "(NormPlugin)" in summary


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("name", ["llama_block", pytest.param("causal_ulysses", marks=pytest.mark.slow)])
def test_the_shipped_layers_are_found(name, strategy):
    case = layer_case(name)
    made = shard_model(case.graph, strategy, 2, case.samples[-1].inputs)
    assert ShardingCheck(made, case.graph).fault(case.samples[0].inputs) is None


def write_hints(folder, queries):
    from polygraphy.tools import multi_device as md

    layers = [md.AttentionLayerHint(name, gather_kv=True, gather_q=False) for name in queries]
    tensors = ([md.ShardTensor(name, 0, 3)] for name in ("input", "output"))
    md.ShardHints("CP", layers, md.DistCollective(nb_rank=2), *tensors, 3, 2, 4).save(str(folder / "hints.json"))
    return folder / "hints.json"


@pytest.mark.parametrize(
    ("queries", "cause"),
    [([], "names 0 of the model's 1"), pytest.param(["scores"], "did not find", marks=pytest.mark.slow)],
)
def test_hints_that_match_nothing_report_the_missing_gathers(queries, cause, tmp_path):
    case = attention_case()
    with pytest.raises(ShardingError, match=f"inserted 1 all_gather, 1 reduce_scatter; expected 3 all_gather.*{cause}"):
        Hints(write_hints(tmp_path, queries), case.graph).shard(case.model, 2)


def test_polygraphy_and_int8_weights():
    layer = Layer(weights="int8", gated=True)
    with pytest.raises(ShardingError, match=r"quantized to int8.*Use --shard tensor"):
        TensorParallel().shard(ir.to_proto(layer.model()), 2)


@pytest.mark.slow
def test_polygraphy_shards_a_model_whose_weights_need_a_file(monkeypatch):
    monkeypatch.setattr(saving, "IN_MEMORY_UP_TO", HIDDEN)
    case = swiglu_case()
    graphs = [load_graph(graph) for graph in case.sharding.shard(saving.to_proto(case.graph), 2)]
    down = [graph.graph.initializers["down/weight"].const_value.numpy() for graph in graphs]
    np.testing.assert_array_equal(np.vstack(down), case.reference.down)


def old_attention(opset, *, squeezed="Squeeze"):
    """Attention with two heads, and with arithmetic on shapes in the forms before opset 13."""
    op = GraphBuilder("old", opset)
    x = op.input("x", ["batch", "length", 8])

    def linear(value, name):
        return op("MatMul", value, seeded.normal(name, (8, 8), 0.3))

    sizes = [op("Unsqueeze", op("Gather", op("Shape", x), axis), axes=[0]) for axis in (0, 1)]
    width = op("Unsqueeze", op(squeezed, op("Unsqueeze", [4], axes=[0])), axes=[0])
    heads = op("Concat", *sizes, [2], width, axis=0)
    orders = {"q": [0, 2, 1, 3], "k": [0, 2, 3, 1], "v": [0, 2, 1, 3]}
    q, k, v = (op("Transpose", op("Reshape", linear(x, name), heads), perm=perm) for name, perm in orders.items())
    scores = op("MatMul", q, k)
    if opset >= 12:  # until opset 16 this comparison is only a function
        scores = op("Where", op("GreaterOrEqual", scores, -9.0), scores, -9.0)
    mixed = op("Transpose", op("MatMul", op("Softmax", scores, axis=3), v), perm=[0, 2, 1, 3])
    op("Identity", linear(op("Reshape", mixed, op("Concat", *sizes, [8], axis=0)), "out"), name="y")
    return load_graph(op.model({"y": ["batch", "length", 8]}))


@pytest.mark.parametrize("opset", [9, 11, 12])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_an_old_opset_is_sharded_into_valid_graphs(strategy, opset):
    model = old_attention(opset)
    made = shard_model(model, strategy, 2, {"x": seeded.normal("x", (2, 6, 8))})
    assert made.summary.startswith("1 of 1 attention layer")
    assert walk.opset(made.graphs[0]) == 12
    assert ShardingCheck(made, model).fault({"x": seeded.normal("x", (3, 5, 8))}) is None


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_refusal_names_the_node_at_which_the_shapes_are_lost(strategy):
    with pytest.raises(ShardingError, match=r"0 of 1 attention .* cannot be inferred, as at node .*\(Unique\)"):
        shard_model(old_attention(12, squeezed="Unique"), strategy, 2, {"x": seeded.normal("x", (2, 6, 8))})


def test_the_collectives_of_an_old_opset_run_in_half_precision():
    case = Case("old", old_attention(11), [Sample("given", {"x": seeded.normal("x", (2, 6, 8))})], shard="tensor")
    result = run(case, "bf16", ranks=2, backend="cpu")
    assert result.passed, result
    assert "sharding: tensor: 1 of 1 attention layer" in str(result)
