"""Has the tests' fork server run this interpreter's command, which saves a second or two of imports.

Python imports this file as it starts. For the commands below, this process then only stands in for a fork of the
server: it hands over its open files, environment and folder, passes signals on, and ends as the fork ends. Any other
command, and one that the server declines, starts as usual.
"""

import os
import sys

ADDRESS = "TEST_FORK_SERVER"
"""The variable with the path of the server's socket. Without it, every interpreter starts afresh."""
MODULES = (
    "pytest",
    "trtconform",
    "trtconform.processes.job_worker",
    "trtconform.pytest_plugin.probe",
    "trtconform.pytest_plugin.worker",
)
_READ_AT_START = ("PYTHON", "LD_", "LC_", "LANG", "COV", "POLYGRAPHY_")


def fixed_at_start():
    """What a fork cannot change any more."""
    variables = {name: value for name, value in os.environ.items() if name.startswith(_READ_AT_START)}
    variables.pop("PYTHONPATH", None)
    with open("/proc/self/limits") as limits:  # noqa: PTH123 (pathlib is slow to import)
        return [sys.prefix, variables, [line for line in limits if "open files" not in line]]


def _open_files():
    numbers = map(int, os.listdir("/proc/self/fd"))  # noqa: PTH208
    return [number for number in numbers if os.path.lexists(f"/proc/self/fd/{number}")]


def _stand_in(flags, module, arguments):
    import _signal as signal
    import _socket as socket
    import array
    import marshal

    files = _open_files()
    request = {
        "fixed": fixed_at_start(),
        "flags": flags,
        "module": module,
        "arguments": arguments,
        "files": files,
        "environment": dict(os.environ),
        "folder": os.getcwd(),  # noqa: PTH109
        "path": sys.path,
        "cores": os.sched_getaffinity(0),
        "ignored": [number for number in signal.valid_signals() if signal.getsignal(number) == signal.SIG_IGN],
    }
    server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        server.connect(os.environ[ADDRESS])
        server.sendmsg([marshal.dumps(request)], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", files))])
        accepted = server.recv(8)
    except OSError:
        accepted = False
    if not accepted:
        server.close()
        return
    passed_on = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
    for number in passed_on:
        signal.signal(number, lambda number, _: server.send(bytes([number])))
    for number in files:
        os.close(number)
    try:
        code = int(server.recv(8))
        if code < 0:
            if -code in passed_on:
                signal.signal(-code, signal.SIG_DFL)
            os.kill(os.getpid(), -code)
        os._exit(code)
    finally:
        os._exit(1)  # The command must not run a second time.


if os.environ.get(ADDRESS) and "-m" in sys.orig_argv[:-1]:
    _at = sys.orig_argv.index("-m")
    if sys.orig_argv[_at + 1] in MODULES and set(sys.orig_argv[1:_at]) <= {"-P", "-u"}:
        _stand_in(sys.orig_argv[1:_at], sys.orig_argv[_at + 1], sys.orig_argv[_at + 2 :])
