"""The one runner, and that every way into it comes to the same verdict."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import zoo

import trtconform
from fixtures.swiglu import swiglu_case
from trtconform import Case, GraphBuilder, Plugin, Precision, Sample, Status, Step, Tolerance, seeded
from trtconform.backends import choice, machine
from trtconform.backends.cpu.backend import open_engine
from trtconform.cli.main import main
from trtconform.errors import InputError
from trtconform.model.result import BUILD_ONLY
from trtconform.model.samples import Precomputed
from trtconform.reporting import digest
from trtconform.reporting.results import make_entry
from trtconform.runner.run import Runner
from trtconform.runner.worker import run_here
from trtconform.tools.triage.triage import Triage

X = seeded.normal("x", (4, 32))


def sample(name="one", x=X):
    return Sample(name, {"x": x}, needs_golden=False)


def undefined():
    op = GraphBuilder("undefined")
    op("Log", op("Neg", op("Exp", op.input("x", [4, 32]))), name="y")
    return op.model({"y": [4, 32]})


def empty():
    op = GraphBuilder("empty")
    op("Slice", op.input("x", [4, 32]), [0], [0], [0], name="y")
    return op.model({"y": [0, 32]})


CASES = {
    "sound": (zoo.mlp(4), None, Status.PASSED),
    "inexact": (zoo.mlp(4), 1e-6, Status.WRONG_VALUES),
    "overflowing": (zoo.overflowing(), None, Status.WRONG_VALUES),
    "undefined": (undefined(), None, Status.NOT_JUDGED),
    "empty": (empty(), None, Status.NOT_JUDGED),
}
"""Each with its model, a relative tolerance, and the verdict in fp16."""

BY_FIXTURES = """
    import numpy as np, pytest
    from trtconform import Case, Sample, Tolerance

    def case_of(name):
        tolerances = {"y": Tolerance(rtol=1e-6)} if name == "inexact" else {}
        samples = [Sample("one", {"x": np.load("x.npy")}, needs_golden=False)]
        return Case(name, f"{name}.onnx", samples, tolerances=tolerances)

    CASES = pytest.mark.parametrize("case", map(case_of, %r), ids=lambda case: case.name)

    @CASES
    def test_fixtures(case, build_engine, golden):
        golden.check(case, case.samples[0], build_engine(case).run(case.samples[0].inputs))
"""
BY_CONFORMS = """
    @pytest.mark.parametrize("case", map(case_of, %r), ids=lambda case: case.name)
    def test_conforms(case, conforms):
        conforms(case)
