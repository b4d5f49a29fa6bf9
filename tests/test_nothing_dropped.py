"""What is asked for is checked or refused, every way in agrees, and no file is lost."""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import planted
import pytest
import zoo

import trtconform
from fixtures.swiglu import swiglu_case
from trtconform import Case, ContextParallel, GraphBuilder, Precision, Sample, Status, retype, seeded
from trtconform.backends.cpu.backend import open_engine
from trtconform.cli.main import main
from trtconform.errors import InputError
from trtconform.prepare.quantizing import quantized
from trtconform.runner.worker import run_here
from trtconform.tools.triage.triage import Triage

X = seeded.normal("x", (4, 32))
CASE = "model = 'model.onnx'\nprecisions = ['fp32']\n"


@pytest.fixture
def command(command, tmp_path):
    """In a folder with model.onnx, and with x.npy and y.npy, which are its inputs and right outputs."""
    zoo.saved(zoo.mlp(), tmp_path)
    np.save("x.npy", X)
    np.save("y.npy", open_engine(zoo.mlp(), Precision.FP32).run({"x": X})["y"])
    return command


def check(command, arguments):
    return command(f"check --backend cpu --no-build {arguments}")


def first_test():
    return json.loads(Path("reports/results.json").read_text())["tests"][0]


def negated(model):
    weight = model.graph.initializer[0]
    weight.CopyFrom(onnx.numpy_helper.from_array(-onnx.numpy_helper.to_array(weight), weight.name))
    return model


GIVEN = "--inputs x.npy --outputs y.npy"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        *((f"--{name} ''", "is empty") for name in ("engine", "against", "hints", "save-model", "inputs", "plugin")),
        ("--workspace ''", "size"),
        ("--cache a=b", "nothing is decoded"),
        ("--dropped-output y", "there is none"),
        ("--against model.onnx --dropped-output z", "the source's are ['y']"),
        ("--against model.onnx --dropped-output y", "the model has it"),
        ("--allow-host-code", "Give one with --engine"),
        ("--shape batch=1,2,4 --shape batch=8", "twice for 'batch'"),
        ("--skip larges", "largest"),
        ("--only fp16-1rank", "Use one of fp32-1rank"),
        *(
            (f"{GIVEN} {option}", "can have no effect")
            for option in ("--save-model saved", "--layers", "--lifecycle", "--workspace 1G")
        ),
    ],
)
def test_an_option_that_could_have_no_effect_is_refused(command, arguments, words):
    code, said = check(command, f"model.onnx --precision fp32 {arguments}")
    assert code == 2
    assert words in said


def test_a_second_value_does_not_replace_the_first(command, capsys):
    assert check(command, "model.onnx --inputs x.npy --precision fp32 --precision bf16")[0] == 0
    assert len(json.loads(Path("reports/results.json").read_text())["tests"]) == 2
    for words in ("check model.onnx --against", "check model.onnx --only", "hunt --precision", "ab a.onnx --precision"):
        flag = words.split()[-1]
        with pytest.raises(SystemExit, match="2"):
            main([*words.split(), "fp16", flag, "bf16"])
        assert f"{flag} is given twice" in capsys.readouterr().err


def test_the_results_have_the_commands_exit_code(command):
    Path("a.trtconform.toml").write_text(CASE)  # it has no goldens
    code, _ = check(command, "a.trtconform.toml")
    assert code == json.loads(Path("reports/results.json").read_text())["exit_code"] == 2


def test_triage_obeys_its_timeout(command, monkeypatch):
    timeouts = []
    monkeypatch.setattr(Triage, "run", lambda self: timeouts.append(self.timeout))
    for words in ([], ["--timeout", "900"]):
        main(["triage", "model.onnx", "--precision", "fp32", *words])
    assert timeouts == [120, 900]


def test_recipes_are_refused_where_nothing_is_generated(command):
    Path("a.toml").write_text(f"{CASE}samples = ['x.npy']\n[inputs.x]\nbetween = [0, 1]")
    code, said = check(command, "a.toml")
    assert (code, "none are generated" in said) == (2, True)


