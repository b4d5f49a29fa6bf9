"""Graphs that came sharded, held to the model of one device."""

import contextlib

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trtconform import Case, Cause, GraphBuilder, Partial, Precision, Replicate, Sample, ShapeRange, Shard
from trtconform.backends import choice
from trtconform.cli.main import main
from trtconform.errors import InputError, ShardingError
from trtconform.graph.loading import load_graph
from trtconform.model.kernel_verdict import LayersVerdict, StepVerdict
from trtconform.parallel.collectives import Collective
from trtconform.parallel.placement import joined, parse_placement, part_of, profile_on_rank
from trtconform.prepare.sharding import rank_graphs, sharding_fault
from trtconform.processes import job
from trtconform.processes.executor import Executor
from trtconform.reference.sharding.exchanges import with_collectives
from trtconform.runner.run import Runner
from trtconform.sources.spec import CaseSpec

RANDOM = np.random.default_rng(0)
UP, DOWN, KEYS, VALUES = (RANDOM.normal(0, 0.3, shape) for shape in ((8, 12), (12, 8), (8, 8), (8, 8)))
BIAS = RANDOM.normal(0, 0.002, 8)
SAMPLE = Sample("rows", {"x": RANDOM.normal(size=(6, 8)).astype(np.float32)})


def exchange(op, operation, tensor, reduction="none", name="exchanged"):
    op.nodes.append(Collective(operation, 2, reduction).node(tensor, name))
    return name


def mlp(rank=None, fault=None, cut=6):
    op = GraphBuilder("mlp")
    shares = [slice(0, cut), slice(cut, None)]
    own = slice(None) if rank is None else shares[rank]
    rows = shares[1 - rank] if fault == "swapped" else own
    hidden = op("Tanh", op("MatMul", op.input("x", ["rows", 8]), UP[:, own], name="up"), name="hidden")
    if fault == "stray weight" and rank == 1:
        hidden = op("Mul", hidden, 1.01, name="stray")
    result = op("MatMul", hidden, DOWN[rows], name="down")
    if fault == "bias on every rank" or (fault == "partial" and rank == 0):
        result = op("Add", result, BIAS, name="early_bias")
    if fault == "partial":
        op("Identity", result, name="y")
        return op.model({"y": ["rows", 8]})
    if rank is not None and fault != "missing" and (fault, rank) != ("missing on one rank", 1):
        result = exchange(op, "all_reduce", result, "max" if fault == "max" else "sum")
    if fault == "doubled":
        result = exchange(op, "all_reduce", result, "sum", "again")
    if fault != "bias on every rank":
        result = op("Add", result, BIAS, name="biased")
    op("Tanh", result, name="y")
    return op.model({"y": ["rows", 8]})


def linear_mlp():
    model = mlp()
    model.graph.node[-1].op_type = "Identity"
    return model


def gathered_first():
    model = mlp()
    model.graph.node[0].input[0] = "all_x"
    model.graph.node.insert(0, Collective("all_gather", 2).node("x", "all_x"))
    model.graph.output[0].type.tensor_type.shape.dim[0].dim_param = "all_rows"
    return model


def attention(*, sharded=False, fault=None, rows="rows"):
    op = GraphBuilder("attention")
    x = op.input("x", [rows, 8])
    keys = op("MatMul", x, KEYS, name="k")
    values = op("MatMul", x, VALUES, name="v")
    if sharded and fault != "no gathers":
        keys = exchange(op, "all_gather", keys, name="all_k")
        values = exchange(op, "all_gather", values, name="all_v")
    scores = op("Softmax", op("MatMul", x, op("Transpose", keys), name="scores"))
    result = op("MatMul", scores, values, name="y" if fault != "wrong order" else "own")
    if fault == "wrong order":
        op.nodes.append(Collective("all_gather", 2, group=(1, 0)).node(result, "y"))
    return op.model({"y": [rows, 8]})


def fault_of(graphs, single, sample=SAMPLE, **placements):
    return sharding_fault(Case("shards", graphs, [sample], against=single, placements=placements), 2, sample)


@pytest.mark.parametrize("cut", [6, 7])
def test_right_tensor_shards_have_no_fault(cut):
    assert fault_of([mlp(rank, cut=cut) for rank in (0, 1)], mlp()) is None


