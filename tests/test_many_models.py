"""A project with several models: gating some, their goldens, their names, and Triton's repositories."""

import json
import shutil
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest
from runs import check, entry, run

from trtconform import GraphBuilder, seeded
from trtconform.cli.main import main
from trtconform.graph.loading import load_graph
from trtconform.graph.revision import changes, revision_of
from trtconform.reporting import digest, markdown
from trtconform.reporting.environment import describe
from trtconform.tools.gate.verdict import Thresholds, judge

QUICK = ("--backend=cpu", "--benchmark-disable")
CONFIG = """
# served in production
name: "served"
platform: "onnxruntime_onnx"
max_batch_size: 6
input [ { name: "x", data_type: TYPE_FP32, dims: [ 2, 4 ], reshape: { shape: [ 8 ] } } ]
output [ { name: "y" data_type: TYPE_FP32 dims: [ -1 ] } ]
instance_group [ { count: 2, kind: KIND_GPU, gpus: [ 0, 1 ] }, { kind: KIND_CPU } ]
dynamic_batching { preferred_batch_size: [ 2, 4 ] max_queue_delay_microseconds: 100 }
parameters { key: "mode" value: { string_value: "a" } }
version_policy: { latest { num_versions: 1 } }
"""


def save_model(path, *, seed="w", activation="Tanh", opset=18, identity=False, width=8):
    op = GraphBuilder("mlp")
    x = op.input("x", ["batch", width])
    op(activation, op("MatMul", op("Identity", x) if identity else x, seeded.normal(seed, (8, 4)) / 3), name="y")
    model = op.model({"y": ["batch", 4]})
    model.opset_import[0].version = opset
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)


@pytest.mark.parametrize(
    ("change", "model", "reading"),
    [
        ({"opset": 19}, "the opset went from 18 to 19", "it computes the same on smallest, optimal, largest"),
        ({"identity": True}, "the nodes went from 2 to 3", "it computes the same"),
        ({"seed": "v"}, "the weights changed", "the same nodes have other weights"),
        ({"activation": "Sigmoid"}, "some nodes changed", "the same weights give other outputs"),
    ],
)
def test_a_stale_golden_tells_the_kinds_of_change_apart(command, change, model, reading):
    save_model("m.onnx")
    assert command("init m.onnx --precision fp16")[0] == 0
    before = {path: path.read_bytes() for path in Path("golden").rglob("*.*")}
    save_model("m.onnx", **change)
    code, said = command("check m.trtconform.toml --backend cpu --no-build")
    assert code == 2 and f"\n  model: {model}\n" in said and f"\n  so: {reading}" in said
    assert ("outputs: 'y' did not move" if "computes the same" in reading else "× its budget") in said
    assert {path: path.read_bytes() for path in Path("golden").rglob("*.*")} == before


def test_a_source_that_did_not_move_does_not_vouch_for_a_changed_model(command):
    save_model("m.onnx")
    save_model("source.onnx")
    assert command("init m.onnx --against source.onnx")[0] == 0
    save_model("m.onnx", activation="Sigmoid")
    code, said = command("check m.trtconform.toml --backend cpu --no-build")
    assert code == 2 and "golden stale" in said and "the same" not in said


def test_a_revision_ignores_names_and_sees_a_large_weight_change():
    def revision(name, weight):
        op = GraphBuilder(name)
        op("Relu", op("MatMul", op.input(f"{name}-in", [1, 1100]), weight, name=f"{name}-inner"), name=name)
        return revision_of(load_graph(op.model({name: [1, 1000]})))

    weight = np.ones((1100, 1000), np.float32)
    assert changes(revision("a", weight), revision("b", weight)) == []
    assert changes(revision("a", weight), revision("a", 2 * weight)) == ["the weights changed"]


SUITE = """
    import pytest

    @pytest.mark.parametrize("size", [1, 2])
    def test_one(precision, size): pass

    class TestGroup:
        def test_two(self, precision): pass
"""


@pytest.fixture
def pinned(project):
    """Two modules, whose tests are pinned in fp16 and bf16."""
    names = ["test_one[{}-1]", "test_one[{}-2]", "TestGroup::test_two[{}]"]
    tests = []
    for file in ("test_a.py", "sub/test_b.py"):
        project.write(file, SUITE)
        for precision in ("fp16", "bf16"):
            facts = {"precision": precision, "workload": None, "backend": None, "checks": [], "timing": None}
            tests += [entry(**facts, id=f"{file}::{name.format(precision)}") for name in names]
    project.write("pinned.json", json.dumps(run(*tests, environment=describe("cpu"))))
    return lambda *arguments: project.pytest(*QUICK, "--baseline=pinned.json", *arguments)


@pytest.mark.parametrize(
    ("arguments", "left_out"),
    [
        (["sub", "--precision=fp16"], 9),
        (["test_a.py::test_one"], 8),
        (["--ignore=sub", "-k", "two", "-n1"], 10),
    ],
)
def test_a_deselected_test_is_not_missing(pinned, arguments, left_out):
    done = pinned(*arguments)
    assert done.code == 0 and f"not selected, so not gated: {left_out} of 12 pinned tests" in done.output


def test_a_deleted_test_is_missing_though_it_is_not_selected(project, pinned):
    (project.folder / "sub/test_b.py").unlink()
    project.write("test_a.py", SUITE.replace("[1, 2]", "[1]"))
    done = pinned("test_a.py", "-k", "two")
    missing = {finding["test"] for finding in done.results["gate"]["findings"] if "missing" in finding["text"]}
    assert done.code == 1 and len(missing) == 8 and "test_a.py::test_one[fp16-2]" in missing


