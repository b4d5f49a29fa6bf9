"""A team's data: where it comes from, how it streams, and the verdicts that it gives."""

import dataclasses
import json
import shutil
import weakref
from pathlib import Path

import numpy as np
import onnx
import pytest
import stored_jobs
import zoo

import trtconform
from trtconform import Case, Cause, Dataset, GraphBuilder, Precision, Status, Subject, pipeline, seeded
from trtconform.backends.cpu.backend import CpuBackend
from trtconform.execute.executing import execute
from trtconform.graph.loading import load_graph
from trtconform.graph.signature import Signature
from trtconform.judging.streaming import costs
from trtconform.model.recording import ExampleRun, StreamEnded
from trtconform.prepare.preparing import prepare
from trtconform.processes.world import World
from trtconform.reporting import before_after, dataset_views
from trtconform.runner.worker import run_here
from trtconform.target import archive
from trtconform.target.job import Job

LOADERS = """
import numpy as np
import zoo
from trtconform import seeded

def load(count=50, scale=1):
    for number in range(count):
        x = seeded.normal(f"x{number}", (8, 32), scale)
        yield {"x": x}, (np.maximum(x @ zoo.weight("first", 32, 48), 0) @ zoo.weight("second", 48, 24)).argmax(1)

def few(): return load(3)
def faint(): return load(10, 0.02)
def empty(): return []
def one_dict(): return {"x": np.zeros((8, 32))}
def breaks():
    yield from load(5)
    raise OSError("disk is gone")
def misshapen():
    yield from load(5)
    yield {"x": np.zeros((8, 31))}
def exits(): raise SystemExit
def best(prediction, label): return prediction.argmax(1) == label
def same(outputs): return outputs["y"]
"""
CHECK = "check model.onnx --no-build"


@pytest.fixture(autouse=True)
def model(command):
    zoo.saved(zoo.mlp(8), Path())
    Path("data.py").write_text(
        LOADERS.replace("import zoo", f"import sys; sys.path.append({str(Path(zoo.__file__).parent)!r}); import zoo")
    )


def results():
    return json.loads(Path("reports/results.json").read_text())["tests"]


def batches(count=12, rows=lambda number: 8):
    return lambda: ({"x": seeded.normal(f"x{number}", (rows(number), 32))} for number in range(count))


def names_in(dataset, model=None):
    ports = Signature.of(load_graph(model or zoo.mlp())).inputs
    return [(example.name, example.label) for example in dataset.examples(ports)]


def test_files_come_in_their_natural_order_with_their_labels():
    Path("set").mkdir()
    for name in ("10.npy", "9.NPY", "._9.npy", "README.txt"):
        with Path("set", name).open("wb") as file:
            np.save(file, np.ones((1, 32), ">f8"))
    np.savez("set/11.npz", x=np.ones((1, 32)), label=3)
    assert names_in(Dataset("set")) == [("set/9", None), ("set/10", None), ("set/11", 3)]
    assert (
        names_in(Dataset("set/1*")) == names_in(Dataset(["set/10.npy", "set/11.npz"])) == names_in(Dataset("set"))[1:]
    )


@pytest.mark.parametrize("given", ["set", "'set/*.npy'", "set/0.npy set/1.npy set/2.npy set/3.npy", "x=set"])
def test_a_folder_a_glob_and_several_files_stream(command, given):
    Path("set").mkdir()
    for number, inputs in enumerate(batches(4)()):
        np.save(f"set/{number}", inputs["x"])
    code, said = command(f"{CHECK} --precision fp16 --inputs {given}")
    assert code == 0 and "ran on 4 samples of set" in said, said


