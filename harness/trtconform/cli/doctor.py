"""``trtconform doctor``: what this machine has, and what to install for the rest."""

import platform
import shutil
import subprocess
import sys
from collections.abc import Iterator
from typing import NamedTuple

from trtconform._util.cache import Cache
from trtconform.backends import choice, machine, sessions
from trtconform.errors import TrtconformError
from trtconform.processes import launcher
from trtconform.reporting.environment import describe, headline

_EXTRA = 'in the checkout, pip install ".[{}]"'


class Finding(NamedTuple):
    """One line of the answer. It has a `remedy` if something is lacking."""

    subject: str
    text: str
    remedy: str | None = None


def doctor() -> int:
    """1 if plain ``trtconform run`` cannot work here."""
    usable = True
    print(f"trtconform {machine.version('trtconform')} on Python {platform.python_version()}\n")
    for check in (_gpu, _tensorrt, _mpi, _cache, _backend):
        try:
            findings = list(check())
        except TrtconformError as error:
            usable = False
            findings = [Finding(check.__name__.strip("_"), "cannot be used", str(error))]
        for subject, text, remedy in findings:
            print(f"{'--' if remedy else 'ok'}  {subject:<9} {text}")
            if remedy:
                print(f"{'':14}{remedy}")
    return 0 if usable else 1


def _python(code: str) -> str | None:
    """What `code` prints in another process, where a broken library cannot take this one down."""
    try:
        done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    except subprocess.TimeoutExpired:
        return None
    return done.stdout.strip() if done.returncode == 0 else None


def _gpu() -> Iterator[Finding]:
    if not machine.gpus():
        yield Finding("gpu", "none found", "Engines run only on an NVIDIA GPU with its driver.")
        return
    for gpu in machine.gpus():
        yield Finding("gpu", f"{gpu.name}, compute capability {gpu.capability}, driver {machine.driver_version()}")
    if version := _python("import torch; assert torch.cuda.is_available(); print(torch.__version__)"):
        yield Finding("torch", version)
    else:
        yield Finding("torch", "missing, or cannot use the GPU", "Install a CUDA build of torch that fits the driver.")
    if version := _python(
        "import torch, nccl.core; nccl.core.get_unique_id(); print(*torch.cuda.nccl.version(), sep='.')"
    ):
        yield Finding("nccl", f"{version}, through nccl4py {machine.version('nccl4py')}")
    else:
        yield Finding("nccl", "missing", "For engines on several ranks: pip install nccl4py.")


def _tensorrt() -> Iterator[Finding]:
    if python := sessions.other_python():
        yield Finding("tensorrt", f"{sessions.release()}, of {python}")
        return
    module = machine.tensorrt_module()
    name = describe("cpu")["tensorrt"]
    if module is None:
        extra = "tensorrt" if machine.gpus() else "builder"
        purpose = "To run engines" if machine.gpus() else "To build engines without a GPU"
        yield Finding("tensorrt", "not installed", f"{purpose}: {_EXTRA.format(extra)}.")
    elif _python(f"import {module}") is None:
        yield Finding("tensorrt", f"{name} fails to import", f'See the error of: python -c "import {module}".')
    elif module == "tensorrt_rtx" and "RTX 1.7" in name and any(gpu.capability == "9.0" for gpu in machine.gpus()):
        yield Finding("tensorrt", f"{name} loads no plan on Hopper", "Run: pip install tensorrt-rtx==1.6.1.120.")
    elif machine.gpus() or choice.why_no_builder():
        yield Finding("tensorrt", name)
    else:
        yield Finding("tensorrt", f"{name}, builds with no GPU")


def _mpi() -> Iterator[Finding]:
    found = launcher.find_launcher()
    yield Finding("mpi", f"{launcher.library()}, started by {' '.join(found.command)}")
    if (usual := shutil.which("mpirun")) and launcher.is_open_mpi_launcher(usual) != found.open_mpi:
        yield Finding("mpirun", f"{usual} belongs to another MPI", f"Start ranks with {found.command[0]}.")


def _cache() -> Iterator[Finding]:
    cache = Cache()
    with cache.lock("doctor"):
        used = sum(path.stat().st_size for path in cache.folder.glob("*.entry"))
    yield Finding("cache", f"{cache.folder}, {used / 2**20:,.0f} of {cache.limit / 2**20:,.0f} MiB used")


def _backend() -> Iterator[Finding]:
    yield Finding("backend", headline(describe(choice.resolve("auto"))).removeprefix("backend "))
