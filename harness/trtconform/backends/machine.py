"""What this machine has, found without importing torch or TensorRT."""

import contextlib
import ctypes
import functools
import importlib.metadata
import importlib.util
import os
import platform
import re
from dataclasses import dataclass
from pathlib import Path

import pynvml

from trtconform.errors import RunError

TENSORRT_MODULES = ("tensorrt", "tensorrt_rtx")
_COMPUTE_CAPABILITY = (75, 76)  # CUdevice_attribute: major, minor


@dataclass(frozen=True)
class Gpu:
    """Its name, and its compute capability, such as ``9.0``."""

    name: str
    capability: str


@functools.cache
def _driver() -> ctypes.CDLL | None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    return driver if driver.cuInit(0) == 0 else None


@functools.cache
def gpus() -> tuple[Gpu, ...]:
    """The GPUs that CUDA shows this process. NVML would list those that CUDA_VISIBLE_DEVICES hides, too."""
    driver = _driver()
    count = ctypes.c_int()
    if driver is None or driver.cuDeviceGetCount(ctypes.byref(count)):
        return ()
    found = []
    for index in range(count.value):
        name = ctypes.create_string_buffer(256)
        major = ctypes.c_int()
        minor = ctypes.c_int()
        failed = driver.cuDeviceGetName(name, len(name), index)
        for part, attribute in zip((major, minor), _COMPUTE_CAPABILITY, strict=True):
            failed |= driver.cuDeviceGetAttribute(ctypes.byref(part), attribute, index)
        found.append(Gpu("unknown", "unknown") if failed else Gpu(name.value.decode(), f"{major.value}.{minor.value}"))
    return tuple(found)


def gpu_memory() -> int:
    """The bytes of the first GPU; 0 without one."""
    driver = _driver()
    size = ctypes.c_size_t()
    return 0 if driver is None or driver.cuDeviceTotalMem_v2(ctypes.byref(size), 0) else size.value


def copy_on_stream(target: int, source: int, size: int, stream: int) -> None:
    """Between device addresses. It is queued sooner than torch would."""
    driver = _driver()
    if driver is None or (code := driver.cuMemcpyDtoDAsync_v2(*map(ctypes.c_uint64, (target, source, size, stream)))):
        raise RunError(f"CUDA could not copy {size:,} bytes (error {driver and code}). Check the GPU with nvidia-smi.")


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
    spec = importlib.util.find_spec(module)
    return spec is not None and spec.name == module  # TensorRT-RTX may stand in for ``tensorrt``


def tensorrt_module() -> str | None:
    """``tensorrt`` if installed, else ``tensorrt_rtx``. TRTCONFORM_TENSORRT picks one where both are."""
    chosen = os.environ.get("TRTCONFORM_TENSORRT")
    return next((name for name in TENSORRT_MODULES if chosen in (None, "", name) and installed(name)), None)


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
