"""``trtconform check`` and ``init``, and case files under pytest."""

import json
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import zoo

from fixtures.attention.case import attention_case
from trtconform import Case, GraphBuilder, Precision, retype, seeded
from trtconform.backends import machine
from trtconform.backends.cpu.backend import open_engine
from trtconform.cli.main import main
from trtconform.parallel.shard import run_sharder
from trtconform.runner.builders import plan_for

TRTCONFORM = [sys.executable, "-m", "trtconform"]


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        code, (out, err) = main(list(map(str, arguments))), capsys.readouterr()
        return code, out + "".join(line for line in err.splitlines(True) if not line.startswith("["))

    return run


def test_a_model_is_checked_in_all_three_precisions(command, tmp_path):
    code, said = command("check", zoo.saved(zoo.encoder(), tmp_path / "my models"))
    assert code == 0 and [line.split()[:3] for line in said.splitlines() if line[:4] in ("fp32", "fp16", "bf16")] == [
        [kind, "1", "passed"] for kind in ("fp32", "fp16", "bf16")
    ]
    assert ("says nothing of TensorRT's numbers" in said) == (not machine.gpus())
    checks = json.loads((tmp_path / "reports/results.json").read_text())["tests"][0]["checks"]
    assert {each["output"] for each in checks if each["subject"] == "output"} == {"pooled", "lengths", "threes"} and (
        tmp_path / "reports/junit.xml"
    ).exists()


def test_an_overflow_fails_and_triage_names_what_mends_it(command, tmp_path):
    model = zoo.saved(zoo.overflowing(), tmp_path)
    code, said = command("check", model, "--precision", "FP16", "--triage", "--no-build")
    assert code == 1 and "node 'square'" in said and "the fault is in the precision" in said
    assert 'keep_fp32 = ["square", "mean", "root"]' in said and "with this, every sample passes" in said
    keep = [f"--keep-fp32={name}" for name in ("square", "mean", "root")]
    assert command("check", model, "--precision", "fp16", "--no-build", *keep)[0] == 0


def test_a_graph_that_fp32_cannot_hold_is_not_told_to_use_fp32(command):
    op = GraphBuilder("phase")
    op("Sin", op("Mul", op.input("x", [64]), 1234567.0), name="y")
    onnx.save(op.model({"y": [64]}), "phase.onnx")
    code, said = command("check", "phase.onnx", "--precision", "fp32", "--no-build")
    assert code == 1 and "node 'y' (Sin)" in said and "no precision is wider" in said


@pytest.mark.skipif(machine.tensorrt_module() != "tensorrt_rtx", reason="needs TensorRT-RTX, which has no NonZero")
def test_a_refusal_in_every_precision_is_said_once(command):
    op = GraphBuilder("places")
    op("NonZero", op.input("x", [8]), name="y")
    onnx.save(op.model({"y": [1, "n"]}, {"y": np.int64}), "places.onnx")
    code, said = command("check", "places.onnx", "--backend", "cpu")
    assert code == 1 and said.count("parser refused") == 1 and "--keep-fp32" not in said
    assert "End the graph before that node" in said


def test_outputs_made_elsewhere_are_judged_in_the_type_that_they_come_in(command, tmp_path):
    model, x = zoo.saved(zoo.mlp(), tmp_path), seeded.normal("x", (5, 32))
    np.save("x.npy", x)
    half = open_engine(retype(zoo.mlp(), "fp16").model, Precision.FP16).run({"x": x})["y"]
    np.save("widened.npy", half.astype(np.float32))
    np.savez("wrong.npz", y=half * np.float16(1.02))
    printed = [float(f"{each:.6g}") for each in open_engine(zoo.mlp(), Precision.FP32).run({"x": x})["y"].flat]
    (tmp_path / "trtexec.json").write_text(json.dumps([{"name": "y", "dimensions": "5x24", "values": printed}]))
    start = ("check", model, "--inputs", "x.npy", "--outputs")
    assert command(*start, "widened.npy", "--precision", "fp16")[0] == 0
    assert command(*start, "trtexec.json")[0] == 0
    code, said = command(*start, "wrong.npz")
    assert code == 1 and "where rounding explains" in said and "made elsewhere" in said and "says nothing" not in said