def test_outputs_cannot_be_decoded(command):
    onnx.save(planted.decoder(), "lm.onnx")
    inputs = planted.Options("fp32", False, 0, "itself", False, ()).case(planted.decoder()).samples[0].inputs
    np.savez("in", **inputs)
    np.savez("out", **open_engine(planted.decoder(), Precision.FP32).run(inputs))
    code, said = check(command, "lm.onnx --inputs in.npz --outputs out.npz --decode 2")
    assert (code, "decode can have no effect" in said) == (2, True)


def attention():
    op = GraphBuilder("attention")
    x = op.input("x", [1, "seq", 16])
    query, key, value = (op("MatMul", x, zoo.weight(name, 16, 16), name=name) for name in "qkv")
    op("MatMul", op("Softmax", op("MatMul", query, op("Transpose", key, perm=[0, 2, 1]))), value, name="y")
    return op.model({"y": [1, "seq", 16]})


def write_hints():
    tensor = {"seq_len_idx": 1, "rank": 3, "polygraphy_class": "ShardTensor"}
    collectives = {"group_size": 0, "root": -1, "nb_rank": 2, "reduce_op": "max", "groups": []}
    hints = {
        "parallelism": "CP",
        "attention_layers": [
            {"q": "q", "gather_kv": True, "gather_q": False, "polygraphy_class": "AttentionLayerHint"}
        ],
        "dist_collectives": collectives | {"polygraphy_class": "DistCollective"},
        "inputs": [{"name": "x", **tensor}],
        "outputs": [{"name": "y", **tensor}],
        **{"k_seq_len_idx": 2, "v_seq_len_idx": 1, "kv_rank": 3, "polygraphy_class": "ShardHints"},
    }
    Path("h.json").write_text(json.dumps(hints))


def test_hints_need_no_ranks_and_a_given_sample_has_to_split(command):
    onnx.save(attention(), "attention.onnx")
    write_hints()
    for name, length in {"even": 4, "odd": 5}.items():
        np.save(name, seeded.normal(name, (1, length, 16)))
    line = "attention.onnx --hints h.json --precision fp32 --inputs even.npy"
    assert check(command, f"{line} --layers")[0] == 0
    assert first_test()["ranks"] == 2
    assert first_test()["layers"]["steps"]
    code, said = check(command, f"{line} --inputs odd.npy")
    assert (code, "'given-odd' cannot be split evenly over 2 ranks" in said) == (2, True)
    assert check(command, f"{line} --ranks 1")[0] == 2


def test_run_shards_a_case_that_has_a_sharding_and_refuses_a_sample_that_does_not_split():
    assert trtconform.run(swiglu_case(), "fp32", backend="cpu").ranks == 2
    sharding = ContextParallel(inputs={"x": 1}, outputs={"y": 1}, queries=["q"], key_axis=2, value_axis=1)
    samples = [Sample(f"n{length}", {"x": seeded.normal("x", (1, length, 16))}) for length in (4, 5)]
    with pytest.raises(InputError, match="'n5' cannot be split"):
        trtconform.run(Case("attention", attention(), samples, sharding=sharding), backend="cpu")


def test_a_model_has_to_run_the_shapes_that_its_source_runs(command):
    def rectifier(*, in_pairs):
        op = GraphBuilder("rectifier")
        x = op.input("x", [1, "seq", 8])
        op("Reshape", op("Relu", op("Reshape", x, [-1, 16 if in_pairs else 8])), op("Shape", x), name="y")
        return op.model({"y": [1, "seq", 8]})

    onnx.save(rectifier(in_pairs=False), "source.onnx")
    onnx.save(rectifier(in_pairs=True), "pairs.onnx")
    line = "pairs.onnx --against source.onnx --precision fp32"
    for shapes in ("", "--shape seq=2,16,64"):
        code, said = check(command, f"{line} {shapes}")
        assert (code, "and its source can" in said) == (1, True)
    assert check(command, f"{line} --shape seq=2,16,64 --skip odd")[0] == 0
    assert check(command, "pairs.onnx --precision fp32")[0] == 0