@pytest.mark.parametrize(
    ("fault", "where", "advice"),
    [
        ("missing", "ranks 0, 1, at node 'biased' (Add)", "all_reduce is missing before it"),
        ("doubled", "ranks 0, 1, at the all_reduce (sum) 'again'", "one too many"),
        ("max", "ranks 0, 1, at the all_reduce (max) 'exchanged'", "reduce_op sum"),
        ("swapped", "ranks 0, 1, at node 'down' (MatMul)", "wrong order"),
        ("bias on every rank", "ranks 0, 1, at node 'early_bias' (Add)", "once for every rank"),
        ("stray weight", "rank 1, at node 'stray' (Mul)", "rank 1's share of the model's 'hidden'"),
    ],
)
def test_a_fault_of_tensor_shards_is_located(fault, where, advice):
    said = fault_of([mlp(rank, fault) for rank in (0, 1)], mlp())
    assert f"it first goes wrong on {where}" in said
    assert advice in said


def test_a_partial_output_is_right_only_where_it_is_placed_so():
    graphs = [mlp(rank, "partial") for rank in (0, 1)]
    assert fault_of(graphs, linear_mlp(), y=Partial()) is None
    assert "place it as partial" in fault_of(graphs, linear_mlp())


def test_attention_needs_its_gathers_and_its_shards_in_order():
    assert fault_of(attention(sharded=True), attention(), x=Shard(0), y=Shard(0)) is None
    said = fault_of([attention(sharded=True, fault="no gathers")] * 2, attention(), x=Shard(0), y=Shard(0))
    assert "at node 'scores' (MatMul)" in said
    assert "an all_gather is missing" in said
    said = fault_of(attention(sharded=True, fault="wrong order"), attention(), x=Shard(0))
    assert "wrong order" in said
    assert "all_gather (groups [1, 0]) 'y'" in said
    assert "place it as shard(AXIS)" in fault_of(attention(sharded=True), attention(), x=Shard(0))


def test_declared_shapes_give_the_placements():
    case = Case("shards", attention(sharded=True, rows=3), [SAMPLE], against=attention(rows=6))
    assert rank_graphs(case, 2).placements == {"x": Shard(0, (3, 3)), "y": Shard(0, (3, 3))}
    assert sharding_fault(case, 2, SAMPLE) is None


def test_collectives_that_do_not_pair_up_are_refused():
    with pytest.raises(ShardingError, match=r"number 1 is the all_reduce .* on rank 0, and missing on rank 1"):
        fault_of([mlp(rank, "missing on one rank") for rank in (0, 1)], mlp())
    with pytest.raises(ShardingError, match=r"all_reduce \(sum\) .* on rank 0, and the all_reduce \(max\)"):
        fault_of([mlp(0), mlp(1, "max")], None)
    odd = Sample("odd", {"x": SAMPLE.inputs["x"][:5]})
    with pytest.raises(ShardingError, match=r"the shape \(3, 8\) on rank 0, and \(2, 8\) on rank 1"):
        fault_of(attention(sharded=True), attention(), odd, x=Shard(0), y=Shard(0))


@pytest.mark.parametrize(
    ("placements", "message"),
    [
        ({"z": Partial()}, "'z' has a placement"),
        ({"x": Shard(2)}, "has 2 axes"),
        ({"x": Shard(0, (1, 2, 3))}, "the ranks have 2 parts"),
        ({"x": "rows"}, "Give Replicate"),
    ],
)
def test_a_placement_that_cannot_be_is_refused(placements, message):
    with pytest.raises(InputError, match=message):
        fault_of(attention(sharded=True), attention(), **placements)


def test_placements_are_read_as_people_write_them():
    written = ["Shard(dim=1)", " shard( -1 ,[5, 3])", "Partial(sum)", "REPLICATE"]
    read = [Shard(1), Shard(-1, (5, 3)), Partial(), Replicate()]
    assert [parse_placement(text) for text in written] == read
    assert [parse_placement(str(placement)) for placement in read] == read
    with pytest.raises(InputError, match="is no placement"):
        parse_placement("shard")