def attention_files(folder, *, gather=True):
    from polygraphy.tools import multi_device as md

    sharding = attention_case().sharding
    hints = md.ShardHints(
        "CP",
        [md.AttentionLayerHint(name, gather_kv=gather, gather_q=False) for name in sharding.queries],
        md.DistCollective(nb_rank=8, reduce_scatter_reduce_op="max"),
        *([md.ShardTensor(name, 0, 3)] for name in ("input", "output")),
        *(sharding.key_axis, sharding.value_axis, sharding.kv_dims),
    )
    hints.save(str(folder / "hints.json"))
    return zoo.saved(attention_case().model, folder), hints


SHAPES = ("--shape", "input=2x2x128,8x2x128,16x2x128", "--precision", "bf16", "--no-build")


def test_a_model_is_sharded_by_its_hints_or_taken_as_sharded(command, tmp_path):
    model, hints = attention_files(tmp_path)
    code, said = command("check", model, "--ranks", "2", *SHAPES)
    assert code == 0 and "bf16       2      passed" in said
    hints.dist_collectives.nb_rank = 2
    sharded = zoo.saved(run_sharder(attention_case().model, hints)[0], tmp_path, "sharded")
    code, said = command("check", sharded, *SHAPES)
    assert code == 0 and "bf16       2      passed" in said and "came sharded" in said
    assert command("check", sharded, "--ranks", "4") == (
        2,
        f"trtconform: {sharded} is sharded for 2 ranks, not 4. Use 2.\n",
    )


def test_triage_blames_hints_that_leave_out_the_gather(command, tmp_path):
    model, _ = attention_files(tmp_path, gather=False)
    code, said = command("triage", model, "--ranks", "2", *SHAPES[:-1])
    assert code == 1 and "bf16: the fault is in the sharding" in said


def test_init_makes_a_pytest_case_with_goldens_and_a_benchmark(project):
    zoo.saved(zoo.mlp(), project.folder / "models", "mlp")
    init = [*TRTCONFORM, "init", "models/mlp.onnx", "--shape", "batch=1,4,9", "--precision", "fp16,tf32"]
    assert project.run(init).code == 0 and "exists" in project.run(init).output
    path = project.folder / "models/mlp.trtconform.toml"
    assert 'model = "mlp.onnx"' in path.read_text() and "batch = [1, 4, 9]" in path.read_text()
    run = project.pytest("--benchmark-max-time=0.01", "-k", "not builds")
    assert run.outcomes == {
        f"test_{name}[{kind}-1rank]": "passed" for name in ("outputs", "latency") for kind in ("fp16", "tf32")
    }
    assert run.test("test_latency[fp16-1rank]")["timing"]["median"] > 0 and "on the spot" not in run.output

    zoo.saved(zoo.mlp("rows"), project.folder / "models", "other")
    (project.folder / "models/mlp.onnx").write_bytes(zoo.mlp().SerializeToString().replace(b"Relu", b"Tanh"))
    project.write("typo.trtconform.toml", "model = 'models/other.onnx'\nkeep_fp23 = []")
    run = project.pytest("-k", "outputs and fp16", "--continue-on-collection-errors")
    assert "golden stale: the graph changed" in run.output and "Did you mean 'keep_fp32'?" in run.output


def test_a_case_file_sets_plugins_tolerances_inputs_and_the_builder(project):
    from projects import CHECKOUT

    from fixtures.plugins.scatter.case import example_case

    zoo.saved(example_case().model, project.folder, "network")
    np.savez(project.folder / "ring.npz", features=[[1.0], [2.5]], edges=[[0, 1], [1, 0]])
    project.write(
        "mine.py",
        f"import sys\nsys.path.append({str(CHECKOUT)!r})\nfrom fixtures.plugins.scatter.case import SCATTER_ADD",
    )
    common = "model = 'network.onnx'\nplugins = 'mine.py'\nsamples = 'ring.npz'\ngoldens = false\nprecisions = 'bf16'\n"
    project.write(
        "loose.trtconform.toml", f"{common}[builder]\noptimization_level = 1\nflags = ['disable_timing_cache']"
    )
    project.write("tight.trtconform.toml", f"{common}[builder]\nflags = ['NO_SUCH']\n[tolerances.classes]\nrtol = 1e-6")
    run = project.pytest("-k", "not latency")
    assert [each["outcome"] for each in run.results["tests"]] == ["passed", "passed", "failed", "failed"]
    assert "has no builder flag 'NO_SUCH'" in run.output and (machine.gpus() or "outside rtol=1e-06" in run.output)