EXITS = {
    "at the top": "import sys\ndef make(): pass\nsys.exit()",
    "in the function": "import sys\ndef make():\n    sys.exit(0)",
}


@pytest.mark.parametrize("where", EXITS)
def test_sys_exit_in_a_users_file_is_bad_input(command, where):
    name = f"exits_{where.replace(' ', '_')}.py"
    Path(name).write_text(EXITS[where])
    code, said = check(command, f"{name}:make")
    assert (code, f"{name} calls sys.exit() in line 3" in said) == (2, True)


def test_sys_exit_in_a_reference_is_bad_input():
    class Exits(planted.OwnReference):
        def oracle(self, inputs):
            sys.exit()

    with pytest.raises(InputError, match=r"calls sys\.exit"):
        run_here(Case("mlp", zoo.mlp(), [Sample("one", {"x": X})], reference=Exits()), Precision.FP32, "cpu")


def test_the_rerun_command_gives_the_same_verdict(command):
    assert command("init model.onnx --precision fp32,fp16 --inputs x.npy")[0] == 0
    zoo.saved(negated(zoo.mlp()), Path())
    code, said = check(command, "model.trtconform.toml")
    assert (code, "golden stale" in said) == (2, True)
    assert command(first_test()["rerun"].removeprefix("trtconform"))[0] == 2
    assert check(command, "model.trtconform.toml --precision fp16")[0] == 2

    assert check(command, "model.onnx --inputs x.npy --precision fp16,int8 --max-loss 0.0001")[0] == 1
    assert first_test()["outcome"] == "passed"
    assert command(first_test()["rerun"].removeprefix("trtconform"))[0] == 0


def by_every_way(command, model, outputs, precision):
    """Whether `judge`, `Expected`, `run` and `check` pass the same outputs."""
    onnx.save(model, "own.onnx")
    np.save("own.npy", outputs)
    case = Case("own", model, [Sample("one", {"x": X})], outputs=[trtconform.Precomputed({"y": outputs})])
    code = check(command, f"own.onnx --inputs x.npy --outputs own.npy --precision {precision}")[0]
    assert code in (0, 1)
    return {
        trtconform.judge(model, {"x": X}, {"y": outputs}, precision).passed,
        trtconform.Expected(model, {"x": X}, precision).judge({"y": outputs}).passed,
        run_here(case, Precision(precision), "cpu").passed,
        code == 0,
    }


def test_every_way_takes_widened_outputs_and_widens_a_half_model(command):
    half = retype(zoo.mlp(), "fp16")
    in_fp16 = open_engine(half.graph, Precision.FP16).run({"x": X})["y"].astype(np.float32)
    assert by_every_way(command, zoo.mlp(), in_fp16, "fp16") == {True}
    assert by_every_way(command, half.model, in_fp16, "fp32") == {False}


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_every_way_finds_a_dropped_quantizer(command, precision):
    def product(*, quantized):
        op = GraphBuilder("product")
        x = op.input("x", [4, 32])
        if quantized:
            scale = (op.constant(np.float32(0.04)), op.constant(np.int8(0)))
            x = op("DequantizeLinear", op("QuantizeLinear", x, *scale), *scale)
        op("MatMul", x, zoo.weight("w", 32, 64), name="y")
        return op.model({"y": [4, 64]})

    def outputs(model):
        return open_engine(retype(model, precision).graph, Precision(precision)).run({"x": X})["y"]

    model = product(quantized=True)
    assert by_every_way(command, model, outputs(model), precision) == {True}
    assert by_every_way(command, model, outputs(product(quantized=False)), precision) == {False}
    assert by_every_way(command, model, -outputs(model), precision) == {False}


@pytest.mark.parametrize("named", ["model-fp32.onnx", "link.onnx"])
def test_saving_a_model_overwrites_nothing_that_is_read(command, named):
    zoo.saved(negated(zoo.mlp()), Path(), "model-fp32")
    Path("link.onnx").symlink_to("model-fp32.onnx")
    before = Path("model-fp32.onnx").read_bytes()
    code, said = check(command, f"model.onnx --against {named} --precision fp32 --save-model .")
    assert (code, "would overwrite" in said) == (2, True)
    assert Path("model-fp32.onnx").read_bytes() == before


