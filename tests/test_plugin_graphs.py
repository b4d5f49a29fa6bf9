"""Graphs with plugins, and graphs of the network API: how they are typed, cut, built and judged."""

import codecs
import copy
import dataclasses

import numpy as np
import onnx
import pytest

from fixtures.normalization import normalization_case
from fixtures.plugins.flash.case import flash_case
from fixtures.plugins.scatter.case import SCATTER_ADD, example_case, seeded_case
from fixtures.plugins.scatter.own import own_case
from trtconform import Case, GraphBuilder, Network, Plugin, Precision, Sample, judge, retype
from trtconform.backends import machine
from trtconform.backends.cpu.backend import open_engine
from trtconform.errors import BuildError, InputError
from trtconform.graph import partition, walk
from trtconform.graph.loading import load_graph
from trtconform.graph.types import element_types
from trtconform.runner.builders import plan_for

in_engine = pytest.mark.skipif(
    (machine.tensorrt_version() or "1.6").startswith("1.6"), reason="needs a TensorRT that builds plugins"
)


def build(case, precision=Precision.FP16, **options):
    from trtconform.backends.tensorrt.builder import TensorRTBuilder

    return plan_for(TensorRTBuilder(**options), case, precision)


def altered(case, change):
    model = copy.deepcopy(case.model)
    change(model.graph)
    return model


def floor_division(graph):
    (at,) = [index for index, node in enumerate(graph.node) if node.name == "means"]
    graph.node[at].output[0] = "exact"
    graph.node.insert(at + 1, onnx.helper.make_node("Floor", ["exact"], ["means"]))


def softmax_over_nodes(graph):
    graph.node[-1].attribute[0].i = 0


@pytest.mark.parametrize("kind", [Precision.FP32, Precision.FP16, Precision.BF16])
def test_a_floor_division_hides_in_the_example_and_shows_in_every_seeded_graph(kind):
    def passes(case, sample, change):
        case.register_plugins()
        outputs = open_engine(retype(altered(case, change), kind).model, kind).run(sample.inputs)
        return judge(case.model, sample.inputs, outputs, kind).passed

    assert passes(example_case(), example_case().samples[0], floor_division)
    assert not passes(example_case(), example_case().samples[0], softmax_over_nodes)
    assert not any(passes(seeded_case(), sample, floor_division) for sample in seeded_case().samples[:3])


def test_type_id_follows_the_precision():
    for kind, number in (("fp32", 0), ("fp16", 1), ("bf16", 7)):
        assert walk.attributes(retype(flash_case(64, False).model, kind).graph.graph[0])["type_id"] == number
    kept = retype(flash_case(64, False).model, "fp16", keep_fp32=["attention"]).graph
    assert [walk.attributes(node).get("type_id") for node in kept.graph if node.name == "attention"] == [0]


def lookup_case():
    """A plugin whose first input is an integer, with two float outputs inside the graph."""
    plugin = Plugin("Lookup", reference=lambda ids, table: (table[ids], -table[ids] / 3))
    op = GraphBuilder("lookup")
    op.nodes.append(plugin.node([op.input("ids", [3], np.int64), op.constant(np.arange(5) / 7)], ["a", "b"]))
    op("Add", "a", "b", name="y")
    model = op.model({"y": [3]})
    model.graph.value_info.extend(onnx.helper.make_tensor_value_info(name, 1, None) for name in "ab")
    return Case("lookup", model, [Sample("one", {"ids": np.array([4, 0, 2])})], plugins=[plugin])


def test_declared_outputs_of_a_plugin_are_retyped_and_rounded():
    case = lookup_case()
    case.register_plugins()
    typed = retype(case.model, "bf16").model
    assert [dtype for value, dtype in element_types(load_graph(typed)).items() if value.name in "aby"] == [
        onnx.TensorProto.BFLOAT16
    ] * 3
    outputs = open_engine(typed, Precision.BF16).run(case.samples[0].inputs)
    assert outputs["y"].astype(float).tolist() == [0.37890625, 0, 0.189453125]
    assert judge(case.model, case.samples[0].inputs, outputs, "bf16", plugins=case.plugins)