def test_shapes_may_come_from_an_input_or_from_the_data(command, tmp_path):
    for rows in (3, 8):
        np.savez(f"rows{rows}.npz", x=seeded.normal("x", (1, 16)), shape=[rows, 16])
    arguments = ("--inputs", "rows3.npz", "--inputs", "rows8.npz", "--precision", "fp16")
    assert command("check", zoo.saved(zoo.reshaped(), tmp_path), *arguments)[0] == 0
    assert (
        command("check", zoo.saved(zoo.selecting(), tmp_path), "--backend", "cpu", "--no-build", "--precision=bf16")[0]
        == 0
    )


@pytest.mark.gpu
def test_quantized_and_fp16_models_pass_in_tensorrt(command, tmp_path):
    assert command("check", zoo.saved(zoo.quantized(), tmp_path))[0] == 0
    assert command("check", zoo.saved(retype(zoo.mlp(), "fp16").model, tmp_path))[0] == 0


@pytest.mark.gpu
def test_a_plan_built_elsewhere_is_run_over_its_own_profile(command, tmp_path):
    from trtconform import ShapeRange
    from trtconform.backends.choice import open_builder

    case = Case("mlp", zoo.mlp(), profiles=[{"x": ShapeRange((2, 32), (3, 32), (11, 32))}])
    (tmp_path / "a.plan").write_bytes(plan_for(open_builder(), case, Precision.FP16).plan.data)
    code, said = command("check", zoo.saved(zoo.mlp(), tmp_path), "--engine", "a.plan")
    assert code == 0 and "batch 2 to 11" in said and "fp16       1      passed" in said
    (tmp_path / "model.onnx").write_bytes(zoo.mlp().SerializeToString().replace(b"Relu", b"Tanh"))
    assert command("check", "model.onnx", "--engine", "a.plan")[0] == 1
    code, said = command("check", "model.onnx", "--engine", "model.onnx")
    assert code == 2 and "cannot load" in said


def external(folder, location="model.data"):
    path = zoo.saved(zoo.mlp(), folder, "external", save_as_external_data=True, location="model.data")
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = location
    path.write_bytes(model.SerializeToString())
    return path