def test_the_model_may_still_follow_its_inputs(command):
    np.save("x", np.ones((8, 32)))
    assert command("check --inputs x.npy model.onnx --precision fp32 --no-build")[0] == 0


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--inputs pictures", "has pictures, and no arrays. Only you know how to resize"),
        ("--inputs pictures/cat/a.PNG", "is a picture. Only you know"),
        ("--inputs 'none/*.npy'", "has no .npy"),
        ("--inputs data.py", "is no function"),
        ("--inputs data.py:empty", "yielded nothing"),
        ("--inputs data.py:one_dict", "returned a dict"),
        ("--inputs data.py:breaks", "the loader breaks raised OSError: disk is gone"),
        ("--inputs data.py:misshapen", "misshapen/5: input 'x' has shape (8, 31)"),
        ("--inputs data.py:exits", "calls sys.exit()"),
        ("--metric top1", "a metric needs a dataset"),
        ("--inputs data.py:few --max-drop 0.1", "and there is none"),
        ("--inputs data.py:few --metric top1 --max-drop -1", "from 0 up"),
        ("--inputs data.py:few --metric top1 --max-drop top5=0.1", "for one of ['top1']"),
        ("--inputs data.py:few --metric top1 --metric TOP1", "there twice"),
        ("--inputs data.py:few --calibration data.py:few", "calibration is for int8 and fp8"),
    ],
)
def test_bad_data_gets_one_message(command, options, words):
    Path("pictures/cat").mkdir(parents=True)
    Path("pictures/cat/a.PNG").write_bytes(b"\x89PNG")
    code, said = command(f"{CHECK} --precision fp32 {options}")
    assert code == 2 and words in said, said


def test_only_a_few_samples_are_in_memory_at_a_time():
    alive = weakref.WeakValueDictionary()
    most = []

    def watch(entry):
        if isinstance(entry, ExampleRun):
            alive.update({(entry.name, side): own for side, own in enumerate((entry.inputs["x"], entry.outputs["y"]))})
            most.append(len(alive))

    case = Case("mlp", zoo.mlp(), batches(300), metrics="top1", max_drop=0.05)
    assert run_here(case, Precision.FP16, "cpu", pipeline.Options(on_entry=watch)).passed
    assert len(most) == 300 and max(most) <= 10


def test_the_profile_spans_all_samples_and_its_ends_are_judged_in_full():
    case = Case("mlp", zoo.mlp(), batches(20, lambda number: {7: 1, 13: 9}.get(number, 4)))
    result = trtconform.run(case, "fp16", backend="cpu")
    assert result.passed and result.checklist[0].profiles == ({"x": ((1, 32), (9, 32))},)
    assert [name[-2:] for name in result.checklist[1].samples] == ["/0", "/1", "/7", "13"]


def with_a_fault(change, precision=Precision.FP16, **options):
    prepared = prepare(Case("mlp", zoo.mlp(8), batches(), **options), precision, World())

    def planted(entry):
        if not (isinstance(entry, ExampleRun) and entry.name.endswith("/9")):
            return entry
        y = entry.outputs["y"].copy()
        change(y)
        return dataclasses.replace(entry, outputs={"y": y})

    return pipeline.judge_recording(
        prepared, map(planted, execute(prepared, CpuBackend(), World())), "tensorrt", World()
    )