def test_testpaths_select_nothing_and_only_new_tests_are_no_pass(project, pinned):
    assert pinned("--precision=fp32").code == 3
    project.write("pytest.ini", "[pytest]\ntestpaths = sub")
    assert pinned().code == 1


def test_models_in_one_project_stay_apart(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    for path in ("a/model.onnx", "b/model.onnx", "c.onnx", "d.onnx"):
        save_model(path, seed=path)
        assert main(["init", path, "--precision=fp16", "--skip=odd"]) == 0
    shutil.copytree("golden/c", "golden/gone")
    whole = project.pytest(*QUICK, "--update-golden")
    assert [row[0] for row in digest.grid(whole.results["tests"])[1:]] == ["a", "b", "c", "d"]
    assert [Path(line).name for line in whole.results["orphans"]] == ["gone: no test of this run used it"]
    assert whole.output.count("the sample 'odd' is left out") == 1 and "note: every model: " in whole.output
    (stored,) = Path("reports/history").iterdir()
    assert list(json.loads(stored.read_text())["models"]) == ["a", "b", "c", "d"]
    assert main(["accept"]) == 0
    save_model("c.onnx", seed="retrained")
    one = project.pytest(*QUICK, "c.trtconform.toml", "--update-golden", "--gate")
    assert (one.code, one.results["orphans"]) == (0, [])
    assert "**changed**: c: the weights changed" in Path("reports/summary.md").read_text()


def test_a_note_that_some_models_share_names_them():
    tests = [entry(workload=name, notes=[f"{name} came quantized"]) for name in "ab"]
    assert digest.notes([*tests, entry(workload="c", notes=["c: own", "plain"])]) == [
        "each of a, b came quantized",
        "c: own",
        "plain",
    ]


def test_the_summary_has_accuracy_before_and_after():
    now = run(entry(checks=[check(error=5e-4, headroom=0.45)]))
    text = markdown.render(now | {"gate": judge([run()], [now], Thresholds())})
    assert "| model | fp16 | 3.0e-04 → 5.0e-04 | 60% → 45% |" in text


def test_init_takes_a_triton_repository(command):
    for path in ("repo/served/2/model.onnx", "repo/served/10/model.onnx", "repo/bare/1/model.onnx/model.onnx"):
        save_model(path, seed=path, width="width" if "served" in path else 8)
    Path("repo/served/config.pbtxt").write_bytes(b"\xef\xbb\xbf" + CONFIG.replace("\n", "\r\n").encode())
    Path("repo/pipeline/1").mkdir(parents=True)
    code, said = command("init repo --precision fp16")
    assert code == 0 and "pipeline: left out" in said and Path("repo/bare/golden/bare").is_dir()
    written = tomllib.loads(Path("repo/served/served.trtconform.toml").read_text())
    assert (written["name"], written["model"]) == ("served", "10/model.onnx")
    assert written["profiles"] == [{"batch": [1, 2, 6], "width": [8, 8, 8]}]
    assert command("check repo/served/served.trtconform.toml --backend cpu --no-build")[0] == 0
    assert command("init repo")[1].count("left as it is") == 2
    assert "batch 1 to 3, width 8" in command("init repo/served --force --precision fp16 --shape batch=1,2,3")[1]


def test_a_served_input_without_a_declared_shape_gets_that_of_the_configuration(command):
    op = GraphBuilder("unranked")
    op("Relu", op.input("x", [1]), name="y")
    model = op.model({"y": [1]})
    for port in (*model.graph.input, *model.graph.output):
        port.type.tensor_type.ClearField("shape")
    Path("repo/a/1").mkdir(parents=True)
    onnx.save(model, "repo/a/1/model.onnx")
    Path("repo/a/config.pbtxt").write_text('max_batch_size: 4 input { name: "x" dims: [3, 5] }')
    assert command("init repo --precision fp16")[0] == 0
    written = tomllib.loads(Path("repo/a/a.trtconform.toml").read_text())
    assert written["profiles"] == [{"x:0": [1, 2, 4], "x:1": [3, 3, 3], "x:2": [5, 5, 5]}]


@pytest.mark.parametrize(
    ("config", "options", "words"),
    [
        ("input [ {", "", "config.pbtxt is not a model configuration"),
        ('input { name: "z" }', "", "has an input 'z', and the model has 'x'"),
        ('max_batch_size: 4 input { name: "x" dims: 9 }', "", "shapes up to [4, 9] for 'x'"),
        ("", "--shape typo=1", "no model has a dynamic axis or an input 'typo'"),
        ("", "--inputs x.npy", "--inputs is for one model"),
    ],
)
def test_a_repository_that_does_not_fit_is_refused(command, config, options, words):
    save_model("repo/a/1/model.onnx")
    Path("repo/b/1").mkdir(parents=True)
    Path("repo/a/config.pbtxt").write_text(config)
    code, said = command(f"init repo {options}")
    assert code == 2 and words in said


def test_check_names_a_served_model_and_an_earlier_baseline_still_holds(command):
    save_model("repo/served/1/model.onnx")
    Path("repo/served/config.pbtxt").touch()
    assert command("check repo/served/1/model.onnx --precision fp16 --backend cpu --no-build")[0] == 0
    results = json.loads(Path("reports/results.json").read_text())
    (test,) = results["tests"]
    assert (test["workload"], test["id"].partition("::")[0]) == ("served", "served.trtconform.toml")
    del test["revision"]
    test["id"] = test["id"].replace("served", "model")
    Path("earlier.json").write_text(json.dumps(results))
    assert command("gate earlier.json reports/results.json")[0] == 0
