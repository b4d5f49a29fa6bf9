"""The shipped workloads, their references, their sharding and their goldens."""

import copy
import dataclasses
import hashlib

import numpy as np
import pytest
from onnx import helper
from projects import CHECKOUT

from fixtures.attention.case import attention_case
from fixtures.attention.reference import AttentionReference
from fixtures.collectives import exact_result, share
from fixtures.swiglu import swiglu_case
from trtconform import Precision, TensorParallel, seeded
from trtconform.errors import InputError, ShardingError
from trtconform.graph.loading import load_graph
from trtconform.parallel.collectives import OPERATIONS, REDUCING, REDUCTIONS, Collective, collectives
from trtconform.prepare.sharding import steps_on
from trtconform.reference.expectation import expect
from trtconform.reference.goldens.store import read_array, read_manifest, referenced_files
from trtconform.reference.oracle.evaluate import evaluate


@pytest.mark.parametrize("make", [attention_case, swiglu_case])
def test_the_independent_reference_agrees_with_the_graph_in_float64(make):
    case = make()
    for sample in case.samples:
        formula = case.reference.oracle(sample.inputs)["output"]
        np.testing.assert_allclose(evaluate(case.model, sample.inputs).values["output"], formula, rtol=0, atol=1e-12)


@pytest.mark.parametrize("precision", list(Precision))
def test_the_row_blocked_oracle_and_baseline_match_the_whole_ones(precision, monkeypatch):
    case = attention_case()
    inputs = case.samples[-1].inputs
    whole = expect(case, inputs, precision).outputs["output"]
    monkeypatch.setattr("fixtures.attention.reference._BLOCK_SCORES", 128 * 50)
    large = dataclasses.replace(case, reference=AttentionReference(case.reference.weights, large=True))
    blocked = expect(large, inputs, precision).compact().outputs["output"]
    np.testing.assert_allclose(blocked.values, whole.values, rtol=0, atol=1e-12)
    assert blocked.budget.relative_rms == pytest.approx(
        whole.budget.relative_rms, rel=0.5 if precision == "fp32" else 0.05
    )


def test_seeded_values_never_change():
    values = seeded.normal("pinned", (300_000,))
    assert hashlib.sha256(values.tobytes()).hexdigest()[:16] == "b3c8bde92275b18e"
    assert abs(values.mean()) < 0.01 and abs(values.std() - 1) < 0.01


def test_context_parallelism_keeps_the_interface():
    case = attention_case()
    first, second = case.sharding.shard(case.model, 2)
    assert first is second
    assert [each.operation for each in collectives(load_graph(first))] == ["reduce_scatter", *["all_gather"] * 3]
    assert first.graph.output == case.model.graph.output


def test_a_sharder_that_misses_the_attention_is_caught():
    case = attention_case()
    model = copy.deepcopy(case.model)
    position = [node.name for node in model.graph.node].index("attention")
    model.graph.node[position].input[0] = "rescaled"
    model.graph.node.insert(position, helper.make_node("Mul", ["scores", "key/scale"], ["rescaled"], "rescaled"))
    with pytest.raises(ShardingError, match="inserted 1 all_gather, 1 reduce_scatter; expected 3 all_gather"):
        case.sharding.shard(model, 2)


def test_a_sharder_that_misses_the_mlp_is_caught():
    model = swiglu_case().model
    next(node for node in model.graph.node if node.op_type == "Sigmoid").op_type = "Relu"
    with pytest.raises(ShardingError, match="inserted no collective; expected 1 all_reduce"):
        TensorParallel().shard(model, 2)


def test_sequence_and_batch_can_be_set_within_limits():
    assert [each.inputs["input"].shape[:2] for each in attention_case("small", 50, 3).samples] == [
        (1, 3),
        (17, 3),
        (50, 3),
    ]
    with pytest.raises(InputError, match="Use a multiple of 4"):
        steps_on(attention_case("small", 50), 4)
    with pytest.raises(InputError, match="up to 4,096"):
        attention_case("small", 56_320)


@pytest.mark.parametrize("ranks", [2, 4, 8])
@pytest.mark.parametrize("dtype", [Precision.BF16.dtype, np.int8])
@pytest.mark.parametrize("operation", OPERATIONS)
def test_every_ranks_share_of_a_collective_shows_and_is_exact(operation, dtype, ranks):
    for reduction in (REDUCTIONS if dtype != np.int8 else ["sum"]) if operation in REDUCING else ["none"]:
        collective, shares = (
            Collective(operation, ranks, reduction, root=0),
            [share(r, reduction, dtype) for r in range(ranks)],
        )
        exact = exact_result(collective, shares, 0)
        assert np.array_equal(exact.astype(dtype).astype(float), exact)
        for rank in [0] if operation in ("broadcast", "scatter") else range(ranks):
            mistaken = [shares[rank - 1] if each == rank else shares[each] for each in range(ranks)]
            results = [[exact_result(collective, given, each) for each in range(ranks)] for given in (shares, mistaken)]
            assert any(not np.array_equal(*pair) for pair in zip(*results, strict=True))


def test_the_shipped_goldens_are_whole_and_small():
    folder = CHECKOUT / "golden"
    manifests = list(folder.glob("*/*/*.json"))
    assert folder / "attention-full/seq56320/fp16.json" in manifests
    for path in manifests:
        entries = [entry for output in read_manifest(path)["outputs"].values() for entry in output["files"].values()]
        assert sum(read_array(path.parent, entry).nbytes for entry in entries) + 8192 < 2**20
    assert set(folder.glob("*/*/*.npy")) == {each for path in manifests for each in referenced_files(path.parent)}
    assert sum(path.stat().st_size for path in folder.glob("*/*/*")) < 8 * 2**20
