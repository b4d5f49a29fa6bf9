"""Running pytest in a small project of a user's, in real processes."""

import contextlib
import ctypes.util
import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from xml.etree import ElementTree

import pytest

CHECKOUT = Path(__file__).parents[1]
PYTEST = [sys.executable, "-m", "pytest"]
UNUSED_PLUGINS = "-p no:hypothesispytest -p no:anyio -p no:huggingface_hub"
LEFT_OUT = ("attention-full*", "*.pyc.*")
"""Of the checkout: large goldens, and what another process is just compiling."""
EXIT_SECONDS = 5
"""How long the processes that a run started may outlive it."""


@dataclass(frozen=True)
class Mpi:
    launcher: list[str]
    environment: dict[str, str]


def find_mpi(name):
    if name == "mpich":
        launcher = Path(sys.prefix, "bin/mpiexec.hydra")
        library = Path(sys.prefix, "lib/libmpi.so.12")
        if not (launcher.exists() and library.exists()):
            pytest.skip("the mpich wheel is not installed")
        return Mpi([str(launcher)], {"MPI4PY_LIBMPI": str(library)})
    launcher = shutil.which("mpiexec.openmpi")
    if not (launcher and ctypes.util.find_library("mpi")):
        pytest.skip("Open MPI is not installed")
    return Mpi([launcher, "--oversubscribe", "--allow-run-as-root"], {"MPI4PY_LIBMPI": "libmpi.so.40"})


def any_mpi():
    return find_mpi("mpich" if Path(sys.prefix, "bin/mpiexec.hydra").exists() else "openmpi")


@dataclass
class Run:
    folder: Path
    code: int
    output: str
    seconds: float

    @cached_property
    def results(self):
        return json.loads((self.folder / "reports/results.json").read_text())

    @property
    def outcomes(self):
        return {test["id"].rpartition("::")[2]: test["outcome"] for test in self.results["tests"]}

    def test(self, name):
        (found,) = [test for test in self.results["tests"] if test["id"].endswith(name)]
        return found

    @property
    def junit(self):
        """By test name, the tags and texts inside its elements."""
        cases = {}
        for case in ElementTree.parse(self.folder / "junit.xml").iter("testcase"):
            found = cases.setdefault(case.get("name"), {})
            found.update({child.tag: f"{child.get('message')}\n{child.text}" for child in case})
        return cases


class Project:
    def __init__(self, folder):
        self.folder = folder
        self.mark = secrets.token_hex(8)
        folder.mkdir(exist_ok=True)
        self.write("pytest.ini", "[pytest]\n")

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))

    def copy_suites(self):
        for name in ("fixtures", "suites", "golden"):
            shutil.copytree(CHECKOUT / name, self.folder / name, ignore=shutil.ignore_patterns(*LEFT_OUT))
        for name in ("conftest.py", "pytest.ini"):
            shutil.copy(CHECKOUT / name, self.folder)

    def start(self, command, environment=None):
        quick = {
            "PYTEST_ADDOPTS": f"{UNUSED_PLUGINS} --color=no",
            "COLUMNS": "200",
            "TEST_PROJECT": self.mark,
        }
        output = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115 (a pipe would wait for leaked processes)
        process = subprocess.Popen(
            command,
            cwd=self.folder,
            env={name: value for name, value in os.environ.items() if "XDIST" not in name}
            | quick
            | (environment or {}),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it ignored
        )
        process.output = output
        return process

    def await_output(self, process, text):
        deadline = time.monotonic() + 120
        while text.encode() not in os.pread(process.output.fileno(), 1 << 20, 0):
            assert time.monotonic() < deadline, f"{text!r} was not printed"
            time.sleep(0.02)

    def await_files(self, pattern, count=1):
        deadline = time.monotonic() + 120
        while len(list(self.folder.glob(pattern))) < count:
            assert time.monotonic() < deadline, f"{pattern} did not appear"
            time.sleep(0.02)

    def finish(self, process):
        start = time.monotonic()
        try:
            process.wait(240)
            deadline = time.monotonic() + EXIT_SECONDS
            while self.processes() and time.monotonic() < deadline:
                time.sleep(0.05)
            assert self.processes() == [], "the run left processes behind"
        finally:
            for pid in self.processes():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            with process.output:
                process.output.seek(0)
                output = process.output.read()
            print(output)
        return Run(self.folder, process.returncode, output, time.monotonic() - start)

    def run(self, command, environment=None):
        return self.finish(self.start(command, environment))

    def pytest(self, *arguments, mpi=None, launch=0, environment=None):
        """With `launch`, under mpirun on so many ranks."""
        mpi = mpi or (any_mpi() if launch else Mpi([], {}))
        launcher = [*mpi.launcher, "-n", str(launch)] if launch else []
        return self.run([*launcher, *PYTEST, "--junitxml=junit.xml", *arguments], mpi.environment | (environment or {}))

    def processes(self):
        """Those that this project's runs started and that are still there."""
        found = []
        for path in Path("/proc").glob("[0-9]*/environ"):
            with contextlib.suppress(OSError):
                if f"TEST_PROJECT={self.mark}".encode() in path.read_bytes():
                    found.append(int(path.parent.name))
        return found
