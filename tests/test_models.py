"""From a user's files to cases: case files, arrays, shapes, generated inputs and large weights."""

import codecs
import dataclasses
import json
import tomllib

import numpy as np
import onnx
import pytest
import torch
import zoo
from hypothesis import assume, given
from hypothesis import strategies as st
from polygraphy.comparator import RunResults
from polygraphy.json import save_json

from trtconform import Case, GraphBuilder, Precision, Tolerance, judge, retype, seeded
from trtconform.backends.cpu.backend import open_engine
from trtconform.data import arrays
from trtconform.errors import InputError, Mismatch
from trtconform.graph.loading import load_graph
from trtconform.model.record import Record
from trtconform.model.settings import BuilderSettings
from trtconform.ops.families.convolution import conv
from trtconform.parallel.collectives import OPERATIONS, REDUCING, ROOTED, Collective
from trtconform.parallel.unrolling import on_rank, unroll
from trtconform.prepare.conversion import converted
from trtconform.processes.world import World
from trtconform.reference.oracle.evaluate import evaluate
from trtconform.runner.golden import Judge
from trtconform.sources import spec as case_file
from trtconform.sources.loaded_model import LoadedModel
from trtconform.sources.spec import CaseSpec, Recipe
from trtconform.sources.tokens import TokenBudget
from trtconform.sources.validation import validate_model
from trtconform.sources.writing import as_toml


def spec_of(model, folder, **keys):
    return CaseSpec(folder=folder, model=zoo.saved(model, folder).name, goldens=False, **keys)


def read(folder, text):
    (folder / "case.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return case_file.read(folder / "case.toml")


@given(name=st.text(st.characters(codec="utf-8"), min_size=1, max_size=12))
def test_a_case_file_is_read_as_it_was_written(tmp_path, name):
    spec = CaseSpec(
        folder=tmp_path,
        model=name,
        precisions=(Precision.BF16,),
        keep_fp32=(name,),
        ranks=(1, 2),
        inputs={name: Recipe(between=(0, 9.5)), "m": Recipe(mask=True), "v": Recipe(value=[[1, 2]])},
        profiles=({name: [1, 2, 3]}, {"x": [[1, 2], [2, 2], [3, 2]]}),
        tolerances={name: Tolerance(rtol=1e-5)},
        builder=BuilderSettings(workspace=1 << 20, optimization_level=0, flags=("REFIT",)),
    )
    assert read(tmp_path, as_toml(spec)) == spec
    budgeted = dataclasses.replace(spec, profiles=(), tokens=TokenBudget(max_batch=2, max_sequence=9, packed=True))
    assert read(tmp_path, as_toml(budgeted)) == budgeted and tomllib.loads(as_toml(spec))["format"] == 1


def test_a_case_file_is_read_as_people_save_it(tmp_path):
    text = 'Model = "a.onnx"\r\nkeep-fp32 = "norm*"\r\nprecisions = ["FP16"]\r\n[builder]\r\nworkspace = "1G"\r\n'
    for data in (codecs.BOM_UTF8 + text.encode(), text.encode("utf-16")):
        spec = read(tmp_path, data)
        assert (spec.model, spec.keep_fp32, spec.precisions, spec.builder.workspace) == (
            "a.onnx",
            ("norm*",),
            ("fp16",),
            2**30,
        )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("precision = 'fp16'", "unknown key 'precision'. Did you mean 'precisions'?"),
        ("[builder]\nworkspce = 1", r"\[builder\]: unknown key 'workspce'. Did you mean 'workspace'"),
        ("[tolerances.y]\nrtl = 1", "Did you mean 'rtol'"),
        ("[tolerances.y]\nrtol = -1", "rtol is -1"),
        ("[inputs.x]\nbetween = [2, 1]", r"Give \[least, greatest\]"),
        ("[tokens]\nmax_batch = 2", "give max_batch and max_sequence"),
        ("format = 2", "has format 2"),
        ("ranks = 'two'", "ranks is 'two'. Give a whole number"),
        ("precisions = ['fp64']", "unknown precision 'fp64'"),
        ("skip = ['od']", "Did you mean 'odd'"),
        ("= 3", "is not TOML"),
    ],
)
def test_a_bad_case_file_gets_one_message(tmp_path, text, words):
    with pytest.raises(InputError, match=words):
        read(tmp_path, f"model = 'a.onnx'\n{text}")