def test_a_missing_or_wrong_reference_is_named():
    op = GraphBuilder("unknown")
    op("Mystery", op.input("x", [2]), name="y")
    x = {"x": np.ones(2, np.float32)}
    with pytest.raises(BuildError, match=r"no reference function for a plugin Mystery version 1.*ScatterAdd"):
        judge(op.model({"y": [2]}), x, {}, plugins=[SCATTER_ADD])
    for reference, words in (
        (lambda x: (x, x), "gives 2 outputs, and its node has 1"),
        (lambda x: None, "Return an array"),
        (lambda x: x.astype(int), "gives output 0 as int64"),
        (lambda: 0, "raised TypeError"),
    ):
        with pytest.raises(InputError, match=words):
            judge(op.model({"y": [2]}), x, {}, plugins=[Plugin("Mystery", reference=reference)])


def test_shapes_are_computed_again_after_a_cut():
    op = GraphBuilder("reshaping")
    x = op("Relu", op.input("x", ["n", 4]))
    shape = op("Concat", op("Shape", x, end=1), [2, 2], axis=0)
    op("Reshape", op("Mystery", op("Reshape", x, shape)), shape, name="y")
    before, node, after = partition.partition(
        load_graph(op.model({"y": None})), lambda each: each.op_type == "Mystery"
    ).stages
    assert {each.name for each in after.graph.inputs} == {node.outputs[0].name, x}
    assert [each.op_type for each in after.graph] == ["Shape", "Concat", "Reshape"]
    assert {each.name for each in before.graph.outputs} == {x, node.inputs[0].name}


@pytest.mark.builder
@in_engine
def test_tensorrt_builds_the_plugin_into_the_engine_and_asks_for_its_alias(monkeypatch, tmp_path):
    from fixtures.plugins.scatter.plugin import ScatterAdd
    from trtconform._util.cache import Cache

    asked, answer = [], ScatterAdd.get_aliased_input
    monkeypatch.setattr(ScatterAdd, "get_aliased_input", lambda self, at: asked.append(at) or answer(self, at))
    built = build(seeded_case(), cache=Cache(tmp_path))
    assert built.record.plugins == {"ScatterAdd": "inside the engine"} and set(asked) == {0, 1}
    assert b"ScatterAdd" in bytes(built.plan.data)


@pytest.mark.builder
def test_a_cut_graph_has_real_plans_on_both_sides():
    from trtconform.backends.tensorrt.partitioned_plan import PartitionedPlan

    built = build(seeded_case(), cut_at_plugins=True)
    before, plugin, after = PartitionedPlan.unpack(built.plan.data).steps
    assert built.record.plugins == {"ScatterAdd": "between engines"} and built.record.plan == "ScatterAdd-fp16"
    assert before.plan.nbytes > 1000 and after.plan.nbytes > 1000
    assert (plugin.aliased, plugin.workspace) == ([0, -1], 4 * 4099 * 5)
    assert [(each.type, each.span.max) for each in plugin.slots[0]] == [
        *(("HALF", (4099, 5)), ("HALF", (1_000_003, 5)), ("INT64", (1_000_003,))),
        *(("HALF", (4099, 5)), ("INT64", (4099, 1))),
    ]


@pytest.mark.builder
@pytest.mark.parametrize("cut", [True, pytest.param(False, marks=in_engine)])
def test_bad_fields_fail_the_build(cut, capfd):
    def head_size_48(graph):
        next(each for each in graph.node[0].attribute if each.name == "head_size").i = 48

    case = dataclasses.replace(flash_case(64, False), source=altered(flash_case(64, False), head_size_48))
    with pytest.raises(Exception, match=r"parser refused|returned no plugin"):
        build(case, cut_at_plugins=cut)
    assert "Give a head_size in (64, 128)" in capfd.readouterr().err


def test_the_flash_profile_and_plan_names(project):
    (span, *_) = flash_case(128, False).profiles[0].values()
    assert (span.min, span.opt, span.max) == ((1, 3, 1, 128), (2, 3, 128, 128), (3, 3, 256, 128))
    project.copy_suites()
    run = project.pytest("suites/plugins", "-k", "head64-causal and not contract", "--precision=bf16", "--save-plans=p")
    saved = [path.name.partition(".")[0] for path in (project.folder / "p").glob("*")]
    assert run.code == 0 and saved == ["TritonFlashAttention-head64-causal-bf16"] * bool(machine.tensorrt_module())
    how = run.test("test_flash_attention[head64-causal-bf16-1rank]")["builds"][0]["plugins"]["TritonFlashAttention"]
    assert (how == "by its reference function") == (not machine.gpus()) and f"ran {how}" in run.output


