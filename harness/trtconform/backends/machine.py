"""What this machine has, found without importing torch or TensorRT."""

import contextlib
import functools
import importlib.metadata
import importlib.util
import os
import platform
import re
from dataclasses import dataclass
from pathlib import Path

import pynvml

from trtconform.target import cuda, release


@dataclass(frozen=True)
class Gpu:
    """Its name, and its compute capability, such as ``9.0``."""

    name: str
    capability: str


@functools.cache
def gpus() -> tuple[Gpu, ...]:
    """The GPUs that CUDA shows this process. NVML would list those that CUDA_VISIBLE_DEVICES hides, too."""
    return tuple(Gpu(gpu.name, gpu.capability) for gpu in map(cuda.Gpu, range(cuda.gpu_count())))


def gpu_memory() -> int:
    """The bytes of the first GPU; 0 without one."""
    return cuda.Gpu().total_bytes if gpus() else 0


def gpu_float64_rate() -> float:
    """The first GPU's multiply-adds a second in float64; 0 without one."""
    return cuda.Gpu().float64_rate if gpus() else 0.0


@functools.cache
def driver_version() -> str | None:
    """None without NVIDIA's driver. The first call starts NVML for this process."""
    try:
        pynvml.nvmlInit()
        return pynvml.nvmlSystemGetDriverVersion()
    except pynvml.NVMLError:
        return None


def processor() -> str:
    """Its name, and how many cores this process may use."""
    name = platform.machine()
    with contextlib.suppress(OSError):
        found = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
        name = " ".join(found[1].split()) if found else name
    return f"{name}, {len(os.sched_getaffinity(0))} cores"


def installed(module: str) -> bool:
    """Whether `module` can be found. It is not imported."""
    return release.is_installed(module)


def tensorrt_module() -> str | None:
    """This interpreter's. `sessions.release` is that of the engines."""
    return release.installed_module()


def version(*distributions: str) -> str | None:
    """The version of the first of these that is installed."""
    for name in distributions:
        try:
            return importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    return None


def tensorrt_version() -> str | None:
    """That of `tensorrt_module`."""
    module = tensorrt_module()
    if module is None:
        return None
    names = (module, f"{module}_cu13", f"{module}_cu12")
    spec = importlib.util.find_spec(module)
    beside = [str(Path(spec.origin).parents[1])] if spec and spec.origin else []  # a second release may be on the path
    own = (found.version for name in names for found in importlib.metadata.distributions(name=name, path=beside))
    return next(own, None) or version(*names) or "unknown"