PACKED = {"max_batch": 8, "max_sequence": 128, "packed": True}


@pytest.mark.parametrize(
    ("keys", "limits", "warnings"),
    [
        (PACKED | {"packed": False}, (None, None), 0),
        (PACKED | {"packed": False, "max_tokens": 5}, (None, None), 1),
        (PACKED, (1024, 8), 2),
        (PACKED | {"max_tokens": 512, "opt_tokens": 100}, (512, 100), 0),
        (PACKED | {"max_tokens": 5000, "opt_tokens": 2000}, (1024, 1024), 2),
        (PACKED | {"max_tokens": 70, "beam_width": 16}, (70, 70), 1),
        (PACKED | {"max_tokens": 512, "several_profiles": True}, (512, None), 0),
        (PACKED | {"max_tokens": 10, "opt_tokens": 5}, (64, 5), 1),
        (PACKED | {"max_tokens": 10, "opt_tokens": 5, "fused_context_attention": False, "max_input": 100}, (100, 5), 1),
        (PACKED | {"max_sequence": 4096, "max_tokens": 16_384, "opt_tokens": 5}, (16_384, 5), 0),
        (PACKED | {"max_sequence": 4096, "max_tokens": 16_385, "opt_tokens": 5}, (16_385, 5), 1),
    ],
)
def test_a_token_budget_is_corrected_with_a_warning_each_time(keys, limits, warnings):
    *found, said = TokenBudget(**keys).limits()
    assert (tuple(found), len(said)) == (limits, warnings)


def test_a_token_budget_makes_the_profiles(tmp_path):
    padded = LoadedModel(
        spec_of(zoo.encoder(), tmp_path, tokens=TokenBudget(max_batch=4, max_sequence=9, beam_width=2))
    )
    assert padded.ranges == [{"batch": (1, 4, 8), "sequence": (1, 5, 9)}]
    budget = TokenBudget(**PACKED, max_tokens=300, several_profiles=True)
    packed = LoadedModel(spec_of(zoo.mlp("rows"), tmp_path, tokens=budget))
    assert packed.ranges == [{"rows": (1, 64, 64)}, {"rows": (64, 256, 256)}, {"rows": (256, 300, 300)}]
    assert {step.profile for step in packed.steps} == {0, 1, 2}


def test_a_profile_is_swept_with_valid_inputs(tmp_path):
    subject = LoadedModel(spec_of(zoo.encoder(), tmp_path, profiles=({"ids": [[1, 2], [2, 8], [6, 20]]},)))
    assert [(step.sample.name, step.sample.inputs["ids"].shape) for step in subject.steps] == [
        *(("smallest", (1, 2)), ("optimal", (2, 8)), ("largest", (6, 20)), ("odd", (5, 15))),
        *(("batch1", (1, 20)), ("equal-rows", (2, 8)), ("largest", (6, 20))),
    ]
    inputs = subject.steps[2].sample.inputs
    assert set(inputs["ids"].flat) == set(range(11)) and set(inputs["attention_mask"].flat) == {0, 1}
    assert inputs["attention_mask"][:, 0].all()


def test_what_cannot_be_made_up_is_asked_for(tmp_path):
    with pytest.raises(InputError, match=r"input 'shape' decides a size or an index in node 'expand0'.*--inputs"):
        validate_model(spec_of(zoo.reshaped(), tmp_path))
    assert validate_model(spec_of(zoo.reshaped(), tmp_path, inputs={"shape": Recipe(value=[3, 16])})).steps
    op = GraphBuilder("offset")
    op("Gather", np.ones(4), op("Add", op.input("i", [3], np.int64), 2), name="y")
    with pytest.raises(InputError, match="input 'i' decides"):
        validate_model(spec_of(op.model({"y": [3]}), tmp_path))
    op = GraphBuilder("logs")
    op("Log", op("Sub", op.input("x", [30]), 1.0), name="y")
    with pytest.raises(InputError, match="even in fp32, output 'y' is NaN for the generated inputs"):
        validate_model(spec_of(op.model({"y": [30]}), tmp_path))