@pytest.fixture
def bad_files(tmp_path):
    whole = zoo.saved(zoo.mlp(), tmp_path).read_bytes()
    zoo.saved(zoo.encoder(), tmp_path, "encoder")
    files = {
        "empty.onnx": b"",
        "half.onnx": whole[: len(whole) // 2],
        "text.onnx": b"hello, world\n",
        "lfs.onnx": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n",
        "pickle.npy": pickle.dumps(np.ones((1, 32))),
        "broken.json": b'[{"x": ',
        "junk.pb": b"\x08\x02\x10\x01J\x03abc",
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    external(tmp_path / "gone").with_name("model.data").unlink()
    external(tmp_path / "short").with_name("model.data").write_bytes(b"abc")
    external(tmp_path / "up", "../model.onnx")
    external(tmp_path / "absolute", str(tmp_path / "model.onnx"))
    external(tmp_path / "linked", "link").with_name("link").symlink_to(tmp_path / "model.onnx")
    np.savez(tmp_path / "name.npz", z=np.ones((1, 32)))
    np.savez(tmp_path / "objects.npz", x=np.array([{}]))
    np.savez(tmp_path / "index.npz", ids=[[99]], attention_mask=[[1]], flag=True)
    np.savez(tmp_path / "fraction.npz", ids=[[0.5]], attention_mask=[[1]], flag=True)
    np.save(tmp_path / "shape.npy", np.ones((1, 31)))
    np.save(tmp_path / "words.npy", np.array([["a"] * 32]))
    np.save(tmp_path / "x.npy", np.ones((1, 32)))
    op = GraphBuilder("outer")
    x = op.input("x", ["n", 1])
    op("ReduceSum", op("Mul", x, op("Transpose", x)), name="y")
    zoo.saved(op.model({"y": [1, 1]}), tmp_path, "outer")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("missing.onnx", "cannot read"),
        (".", "is a folder, and has no job.json"),
        ("empty.onnx", "is empty"),
        ("half.onnx", "truncated"),
        ("text.onnx", "not an ONNX model"),
        ("lfs.onnx", "Git LFS pointer"),
        ("gone/external.onnx", "there is no"),
        ("short/external.onnx", "is truncated"),
        ("up/external.onnx", "point outside its folder"),
        ("absolute/external.onnx", "point outside its folder"),
        ("linked/external.onnx", "point outside its folder"),
        ("model.onnx --inputs name.npz", "the inputs given are ['z'], but the graph takes ['x']"),
        ("model.onnx --inputs shape.npy", "has shape (1, 31)"),
        ("model.onnx --inputs words.npy", "Save real numbers"),
        ("model.onnx --inputs pickle.npy", "is a pickle"),
        ("model.onnx --inputs objects.npz", "pickled objects"),
        ("model.onnx --inputs broken.json", "truncated"),
        ("model.onnx --inputs junk.pb", "not a whole ONNX tensor"),
        ("encoder.onnx --inputs x.npy", "Write NAME="),
        ("encoder.onnx --inputs index.npz", "node 'gather0' (Gather): indices element out of data bounds"),
        ("encoder.onnx --inputs fraction.npz", "its type, int64, cannot hold"),
        ("model.onnx --shape batch=99999999999", "GiB of memory"),
        ("outer.onnx --shape n=3000000", "GiB of memory"),
        ("model.onnx --shape bach=2", "Did you mean 'batch'?"),
        ("model.onnx --shape batch=3,2,1", "min <= opt <= max"),
        ("model.onnx --shape x=2x31", "but its shape is ['batch', 32]"),
        ("model.onnx --shape batch", "cannot be read"),
        ("model.onnx --precision fp64", "unknown precision"),
        ("model.onnx --keep-fp32 nothing", "no node is named"),
        ("model.onnx --ranks 2", "Give --shard tensor or context"),
        ("model.onnx --ranks 2 --hints broken.json", "is not JSON"),
        ("model.onnx --outputs x.npy", "need the inputs that made them"),
        ("model.onnx --inputs x.npy --outputs name.npz", "the outputs given are ['z']"),
        ("model.onnx --engine x.npy --backend cpu", "only on the tensorrt backend"),
    ],
)
def test_bad_input_gets_exit_code_2_and_one_message(command, bad_files, arguments, words):
    code, said = command("check", *arguments.split())
    assert code == 2 and words in said and said.count("\n") == 1


def test_a_case_whose_output_is_all_nan_is_not_green(project):
    op = GraphBuilder("logs")
    op("Log", op("Neg", op("Exp", op.input("x", ["n"]))), name="y")
    zoo.saved(op.model({"y": ["n"]}), project.folder)
    project.write(
        "a.trtconform.toml", "model = 'model.onnx'\ngoldens = false\nprecisions = 'fp32'\n[[profiles]]\nx = [1, 2, 3]"
    )
    run = project.pytest("-k", "outputs")
    assert run.code == 1 and "output 'y' is NaN for the generated inputs" in run.output


def test_options_go_on_top_of_a_case_file(command, tmp_path):
    zoo.saved(zoo.mlp(), tmp_path / "models")
    (tmp_path / "models/a.trtconform.toml").write_text("model = 'model.onnx'\nprecisions = 'bf16'")
    np.save(tmp_path / "x.npy", seeded.normal("x", (3, 32)))
    code, said = command("check", "models/a.trtconform.toml", "--inputs", "x=x.npy", "--no-build")
    assert code == 0 and "samples given\n" in said and "bf16       1      passed" in said


def test_a_released_case_file_passes_against_its_released_goldens(project):
    shutil.copytree(Path(__file__).with_name("released") / "case-1", project.folder / "case")
    # TensorRT-RTX 1.6 gets this model's If wrong, and the test is about the files.
    assert project.pytest("-k", "outputs", "--backend=cpu").outcomes == {"test_outputs[fp16-1rank]": "passed"}