@given(st.integers(1, 8), st.lists(st.integers(0, 40), min_size=3, max_size=3).map(sorted))
def test_parts_make_the_whole_and_lie_in_their_ranks_profile(ranks, span):
    profile = {"x": ShapeRange(*((2, length) for length in span))}
    ranges = [profile_on_rank(profile, {"x": Shard(1)}, rank, ranks)["x"] for rank in range(ranks)]
    for length in range(span[0], span[2] + 1):
        whole = np.arange(2.0 * length).reshape(2, length)
        parts = [part_of("x", whole, Shard(1), rank, ranks) for rank in range(ranks)]
        assert np.array_equal(joined("x", parts, Shard(1)), whole)
        assert all(own.covers(part.shape) for own, part in zip(ranges, parts, strict=True))


def test_ranks_run_their_parts_and_the_table_says_what_was_checked():
    def case(graphs, single, **placements):
        return Case("shards", graphs, [SAMPLE], against=single, placements=placements, layers=True)

    rowwise = [mlp(), mlp()]
    cases = {
        "split": case(attention(sharded=True), attention(), x=Shard(0), y=Shard(0)),
        "gathered input": case(gathered_first(), mlp(), x=Shard(0)),
        "uneven": case(rowwise, mlp(), x=Shard(0, (4, 2)), y=Shard(0)),
        "partial": case([mlp(rank, "partial") for rank in (0, 1)], linear_mlp(), y=Partial()),
        "alone": case([mlp(rank, "doubled") for rank in (0, 1)], None),
        "small bias": case([mlp(rank, "bias on every rank") for rank in (0, 1)], mlp()),
    }
    with Runner(choice.resolve("auto")) as runner:
        results = {name: runner.run(own, Precision.BF16) for name, own in cases.items()}
    assert {name: (result.passed, result.sharding) for name, result in results.items()} == {
        "split": (True, "as one device"),
        "gathered input": (True, "as one device"),
        "uneven": (True, "as one device"),
        "partial": (True, "as one device"),
        "alone": (True, "not checked"),
        "small bias": (False, "WRONG"),
    }
    assert not any(build.copy for build in results["uneven"].builds)
    assert results["small bias"].cause == Cause.SHARDING
    assert "TensorRT is not at fault" in results["small bias"].message


def judge_a_delivery(factor):
    """On each rank: the verdict on an all-reduce whose result on rank 1 is `factor` times the sum."""
    world = job.world()
    sent = [np.random.default_rng(rank).normal(size=(6, 8)).astype(np.float16) for rank in (0, 1)]
    seen = {"down": sent[world.rank], "exchanged": (sent[0] + sent[1]) * np.float16(factor if world.rank else 1)}
    before = LayersVerdict((StepVerdict("down", (), (), "passed", 0, 0, 0),))
    return str(with_collectives(before, load_graph(mlp(world.rank)), seen, world))


def test_a_collective_is_judged_from_what_the_ranks_sent():
    with contextlib.closing(Executor(ranks=2)) as executor:
        right = executor.call(judge_a_delivery, 1.0, timeout=120)
        wrong = executor.call(judge_a_delivery, 1.01, timeout=120)
    assert all(said.startswith("2 kernels passed") for said in (*right, wrong[0]))
    assert "kernel 2 of 2" in wrong[1]
    assert "tensor 'exchanged' is not the all_reduce (sum) of what the ranks sent" in wrong[1]


def test_check_takes_placements_and_saves_what_it_checked(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(linear_mlp(), "single.onnx")
    for rank in (0, 1):
        model = mlp(rank, "partial")
        model.graph.node[-1].output[0] = model.graph.output[0].name = "renamed"
        onnx.save(model, f"part{rank}.onnx")
    options = ["--against", "single.onnx", "--placement", "renamed=Partial", "--precision", "fp16", "--no-build"]
    assert main(["check", "part{rank}.onnx", *options, "--save-model", "saved"]) == 0
    assert "as one device" in capsys.readouterr().out
    saved = Case("saved", [f"saved/part-fp16-rank{rank}of2.onnx" for rank in (0, 1)])
    assert [graph.graph.outputs[0].dtype.name for graph in saved.graphs] == ["FLOAT16", "FLOAT16"]


@pytest.mark.parametrize(
    ("model", "title"),
    [("net_{rank}.onnx", "net"), ("net-rank{rank}.onnx", "net-rank"), ("net-rank{rank}of2.onnx", "net-rankof2")],
)
def test_shards_keep_the_name_under_which_release_0_1_stored_their_goldens(tmp_path, model, title):
    assert CaseSpec(folder=tmp_path, model=model).title == title