"""


def test_every_way_in_gives_the_same_verdicts(project, monkeypatch):
    folder = project.folder
    monkeypatch.chdir(folder)
    np.save("x.npy", X)
    for name, (model, rtol, _) in CASES.items():
        zoo.saved(model, folder, name)
        text = f"model = '{name}.onnx'\nsamples = 'x.npy'\ngoldens = false\nprecisions = 'fp16'\n"
        project.write(f"{name}.trtconform.toml", text + (f"[tolerances.y]\nrtol = {rtol}" if rtol else ""))
    project.write("test_own.py", BY_FIXTURES % list(CASES) + (BY_CONFORMS % list(CASES) if machine.gpus() else ""))
    run = project.pytest("--precision=fp16", "-k", "not latency and not builds")
    assert "_callers.py" not in run.output
    assert ">       golden.check(case" in run.output
    tests = run.results["tests"]

    with Runner(choice.resolve("auto")) as runner:
        for name, (model, rtol, status) in CASES.items():
            tolerances = {"y": Tolerance(rtol=rtol)} if rtol else {}
            case = Case(name, model, [sample()], tolerances=tolerances)
            outputs = open_engine(trtconform.retype(model, "fp16").graph, Precision.FP16).run({"x": X})
            verdicts = {
                "runner": runner.run(case, Precision.FP16).status,
                "judge": trtconform.judge(model, {"x": X}, outputs, "fp16", tolerances=tolerances).result,
                "outputs": run_here(case.replace(outputs=[Precomputed(outputs)]), Precision.FP16, "cpu").status,
            }
            for test in (test for test in tests if name in test["id"] and "conforms" not in test["id"]):
                verdicts[test["id"]] = test["error"]["failure"] if test["error"] else test["outcome"]
                if test["outcome"] == "error":  # its case file is refused, as by `check`
                    assert "InputError" in test["message"]
                    verdicts[test["id"]] = Status.NOT_JUDGED
            assert len(verdicts) == 5
            assert verdicts == dict.fromkeys(verdicts, status)

            passes = status == Status.PASSED
            for test in (test for test in tests if name in test["id"] and "conforms" in test["id"]):
                assert (test["outcome"] == "passed") == passes
            codes = {Status.PASSED: 0, Status.WRONG_VALUES: 1, Status.NOT_JUDGED: 2}
            assert main(["check", f"{name}.trtconform.toml", "--no-build"]) == codes[status]
            code = main(["ab", *[f"{name}.trtconform.toml"] * 2, "--threshold=99%", "--seconds=0"])
            assert code == codes[status] or (passes and code == 3)  # on a busy machine the times may not say
            if not passes:
                assert Triage(case, Precision.FP16, "cpu", folder, seconds=0).run() is not None


def test_a_worker_is_started_before_the_heavy_imports_and_builds_without_torch():
    code = "import sys, trtconform.cli.main, trtconform.cli.head_start; assert 'numpy' not in sys.modules"
    if not choice.why_no_builder():
        code += "; import trtconform.backends.tensorrt.backend, trtconform.runner.worker"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules"], check=True)


def test_run_takes_a_path_and_imports_no_pytest(tmp_path):
    code = "import sys, trtconform; print(trtconform.run(sys.argv[1], 'BF16')); assert 'pytest' not in sys.modules"
    said = subprocess.check_output([sys.executable, "-c", code, zoo.saved(zoo.mlp(), tmp_path)], text=True)
    assert "model in bf16 on 1 rank" in said
    assert ": passed" in said
    assert "largest error" in said


def test_check_keeps_the_ids_of_the_case_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)
    assert main(["check", str(zoo.saved(zoo.mlp(), tmp_path)), "--precision=fp16", "--inputs=x.npy", "--no-build"]) == 0
    (test,) = json.loads((tmp_path / "reports/results.json").read_text())["tests"]
    assert test["id"] == "model.trtconform.toml::test_outputs[fp16-1rank]"
    assert any("not dynamic" in note and "(batch is 4)" in note for note in test["notes"])


@pytest.mark.parametrize("command", ["check", "init"])
def test_an_output_that_is_always_empty_is_refused(tmp_path, monkeypatch, capsys, command):
    monkeypatch.chdir(tmp_path)
    assert main([command, str(zoo.saved(empty(), tmp_path))]) == 2
    assert "output 'y' is empty for every sample" in capsys.readouterr().err
    assert not (tmp_path / "golden").exists()


def test_two_checks_in_one_folder_keep_their_own_verdicts(project):
    zoo.saved(zoo.mlp(), project.folder)
    right = open_engine(zoo.mlp(), Precision.FP32).run({"x": X})["y"]
    for name, values in {"x": X, "right": right, "zeros": 0 * right}.items():
        np.save(project.folder / name, values)
    check = [sys.executable, "-m", "trtconform", "check", "model.onnx", "--inputs=x.npy"]
    both = [subprocess.Popen([*check, f"--outputs={name}.npy"], cwd=project.folder) for name in ("zeros", "right")]
    assert [process.wait(120) for process in both] == [1, 0]


def test_an_output_that_is_empty_in_one_sample_is_judged_by_the_others():
    case = Case("mlp", zoo.mlp(), [sample("none", X[:0]), sample()])
    result = run_here(case, Precision.FP16, "cpu")
    assert result.passed
    assert [check.judged for check in result.checks if check.output] == [False, True]


def test_a_wrong_step_hides_no_later_one():
    op = GraphBuilder("two")
    op("Neg", op("Relu", op.input("x", [4, 32]), name="a"), name="b")
    right = {"a": np.maximum(X, 0), "b": -np.maximum(X, 0)}
    outputs = [Precomputed(right | {"a": X}), Precomputed(right), Precomputed(right | {"b": X * np.nan})]
    case = Case("two", op.model({"a": [4, 32], "b": [4, 32]}), [*map(sample, "pqr")], outputs=outputs)
    result = run_here(case, Precision.FP32, "cpu")
    assert [(check.sample, check.output) for check in result.checks if not check.passed] == [("p", "a"), ("r", "b")]
    assert "on r: output 'b' has NaN" in result.message


def test_a_pass_under_a_tolerance_has_its_measured_error():
    case = Case("mlp", zoo.mlp(), [sample()], tolerances={"y": Tolerance(atol=0.1)})
    check, _ = run_here(case, Precision.FP16, "cpu").checks
    assert check.passed
    assert 1e-4 < check.error < 1e-3


def test_all_zero_expected_values_get_a_note():
    result = run_here(Case("mlp", zoo.mlp(), [sample(x=0 * X)]), Precision.FP32, "cpu")
    assert result.passed
    assert "the expected 'y' is all zero in every sample" in str(result)


def test_ranks_are_sharded_or_said_to_be_copies():
    with Runner(choice.resolve("auto")) as runner:
        sharded = runner.run(swiglu_case(), Precision.FP16, ranks=2)
        copies = runner.run(Case("mlp", zoo.mlp(), [sample()]), Precision.FP16, ranks=2)
    assert sharded.passed
    assert {check.rank for check in sharded.checks} == {0, 1}
    assert [build.copy for build in (*sharded.builds, *copies.builds)] == [False, False, True, True]
    assert "each had a copy of the whole graph" in str(copies)
    (row,) = digest.grid([make_entry("test", "passed", None, 0, copies.as_json())])[1:]
    assert row[-1].startswith("ok as copies")


def test_a_crash_is_a_result_and_that_of_the_oracle_is_not_the_engines():
    def case_with(reference):
        plugin = Plugin("Fragile", reference=reference)
        op = GraphBuilder("fragile")
        op.nodes.append(plugin.node([op.input("x", [4, 32])], ["y"]))
        return Case("fragile", op.model({"y": [4, 32]}), [sample()], plugins=[plugin])

    with Runner("cpu") as runner:
        in_the_engine = runner.run(case_with(lambda x: os.abort()), Precision.FP32)
        case = case_with(lambda x: os.abort()).replace(outputs=[Precomputed({"y": X})])
        in_the_oracle = runner.run(case, Precision.FP32)
    assert (in_the_engine.status, in_the_oracle.status) == (Status.CRASHED, Status.NOT_JUDGED)
    assert "SIGABRT" in in_the_engine.message


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"case": 3}, "Give a Case"),
        ({"ranks": 0}, "ranks is 0"),
        ({"timeout": "long"}, "timeout is 'long'"),
        ({"backend": "cuda"}, "unknown backend"),
        ({"case": Case("bare", zoo.mlp())}, "has no samples"),
    ],
)
def test_bad_arguments_are_refused(arguments, words):
    with pytest.raises(InputError, match=words):
        trtconform.run(**{"case": Case("mlp", zoo.mlp(), steps=[Step(sample())])} | arguments)


@pytest.mark.builder
def test_a_worker_takes_the_same_plugin_twice():
    plugin = Plugin("Ramp", creator="rule_breakers:CreatorOfCorrect", reference=lambda x: x)
    op = GraphBuilder("ramp")
    op.nodes.append(plugin.node([op.input("x", [2, 3, 4, 8])], ["y"]))
    case = Case("ramp", op.model({"y": [2, 3, 4, 8]}), plugins=[plugin])
    with Runner(BUILD_ONLY) as runner:
        assert [runner.run(case, Precision.FP32).status for _ in range(2)] == [Status.BUILT] * 2


SHARDED = """
    from fixtures.swiglu import swiglu_case

    def test_own(conforms):
        conforms(swiglu_case())
"""


@pytest.mark.builder
def test_conforms_shards_its_case(project):
    project.copy_suites()
    project.write("suites/test_own.py", SHARDED)
    run = project.pytest("suites/test_own.py", "--precision=fp16", "--ranks=1,2")
    assert run.outcomes == {"test_own[fp16]": "passed"}
    assert run.test("test_own[fp16]")["ranks"] == 2