def test_equal_rows_are_held_together_only_where_the_oracle_keeps_rows_apart(tmp_path):
    op = GraphBuilder("rows")
    x = op("MatMul", op.input("x", ["batch", 32]), zoo.weight("w", 32, 40_000), name="apart")
    op("CumSum", x, 0, name="mixed")
    subject = LoadedModel(spec_of(op.model({"apart": ["batch", 40_000], "mixed": ["batch", 40_000]}), tmp_path))
    (step,), case = [each for each in subject.steps if each.equal_rows], subject.case()
    outputs = open_engine(case.model, Precision.FP32).run(step.sample.inputs)
    for updating in (False, True):  # with every value, and with a golden's sketch
        golden = Judge(tmp_path, Precision.FP32, World(), record := Record(), updating=updating)
        golden.check_equal_rows(case, step.sample, outputs, step.equal_rows)
        assert [each["output"] for each in record.result.checks] == ["apart"] and "need not give equal 'mixed'" in str(
            record.result.notes
        )
        with pytest.raises(Mismatch, match="equal batch rows"):
            golden.check_equal_rows(
                case, step.sample, outputs | {"apart": outputs["apart"] * [[1], [1.001]]}, step.equal_rows
            )


def test_inputs_are_read_from_every_kind_of_file(tmp_path):
    values = {"a": np.arange(6.0).reshape(2, 3), "b/c": np.array([1, 2])}
    np.savez(tmp_path / "named.npz", **values)
    np.savez_compressed(tmp_path / "unnamed.npz", *values.values())
    save_json([values, values], str(tmp_path / "polygraphy.json"))
    results = RunResults()
    results.add([values], runner_name="trt")
    results.save(str(tmp_path / "results.json"))
    (tmp_path / "plain.JSON").write_text(json.dumps({name: each.tolist() for name, each in values.items()}), "utf-16")
    rows = [
        {"name": n, "dimensions": "x".join(map(str, v.shape)), "values": v.ravel().tolist()} for n, v in values.items()
    ]
    (tmp_path / "trtexec.json").write_text(json.dumps(rows))
    for folder in ("data/test_data_set_0", "data/test_data_set_1"):
        (tmp_path / folder).mkdir(parents=True)
        for index, each in enumerate(values.values()):
            onnx.save_tensor(onnx.numpy_helper.from_array(each), tmp_path / folder / f"input_{index}.pb")
    np.save(tmp_path / "a.npy", np.asfortranarray(values["a"], ">f4"))
    np.save(tmp_path / "other.npy", values["b/c"])
    sources = ["named.npz", "unnamed.npz", "polygraphy.json", "results.json", "plain.JSON", "trtexec.json", "data"]
    sets = arrays.read(
        map(CaseSpec(folder=tmp_path, model="").named, [*sources, "a.npy", "b/c=other.npy"]), list(values), "input"
    )
    assert len({each.name for each in sets}) == 10
    for each in sets:
        assert {name: array.tolist() for name, array in each.values.items()} == {
            n: v.tolist() for n, v in values.items()
        }


def test_polygraphys_torch_tensors_are_not_unpickled(tmp_path):
    save_json([{"x": torch.ones(2)}], str(tmp_path / "inputs.json"))
    with pytest.raises(InputError, match="pickled torch tensors"):
        arrays.read([("", tmp_path / "inputs.json")], ["x"], "input")


@pytest.mark.parametrize("external", [False, True])
def test_weights_that_stay_in_their_file_give_the_same_results(tmp_path, monkeypatch, external):
    op = GraphBuilder("large", opset=11)
    table = seeded.normal("table", (200, 300))
    table[0, 0] = -3e38
    op("Tanh", op("MatMul", op.input("x", [2, 200]), op.constant(table, "table")), name="y")
    model, inputs = op.model({"y": [2, 300]}), {"x": seeded.normal("x", (2, 200)) / 20}
    path = zoo.saved(onnx.ModelProto.FromString(model.SerializeToString()), tmp_path, save_as_external_data=external)
    monkeypatch.setattr("trtconform.graph.saving.IN_MEMORY_UP_TO", 1000)
    light = Case("a", path).model
    assert light.ByteSize() < 1000
    assert Case("a", light).digest == Case("a", model).digest and retype(light, "fp16").clamped == {"table": 1}
    assert np.array_equal(evaluate(light, inputs).values["y"], evaluate(model, inputs).values["y"])
    for kind in (Precision.FP32, Precision.FP16, Precision.BF16):
        ours, theirs = (open_engine(retype(each, kind).model, kind).run(inputs)["y"] for each in (light, model))
        assert ours.tobytes() == theirs.tobytes()


