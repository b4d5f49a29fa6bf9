"""What only large models go through, on small ones with the thresholds lowered."""

import dataclasses
import os
import pickle

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest
import zoo

from trtconform import Case, GraphBuilder, Precision, Sample, Step, retype, seeded
from trtconform._util import resources
from trtconform._util.cache import Cache
from trtconform.backends import choice
from trtconform.backends.base import BuildOptions
from trtconform.errors import InputError
from trtconform.graph import packing, saving, weights
from trtconform.graph.fingerprint import fingerprint
from trtconform.graph.loading import load_graph
from trtconform.graph.widen import upcast
from trtconform.reference import instability
from trtconform.reference.oracle import devices
from trtconform.reference.oracle.dry_run import DryRun, MetaTensor, NeedsValues
from trtconform.reference.oracle.evaluate import Oracle, evaluate
from trtconform.runner.worker import run_on_cpu
from trtconform.sources import memory
from trtconform.sources.spec import CaseSpec
from trtconform.sources.validation import validate_model
from trtconform.tools.triage.subgraphs import Subgraphs

TOKENS = {"tokens": np.array([[3, 199, -1, 3]])}


@pytest.fixture(autouse=True)
def all_is_large(monkeypatch):
    monkeypatch.setattr("trtconform.graph.loading.MAPPED_FROM", 0)
    monkeypatch.setattr("trtconform.graph.packing.APART_FROM", 0)
    monkeypatch.setattr("trtconform.graph.saving.IN_MEMORY_UP_TO", 100_000)
    monkeypatch.setattr("trtconform.graph.fingerprint._STAMPED_FROM", 0)
    monkeypatch.setattr("trtconform.reference.oracle.cost.HEAVY_FROM", 0)


def embedder(scale=1.0):
    op = GraphBuilder("embedder")
    table = op.constant(seeded.normal("table", (200, 128), scale), "table")
    rows = op("Gather", table, op.input("tokens", [1, 4], np.int64))
    rows = op("Mul", rows, np.ones((4, 128)))
    op("Tanh", op("MatMul", rows, op.constant(seeded.normal("odd", (128, 129), 0.1), "odd")), name="y")
    return op.model({"y": [1, 4, 129]})


def test_weights_stay_in_the_models_own_file_which_may_be_removed(tmp_path):
    path = zoo.saved(embedder(), tmp_path)
    model = load_graph(path)
    stored = {value.name for value, tensor in saving.weights(model) if isinstance(tensor, weights.Stored)}
    assert stored == {"table", "odd"}
    path.unlink()
    assert fingerprint(model) == fingerprint(load_graph(embedder()))
    arrived = pickle.loads(pickle.dumps(packing.Portable(model)))
    assert fingerprint(arrived) == fingerprint(model)


