"""Imports pytest and trtconform once, and forks for each command that sitecustomize.py hands over.

Its argument is the number of a listening socket. It ends when its standard input does.
"""

import atexit
import contextlib
import ctypes
import fcntl
import gc
import importlib
import importlib.machinery
import io
import marshal
import os
import runpy
import select
import signal
import socket
import sys
import tempfile
import threading
from pathlib import Path

from sitecustomize import fixed_at_start

PRELOADED = (
    "onnx.reference.ops",
    "scipy.stats",
    "trtconform.cli.check",
    "trtconform.cli.main",
    "trtconform.cli.triage",
    "trtconform.pytest_plugin.case_files",
    "trtconform.pytest_plugin.conformance",
    "trtconform.pytest_plugin.controller",
    "trtconform.pytest_plugin.expecting",
    "trtconform.pytest_plugin.rerun",
)
NOT_TO_BE_FORKED = ("mpi4py.MPI", "tensorrt", "tensorrt_rtx", "torch")


def keep_out_of_the_exit(modules):
    """Python takes each module that it knows apart as it exits, and a fork would copy all their memory for that."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(modules))
    for name in modules.keys() - {"builtins", "sys", "__main__"}:
        sys.modules.pop(name, None)


def preload():
    modules = {}
    atexit.register(keep_out_of_the_exit, modules)  # the first to be registered is the last to run
    gc.disable()
    import pytest

    # pytest warns of plugins that it has not imported itself.
    unused = [f"-pno:{name}" for name in ("hypothesispytest", "anyio", "huggingface_hub")]
    with contextlib.redirect_stdout(io.StringIO()):
        pytest.main(["-VV", "--noconftest", f"--config-file={os.devnull}", *unused])
    for name in PRELOADED:
        importlib.import_module(name)
    assert not sys.modules.keys() & NOT_TO_BE_FORKED
    assert len(list(Path("/proc/self/task").iterdir())) == 1, "a fork would wait for threads that it does not have"
    modules.update(sys.modules)
    gc.freeze()
    gc.enable()


def fits(request, fixed):
    """Whether a fork is what the command would have become by itself."""
    found = importlib.machinery.PathFinder.find_spec("trtconform", request["path"])
    return request["fixed"] == fixed and found and found.origin == sys.modules["trtconform"].__file__


def reap(*_):
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def serve(listener):
    """Returns only in a fork, with its request and its open files."""
    fixed = fixed_at_start()
    signal.signal(signal.SIGCHLD, reap)
    while listener in select.select([listener, sys.stdin], [], [])[0]:
        if "trtconform" not in sys.modules:
            preload()
        connection, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            return supervise(connection, fixed)
        connection.close()
    os._exit(0)


def supervise(connection, fixed):
    """Fork once more, and tell the stand-in how that process ends. Returns only in that process."""
    data, files, _, _ = socket.recv_fds(connection, 1 << 20, 250)
    if not data or not fits(request := marshal.loads(data), fixed):
        os._exit(0)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in request["ignored"]:
        signal.signal(number, signal.SIG_IGN)
    with contextlib.suppress(OSError):
        connection.send(b"yes")
    if (child := os.fork()) == 0:
        os.setpgid(0, 0)
        connection.close()
        return request, files
    with contextlib.suppress(OSError):
        os.setpgid(child, child)
    for number in files:
        os.close(number)
    threading.Thread(target=pass_signals_on, args=(connection, child), daemon=True).start()
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    with contextlib.suppress(OSError):
        connection.send(str(code).encode())
    os._exit(0)


def pass_signals_on(connection, child):
    with contextlib.suppress(OSError):
        while number := connection.recv(1):
            os.kill(child, number[0])
    with contextlib.suppress(OSError):
        os.killpg(child, signal.SIGKILL)  # The stand-in was killed.


def take_files(files, numbers):
    """Give each file the number that it has in the stand-in."""
    copies = [fcntl.fcntl(file, fcntl.F_DUPFD, max(numbers) + 1) for file in files]
    for file in files:
        os.close(file)
    for copy, number in zip(copies, numbers, strict=True):
        os.dup2(copy, number)
        os.close(copy)


def reopen(name, unbuffered):
    """Python's standard streams remember what kind of file they were opened on."""
    old = getattr(sys, name)
    binary = os.fdopen(old.fileno(), f"{old.mode}b", buffering=0 if unbuffered else -1, closefd=False)
    by_line = name == "stderr" or binary.isatty()
    new = io.TextIOWrapper(binary, old.encoding, old.errors, line_buffering=by_line, write_through=unbuffered)
    new.mode = old.mode
    setattr(sys, name, new)
    setattr(sys, f"__{name}__", new)


def become(request, files):
    take_files(files, request["files"])
    reopen("stdin", unbuffered=False)
    reopen("stdout", "-u" in request["flags"])
    reopen("stderr", "-u" in request["flags"])
    os.environ.clear()
    os.environ.update(request["environment"])
    os.chdir(request["folder"])
    os.sched_setaffinity(0, request["cores"])
    tempfile.tempdir = None
    sys.path[:] = request["path"] if "-P" in request["flags"] else [str(Path.cwd()), *request["path"]]
    sys.argv[1:] = request["arguments"]
    if request["module"].count("."):
        sys.modules.pop(request["module"], None)
    runpy.run_module(request["module"], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    become(*serve(socket.socket(fileno=int(sys.argv[1]))))