def test_a_model_in_fp16_keeps_its_fp32_parts(tmp_path):
    half = retype(zoo.overflowing(), "fp16", keep_fp32=["square", "mean", "root"]).model
    subject = LoadedModel(spec_of(half, tmp_path))
    assert retype(converted(subject.case(), Precision.FP16).model, "fp16").model == half
    assert {each.data_type for each in converted(subject.case(), Precision.BF16).model.graph.initializer} == {1, 7}
    inputs = subject.steps[0].sample.inputs
    more = retype(half, "fp16", keep_fp32=["y"]).model
    assert all(judge(half, inputs, open_engine(each, Precision.FP16).run(inputs)) for each in (half, more))


@pytest.mark.parametrize("kind", [Precision.FP32, Precision.FP16, Precision.BF16])
def test_a_value_that_tips_into_the_next_step_is_no_fault_and_a_wrong_scale_is(kind):
    model, x = zoo.quantized(), seeded.normal("x", (64, 64))
    x[5, 7] = 0.06 + 1e-8  # between two steps
    engine, tipped = open_engine(retype(model, kind).model, kind), x.copy()
    tipped[5, 7] = 0.0599
    assert judge(model, {"x": x}, engine.run({"x": tipped}), kind)
    assert not judge(model, {"x": x}, {"y": (engine.run({"x": x})["y"] * 1.05).astype(kind.dtype)}, kind)


def test_an_operator_without_a_float64_kernel_is_named():
    op = GraphBuilder("contrib")
    op("BiasGelu", op.input("x", [4]), np.ones(4), name="y", domain="com.microsoft")
    model = op.model({"y": [4]})
    model.opset_import.add(domain="com.microsoft", version=1)
    assert "only float32 for BiasGelu" in evaluate(model, {"x": np.ones(4)}).description


@given(st.data(), st.integers(1, 3), st.integers(1, 2))
def test_the_oracles_convolution_is_torchs(data, rank, group):
    kernel, strides, dilations, pads = (data.draw(st.tuples(*rank * [st.integers(low, 3)])) for low in (1, 1, 1, 0))
    x, w, b = (seeded.normal("c", s).astype(float) for s in ((2, 2 * group, *[7] * rank), (4, 2, *kernel), (4,)))
    assume(all((k - 1) * d < 7 for k, d in zip(kernel, dilations, strict=True)))
    function = getattr(torch.nn.functional, f"conv{rank}d")
    wanted = function(*map(torch.from_numpy, (x, w, b)), strides, pads, dilations, group)
    np.testing.assert_allclose(
        conv(x, w, b, strides=strides, pads=pads * 2, dilations=dilations, group=group)[0], wanted, atol=1e-12
    )


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER", "VALID"])
def test_and_pads_as_onnx_runtime_does(auto_pad):
    op, inputs = GraphBuilder("conv"), {"x": seeded.normal("x", (1, 2, 7, 6))}
    op(
        "Conv",
        op.input("x", [1, 2, 7, 6]),
        seeded.normal("w", (3, 2, 2, 3)),
        name="y",
        auto_pad=auto_pad,
        strides=[2, 2],
    )
    model = op.model({"y": None})
    np.testing.assert_allclose(
        evaluate(model, inputs).values["y"], open_engine(model, Precision.FP32).run(inputs)["y"], atol=1e-5
    )


@pytest.mark.parametrize("operation", OPERATIONS)
def test_unrolled_collectives_give_each_rank_its_part(operation):
    graphs, x = [], np.arange(4.0)
    for rank in range(2):
        op = GraphBuilder("rank")
        collective = Collective(
            operation, 2, "avg" if operation in REDUCING else "none", 1 if operation in ROOTED else -1
        )
        op.nodes.append(collective.node(op("Add", op.input("x", [4]), 10.0 * rank), "y"))
        graphs.append(load_graph(op.model({"y": None})))
    wanted = {
        "all_reduce": [x + 5] * 2,
        "reduce": [None, x + 5],
        "reduce_scatter": [[5, 6], [7, 8]],
        "all_gather": [[*x, *x + 10]] * 2,
        "gather": [None, [*x, *x + 10]],
        "broadcast": [x + 10] * 2,
        "scatter": [[10, 11], [12, 13]],
        "all_to_all": [[0, 1, 10, 11], [2, 3, 12, 13]],
    }[operation]
    found = {name: each.tolist() for name, each in evaluate(unroll(graphs), {"x": x}).values.items()}
    assert found == {on_rank("y", rank): list(each) for rank, each in enumerate(wanted) if each is not None}