def test_a_file_that_is_cut_short_or_overwritten_is_refused(tmp_path):
    path = zoo.saved(embedder(), tmp_path)
    whole = path.read_bytes()
    model = load_graph(path)
    for length in (1, 50, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(InputError, match="Export"):
            load_graph(path)
    with pytest.raises(InputError, match="has changed since it was opened"):
        evaluate(model, TOKENS)


def test_a_quick_fingerprint_changes_with_the_file_and_the_precision(tmp_path):
    path = zoo.saved(embedder(), tmp_path)

    def quick(precision):
        return fingerprint(retype(path, precision).graph, quick=True)

    before = quick("fp16")
    assert before == quick("fp16") != quick("bf16")
    times = path.stat()
    onnx.save(embedder(2.0), tmp_path / "other")
    (tmp_path / "other").replace(path)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert quick("fp16") != before


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_graph_travels_without_its_weights(tmp_path, precision):
    typed = upcast(retype(zoo.saved(embedder(), tmp_path), precision).graph)
    sent = pickle.dumps(packing.Portable(typed))
    assert len(sent) < 2**16
    assert fingerprint(pickle.loads(sent)) == fingerprint(typed)
    assert fingerprint(packing.unpack(packing.pack(typed))) == fingerprint(typed)
    assert run_on_cpu(Case("embedder", typed, [Sample("one", TOKENS)]), Precision(precision)).passed


@pytest.mark.parametrize("half", [ir.DataType.FLOAT16, ir.DataType.BFLOAT16])
def test_losses_are_counted_as_the_conversion_makes_them(half):
    values = np.random.default_rng(0).integers(0, 1 << 32, 1 << 19, np.uint32).view(np.float32)
    values = np.where(np.isnan(values), np.inf, values)
    values[:3] = 2.0**-25, 2.0**-134, 0
    narrowed = weights.Converted(ir.Tensor(values), half).numpy().astype(np.float32)
    assert np.array_equal(np.isinf(narrowed), np.isinf(values))
    clamped = np.isfinite(values) & (np.abs(values) > float(ml_dtypes.finfo(half.numpy()).max))
    assert weights.loss(ir.Tensor(values), half) == (clamped.sum(), ((narrowed == 0) & (values != 0)).sum())


def test_a_weight_goes_from_one_half_type_to_the_other_as_by_way_of_fp32():
    stored = ir.Tensor(np.full(300, 1e6, ml_dtypes.bfloat16))
    weight = weights.Converted(weights.Converted(stored, ir.DataType.FLOAT), ir.DataType.FLOAT16)
    assert weight.numpy()[0] == devices.in_torch("cpu").weight(weight)[0].item() == 65504


@pytest.mark.skipif(bool(choice.why_no_builder()), reason="no TensorRT")
def test_tensorrt_builds_in_the_weights_that_it_is_pointed_to(tmp_path):
    from trtconform.backends.tensorrt.building import build

    model = load_graph(zoo.saved(embedder(), tmp_path))
    plan = bytes(build(model, BuildOptions(Precision.FP32)).data)
    assert seeded.normal("table", (200, 128))[199].tobytes() in plan


def test_damage_to_any_part_of_a_large_cache_entry_shows(tmp_path, monkeypatch):
    monkeypatch.setattr("trtconform._util.cache._HASHED_WHOLE", 100)

    def fetched():
        return Cache(tmp_path).fetch({"plan": 1}, lambda: memoryview(bytes(1050))).origin

    assert [fetched(), fetched()] == ["built", "cache"]
    (entry,) = tmp_path.glob("*.entry")
    entry.write_bytes(entry.read_bytes()[:-1] + b"x")
    assert fetched() == "rebuilt"


def test_a_lookup_reads_only_its_rows():
    table = seeded.normal("table", (200, 128)).astype(np.float64)
    expected = np.tanh(table[TOKENS["tokens"]] @ seeded.normal("odd", (128, 129), 0.1))
    np.testing.assert_allclose(evaluate(embedder(), TOKENS).values["y"], expected, 1e-12, 1e-12)


@pytest.mark.parametrize("narrow", [np.int8, ml_dtypes.int4, ml_dtypes.float8_e4m3fn])
def test_quantized_weights_are_decoded_on_the_device(narrow):
    op = GraphBuilder("quantized", opset=21)
    weight = op("DequantizeLinear", seeded.normal("w", (32, 16), 2).round().astype(narrow), 0.25)
    op("MatMul", op.input("x", [2, 32]), weight, name="y")
    oracle = Oracle(op.model({"y": [2, 16]}))
    inputs = {"x": seeded.normal("x", (2, 32))}
    results = [oracle.evaluate(inputs, device=device).values["y"] for device in (devices.HOST, devices.in_torch("cpu"))]
    np.testing.assert_allclose(*results, 1e-12, 1e-12)


def attention():
    op = GraphBuilder("attention")
    x = op.input("x", [8, "length", 16])
    op("MatMul", op("Softmax", op("MatMul", x, op("Transpose", x, perm=[0, 2, 1]), name="scores")), x, name="y")
    return op.model({"y": [8, "length", 16]})


def test_the_estimate_of_memory_grows_with_the_tokens_and_not_with_the_scores():
    model = load_graph(attention())
    short, long = (memory.needed(model, {"x": (8, length, 16)}, builds=False) for length in (10_000, 100_000))
    assert long == pytest.approx(10 * short, rel=0.01)
    assert long < 2**30


def test_a_dry_run_gives_the_shapes_of_a_real_one_or_says_that_it_cannot():
    model = load_graph(embedder())
    assert DryRun(model).shapes(TOKENS) == {"y": (1, 4, 129)}
    op = GraphBuilder("selecting")
    op("NonZero", op.input("x", [1000]), name="y")
    with pytest.raises(NeedsValues):
        DryRun(load_graph(op.model({"y": None}, {"y": np.int64}))).shapes({"x": MetaTensor((1000,), np.dtype("f4"))})


def spec_of(model, folder, **fields):
    return CaseSpec(folder=folder, model=str(zoo.saved(model, folder)), goldens=False, **fields)


def test_a_dry_run_refuses_what_the_model_does(tmp_path):
    np.savez(tmp_path / "inputs.npz", tokens=TOKENS["tokens"] + 1)
    with pytest.raises(InputError, match=r"cannot run the inputs .* node 'gather0' \(Gather\): .*out of data bounds"):
        validate_model(spec_of(embedder(), tmp_path, samples=("inputs.npz",)))
    op = GraphBuilder("pairs")
    op("Reshape", op.input("x", ["length", 301]), [-1, 2], name="y")
    spec = spec_of(op.model({"y": None}), tmp_path, profiles=({"length": [2, 4, 8]},))
    assert [step.sample.inputs["x"].shape[0] for step in validate_model(spec).steps if step.kind == "odd"] == [6]
    with pytest.raises(InputError, match=r"node 'y' \(Reshape\)"):
        validate_model(dataclasses.replace(spec, profiles=({"length": [1, 4, 8]},)))


def test_a_shape_that_was_asked_for_and_does_not_fit_is_refused_unless_it_is_skipped(tmp_path):
    profiles = ({"length": [1, 16, 10**9]},)
    with pytest.raises(InputError, match="leave samples out with --skip largest --skip odd"):
        validate_model(spec_of(attention(), tmp_path, profiles=profiles))
    loaded = validate_model(spec_of(attention(), tmp_path, profiles=profiles, skip=("largest", "odd")))
    assert {step.kind for step in loaded.steps} == {"smallest", "optimal", "equal-rows"}
    with pytest.raises(InputError, match="would need"):
        validate_model(spec_of(attention(), tmp_path, profiles=({"length": [10**9]},)))


def test_the_search_for_an_overflow_finds_it_in_scores_that_never_exist(monkeypatch):
    monkeypatch.setattr(devices.HOST, "block", 5000)
    inputs = {"x": seeded.normal("x", (8, 100, 16))}
    inputs["x"][7, 99] = 100
    graph = load_graph(attention())
    cause, _ = instability.first_cause(graph, retype(graph, Precision.FP16), inputs, Precision.FP16)
    assert "node 'scores' (MatMul), whose result should reach 160,000" in cause


def test_triage_computes_again_what_it_had_no_room_for(monkeypatch):
    sample = Sample("one", TOKENS)
    case = Case("embedder", embedder(), [sample])
    kept = Subgraphs(case, [Step(sample)]).case([3])
    monkeypatch.setattr("trtconform.tools.triage.subgraphs._BYTES_FOR_A_KEPT_VALUE", resources.memory() // 10)
    subgraphs = Subgraphs(case, [Step(sample)])
    assert subgraphs._values[0].keys() == {"tokens"}
    assert subgraphs.case([3]).samples[0].digest == kept.samples[0].digest