def test_saving_a_model_does_not_overwrite_the_file_of_its_weights(tmp_path):
    path = tmp_path / "mlp.onnx"
    onnx.save(zoo.mlp(), path, save_as_external_data=True, location="mlp-fp16.onnx.data", size_threshold=0)
    case = Case("mlp", path, [Sample("one", {"x": X})], save_model=tmp_path)
    with pytest.raises(InputError, match="would overwrite"):
        run_here(case, Precision.FP16, "cpu")
    assert [run_here(case, Precision.FP32, "cpu").status for _ in range(2)] == [Status.PASSED] * 2


def test_two_case_files_do_not_overwrite_each_others_goldens(project):
    zoo.saved(zoo.mlp(), project.folder)
    for name, most in {"a": 4, "b": 16}.items():
        project.write(f"{name}.trtconform.toml", f"{CASE}[[profiles]]\nbatch = [1, 2, {most}]")
    run = project.pytest("b.trtconform.toml", "--update-golden")
    assert run.code != 0
    assert "would overwrite each other's goldens" in run.output
    assert not (project.folder / "golden").exists()

    project.write("b.trtconform.toml", f"name = 'b'\n{CASE}[[profiles]]\nbatch = [1, 2, 16]")
    project.write("c.trtconform.toml", f"{CASE}[builder]\noptimization_level = 0\n[[profiles]]\nbatch = [1, 2, 4]")
    assert project.pytest("-k", "test_outputs", "--update-golden").code == 0
    assert project.pytest("-k", "test_outputs").code == 0


def test_a_run_that_checks_nothing_does_not_pass(project):
    zoo.saved(zoo.mlp(), project.folder)
    project.write("a.trtconform.toml", f"{CASE}goldens = false")
    project.write("test_plain.py", "def test_plain(): pass")
    run = project.pytest("--precision=bf16")
    assert run.code == run.results["exit_code"] == 3
    assert "checked nothing" in run.output.splitlines()[-1]
    assert project.pytest("test_plain.py").code == 0


BY_HAND = """
    import numpy as np, pytest
    from trtconform import Case, Sample

    SAMPLE = Sample("one", {"x": np.load("x.npy")}, needs_golden=False)
    OPTIONS = {"plain": {}, "layers": {"layers": True}, "lost": {"against": "source.onnx"}}

    @pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
    def test_by_hand(options, build_engine, golden):
        case = Case("mlp", "model.onnx", [SAMPLE], **options)
        golden.check(case, SAMPLE, build_engine(case).run(SAMPLE.inputs))

    def test_whole(run_case):
        assert run_case(Case("mlp", "model.onnx", [SAMPLE], layers=True)).layers.passed
"""


def test_golden_check_does_not_pass_what_it_has_not_judged(project):
    zoo.saved(zoo.mlp(), project.folder)
    source = zoo.mlp()
    source.graph.output.append(onnx.helper.make_tensor_value_info(source.graph.node[0].output[0], 1, None))
    zoo.saved(source, project.folder, "source")
    np.save(project.folder / "x.npy", X)
    project.write("test_own.py", BY_HAND)
    run = project.pytest("--precision=fp16", "--backend=cpu")
    assert [name for name, outcome in run.outcomes.items() if outcome == "passed"] == [
        "test_by_hand[fp16-plain]",
        "test_whole[fp16]",
    ]
    assert "run_case fixture" in run.test("[fp16-layers]")["error"]["text"]
    assert "has lost the output" in run.test("[fp16-lost]")["error"]["text"]


def test_quantizing_makes_no_temporary_files_that_a_signal_could_leave(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))  # so making one raises
    case = quantized(Case("mlp", zoo.mlp(), [Sample("given", {"x": X})]), Precision.INT8)
    assert "QuantizeLinear" in {node.op_type for node in case.graph.graph}
