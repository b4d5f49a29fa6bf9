import contextlib
import gc
import os
import shlex
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from projects import Project

from trtconform.backends import choice, machine, sessions
from trtconform.cli.main import main

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

FORKING = Path(__file__).parent / "forking"
FORK_SERVER = "TEST_FORK_SERVER"
NO_THREADS = {"OPENBLAS_NUM_THREADS": "1", "ORT_DISABLE_TELEMETRY": "1"}
"""NumPy and ONNX Runtime otherwise start threads as they are imported, which cost time and do not survive a fork."""
NO_SPINNING = {"MPIR_CVAR_ENABLE_HEAVY_YIELD": "1", "OMPI_MCA_mpi_yield_when_idle": "1"}
"""Ranks that wait for each other leave the cores to the other tests."""


def pytest_addoption(parser):
    parser.addoption(
        "--all-rank-faults",
        action="store_true",
        help="try every fault of a rank with both MPI libraries, under mpirun and self-started (default: in one way)",
    )
    parser.addoption("--slow", action="store_true", help="also run the few longest tests")
    parser.addoption("--fresh", action="store_true", help="start every interpreter afresh, without the fork server")


@contextlib.contextmanager
def fork_server():
    """The processes that tests start for pytest, for trtconform and as workers are forks of this one."""
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener,
        pytest.MonkeyPatch.context() as patch,
    ):
        listener.bind(f"{folder}/socket")
        listener.listen(128)
        patch.setenv("PYTHONPATH", str(FORKING), prepend=os.pathsep)
        command = [sys.executable, FORKING / "server.py", str(listener.fileno())]
        options = {"stdin": subprocess.PIPE, "pass_fds": [listener.fileno()], "start_new_session": True}
        with subprocess.Popen(command, **options):
            listener.close()
            patch.setenv(FORK_SERVER, f"{folder}/socket")
            yield


def pytest_configure(config):
    os.environ.update(NO_THREADS | NO_SPINNING)
    if not config.getoption("--fresh", False):
        sys.path.insert(0, str(FORKING))  # workers take their search path from this
        if FORK_SERVER not in os.environ:
            stack = contextlib.ExitStack()
            config.add_cleanup(stack.close)
            stack.enter_context(fork_server())
    config.addinivalue_line("markers", "fresh: its processes are new interpreters, not forks of the fork server")
    config.addinivalue_line("markers", "slow: runs only with --slow")
    config.addinivalue_line("markers", "usually(*setups): the only setups that run without --all-rank-faults")
    config.addinivalue_line("markers", "gpu: needs a GPU and TensorRT")
    config.addinivalue_line("markers", "weak_typing: needs a GPU and TensorRT 8.5 to 10, as by --tensorrt-python")
    config.addinivalue_line("markers", "builder: needs a TensorRT that can build")


def is_usual(item):
    marker = item.get_closest_marker("usually")
    return marker is None or item.callspec.params["setup"] in marker.args


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all-rank-faults", False):
        config.hook.pytest_deselected(items=[item for item in items if not is_usual(item)])
        items[:] = filter(is_usual, items)
    for item in items:
        if item.get_closest_marker("slow") and not config.getoption("--slow", False):
            item.add_marker(pytest.mark.skip(reason="pass --slow"))
        if item.get_closest_marker("gpu") and not machine.gpus():
            item.add_marker(pytest.mark.skip(reason="no GPU"))
        if item.get_closest_marker("weak_typing") and not (machine.gpus() and sessions.release().types_weakly):
            item.add_marker(pytest.mark.skip(reason="needs a GPU and TensorRT 8.5 to 10"))
        if item.get_closest_marker("builder") and (reason := choice.why_no_builder()):
            item.add_marker(pytest.mark.skip(reason=reason))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the garbage collector from going through every imported module again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Plans are really built, whatever earlier runs left in the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        if "TRTCONFORM_CACHE" not in os.environ:
            own = tmp_path_factory.getbasetemp()
            shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
            patch.setenv("TRTCONFORM_CACHE", str(shared / "cache"))
        yield


@pytest.fixture(autouse=True)
def fresh_interpreters(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.node.get_closest_marker("fresh"):
            patch.setenv(FORK_SERVER, "")
        yield


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a line of trtconform's in an empty folder. It gives the exit code, and all that was printed."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        return main(shlex.split(line)), "".join(capsys.readouterr())

    return run


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)
