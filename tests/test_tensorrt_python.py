"""``--tensorrt-python``. The other interpreter is this one, so its TensorRT is real, and builds with no GPU."""

import os
import signal
import sys
import venv

import pytest
import zoo

from trtconform import Status
from trtconform.backends import sessions
from trtconform.cli.main import main
from trtconform.errors import BuildError, RunError
from trtconform.target.recipe import Recipe
from trtconform.target.remote import Remote

pytestmark = [pytest.mark.builder, pytest.mark.fresh]


@pytest.fixture(autouse=True)
def no_other_python_afterwards(monkeypatch):
    monkeypatch.setenv(sessions.OTHER_PYTHON, "")


@pytest.fixture
def remote():
    started = Remote(sys.executable, timeout=2)
    yield started
    started.close()


def test_a_refusal_comes_back_as_it_is_and_the_next_build_works(remote):
    with pytest.raises(BuildError, match="Det") as refused:
        remote.session.build(zoo.buried_refusal().SerializeToString(), Recipe("fp32"))
    assert refused.value.failure == Status.UNSUPPORTED
    assert remote.session.refused_operators(zoo.cnn().SerializeToString()) == []


@pytest.mark.parametrize(
    ("code", "failure", "words"),
    [
        (f"os.kill(os.getpid(), {signal.SIGSEGV})", Status.CRASHED, "Segmentation fault"),
        ("time.sleep(60)", Status.TIMED_OUT, "no progress for 2 s"),
    ],
    ids=["crash", "hang"],
)
def test_a_crash_or_a_hang_there_is_a_failure_here(remote, tmp_path, code, failure, words):
    (tmp_path / "plugin.py").write_text(f"import os, time\nprint('last words', flush=True)\n{code}\n")
    with pytest.raises(RunError, match=words) as lost:
        remote.session.load_file(str(tmp_path / "plugin.py"))
    assert (lost.value.failure, remote.is_alive) == (failure, False)
    assert "last words" in str(lost.value)


def test_the_other_python_builds_and_this_one_needs_no_tensorrt(project):
    zoo.saved(zoo.mlp(), project.folder)
    for module in ("tensorrt", "tensorrt_rtx"):
        project.write(f"hidden/{module}.py", "raise ImportError('not in this Python')")
    search_path = os.pathsep.join([str(project.folder / "hidden"), os.environ.get("PYTHONPATH", "")])
    variables = {"PYTHONPATH": search_path, "TRTCONFORM_CACHE": str(project.folder / "cache")}
    arguments = ["model.onnx", "--backend=cpu", "--precision=fp16", f"--tensorrt-python={sys.executable}"]
    done = project.run([sys.executable, "-m", "trtconform", "check", *arguments], variables)
    assert done.code == 0 and "built, not run" in done.output


@pytest.mark.parametrize(
    ("python", "words"), [("nowhere/python", "is no program"), ("", "is no program"), ("bare/bin/python", "numpy")]
)
def test_a_python_that_will_not_do_gets_one_message(tmp_path, monkeypatch, capsys, python, words):
    monkeypatch.chdir(tmp_path)
    zoo.saved(zoo.mlp(), tmp_path)
    venv.create("bare", symlinks=True)
    assert main(["check", "model.onnx", "--tensorrt-python", python]) == 2
    said = capsys.readouterr().err
    assert words in said and "Traceback" not in said, said
