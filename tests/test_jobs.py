"""Run there, judge here. Real TensorRTs made the recordings (`stored_jobs.py`), and faults are planted in copies."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import stored_jobs
import zoo

from trtconform import seeded
from trtconform.backends import machine
from trtconform.backends.tensorrt.types import all_from_target, all_to_target
from trtconform.target import archive
from trtconform.target.job import Job, digest_of


def job(recordings, name="cnn"):
    return stored_jobs.copied(name, recordings, Path("job"))


def results():
    return json.loads(Path("reports/results.json").read_text())


def rewrite(run, change=lambda entries: None, **header):
    path = Path(f"job/recordings/{run}.zip")
    recording = archive.Archive(path)
    entries = [recording[index] for index in range(len(recording))]
    change(entries)
    archive.write(path, recording.header | header, entries)


def scale(tensors, name, gain):
    values = all_from_target(tensors)[name]
    tensors.update(all_to_target({name: (values.astype(np.float32) * gain).astype(values.dtype)}))


def repack(change):
    """The job as if it had been packed otherwise, and had given the same recordings."""
    manifest = json.loads(Path("job/job.json").read_text())
    change(manifest)
    manifest["files"] = {name: digest_of(Path("job", name)) for name in manifest["files"]}
    Path("job/job.json").write_text(json.dumps(manifest))
    for path in Path("job/recordings").glob("*.zip"):
        rewrite(path.stem, job=Job(Path("job")).digest)


@pytest.mark.parametrize(
    ("recordings", "tensorrt", "code", "outcomes"),
    [
        ("tensorrt8", "TensorRT 8.5.3.1", 3, ["passed", "passed", "failed", "passed"]),
        ("rtx", "TensorRT-RTX 1.6.1.120", 1, ["passed", "passed", "passed", "failed"]),
    ],
)
def test_real_recordings_are_judged(command, recordings, tensorrt, code, outcomes):
    """TensorRT 8.5 has no bf16, and TensorRT-RTX 1.6.1 builds no int8 convolution."""
    job(recordings)
    exit_code, said = command("check job")
    tests = results()["tests"]
    assert (exit_code, [test["outcome"] for test in tests]) == (code, outcomes), said
    assert f"{tensorrt} on 1 × NVIDIA H100" in said
    assert "has no bf16" in said or "could not build the graph" in said
    assert "3 right, 100% of the graph" in said
    assert 0 < tests[0]["timing"]["median"] < 1e-3
    assert tensorrt in Path("reports/report.html").read_text()
    history = command("history")[1]
    assert f"{tensorrt} on 1 x NVIDIA H100" in history and "latency" in history


def test_a_default_precision_that_the_device_lacks_is_skipped(command):
    job("tensorrt8")
    repack(lambda manifest: [run.update(optional=True) for run in manifest["runs"]])
    code, said = command("check job")
    assert (code, results()["tests"][2]["outcome"]) == (0, "skipped"), said


def test_a_recorded_decoder_is_judged_token_by_token(command):
    job("rtx", "decoder")
    code, said = command("check job")
    assert code == 0 and "10 right" in said and "tokens/s" in said, said
    rewrite("fp16", lambda entries: scale(entries[-3]["outputs"], "logits", 1.05))
    code, said = command("check job")
    assert code == 1 and "'logits'" in said, said


@pytest.mark.parametrize(
    ("recordings", "run", "gain"),
    [
        ("tensorrt8", "fp32", 1.001),
        ("tensorrt8", "fp16", 1.01),
        ("tensorrt8", "int8", 1.05),
        ("rtx", "fp32", 1.001),
        ("rtx", "fp16", 1.01),
        ("rtx", "bf16", 1.05),
    ],
)
def test_a_fault_in_the_last_sample_fails(command, recordings, run, gain):
    job(recordings)
    rewrite(run, lambda entries: scale(entries[-2]["outputs"], "y", gain))
    code, said = command(f"check job --only {run}-1rank")
    assert code == 1 and "given-b" in said, said


@pytest.mark.parametrize("run", ["fp32", "fp16"])
def test_an_engine_with_other_weights_than_its_model_fails_at_that_kernel(command, run):
    job("tensorrt8")
    onnx.save(zoo.cnn(1.05), "job/model.onnx")
    repack(lambda manifest: None)
    code, said = command(f"check job --only {run}-1rank")
    assert code == 1 and "conv2" in said and "conv1" not in said.partition("note:")[0], said


def test_a_wrong_kernel_that_only_the_debug_engine_has_is_not_held_against_the_engine(command):
    job("tensorrt8")
    rewrite("fp16", lambda entries: [scale(entry["trace"]["tensors"], "relu1", 1.1) for entry in entries[1:-1]])
    code, said = command("check job --only fp16-1rank")
    assert code == 0 and "the debug engine is wrong in conv1 + relu1" in said, said


def test_a_wrong_kernel_that_the_engine_has_too_fails_though_the_outputs_are_right(command):
    job("tensorrt8")
    rewrite("fp32", lambda entries: scale(entries[1]["trace"]["tensors"], "relu1", 1.1))
    code, said = command("check job --only fp32-1rank")
    assert code == 1 and "conv1" in said, said


def cut_off(path):
    path.write_bytes(path.read_bytes()[:-200])


def ended_early(entries):
    del entries[2]


def ended_as_passed(entries):
    entries[1:] = [entries[-1] | {"error": ["RunError", "passed", "fine"]}]


DAMAGE = {
    "missing": (lambda: Path("job/recordings/fp32.zip").unlink(), 3, "run.py"),
    "empty": (lambda: Path("job/recordings/fp32.zip").write_bytes(b""), 2, "damaged"),
    "cut off": (lambda: cut_off(Path("job/recordings/fp32.zip")), 2, "damaged"),
    "another run": (lambda: shutil.copy("job/recordings/int8.zip", "job/recordings/fp32.zip"), 2, "another job or run"),
    "another job": (lambda: rewrite("fp32", job="0" * 64), 2, "another job or run"),
    "later format": (lambda: rewrite("fp32", format=2), 2, "Upgrade"),
    "no first call": (lambda: rewrite("fp32", lambda entries: entries.pop(1)), 2, "a call is missing"),
    "no last call": (lambda: rewrite("fp32", ended_early), 3, "not judged"),
    "no end": (lambda: rewrite("fp32", lambda entries: entries.pop()), 3, "not judged"),
    "no entries": (lambda: rewrite("fp32", list.clear), 3, "not judged"),
    "no outputs": (lambda: rewrite("fp32", lambda entries: entries[1]["outputs"].clear()), 2, "damaged"),
    "ended as passed": (lambda: rewrite("fp32", ended_as_passed), 2, "damaged"),
    "other model": (lambda: onnx.save(zoo.cnn(1.05), "job/model.onnx"), 2, "not as it was packed"),
    "no inputs": (lambda: Path("job/inputs.zip").unlink(), 2, "is missing"),
    "manifest cut off": (lambda: cut_off(Path("job/job.json")), 2, "damaged"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_recording_that_is_not_whole_or_not_this_jobs_is_no_pass(command, damage):
    job("tensorrt8")
    assert command("check job --only fp32-1rank")[0] == 0
    inflict, expected, words = DAMAGE[damage]
    inflict()
    code, said = command("check job --only fp32-1rank")
    assert code == expected and words in said, said
    assert command("accept")[0] == 2


def test_a_job_whose_graph_this_release_would_convert_otherwise_is_refused(command):
    job("rtx")
    shutil.copy("job/bf16-strong.onnx", "job/fp16-strong.onnx")
    repack(lambda manifest: None)
    code, said = command("check job --only fp16-1rank")
    assert code == 2 and "Judge it with that release" in said, said


def test_recordings_of_two_tensorrts_are_not_one_run(command):
    job("tensorrt8")
    shutil.copy(stored_jobs.FOLDER / "cnn/rtx/bf16.zip", "job/recordings")
    code, said = command("check job")
    assert code == 2 and "several setups" in said, said


def test_judging_executes_nothing_of_the_job(command):
    job("tensorrt8")
    marking = "open('executed', 'w')\n"
    for path in [*Path("job").rglob("*.py"), Path("job/conftest.py"), Path("job/plugin.py")]:
        path.write_text(marking)
    repack(lambda manifest: manifest.update(plugins=[["load_file", "plugin.py", ""]]))
    assert command("check job --only fp32-1rank")[0] == 0
    assert not list(Path().rglob("executed"))


@pytest.mark.parametrize("option", ["--precision fp16", "--no-layers", "--against m.onnx", "--max-loss 1", "--triage"])
def test_an_option_that_the_job_has_fixed_is_refused(command, option):
    job("tensorrt8")
    code, said = command(f"check job {option}")
    assert code == 2 and "judged as it was packed" in said, said


def test_a_job_is_pinned_and_gated(command):
    job("rtx", "decoder")
    assert command("check job")[0] == 0
    code, said = command("accept")
    assert code == 0 and "h100" in said.lower(), said
    code, said = command("gate reports/baselines reports/results.json")
    assert code == 0 and "1 benchmark" in said, said

    def slow_down(entries):
        entries[1]["timing"]["seconds"] = [2 * seconds for seconds in entries[1]["timing"]["seconds"]]

    rewrite("fp16", slow_down)
    assert command("check job")[0] == 0
    code, said = command("gate reports/baselines reports/results.json")
    assert code == 1 and "+100" in said, said


@pytest.fixture
def model(command):
    zoo.saved(zoo.cnn(), Path())
    np.save("x", seeded.normal("x", (2, 3, 12, 12)))


def test_a_job_that_has_not_run_is_not_judged(command, model):
    code, said = command("pack model.onnx --out job")
    assert code == 0 and "python3 job/run.py" in said, said
    Path("job").rename("moved")
    Path("model.onnx").unlink()
    code, said = command("check moved")
    assert (code, said.count("Run `python3 moved/run.py`")) == (3, 3), said
    assert bytes(Path.cwd()) not in b"".join(path.read_bytes() for path in Path("moved").glob("*.*"))


def test_packing_replaces_only_a_job_and_only_when_told(command, model):
    job("tensorrt8")
    Path("mine").mkdir()
    Path("mine/notes.txt").write_text("keep")
    for options, words in [("job", "Pass --force"), ("mine --force", "neither a new folder"), ("''", "neither")]:
        code, said = command(f"pack model.onnx --out {options}")
        assert code == 2 and words in said, said
    assert command("pack model.onnx --out job --force --keep-fp32 nothing")[0] == 2
    assert Path("job/recordings/fp32.zip").exists() and Path("mine/notes.txt").exists()
    assert command("pack model.onnx --out job --force --precision fp16")[0] == 0
    assert not Path("job/recordings").exists() and not list(Path().glob(".partial*"))


@pytest.mark.parametrize("given", ["x.npy", "sub/x.npy"])
def test_packing_does_not_replace_a_job_that_holds_other_files(command, model, given):
    job(None)
    Path("job", given).parent.mkdir(exist_ok=True)
    shutil.copy("x.npy", Path("job", given))
    code, said = command(f"pack model.onnx --inputs job/{given} --out job --force")
    assert code == 2 and Path("job", given).exists(), said


def test_a_job_takes_no_ranks(command, model):
    code, said = command("pack model.onnx --ranks 2 --out job")
    assert code == 2 and not Path("job").exists(), said


@pytest.mark.fresh
@pytest.mark.builder
@pytest.mark.skipif(bool(machine.gpus()), reason="has a GPU")
def test_a_run_that_breaks_off_leaves_no_earlier_recording_in_its_place(command):
    job("rtx")
    done = subprocess.run([sys.executable, "job/run.py", "--only", "FP16"], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and "no NVIDIA GPU" in done.stderr, done.stderr
    assert command("check job --only fp16-1rank")[0] == 3
    assert Path("job/recordings/fp16.previous").exists()