@pytest.mark.builder
def test_a_scope_sets_the_precision_of_its_layers():
    from trtconform.backends.tensorrt.parsing import source_of
    from trtconform.target.building import Draft
    from trtconform.target.recipe import Recipe

    case = normalization_case()
    case.register_plugins()
    draft = Draft(Recipe("bf16"))
    with source_of(retype(case.model, "bf16").graph, Precision.BF16) as source:
        draft.require_filled(source)
    layers = [(layer.type.name, layer.get_output(0).dtype.name) for layer in draft.network]
    assert [each for each in layers if each[0] not in ("CAST", "CONSTANT")] == [
        ("MATRIX_MULTIPLY", "BF16"),
        *((kind, "FLOAT") for kind in ("ELEMENTWISE", "REDUCE", "UNARY", "ELEMENTWISE")),
        ("IDENTITY", "BF16"),
    ]


@pytest.mark.builder
def test_a_network_needs_a_reference_and_tensors():
    ports = {"inputs": {"x": [2]}, "outputs": {"y": [2]}}
    with pytest.raises(InputError, match="has no reference"):
        Network("Relu", define=print, **ports)
    with pytest.raises(BuildError, match=r"returned \['IIdentityLayer'\]. Take a layer's tensor"):
        build(Case("layer", Network("Relu", define=lambda net, x: net.add_identity(x), reference=abs, **ports)))


RING = "[[0,1],[1,2],[2,0]]"


@pytest.mark.parametrize(
    ("features", "edges", "words"),
    [
        ("[1,2,3]", None, "belong together"),
        ("[1,2,3", RING, "--node-features: this is not a table"),
        ("[[1,2],[3]]", RING, "not a table"),
        ('["a"]', RING, "not a table"),
        ("[]", RING, r"has shape \(0, 1\)"),
        ("[1,NaN,3]", RING, "node 1 has a value that is not finite"),
        ("[1,2,1e39]", RING, "node 2 has a value that is not finite"),
        ("[1,2,3]", "[[0,1,2]]", r"--edges has shape \(1, 3\)"),
        ("[1,2,3]", "[[0,1],[1,3]]", r"edge 1 is \[1, 3\], and the nodes are the whole numbers from 0 to 2"),
        ("[1,2,3]", "[[-1,1]]", r"edge 0 is \[-1, 1\]"),
        ("[1,2,3]", "[[0.5,1]]", r"edge 0 is \[0.5, 1\]"),
        ("[1,2,3]", "[[0,1],[1,0]]", "node 2 has no incoming edge"),
        ("nowhere.npy", RING, "--node-features: cannot read nowhere.npy"),
    ],
)
def test_bad_features_and_edges_are_refused_by_name(features, edges, words):
    with pytest.raises(InputError, match=words):
        own_case(features, edges)


def test_own_data_is_read_as_people_save_it(tmp_path):
    files = {
        "a.csv": codecs.BOM_UTF8 + b'source,target\r\n"0","1"\r\n1,2\r\n2,0\r\n\r\n',
        "b.txt": "# ring\n0\t1\n1\t2\n2\t0".encode("utf-16"),
        "c.JSON": RING.encode(),
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    with (tmp_path / "d.NPY").open("wb") as file:
        np.save(file, np.array([[0, 1], [1, 2], [2, 0]], ">u2"))
    for path in tmp_path.iterdir():
        assert own_case("[1,2,3]", str(path)).samples[0].inputs["edges"].tolist() == [[0, 1], [1, 2], [2, 0]]


def test_own_data_runs_from_the_command_line(project):
    project.copy_suites()
    arguments = (
        "suites/plugins",
        "-k",
        "own and not builds",
        "--precision=fp16",
        "--node-features",
        "[[1,2],[3,5],[4,7]]",
    )
    assert project.pytest(*arguments, "--edges", RING).outcomes == {"test_graph_network[own-fp16-1rank]": "passed"}
    refused = project.pytest(*arguments, "--edges", "[[0,1]]")
    assert refused.code == 4 and "node 0 has no incoming edge" in refused.output


def test_no_cell_of_a_table_is_dropped_or_split(tmp_path):
    (tmp_path / "german.csv").write_text("1,5;2,5\n3,5;4,5\n5,5;6,5\n")
    assert own_case(str(tmp_path / "german.csv"), RING).samples[0].inputs["features"][0].tolist() == [1.5, 2.5]
    for name, text in {"error": "#DIV/0!,1\n1,2\n3,4\n5,6", "empty": "1,,2\n,3,4\n5,6,"}.items():
        (tmp_path / name).write_text(text)
        with pytest.raises(InputError, match="not a table of numbers"):
            own_case(str(tmp_path / name), RING)