FAULTS = {
    "a gain of 1%": lambda y: np.multiply(y, 1.01, out=y),
    "one value": lambda y: np.add.at(y, (3, 3), 0.03),
    "NaN": lambda y: y.put(5, np.nan),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_one_sample_of_many_fails(fault):
    result = with_a_fault(FAULTS[fault])
    assert (result.status, result.cause) == (Status.WRONG_VALUES, Cause.TENSORRT), str(result)
    assert "/9" in result.message


def test_the_worst_samples_are_judged_kernel_by_kernel():
    result = with_a_fault(lambda y: None, layers=True)
    worst = [check for check in result.checks if check.subject == Subject.DATASET and check.step]
    assert result.passed and {check.against for check in worst} == {"oracle", "inputs of each kernel"}


def test_a_stream_that_breaks_off_is_no_pass():
    prepared = prepare(Case("mlp", zoo.mlp(8), batches(), metrics="top1", max_drop=1.0), Precision.FP32, World())
    entries = [entry for entry in execute(prepared, CpuBackend(), World()) if not isinstance(entry, StreamEnded)]
    assert pipeline.judge_recording(prepared, entries, "cpu", World()).status == Status.NOT_JUDGED


def test_an_overflow_in_a_late_sample_is_named_and_auto_cures_it(command):
    onnx.save(zoo.normalized(), "model.onnx")
    Path("set").mkdir()
    for number in range(6):
        np.save(f"set/{number}", seeded.normal("x", (8, 64), 400 if number == 4 else 1))
    code, said = command(f"{CHECK} --precision fp16 --inputs set")
    assert code == 1 and "overflows" in said and "set/4" in said and "TensorRT is not at fault" in said, said
    code, said = command("triage model.onnx --precision fp16 --inputs set")
    assert code == 1 and "squares" in said, said
    code, said = command(f"{CHECK} --precision fp16 --inputs set --keep-fp32 auto")
    assert code == 0, said


def test_with_a_metric_one_delicate_sample_is_a_note_and_without_one_a_failure():
    op = GraphBuilder("delicate")
    op("Sub", op("Add", op.input("x", [8, 32]), 30.0), 30.0, name="y")

    def load():
        yield from batches(30)()
        yield {"x": seeded.normal("faint", (8, 32), 0.1) * np.float32([[3]] + [[0.3]] * 7)}

    case = Case("delicate", op.model({"y": [8, 32]}), load)
    assert run_here(case, Precision.FP16, "cpu").cause == Cause.PRECISION
    result = run_here(case.replace(metrics="cosine"), Precision.FP16, "cpu")
    assert result.passed and "on load/30: the model loses too much accuracy" in str(result)


def test_a_model_that_leaves_its_source_only_in_a_late_sample_fails():
    def clipped(most):
        op = GraphBuilder("clipped")
        op("Min", op.input("x", [8, 32]), most, name="y")
        return op.model({"y": [8, 32]})

    def load():
        yield from batches(4)()
        yield {"x": np.full((8, 32), 7, np.float32)}

    result = run_here(Case("clipped", clipped(6.0), load, against=clipped(9.0)), Precision.FP32, "cpu")
    assert result.cause == Cause.CONVERSION and "load/4" in result.message


def test_a_badly_calibrated_model_fails_on_its_metric(command):
    line = f"{CHECK} --inputs data.py:load --metric top1 --max-drop 0.08 --precision fp16,int8 --no-layers"
    code, said = command(line)
    assert code == 0 and "float model  1.0000" in said, said
    code, said = command(f"{line} --calibration data.py:faint")
    assert code == 1 and "int8: top1 is 0." in said and "cause: the quantization" in said, said
    assert "calibrated on faint" in said and "FAILED -0." in said
    assert [test["outcome"] for test in results()] == ["passed", "failed"]
    assert "The samples that changed most" in Path("reports/report.html").read_text()
    assert " | FAILED -0." in Path("reports/summary.md").read_text()
    assert command("report reports/results.json")[0] == 0


def test_too_few_samples_are_inconclusive(command):
    code, said = command(
        f"{CHECK} --inputs data.py:few --metric data.py:best --postprocess data.py:same --precision fp32"
    )
    assert code == 3 and "does not tell whether it loses more than 0.01" in said, said


def test_a_case_file_streams_under_pytest_with_no_goldens(command, project):
    code, said = command("init model.onnx --inputs data.py:load --metric top1 --max-drop top1=0.02 --precision fp16")
    assert code == 0, said
    run = project.pytest("--update-golden", "--benchmark-disable", "-k", "not builds")
    assert run.code == 0 and "ran on 50 samples of load" in run.output
    assert run.test("test_outputs[fp16-1rank]")["metrics"][0]["max_drop"] == 0.02
    assert not Path("golden").exists() and run.test("test_latency[fp16-1rank]")["dataset"] is None


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--inputs data.py:load --metric top1 --max-drop 0.5", None),
        ("--inputs data.py:load --metric top1 --max-drop 0.6", "lets top1 drop by 0.6"),
        ("--inputs data.py:load", "no longer checks: metric 'top1'"),
        ("--inputs data.py:few --metric top1 --max-drop 0.5", "runs 3 samples of its dataset, and the baseline 50"),
        ("--inputs data.py:load --metric top1 --max-drop 0.5 retrained", "has a worse top1"),
    ],
)
def test_the_gate_holds_metrics_to_the_baseline(command, options, words):
    assert command(f"{CHECK} --precision fp16 --inputs data.py:load --metric top1 --max-drop 0.5")[0] == 0
    assert command("accept")[0] == 0
    if "retrained" in options:
        model = zoo.mlp(8)
        weights = zoo.weight("first", 32, 48) + 0.2 * zoo.weight("other", 32, 48)
        model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(weights, model.graph.initializer[0].name))
        onnx.save(model, "model.onnx")
    assert command(f"{CHECK} --precision fp16 {options.removesuffix('retrained')}")[0] == 0
    code, said = command("gate reports/baselines reports/results.json")
    assert code == bool(words) and (words or "gate: passed") in said, said
    if "retrained" in options:
        pinned = json.loads(next(Path("reports/baselines").iterdir()).read_text())["tests"]
        rows = before_after.accuracy(list(zip(pinned, results(), strict=True)))
        old, new = (tests[0]["metrics"][0]["score"] for tests in (pinned, results()))
        assert before_after.table({"accuracy": rows})[1][-1] == f"top1 {old:.4f} → {new:.4f}"


def test_layers_that_fell_back_are_named_where_int8_is_no_faster():
    def streamed(precision):
        recording = archive.Archive(stored_jobs.FOLDER / f"cnn/tensorrt8/{precision}.zip")
        end = StreamEnded(recording[1]["timing"], recording[0]["layers"])
        dataset = {"name": "set", "samples": 2, "fell_back": (), "reformats": (), **costs(end, Precision(precision))}
        return {"workload": "cnn", "precision": precision, "dataset": dataset}

    *_, line = dataset_views.lines([streamed("fp32"), streamed("int8")])
    assert line.startswith("cnn in int8 is no faster than in fp32: it has 3 layers not in int8 ('conv2 + sum + relu2'")


def test_a_job_carries_its_dataset_and_is_scored_where_it_is_judged(command):
    """TensorRT 8.5.3 has recorded the model's outputs for these two inputs."""
    shutil.copy(stored_jobs.FOLDER / "cnn/model.onnx", "cnn.onnx")
    Path("set").mkdir()
    for name in "ab":
        np.savez(f"set/{name}", x=seeded.normal(name, (2, 3, 12, 12)), label=np.ones((2, 576)))
    line = "pack cnn.onnx --inputs set --metric cosine --postprocess data.py:same --precision fp16 --weakly-typed"
    assert command(f"{line} --out job")[0] == 0
    recording = archive.Archive(stored_jobs.FOLDER / "cnn/tensorrt8/fp16.zip")
    started, first, second, ended = (recording[index] for index in range(4))
    again = [{"entry": "call", "index": 2 + own["index"], "outputs": own["outputs"]} for own in (first, second)]

    def judged(*entries):
        header = recording.header | {"job": Job(Path("job")).digest}
        archive.write(Path("job/recordings/fp16.zip"), header, [started, first, second, *entries, ended])
        return command("check job --postprocess data.py:same")

    code, said = judged(*again)
    assert code == 0 and "ran on 2 samples of set" in said and "µs" in said and "MiB" in said, said
    assert 0 < results()[0]["metrics"][0]["score"] < 1 and results()[0]["metrics"][0]["labelled"]
    assert judged(again[0])[0] == 3
    assert judged(again[0], again[1] | {"outputs": first["outputs"]})[0] == 1
    assert "nothing in a job is executed" in command("check job")[1]
